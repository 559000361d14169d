"""Gives the kernels maps that they can read, and makes room for their results."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from kernelwright.ops import settings
from kernelwright.ops.propagation import plans
from kernelwright.ops.propagation.kernels import cuda
from kernelwright.ops.propagation.layouts import (
    among_whole_vectors,
    dense_strides,
    has_vectors,
    is_channels_last,
    laid_out,
    new_maps,
    with_channel_vectors,
)
from kernelwright.ops.propagation.plans import Plan, Scan
from kernelwright.ops.propagation.reference import DIRECTIONS, NEIGHBOURS

KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def plan_for(x: Tensor, gates: Tensor, chunk: int, is_backward: bool) -> Plan | None:
    """None leaves the work to the reference."""
    target = settings.target_of(x.device)
    if target.capability < settings.LEAST_CAPABILITY or x.dtype not in KERNEL_TYPES:
        return None
    batch, _, channels, height, width = x.shape
    side, shares_gates = max(height, width), gates.shape[-3] < channels
    chunk = min(chunk, side)
    scan = Scan(batch, channels, height, width, x.dtype, chunk, shares_gates, is_backward)
    may_be_planar = not is_channels_last(x) and width * x.itemsize % cuda.VECTOR_BYTES == 0
    for is_planar in (True, False) if may_be_planar else (False,):
        if plan := plans.plan_of(scan, is_planar, target, plans.TUNING):
            return plan
    warnings.warn(
        f"Kernelwright's line_scan runs in plain PyTorch, which is far slower: a line of {side} "
        f"pixels does not fit into one block on {target.name}",
        stacklevel=1,
    )
    return None


def _readable(plan: Plan, maps: Tensor) -> Tensor:
    if not plan.variant.is_planar:
        return with_channel_vectors(maps)
    return maps if has_vectors(maps, -1) else laid_out(maps, False, maps.dtype)


def _inputs(plan: Plan, x: Tensor, gates: Tensor, *others: Tensor) -> list[Tensor]:
    """If the directions share ``x``, they share its copy too."""
    x = _readable(plan, x if x.stride(1) else x[:, :1])
    x = x if x.shape[1] == DIRECTIONS else x.expand(-1, DIRECTIONS, -1, -1, -1)
    gates = among_whole_vectors(gates) if plan.variant.shares_gates else _readable(plan, gates)
    return [x, gates, *(_readable(plan, each) for each in others)]


def _launch(plan: Plan, tensors: Sequence[Tensor]) -> None:
    device = tensors[0].device
    with settings.current(device):
        cuda.launch(*plan, settings.target_of(device).capability, tensors)


def _summed_directions(parts: Tensor, in_pixels: bool) -> Tensor:
    sums = new_maps(parts, in_pixels, shape=(parts.shape[0], 1, *parts.shape[2:]))
    with settings.current(parts.device):
        cuda.sum_directions(parts, sums, settings.target_of(parts.device).capability)
    return sums


def _like(given: Tensor, channels_last: bool, result: Tensor) -> Tensor:
    """``result`` as the operator promises it, without the channels that filled up a vector."""
    if result.shape != (shape := given.shape):
        result = result[..., : shape[-3], :, :]
    elif (result.stride(), result.dtype) == (dense_strides(shape, channels_last), given.dtype):
        return result
    return laid_out(result, channels_last, given.dtype)


def scan(plan: Plan, x: Tensor, gates: Tensor, scale: Tensor) -> Tensor:
    inputs = _inputs(plan, x, gates, scale)
    h = new_maps(inputs[0], not plan.variant.is_planar)
    _launch(plan, [*inputs, h])
    return _like(scale, is_channels_last(x), h)


def gradients(plan: Plan, x: Tensor, gates: Tensor, *others: Tensor) -> list[Tensor]:
    """``others`` are the scale, h and its gradient. Shared gates' gradient comes in parts."""
    inputs, in_pixels = _inputs(plan, x, gates, *others), not plan.variant.is_planar
    of_x, of_scale = (new_maps(inputs[0], in_pixels) for _ in range(2))
    batch, _, channels, *sides = of_x.shape
    if plan.variant.shares_gates:
        # A block's three values lie side by side, and apart from all other blocks'.
        shape = batch, DIRECTIONS, plan.problem.slabs, *sides, NEIGHBOURS
        of_gates = gates.new_empty(shape, dtype=torch.float32).movedim(-1, 2)
    else:
        of_gates = new_maps(x, in_pixels, shape=(batch, DIRECTIONS, NEIGHBOURS, channels, *sides))
    _launch(plan, [*inputs, of_x, of_gates, of_scale])
    if gates.shape[-3] < x.shape[-3] and of_gates.shape[-3] > 1:
        of_gates = of_gates.sum(-3, keepdim=True)
    if x.shape[1] < DIRECTIONS:
        of_x = _summed_directions(of_x, in_pixels)
    pairs = (x, of_x), (gates, of_gates), (others[0], of_scale)
    channels_last = is_channels_last(x)
    return [_like(given, channels_last, result) for given, result in pairs]
