"""The checkpoints of ModelOpt and compressed-tensors, whose packing is that of a plain Weight."""

import re
from pathlib import Path

from torch import Tensor, nn

from kernelwright.base.errors import BadInput, describe
from kernelwright.base.records import read_record
from kernelwright.base.tensors import TensorSpec
from kernelwright.ops.linear.layer import PackedLinear
from kernelwright.ops.linear.weights import FLOATS, Weight
from kernelwright.ops.models.contents import Contents, some
from kernelwright.ops.models.schemes import MODELOPT, Scheme, scheme_in
from kernelwright.ops.models.stored import read_tensors

_CACHE_SCALE = re.compile(r"\.(k|v|kv)_(scale|zero_point|bias)$")


def _shards(path: Path) -> list[Path]:
    if path.is_dir():
        # Some folders also hold the same weights in another library's layout.
        for pattern in ("model.safetensors", "*.safetensors.index.json", "*.safetensors"):
            if len(found := sorted(path.glob(pattern))) > 1:
                names = some([each.name for each in found])
                raise BadInput(f"it holds {names}, and no one index; name the file that you mean")
            if found:
                return _shards(found[0])
        raise BadInput("it holds no safetensors file")
    if path.suffix != ".json":
        return [path]
    files = read_record(path).record("weight_map")
    shards = {files.get(tensor, str) for tensor in files.fields}
    return [path.parent / name for name in sorted(shards)]


def read_shards(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a file, of the files in an index, or of a folder's."""
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for shard in _shards(path):
        more, about = read_tensors(shard)
        if twice := more.keys() & tensors.keys():
            raise BadInput(f"more than one shard holds {some(twice)}")
        tensors |= more
        metadata |= about
    return tensors, metadata


class _Layer:
    """Takes one layer's tensors out of the checkpoint's. Those that it leaves are refused later."""

    def __init__(self, name: str, tensors: dict[str, Tensor]) -> None:
        self.name, self.tensors = name, tensors

    def take(self, field: str) -> Tensor:
        if (key := f"{self.name}.{field}") not in self.tensors:
            raise BadInput(f"the file lacks {key}")
        return self.tensors.pop(key)

    def floats(self, field: str, count: int = 1) -> Tensor:
        """One number may stand for all."""
        tensor = self.take(field)
        if tensor.dtype not in FLOATS or tensor.shape not in ((), (1,), (1, 1), (count, 1)):
            wanted = "one float" + (" for each row" if count > 1 else "")
            raise BadInput(f"{self.name}.{field} must be {wanted}, not {TensorSpec.of(tensor)}")
        return tensor.float().flatten().expand(count).clone()

    def drop_zero_points(self) -> None:
        """Older versions of compressed-tensors wrote them for symmetric schemes too."""
        for field in ("weight_zero_point", "input_zero_point"):
            key = f"{self.name}.{field}"
            if key in self.tensors and self.tensors.pop(key).float().any():
                raise BadInput(f"{key} is not zero, and Kernelwright's formats are symmetric")

    def weight(self, format: str, producer: str, rows: int, columns: int) -> Weight:
        self.drop_zero_points()
        if format == "int8":
            scales = self.floats("weight_scale", rows)[:, None]
            return Weight(format, columns, self.take("weight"), scales)
        has_inputs = format == "nvfp4-a4"
        if producer == MODELOPT:
            codes, outer = self.take("weight"), self.floats("weight_scale_2")
            inputs = self.floats("input_scale") if has_inputs else None
        else:  # it stores what values are multiplied by on their way into the format
            codes, outer = self.take("weight_packed"), 1 / self.floats("weight_global_scale")
            inputs = 1 / self.floats("input_global_scale") if has_inputs else None
        scales = self.take("weight_scale")
        return Weight(format, columns, codes, scales, outer.repeat(rows), input_scale=inputs)


def _weights(model: nn.Module, tensors: dict[str, Tensor], scheme: Scheme) -> dict[str, Weight]:
    weights = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, nn.Linear | PackedLinear):
            continue
        format = scheme.format_of(name)
        if f"{name}.weight_scale" in tensors:
            if not format:
                raise BadInput(f"{name} is stored quantized, but the configuration leaves it out")
            sizes = layer.out_features, layer.in_features
            weights[name] = _Layer(name, tensors).weight(format, scheme.producer, *sizes)
        # ModelOpt's lists of exclusions are loose, so there the tensors decide.
        elif format and scheme.producer != MODELOPT and f"{name}.weight" in tensors:
            raise BadInput(f"{name} should be {format}, but the file lacks {name}.weight_scale")
    return weights


def checkpoint_contents(
    model: nn.Module, tensors: dict[str, Tensor], folder: Path, ignore_kv_cache: bool
) -> Contents:
    try:
        scheme = scheme_in(folder)
        weights = _weights(model, tensors, scheme)
    except BadInput:
        raise
    except Exception as error:  # they are free JSON, with regular expressions in it
        raise BadInput(f"its quantization settings are malformed: {describe(error)}") from error
    if ignore_kv_cache:
        own = {key for key, _ in (*model.named_parameters(), *model.named_buffers())}
        tensors = {k: each for k, each in tensors.items() if k in own or not _CACHE_SCALE.search(k)}
    elif scheme.kv_cache:
        raise BadInput(
            f"its {scheme.kv_cache} asks for quantized keys and values; "
            "ignore_kv_cache=True loads it and leaves them in the model's dtype"
        )
    if stray := [key for key in tensors if key.endswith(".weight_scale")]:
        names = some([key.removesuffix(".weight_scale") for key in stray])
        raise BadInput(f"it quantizes {names}, where the model has no nn.Linear")
    return Contents(weights, tensors)
