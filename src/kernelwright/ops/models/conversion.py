"""One call that replaces a model's linear layers."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress
from kernelwright.base.tensors import dtype_name, is_strided
from kernelwright.ops.linear.formats import (
    GROUP,
    INT4,
    INT8,
    LEAST_ZEROS,
    MOST_COLUMNS,
    SPARSE,
    format_named,
)
from kernelwright.ops.linear.layer import PackedLinear
from kernelwright.ops.linear.weights import FLOATS, PER_CHANNEL, Weight, check_options, quantize
from kernelwright.ops.models.calibration import FEWEST_TOKENS, Options, calibrated
from kernelwright.ops.models.examples import inputs_of, listed
from kernelwright.ops.models.layers import check_model, names_by_module, obstacle, replace_layers
from kernelwright.ops.models.outcomes import Outcome, Outcomes

GAINING_WEIGHTS = 4_000_000  # in a smaller layer the launch takes longer than reading the weight
_SMALL = "too small to beat the dense library on a card"


def convert(
    model: nn.Module,
    format: str,
    *,
    examples: Iterable[Any] | None = None,
    skip: str | Iterable[str] = (),
    head: bool = False,
    min_weights: int = GAINING_WEIGHTS,
    group_size: int | None = None,
    rotate: bool | None = None,
    smooth: bool | None = None,
) -> Outcomes:
    """Replaces the model's ``nn.Linear`` layers **in place**, and tells what became of each.

    After an error the model is as it was. The output head stays unless ``head`` is set, and so do
    layers with under ``min_weights`` weights and those in modules that ``skip`` names.
    ``examples`` is a list of the model's calls to calibrate on. It decides, layer by layer,
    those of ``group_size``, ``rotate`` and ``smooth`` that are None.
    """
    check_model(model)
    options = Options(format, group_size, rotate, smooth)
    _check(options, examples is not None, min_weights)
    calls = None if examples is None else listed(examples)
    outcomes, chosen = _survey(model, format, skip, head, min_weights)
    samples = inputs_of(model, calls, chosen) if calls else dict.fromkeys(chosen).items()
    packed: dict[nn.Module, nn.Module] = {}
    for name, tokens in samples:
        progress(f"converting {name}")
        layer = chosen[name]
        with _blamed_on(name), torch.no_grad():
            if not layer.weight.isfinite().all():
                raise BadInput("the weight holds a NaN or an infinity")
            weight, outcomes[name] = _converted(layer.weight.detach(), tokens, options)
            packed[layer] = PackedLinear(weight, layer.bias)
    if not packed:
        warnings.warn(f"Kernelwright left the model as it was. {outcomes}", stacklevel=2)
    replace_layers(model, packed)
    return outcomes


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"cannot convert {name}: {error}") from error


def _check(options: Options, has_examples: bool, min_weights: int) -> None:
    storage = format_named(options.format).storage
    check_options(storage, options.group_size, options.rotate)
    if not isinstance(options.smooth, bool | None):
        raise BadInput(f"smooth must be True, False or None, not {options.smooth!r}")
    if options.smooth and storage not in (INT8, INT4):
        raise BadInput("smoothing is for int8, w4a8 and w4a4")
    if options.smooth and not has_examples:
        raise BadInput("smoothing needs examples")
    if has_examples and storage == SPARSE:
        raise BadInput("sparse is exact and prunes nothing, so it has no use for examples")
    if not isinstance(min_weights, int | float) or not min_weights >= 0:
        raise BadInput(f"min_weights must be a count, not {min_weights!r}")


def _matches(name: str, pattern: str) -> bool:
    """Any run of whole parts of the name may match."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _skipped(model: nn.Module, skip: str | Iterable[str]) -> dict[str, str]:
    """The pattern for each name that has one."""
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    found: dict[str, str] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise BadInput(f"skip takes names and patterns, not a {type(pattern).__name__}")
        if not (matching := [name for name in names if _matches(name, pattern)]):
            raise BadInput(f"skip has {pattern!r}, which matches no module of the model")
        found |= dict.fromkeys(matching, pattern)
    return found


def _heads(model: nn.Module) -> list[Any]:
    """As transformers finds them, or by their usual name."""
    heads = []
    for module in model.modules():
        heads.append(module._modules.get("lm_head"))
        if hasattr(type(module), "get_output_embeddings"):
            heads.append(module.get_output_embeddings())  # type: ignore[operator]
    return heads


def _place(tensor: Tensor) -> object:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and is_strided(tensor)
    return (tensor.device, tensor.data_ptr()) if is_plain and not tensor.is_meta else id(tensor)


def _unsuited(dense: Tensor, format: str, min_weights: int) -> str | None:
    if dense.dtype not in FLOATS or (format == SPARSE and dense.dtype == torch.float32):
        return f"{format} does not take {dtype_name(dense.dtype)}; cast the model to bfloat16"
    if not dense.numel() or dense.shape[1] > MOST_COLUMNS:
        return f"it has no weights, or over {MOST_COLUMNS} inputs"
    if dense.numel() < min_weights:
        advice = f"{_SMALL}; min_weights=0 converts it"
        return advice if dense.numel() < GAINING_WEIGHTS else "it has fewer than min_weights"
    if dense.is_meta:
        raise BadInput("its weight is on the meta device, and holds no values")
    if format == SPARSE and int(dense.count_nonzero()) > (1 - LEAST_ZEROS) * dense.numel():
        return f"under {LEAST_ZEROS:.0%} of its weights are zero; prune it first"
    return None


def _survey(
    model: nn.Module, format: str, skip: str | Iterable[str], head: bool, min_weights: int
) -> tuple[Outcomes, dict[str, nn.Linear]]:
    """Every layer's outcome so far, and the layers to convert."""
    if isinstance(model, nn.Linear):
        raise BadInput("a lone layer cannot be replaced in place; put it in an nn.Sequential")
    skipped, heads, names_of = _skipped(model, skip), _heads(model), names_by_module(model)
    owners = Counter(_place(each) for module in names_of for each in module.parameters(False))
    outcomes, chosen = Outcomes(), {}
    for layer, names in names_of.items():
        if isinstance(layer, PackedLinear):
            outcomes[names[0]] = Outcome(None, f"it is {layer.format} already")
        if not isinstance(layer, nn.Linear):
            continue
        is_head = any(layer is each for each in heads)
        if patterns := [skipped[name] for name in names if name in skipped]:
            reason: str | None = f"skip has {patterns[0]!r}"
        elif is_head and not head:
            reason = "it is the output head; head=True converts it"
        else:
            reason = obstacle(model, layer, names)
        if not reason and not is_head and owners[_place(layer.weight)] > 1:
            reason = "its weight is tied to another module's"
        with _blamed_on(names[0]):
            reason = reason or _unsuited(layer.weight, format, min_weights)
        outcomes[names[0]] = Outcome(None, reason or "")
        if not reason:
            chosen[names[0]] = layer
    return outcomes, chosen


def _converted(dense: Tensor, tokens: Tensor | None, options: Options) -> tuple[Weight, Outcome]:
    error: float | None
    notes = [_SMALL] if dense.numel() < GAINING_WEIGHTS else []
    if tokens is not None and len(tokens) >= FEWEST_TOKENS:
        weight, error, note = calibrated(dense, tokens, options)
        notes = [*filter(None, [note]), *notes]
    else:
        format, group_size, rotate, _ = options
        weight, error = quantize(dense, format, group_size=group_size, rotate=rotate), None
        if tokens is not None:
            notes.append(f"not calibrated, as the examples give it under {FEWEST_TOKENS} tokens")
    group_size = None
    if weight.storage == INT4:
        group_size = PER_CHANNEL if weight.groups == 1 else GROUP
    smoothed = weight.smoothing is not None
    return weight, Outcome(
        weight.format, "; ".join(notes), group_size, weight.rotated, smoothed, error
    )
