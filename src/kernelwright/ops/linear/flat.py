"""A frozen weight as one vector, whose size follows from its shape, as a plan needs it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.rounding import rounded_up
from kernelwright.ops.linear.bands import UNIT
from kernelwright.ops.linear.formats import FORMATS, GROUP, INT4, SPARSE
from kernelwright.ops.linear.functional import PackedWeight, multiplied, quantize_input
from kernelwright.ops.linear.packed import (
    BITMAP,
    GROUP_SCALE_BYTES,
    Inputs,
    Matrix,
    Outline,
    packed,
    quantized_outline,
)
from kernelwright.ops.linear.weights import quantize

# A plan must be right for any weight, so a bitmap gets room for one without zeros.
_FULLEST_BITMAP_BYTES = 4096 + 256 + UNIT


def outline_of(format: str, rows: int, columns: int, dtype: torch.dtype) -> Outline:
    storage = FORMATS[format].storage
    if storage == SPARSE:
        return Outline(BITMAP, rows, columns, _FULLEST_BITMAP_BYTES, dtype, False)
    return quantized_outline(storage, rows, columns, storage == INT4 and columns > GROUP)


def _parts(outline: Outline) -> dict[str, tuple[int, torch.dtype]]:
    """Each tensor's bytes and type. The records come last."""
    records = outline.bands * outline.steps
    if outline.layout == BITMAP:
        first = {"offsets": (4 * (records + 1), torch.int32)}
    elif outline.is_grouped:
        first = {"group_scales": (GROUP_SCALE_BYTES * records, torch.int16)}
    else:
        first = {"row_scales": (4 * outline.rows, torch.int32)}
    own = outline.record_bytes - GROUP_SCALE_BYTES * outline.is_grouped
    return first | {"records": (records * own, torch.uint8)}


def flat_bytes(outline: Outline) -> int:
    return sum(rounded_up(size, 128) for size, _ in _parts(outline).values())


def pack_flat(weight: Tensor, format: str) -> Tensor:
    matrix, _ = packed(quantize(weight, format), BITMAP)
    pieces = []
    for name, (size, _) in _parts(outline_of(format, *weight.shape, weight.dtype)).items():  # type: ignore[call-arg]
        piece = getattr(matrix, name).flatten().view(torch.uint8)
        pieces.append(F.pad(piece, (0, rounded_up(size, 128) - len(piece))))
    return torch.cat(pieces)


def flat_linear(
    x: Tensor, flat: Tensor, bias: Tensor | None, format: str, rows: int, choice: str
) -> Tensor:
    outline = outline_of(format, rows, x.shape[-1], x.dtype)
    tensors, start = dict[str, Any](), 0
    for name, (size, dtype) in _parts(outline).items():
        tensors[name] = flat[start : start + size].view(dtype)
        start += rounded_up(size, 128)
    if outline.is_grouped:
        tensors["group_scales"] = tensors["group_scales"].view(outline.steps, -1)
    inputs = Inputs(format, outline.is_grouped, outline.layout == INT4, None, None)
    weight = PackedWeight(Matrix(**vars(outline) | tensors), inputs)
    return multiplied(quantize_input(x, weight), weight, bias, choice)
