"""The model as a lossy format changes it, which is what its plan is proven against."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kernelwright.compiler.patterns.packed import signature
from kernelwright.ops.planned import specified_linear


def _linear_arguments(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias


class Quantizing(TorchFunctionMode):
    """Runs the linear layers of these signatures by the format's reference."""

    def __init__(self, format: str, layers: Collection[str]) -> None:
        super().__init__()
        self.format, self.layers = format, layers

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear:
            x, weight, bias = _linear_arguments(*args, **kwargs or {})
            if signature(x.shape, len(weight), bias is not None) in self.layers:
                return specified_linear(x, weight, bias, self.format)
        return function(*args, **kwargs or {})


def relative_change(changed: list[torch.Tensor], own: list[torch.Tensor]) -> float:
    """The largest among the outputs: the RMS of the difference over that of the values."""
    shares = [0.0]
    for a, b in zip(changed, own, strict=True):
        if b.is_floating_point() and a.shape == b.shape:
            values = b.double().where(b.isfinite(), 0.0)
            gaps = (a.double() - values).where(b.isfinite(), 0.0)
            shares.append(float(gaps.norm() / values.norm().clamp(min=1e-300)))
    return max(shares)
