"""Launchers as operators, and weights that are folded once.

This file needs only torch and its neighbours: every export includes it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.runtime.tracing import describe_tensor


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    actual = tensor.stride()
    if actual == strides or all(
        a == b or size == 1 for size, a, b in zip(tensor.shape, actual, strides, strict=True)
    ):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if step else 1) for step in strides)  # a broadcast cannot be written
    copy[once] = tensor[once]
    return copy


def packed_with(pack: Callable[..., Any], weight: torch.Tensor, strides: Sequence[int]) -> Any:
    with torch.cuda.device(weight.device if weight.is_cuda else -1):
        return pack(with_strides(weight, strides))


class FusedOperator:
    """A launcher, with the (shape, strides, dtype) of what it takes and returns.

    Kernels have all three built in, so they are checked here rather than trusted. The inputs at
    ``varying`` and all outputs may be shorter along their first dimension, by one common factor.
    """

    def __init__(
        self,
        launcher: Callable[..., Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        varying: Sequence[int] = (),
    ) -> None:
        self.launcher, self.inputs, self.outputs, self.varying = launcher, inputs, outputs, varying

    def _shortened(self, shape: Sequence[int], tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
        first = self.varying[0]
        rows, most = tensors[first].shape[0], self.inputs[first][0][0]
        common = math.gcd(shape[0], most)  # cancelled first, so that a symbolic size stays simple
        return (rows * (shape[0] // common) // (most // common), *shape[1:])

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given, device = [], tensors[0].device
        for index, (tensor, spec) in enumerate(zip(tensors, self.inputs, strict=True)):
            shape, strides, dtype = spec
            if index in self.varying and tensor.shape[0] <= shape[0]:
                shape = self._shortened(shape, tensors)
            if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
                wrong = f"{describe_tensor(tensor)} on {tensor.device}"
                raise RuntimeError(f"a kernel for {dtype}{list(shape)} on {device} got {wrong}")
            given.append(with_strides(tensor, strides))
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(*given)
        results = zip(self.launcher(*given), self.outputs, strict=True)
        return [with_strides(result, strides) for result, (_, strides, _) in results]

    def registered(self) -> Any:
        """As a custom operator, so that Inductor can compile the code around it."""
        names = (f"{self.launcher.__name__}_{number}" for number in itertools.count())
        name = next(name for name in names if not hasattr(torch.ops.kernelwright, name))
        parameters = ", ".join(f"Tensor input{index}" for index in range(len(self.inputs)))
        schema = f"({parameters}) -> Tensor[]"
        torch.library.define(f"kernelwright::{name}", schema, tags=[torch.Tag.needs_exact_strides])
        torch.library.impl(f"kernelwright::{name}", "default", lambda *tensors: self(*tensors))

        def shapes_only(*tensors: torch.Tensor) -> list[torch.Tensor]:
            return [
                tensors[0].new_empty_strided(
                    self._shortened(shape, tensors) if self.varying else shape, strides, dtype=dtype
                )
                for shape, strides, dtype in self.outputs
            ]

        torch.library.register_fake(f"kernelwright::{name}", shapes_only)
        return getattr(torch.ops.kernelwright, name).default


class Frozen:
    """A graph in two parts. ``fold`` makes constants from the inputs at ``weights``, and
    ``function`` takes them after the graph's inputs."""

    def __init__(
        self, fold: Callable[..., Any], function: Callable[..., Any], weights: Sequence[int]
    ) -> None:
        self.fold, self.function, self.weights = fold, function, weights
        self._folded: tuple[Any, Any, Any] = None, None, None

    def constants(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Made again if PyTorch knows of a change. It knows of none through ``.data``."""
        weights = [inputs[index] for index in self.weights]
        state = [(w.data_ptr(), w.is_inference() or w._version) for w in weights]
        known, _, constants = self._folded
        if state != known:
            constants = self.fold(*inputs)
            if inputs[0].is_cuda and not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize(inputs[0].device)  # any stream may read them from now on
            # Holding the storage keeps other weights from taking the same addresses.
            self._folded = state, [w.untyped_storage() for w in weights], constants
        return constants
