"""Launchers as operators, and weights that are folded once.

This file needs only torch and its neighbours: every export includes it.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.runtime.strides import with_strides
from kernelwright.runtime.tracing import describe_tensor


def packed_with(pack: Callable[..., Any], weight: torch.Tensor, strides: Sequence[int]) -> Any:
    with torch.cuda.device(weight.device if weight.is_cuda else -1):
        return pack(with_strides(weight, strides))


def _describe_operators_briefly() -> None:
    """Inductor prints an unknown operator's arguments, each with all that it was computed from.

    Behind a residual network of ours, that text would double in length with each block.
    """
    from torch._inductor.ir import FallbackKernel

    in_full = FallbackKernel.__str__
    if in_full.__name__ == "described_briefly":  # each plan has a copy of this file
        return

    def described_briefly(kernel: Any) -> str:
        is_ours = getattr(kernel.op_overload, "namespace", None) == "kernelwright"
        return str(kernel.op_overload) if is_ours else in_full(kernel)

    FallbackKernel.__str__ = FallbackKernel.__repr__ = described_briefly  # type: ignore[method-assign, assignment]


class FusedOperator:
    """A launcher, with the (shape, strides, dtype) of what it takes and returns.

    Kernels have all three built in, so they are checked here rather than trusted. The inputs at
    ``varying`` and all outputs may be shorter along their first dimension, by one common factor.
    ``into`` names an output, with its dimension and start in a concatenation. That is passed last,
    and the output is written there and not returned.
    """

    def __init__(
        self,
        launcher: Callable[..., Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        varying: Sequence[int] = (),
        into: Sequence[int] | None = None,
    ) -> None:
        self.into = into
        self.returned = [at for at in range(len(outputs)) if not into or at != into[0]]
        self.launcher, self.inputs, self.outputs, self.varying = launcher, inputs, outputs, varying

    def _shortened(self, shape: Sequence[int], tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
        first = self.varying[0]
        rows, most = tensors[first].shape[0], self.inputs[first][0][0]
        common = math.gcd(shape[0], most)  # cancelled first, so that a symbolic size stays simple
        return (rows * (shape[0] // common) // (most // common), *shape[1:])

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given, device = [], tensors[0].device
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(*tensors)
        keywords = {"out": self._slice(tensors[-1], *self.into)} if self.into else {}
        tensors = tensors[:-1] if self.into else tensors
        for index, (tensor, spec) in enumerate(zip(tensors, self.inputs, strict=True)):
            shape, strides, dtype = spec
            if index in self.varying and tensor.shape[0] <= shape[0]:
                shape = self._shortened(shape, tensors)
            if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
                wrong = f"{describe_tensor(tensor)} on {tensor.device}"
                raise RuntimeError(f"a kernel for {dtype}{list(shape)} on {device} got {wrong}")
            given.append(with_strides(tensor, strides))
        results = self.launcher(*given, **keywords)
        return [with_strides(results[at], self.outputs[at][1]) for at in self.returned]

    def _slice(self, whole: torch.Tensor, output: int, dim: int, start: int) -> torch.Tensor:
        shape, strides, dtype = self.outputs[output]
        part = whole.narrow(dim, start, shape[dim])
        if part.shape != shape or part.dtype != dtype or with_strides(part, strides) is not part:
            raise RuntimeError(f"a kernel cannot write {list(shape)} into {describe_tensor(whole)}")
        return part

    def registered(self) -> Any:
        """As a custom operator, so that Inductor can compile the code around it."""
        _describe_operators_briefly()
        stem = self.launcher.__name__ + "_into" * bool(self.into)  # Inductor caches by this name
        names = (f"{stem}_{number}" for number in itertools.count())
        name = next(name for name in names if not hasattr(torch.ops.kernelwright, name))
        parameters = ", ".join(f"Tensor input{index}" for index in range(len(self.inputs)))
        returned = "Tensor[]"
        if self.into:  # Inductor takes no list from an operator that writes to an input
            parameters += ", Tensor(a!) whole"
            returned = f"({', '.join(['Tensor'] * len(self.returned))})"
        schema = f"({parameters}) -> {returned}"

        def as_declared(results: list[torch.Tensor]) -> Any:
            if not self.into:
                return results
            return tuple(results) if len(results) > 1 else results[0] if results else None

        def shapes_only(*tensors: torch.Tensor) -> Any:
            results = []
            for shape, strides, dtype in (self.outputs[at] for at in self.returned):
                sizes = self._shortened(shape, tensors) if self.varying else shape
                results.append(tensors[0].new_empty_strided(sizes, strides, dtype=dtype))
            return as_declared(results)

        def run(*tensors: torch.Tensor) -> Any:
            # Inductor's first call comes without this dispatch key. If the second had it, a
            # compiled launcher would be traced again, and spoil the CUDA graph being recorded.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return as_declared(self(*tensors))

        path = f"kernelwright::{name}"
        torch.library.define(path, schema, tags=[torch.Tag.needs_exact_strides])
        torch.library.impl(path, "default", run)
        torch.library.register_fake(path, shapes_only)
        return getattr(torch.ops.kernelwright, name).default


class Frozen:
    """A graph in two parts. ``fold`` makes constants from the inputs at ``weights``, and
    ``function`` takes them after the graph's inputs."""

    def __init__(
        self, fold: Callable[..., Any], function: Callable[..., Any], weights: Sequence[int]
    ) -> None:
        self.fold, self.function, self.weights = fold, function, weights
        # By the weights' ids, since repeated blocks and copies of a model share one graph.
        self._folded: dict[tuple[int, ...], tuple[Any, Any, Any]] = {}

    def constants(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Made again if a weight's address or its version counter has changed."""
        weights = [inputs[index] for index in self.weights]
        key = tuple(map(id, weights))
        state = [(w.data_ptr(), w.is_inference() or w._version) for w in weights]
        known, _, constants = self._folded.get(key, (None, None, None))
        if state != known:
            # The same whichever call comes first, since calls in any mode will read them.
            with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
                constants = self.fold(*(tensor.detach() for tensor in inputs))
            if weights[0].is_cuda and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(weights[0].device).synchronize()  # for other streams
            for weight in weights if known is None else ():
                weakref.finalize(weight, self._folded.pop, key, None)
            # Holding the storage keeps other values from taking the same addresses.
            self._folded[key] = state, [w.untyped_storage() for w in weights], constants
        return constants
