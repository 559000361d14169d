"""The scan as users call it."""

import torch
from torch import Tensor

from kernelwright.apps.arrays import check_count
from kernelwright.base.errors import BadInput
from kernelwright.ops.propagation import operators
from kernelwright.ops.propagation.reference import DIRECTIONS, NEIGHBOURS

TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
UNCHUNKED = 2**31 - 1  # longer than any side


def _check(x: Tensor, gates: Tensor, scale: Tensor) -> None:
    for name, tensor in (("x", x), ("gates", gates), ("scale", scale)):
        if not isinstance(tensor, Tensor):
            raise BadInput(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in TYPES:
            raise BadInput(f"{name} is {tensor.dtype}; use float32, bfloat16, float16 or float64")
        if tensor.device != x.device:
            raise BadInput(f"{name} is on {tensor.device}, but x is on {x.device}")
    if x.dim() != 4 and not (x.dim() == 5 and x.shape[1] == DIRECTIONS):
        raise BadInput(f"x must be [B, C, H, W] or [B, 4, C, H, W], not {list(x.shape)}")
    maps = [x.shape[0], DIRECTIONS, *x.shape[-3:]]
    if list(scale.shape) != maps:
        raise BadInput(f"scale must be [B, 4, C, H, W] = {maps}, not {list(scale.shape)}")
    own, shared = ([*maps[:2], NEIGHBOURS, count, *maps[3:]] for count in (maps[2], 1))
    if list(gates.shape) != own and list(gates.shape) != shared:
        raise BadInput(
            f"gates must be [B, 4, 3, C or 1, H, W] = {own} or {shared}, not {list(gates.shape)}"
        )


def line_scan(x: Tensor, gates: Tensor, scale: Tensor, *, chunk: int | None = None) -> Tensor:
    """Scans maps rightwards, downwards, leftwards and upwards, and returns h as [B, 4, C, H, W].

    A pixel's h is ``scale * x`` plus a weighted mean of its three neighbours' in the line before.
    The weights are the sigmoids of ``gates``, [B, 4, 3, C or 1, H, W], over their sum. ``x`` is
    [B, C, H, W], or like ``scale`` [B, 4, C, H, W]. Each direction starts afresh after every
    ``chunk`` lines.
    """
    _check(x, gates, scale)
    if chunk is not None:
        check_count("chunk", chunk)
    dtype = torch.promote_types(torch.promote_types(x.dtype, gates.dtype), scale.dtype)
    x, gates, scale = (
        each if each.dtype == dtype else each.to(dtype) for each in (x, gates, scale)
    )
    length = UNCHUNKED if chunk is None else min(chunk, UNCHUNKED)
    return operators.line_scan(x if x.dim() == 5 else x.unsqueeze(1), gates, scale, length)
