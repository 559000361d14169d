"""Inputs whose batch or sequence size is only known at run time.

This file needs only torch and its neighbours: every export includes it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
import torch.utils._pytree

from kernelwright.runtime.tracing import tensors_in, traced_value


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """Its dimensions longer than 1, from the slowest to the fastest. None unless it is dense."""
    dims = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    is_dense = tensor.layout == torch.strided and tensor.permute(dims).is_contiguous()
    return [dim for dim in dims if tensor.shape[dim] > 1] if is_dense else None


class Sizes:
    """``forms`` holds each input's dtype, shape and memory order. A shape may hold names, whose
    lowest and highest values are in ``ranges``."""

    def __init__(self, forms: Sequence[Any], ranges: Mapping[str, Sequence[int]]) -> None:
        self.forms, self.ranges = forms, ranges

    def __str__(self) -> str:
        shapes = (f"{dtype}[{', '.join(map(str, shape))}]" for dtype, shape, _ in self.forms)
        ranges = (f"{name} from {low} to {high}" for name, (low, high) in self.ranges.items())
        return f"{'; '.join(shapes)} with {' and '.join(ranges)}"

    def _fits(self, tensor: torch.Tensor, shape: Sequence[Any], known: dict[str, int]) -> bool:
        found = dict(known)
        for wanted, size in zip(shape, tensor.shape, strict=True):
            low, high = self.ranges.get(wanted, (wanted, wanted))
            if not low <= size <= high or found.setdefault(wanted, size) != size:
                return False
        known.update(found)
        return True

    def dims(self, tensors: Sequence[torch.Tensor]) -> list[list[int]] | None:
        """For each tensor, the dimensions that vary. None if they are not the planned inputs."""
        left, known, varying = list(self.forms), dict[str, int](), []
        for tensor in tensors:
            kind = str(tensor.dtype).removeprefix("torch."), tensor.dim(), memory_order(tensor)
            alike = (form for form in left if (form[0], len(form[1]), form[2]) == kind)
            if not (form := next((f for f in alike if self._fits(tensor, f[1], known)), None)):
                return None
            left.remove(form)
            varying.append([dim for dim, size in enumerate(form[1]) if size in self.ranges])
        return None if left else varying

    def marked(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Tells Dynamo what varies. The marks go on aliases, since the tensors are the user's,
        unless one is within a container: ``forward`` may change that, and must not get a copy."""
        tensors, aliases = tensors_in(args, kwargs), dict[int, torch.Tensor]()
        outermost = sum(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))
        for tensor, dims in zip(tensors, self.dims(tensors) or (), strict=True):
            if dims and outermost == len(tensors):
                alias = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
                tensor = aliases.setdefault(id(tensor), alias)
            if dims:
                torch._dynamo.maybe_mark_dynamic(tensor, dims)
        keywords = {name: aliases.get(id(value), value) for name, value in kwargs.items()}
        return tuple(aliases.get(id(value), value) for value in args), keywords


def pass_on_marks(function: Callable[..., Any], graph: torch.fx.Graph) -> Callable[..., Any]:
    """After a graph break, Dynamo must learn anew which sizes vary."""
    results = torch.utils._pytree.tree_leaves(graph.output_node().args)
    shapes = [getattr(traced_value(node), "shape", ()) for node in results]
    varying = [[d for d, n in enumerate(shape) if isinstance(n, torch.SymInt)] for shape in shapes]

    def run(*inputs: Any) -> Any:
        outputs = function(*inputs)
        for output, dims in zip(outputs, varying, strict=True):
            if dims:
                torch._dynamo.maybe_mark_dynamic(output, dims)
        return outputs

    return run
