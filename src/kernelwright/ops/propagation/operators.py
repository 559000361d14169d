"""The scan as an operator, with its gradients. The results are laid out like ``x``.

An ``x`` that the directions share is [B, 1, C, H, W].
"""

from typing import Any

import torch
from torch import Tensor

from kernelwright.ops.propagation import launching, reference
from kernelwright.ops.propagation.layouts import empty_maps, is_channels_last, laid_out


def _widened(maps: Tensor) -> Tensor:
    return maps.to(torch.promote_types(maps.dtype, torch.float32))


@torch.library.custom_op("kernelwright::line_scan", mutates_args=())
def line_scan(x: Tensor, gates: Tensor, scale: Tensor, chunk: int) -> Tensor:
    if not x.numel():
        return empty_maps(scale, is_channels_last(x))
    if plan := launching.plan_for(x, gates, chunk, is_backward=False):
        return launching.scan(plan, x, gates, scale)
    h = reference.line_scan(_widened(x), _widened(gates), _widened(scale), chunk)
    return laid_out(h, is_channels_last(x), x.dtype)


line_scan.register_fake(lambda x, gates, scale, chunk: empty_maps(scale, is_channels_last(x)))


def _empty_gradients(x: Tensor, gates: Tensor, scale: Tensor, *_: object) -> list[Tensor]:
    return [empty_maps(each, is_channels_last(x)) for each in (x, gates, scale)]


@torch.library.custom_op("kernelwright::line_scan_backward", mutates_args=())
def line_scan_backward(
    x: Tensor, gates: Tensor, scale: Tensor, h: Tensor, gradient: Tensor, chunk: int
) -> list[Tensor]:
    if not x.numel():
        return [each.zero_() for each in _empty_gradients(x, gates, scale)]
    if plan := launching.plan_for(x, gates, chunk, is_backward=True):
        return launching.gradients(plan, x, gates, scale, h, gradient)
    given: list[Any] = [*map(_widened, (x, gates, scale, h, gradient)), chunk]
    return [laid_out(each, is_channels_last(x), x.dtype) for each in reference.gradients(*given)]


line_scan_backward.register_fake(_empty_gradients)


def _note(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.chunk = inputs
    ctx.save_for_backward(*tensors, output)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *line_scan_backward(*ctx.saved_tensors, gradient, ctx.chunk), None


line_scan.register_autograd(_backward, setup_context=_note)
