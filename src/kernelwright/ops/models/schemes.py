"""What a checkpoint's configuration says of each layer, if we compute just that."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright.base.errors import BadInput
from kernelwright.base.records import read_record
from kernelwright.ops.linear.formats import BLOCK

MODELOPT, COMPRESSED_TENSORS = "modelopt", "compressed-tensors"
_ALGORITHMS = {"NVFP4": "nvfp4-a4", "W4A16_NVFP4": "nvfp4"}

# Of compressed-tensors: the values that each field may have, and what it has if it is left out.
_DEFAULTS = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
_FLOAT4 = {
    "num_bits": (4,),
    "type": ("float",),
    "symmetric": (True,),
    "strategy": ("tensor_group",),
    "group_size": (BLOCK,),
    "scale_dtype": (None, "torch.float8_e4m3fn"),
}
_INT8 = {"num_bits": (8,), "type": ("int",), "symmetric": (True,), "group_size": (None, -1)}
_STATIC = {"dynamic": (False,), "actorder": (None, False, "weight", "static")}
_NVFP4_WEIGHTS, _NVFP4_INPUTS = _FLOAT4 | _STATIC, _FLOAT4 | {"dynamic": ("local",)}
_INT8_WEIGHTS = _INT8 | _STATIC | {"strategy": ("channel", "tensor")}
_INT8_INPUTS = _INT8 | {"strategy": ("token",), "dynamic": (True,)}
_OF_CALIBRATION = ("observer", "observer_kwargs", "zp_dtype")  # nothing that runs reads these


class Scheme(NamedTuple):
    producer: str
    format_of: Callable[[str], str | None]  # of a layer, if it is quantized
    kv_cache: str | None  # the setting that asks for a quantized one


def _unsupported(setting: str, value: object, supported: object) -> BadInput:
    return BadInput(f"{setting} is {value!r}, and Kernelwright computes only {supported}")


def _require(place: str, given: Mapping[str, Any], allowed: Mapping[str, tuple[Any, ...]]) -> None:
    fields = _DEFAULTS | dict(given)
    for field in dict.fromkeys([*allowed, *fields]):
        value, choices = fields.get(field), allowed.get(field, (None,))
        if field not in _OF_CALIBRATION and value not in choices:
            raise _unsupported(f"{place}.{field}", value, " or ".join(map(repr, choices)))


def _format_of_group(name: str, group: Mapping[str, Any], packing: str | None) -> str:
    if not isinstance(group, Mapping) or not group.get("weights"):
        raise BadInput(f"{name} does not say how weights are quantized")
    if group.get("output_activations"):
        raise BadInput(f"{name} has output_activations, which Kernelwright does not quantize")
    weights, inputs = group["weights"], group.get("input_activations")
    is_float = weights.get("type") == "float"
    _require(f"{name}.weights", weights, _NVFP4_WEIGHTS if is_float else _INT8_WEIGHTS)
    if inputs:
        _require(f"{name}.input_activations", inputs, _NVFP4_INPUTS if is_float else _INT8_INPUTS)
    elif not is_float:
        raise _unsupported(f"{name}.input_activations", None, "INT8 weights with INT8 inputs")
    packings = ["nvfp4-pack-quantized"] if is_float else ["int-quantized", "naive-quantized"]
    if (packing := group.get("format") or packing) not in (*packings, "mixed-precision"):
        raise _unsupported(f"{name}'s format", packing, repr(packings[0]))
    return "int8" if not is_float else "nvfp4-a4" if inputs else "nvfp4"


def _closeness(target: str, name: str) -> int:
    """A name counts for more than a pattern, and that for more than a class."""
    if target.startswith("re:"):
        return 2 if re.match(target.removeprefix("re:"), name) else 0
    return 3 if target == name else int(target == "Linear")


def _targeted(formats: Mapping[str, str], ignored: list[str], name: str) -> str | None:
    if any(_closeness(target, name) for target in ignored):
        return None
    closeness = {target: _closeness(target, name) for target in formats}
    closest = max(closeness.values(), default=0)
    found = {formats[target] for target, each in closeness.items() if closest and each == closest}
    if len(found) > 1:
        raise BadInput(f"config_groups give {name} the formats {' and '.join(sorted(found))}")
    return found.pop() if found else None


def _compressed_tensors(config: Mapping[str, Any]) -> Scheme:
    if config.get("transform_config"):
        raise BadInput("it has a transform_config, whose rotations Kernelwright does not apply")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported("sparsity_config.format", sparsity, "'dense'")
    formats: dict[str, str] = {}
    for name, group in config["config_groups"].items():
        format = _format_of_group(name, group, config.get("format"))
        formats |= dict.fromkeys(group["targets"], format)
    format_of = partial(_targeted, formats, config.get("ignore") or [])
    cache = "kv_cache_scheme" if config.get("kv_cache_scheme") else None
    return Scheme(COMPRESSED_TENSORS, format_of, cache)


def _format_of_algorithm(place: str, settings: Mapping[str, Any]) -> str:
    if (algorithm := settings.get("quant_algo")) not in _ALGORITHMS:
        raise _unsupported(f"{place}quant_algo", algorithm, " or ".join(_ALGORITHMS))
    if settings.get("group_size", BLOCK) != BLOCK:
        raise _unsupported(f"{place}group_size", settings["group_size"], BLOCK)
    return _ALGORITHMS[algorithm]


def _modelopt(config: Mapping[str, Any]) -> Scheme:
    cache = next(filter(config.get, ("kv_cache_quant_algo", "kv_cache_scheme")), None)
    if config.get("quant_algo") != "MIXED_PRECISION":
        format = _format_of_algorithm("", config)
        return Scheme(MODELOPT, lambda _: format, cache)
    layers = config["quantized_layers"].items()
    formats = {name: _format_of_algorithm(f"{name}'s ", settings) for name, settings in layers}
    return Scheme(MODELOPT, formats.get, cache)


def scheme_in(folder: Path) -> Scheme:
    if (own_file := folder / "hf_quant_config.json").exists():
        config = read_record(own_file).fields
        return _modelopt(config.get("quantization", config))
    config = read_record(path).fields if (path := folder / "config.json").exists() else {}
    places = (config, config.get("text_config") or {})
    keys = ("quantization_config", "compression_config")
    found = next(filter(None, (place.get(key) for place in places for key in keys)), None)
    if not found:
        raise BadInput(
            "Kernelwright did not save it, and neither a hf_quant_config.json nor a config.json "
            "with a quantization_config lies beside its tensors"
        )
    if (method := found.get("quant_method")) == COMPRESSED_TENSORS:
        return _compressed_tensors(found)
    if str(method).startswith(MODELOPT) or (method is None and "quant_algo" in found):
        return _modelopt(found)
    raise _unsupported("quant_method", method, f"{MODELOPT} or {COMPRESSED_TENSORS}")
