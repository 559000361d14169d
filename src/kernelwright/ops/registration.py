"""Makes a function an operator for inference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelwright.base.errors import KernelwrightError


@torch.library.custom_op("kernelwright::no_backward", mutates_args=())
def _refuse_backward(gradient: Tensor) -> Tensor:
    """An operator, since torch.compile traces a backward pass even if nobody runs it."""
    raise KernelwrightError(
        "Kernelwright's library is for inference and has no backward pass; "
        "train with PyTorch's own linear layers and attention"
    )


_refuse_backward.register_fake(lambda gradient: gradient.new_empty(()))


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    wanted = (x if isinstance(x, Tensor) and x.requires_grad else None for x in inputs)
    ctx.wanted = [None if x is None else (x.shape, x.dtype) for x in wanted]


def _backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    refusal = _refuse_backward(gradients[-1])
    return tuple(each and refusal.to(each[1]).expand(each[0]) for each in ctx.wanted)


def registered(name: str, run: Callable[..., Any], trace: Callable[..., Any]) -> Any:
    """``trace`` gives empty results of the right shapes."""
    operator = torch.library.custom_op(f"kernelwright::{name}", run, mutates_args=())
    operator.register_fake(trace)
    operator.register_autograd(_backward, setup_context=_note_inputs)
    return operator
