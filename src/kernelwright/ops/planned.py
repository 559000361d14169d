"""What plans call. Saved ones name these functions and their choices' knobs, so both stay."""

import torch
from torch import Tensor

from kernelwright.ops.attention import dense
from kernelwright.ops.attention.problems import Dense
from kernelwright.ops.linear import reference
from kernelwright.ops.linear.flat import flat_linear, pack_flat
from kernelwright.ops.linear.weights import quantize
from kernelwright.ops.settings import choice_named

__all__ = ["attention", "flat_linear", "pack_flat", "specified_linear"]


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, choice: str
) -> Tensor:
    problem = Dense.of(q, k, v, mask, scale=scale)
    return dense.launch(problem, choice_named(choice), q, k, v, mask, scale)


@torch.library.custom_op("kernelwright::specified_linear", mutates_args=())
def specified_linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: str) -> Tensor:
    """What a format makes of a dense layer. As an operator, it rounds alike in a float64 run."""
    within = torch.promote_types(x.dtype, torch.float32)
    return reference.linear(x, quantize(weight.float(), format), bias, within).to(x.dtype)
