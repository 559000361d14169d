"""Random inputs. SOL-ExecBench lets an input's name say what values it may hold."""

import math
import re
from collections.abc import Callable, Sequence

import torch

from kernelwright.judge.formats.definition import FLOATS, Operand

Shape = Sequence[int]


def _causal_mask(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.full(shape, torch.finfo(dtype).min, dtype=dtype).triu(1)


def _uniform(low: float, high: float) -> Callable[[Shape, torch.dtype], torch.Tensor]:
    return lambda shape, _: torch.empty(shape).uniform_(low, high)


# The result is cast to the dtype afterwards.
_DRAWS: dict[str, Callable[[Shape, torch.dtype], torch.Tensor]] = {
    "normal": lambda shape, dtype: torch.randn(
        shape, dtype=dtype if dtype.itemsize > 1 else torch.float16
    ),
    "weights": lambda shape, dtype: torch.randn(shape, dtype=dtype) / math.sqrt(shape[-1] or 1),
    "gains": _uniform(0.5, 1.5),  # all ones would hide a kernel that drops them
    "integers": lambda shape, dtype: torch.randint(
        max(torch.iinfo(dtype).min, -1024), min(torch.iinfo(dtype).max + 1, 1024), tuple(shape)
    ),
    "flags": lambda shape, _: torch.rand(shape) < 0.5,
    "causal mask": _causal_mask,
    "cosines": lambda shape, _: torch.randn(shape).cos(),
    "sines": lambda shape, _: torch.randn(shape).sin(),
    "positive": lambda shape, _: torch.randn(shape).abs() + 0.1,
    "probabilities": lambda shape, _: torch.randn(shape).softmax(-1),
    "decay rates": _uniform(-1, -0.001),
    "log decays": _uniform(-5, -1),
    "log gates": _uniform(-5, 0),
    "summed decays": lambda shape, _: (torch.rand(shape) * -0.1).cumsum(-1),
}
# Any signs and scales are fair for these.
UNRESTRICTED = ("normal", "weights", "gains", "integers", "flags")
_BY_NAME = {
    r"(.*_)?(layer)?norm\d*_weight|.*norm\d+_weight": "gains",
    r"(x|text|aspect_ratio|drop|attention)_mask": "flags",
    r"cos(_cached)?|rope_cos": "cosines",
    r"sin(_cached)?|rope_sin": "sines",
    r"(.*_)?(r?std|var|variance)\d*": "positive",
    r"A": "decay rates",
    r"A_log": "log decays",
    r"g": "log gates",
    r"A_cumsum": "summed decays",
    r"(attn|attention|routing)_weights": "probabilities",
}


def distribution(name: str, operand: Operand, shape: Shape, reads_names: bool) -> str:
    if operand.dtype not in FLOATS:
        return "flags" if operand.dtype == "bool" else "integers"
    if not reads_names or operand.axes is None or operand.dtype.startswith("float8"):
        return "normal"
    words = operand.description.lower()
    is_causal = "causal" in words and "attention mask" in words
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    if is_square and (is_causal or name in ("attention_mask", "causal_mask")):
        return "causal mask"
    if name.endswith("_mask") and re.search(r"binary|0 or 1|\{0, 1\}|\.0 for (valid|mask)", words):
        return "flags"
    for pattern, kind in _BY_NAME.items():
        if re.fullmatch(pattern, name):
            return kind
    if "softmax" in words and "output" in words:
        return "probabilities"
    is_weight = re.fullmatch(r"(weight|.*_(weights?|projs?|weight_matrix))\d*", name)
    return "weights" if is_weight and len(shape) > 1 else "normal"


def draw(kind: str, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """On the default device."""
    return _DRAWS[kind](shape, dtype).to(dtype)
