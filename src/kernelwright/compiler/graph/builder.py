"""Builds IR values from the nodes of an ATen graph."""

import math
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph import views
from kernelwright.compiler.graph.ir import (
    SPARE_AXES,
    UNIFORM,
    Map,
    Operand,
    Reduce,
    ReduceKind,
    Span,
    Value,
)
from kernelwright.compiler.graph.views import Dims, View

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
Arguments = SimpleNamespace  # a node's arguments by their schema names, defaults included
Input = Value | float | int | bool


def operation(node: Node) -> str:
    """The ATen name without its overload, or "" for anything else."""
    if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
        return str(node.target.overloadpacket.__name__)
    return ""


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def arguments(node: Node) -> Arguments:
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    named = {a.name: a.default_value for a in schema} | dict(node.kwargs)
    named |= {a.name: given for a, given in zip(schema, node.args, strict=False)}
    named["input"] = named.pop("self", named.get("input"))
    return SimpleNamespace(**named)


def tensor_of(node: Node) -> torch.Tensor:
    """The node's fake tensor, if it is one that kernels can read and write."""
    tensor = node.meta.get("val")
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise Unsupported("a value that is not a strided tensor")
    if not all(isinstance(size, int) and size > 0 for size in tensor.shape):
        raise Unsupported("an empty tensor, or one whose size depends on data")
    if tensor.dtype not in (*FLOATS, torch.bool):
        raise Unsupported(f"a tensor of {tensor.dtype}")
    return tensor


def literal(number: float) -> str:
    return repr(float(number)) if math.isfinite(number) else f'float("{number}")'


def apply(name: str, expression: str, *terms: Input, boolean: bool = False) -> Value:
    """A pointwise value. Numbers among the terms are written into the expression."""
    args = tuple(dict.fromkeys(term for term in terms if isinstance(term, Value)))
    slots = [f"{{{args.index(t)}}}" if isinstance(t, Value) else literal(t) for t in terms]
    spaces = {arg.space for arg in args} - {None}
    if len(spaces) > 1:
        raise Unsupported("an operation across an overlapping pool")
    spans = tuple(
        min(set(options) - {UNIFORM}, default=UNIFORM)
        for options in zip(*(arg.spans for arg in args), strict=True)
    )
    space = spaces.pop() if spaces else None
    return Map(name, spans, args, space, expression.format(*slots), boolean)


def reduce_to(kind: ReduceKind, source: Value, spans: dict[int, Span]) -> Reduce:
    """Reduce to coarser spans. Elements past the last whole window are dropped."""
    limits = {axis: span.extent for axis, span in spans.items()}
    length = math.prod(span.grain // source.spans[axis].grain for axis, span in spans.items())
    result = [spans.get(axis, span) for axis, span in enumerate(source.spans)]
    result = [span if span.count > 1 else UNIFORM for span in result]
    name = {"sum": "total", "max": "peak", "min": "least"}[kind]
    return Reduce(name, tuple(result), (source,), source.space, kind, limits, length)


def reduce_over(kind: ReduceKind, view: View, dims: Iterable[int]) -> Reduce:
    """Reduce along dimensions of the tensor."""
    pieces = {piece for dim in dims for piece in view.dims[dim]}
    spans = {}
    for axis in sorted({piece.axis for piece in pieces}):
        whole = views.chain(view.dims, axis)
        reduced = [piece for piece in whole if piece in pieces]
        if reduced != whole[: len(reduced)]:
            raise Unsupported("a reduction over strided groups")
        grain = whole[0].grain * views.size_of(reduced)
        spans[axis] = Span(grain, views.size_of(whole[len(reduced) :]))
    return reduce_to(kind, view.value, spans)


def centred(kind: ReduceKind, first: Reduce) -> Reduce:
    """The second pass over the elements of ``first``, relative to its result."""
    args = (first.args[0], first)
    return Reduce(kind, first.spans, args, first.space, kind, first.limits, first.length)


class Builder:
    """Knows the view of every node in a growing region, and reads the others as operands."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.rank = rank
        self.device = device
        self.views: dict[Node, View] = {}

    def view(self, node: Any) -> View:
        if node not in self.views:
            raise Unsupported("the anchor's result used as a parameter")
        return self.views[node]

    def broadcast(self, inside: Sequence[View], shape: Sequence[int]) -> Dims:
        """The dimensions of a pointwise result.

        Those that only an operand has go back onto the axes that they were reduced from, as in
        ``x * (weight / x.sum(1, True))``, so that the result can meet ``x`` again.
        """
        dims = views.broadcast(inside, len(shape))
        if list(map(views.size_of, dims)) == list(shape):
            return dims
        for earlier in reversed(self.views.values()):
            same_space = earlier.value.space == inside[0].value.space
            if same_space and (found := views.restored(dims, shape, earlier.dims)):
                return found
        taken = {p.axis for view in self.views.values() for dim in view.dims for p in dim}
        return views.extended(dims, shape, range(self.rank - len(SPARE_AXES), self.rank), taken)

    def term(self, source: Any, dims: Dims) -> Input:
        """Anything that broadcasts against ``dims``: a number, a region value or an input."""
        if isinstance(source, (bool, int, float)):
            return source
        if not isinstance(source, Node):
            raise Unsupported(f"an argument of {type(source).__name__}")
        if source in self.views:
            return self.views[source].value
        if "scalar" in source.meta:
            return self.term(source.meta["scalar"], dims)
        return self.operand(source, dims)

    def operand(self, node: Node, dims: Dims, trailing: int = 0) -> Value:
        """An input, aligned with ``dims`` so that ``trailing`` dimensions follow its last."""
        if node in self.views:
            raise Unsupported("the anchor's result used as a parameter")
        return self.read(node, dims[: len(dims) - trailing], dims)

    def read(self, node: Node, dims: Dims, frame: Dims) -> Operand:
        """An input that broadcasts against ``dims``, which are a part of ``frame``."""
        tensor = tensor_of(node)
        if tensor.device != self.device:
            raise Unsupported("an operand on another device")
        terms = views.terms_of(dims, tensor.shape, tensor.stride(), frame)
        spans = []
        for axis, span in enumerate(views.spans_of(frame, self.rank)):
            grain = min((term.grain for term in terms if term.axis == axis), default=0)
            spans.append(Span(grain, span.extent // grain) if grain else UNIFORM)
        return Operand(node.name, tuple(spans), (), None, node.name, terms)
