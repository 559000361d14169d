"""Computes operands inside a region, where they would otherwise cost a kernel and a tensor each.

A tail is lowered forwards from the anchor. These chains are lowered backwards from their user, who
says which axes each of their dimensions lies along.
"""

import operator
from collections.abc import Collection, Sequence

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph import views
from kernelwright.compiler.graph.builder import (
    Builder,
    Input,
    apply,
    arguments,
    operation,
    tensor_of,
)
from kernelwright.compiler.graph.ir import Value
from kernelwright.compiler.graph.lowering import ALIASES, PERMUTES, RESHAPES, permutation
from kernelwright.compiler.graph.pointwise import pointwise_value, template
from kernelwright.compiler.graph.views import Dims

MOVES = (*RESHAPES, *PERMUTES, *ALIASES, "clone")  # they compute nothing
_EVAL_BATCH_NORM = "_native_batch_norm_legit_no_training"


def can_inline(node: Node, device: torch.device) -> bool:
    if node.op != "call_function" or "scalar" in node.meta:
        return False
    if node.target is operator.getitem:
        [source] = node.all_input_nodes
        return operation(source) == _EVAL_BATCH_NORM and can_inline(source, device)
    name, sources = operation(node), [a for a in node.all_input_nodes if "scalar" not in a.meta]
    try:
        if not sources or any(tensor_of(source).device != device for source in sources):
            return False
        if name == _EVAL_BATCH_NORM:
            return [user.args[1:] for user in node.users] == [(0,)]
        if not name or tensor_of(node).device != device:
            return False
        return not hasattr(arguments(node), "dtype") if name in MOVES else bool(template(node))
    except Unsupported:
        return False


def _aligned(dims: Dims, shape: Sequence[int]) -> Dims:
    """The dimensions of a tensor that broadcasts against ``dims``."""
    last = (((),) * len(shape) + dims)[len(dims) :]
    return tuple(dim if size > 1 else () for dim, size in zip(last, shape, strict=True))


class InliningBuilder(Builder):
    def __init__(self, rank: int, device: torch.device, inlined: Collection[Node]) -> None:
        super().__init__(rank, device)
        self.inlined = inlined
        self._pulled: dict[tuple[Node, Dims, Dims], Value] = {}

    def operand(self, node: Node, dims: Dims, trailing: int = 0) -> Value:
        if node in self.views or node not in self.inlined:
            return super().operand(node, dims, trailing)
        return self._pull(node, _aligned(dims[: len(dims) - trailing], tensor_of(node).shape), dims)

    def _pull(self, node: Node, own: Dims, frame: Dims) -> Value:
        """``own`` are the node's dimensions, and ``frame`` those of the value that it meets."""
        if (node, own, frame) not in self._pulled:
            inlined = node in self.inlined
            value = self._compute(node, own, frame) if inlined else self.read(node, own, frame)
            self._pulled[node, own, frame] = value
        return self._pulled[node, own, frame]

    def _compute(self, node: Node, own: Dims, frame: Dims) -> Value:
        name, source = operation(node), node.all_input_nodes[0]
        if node.target is operator.getitem:
            return self._batch_norm(source, own, frame)
        if name in PERMUTES:
            order = permutation(arguments(node), len(own))
            return self._pull(source, tuple(own[order.index(d)] for d in range(len(own))), frame)
        if name in MOVES:
            return self._pull(source, views.reshaped(own, tensor_of(source).shape), frame)

        def term(given: object) -> Input:
            if not isinstance(given, Node) or "scalar" in given.meta:
                return self.term(given, frame)
            return self._pull(given, _aligned(own, tensor_of(given).shape), frame)

        return pointwise_value(node, term)

    def _batch_norm(self, node: Node, own: Dims, frame: Dims) -> Value:
        given = arguments(node)

        def per_channel(source: Node) -> Value:
            return self._pull(source, own[1:2], frame)

        scale = apply("scale", "tl.rsqrt({0} + {1})", per_channel(given.running_var), given.eps)
        if given.weight:
            scale = apply("scale", "{0} * {1}", scale, per_channel(given.weight))
        x, mean = self._pull(given.input, own, frame), per_channel(given.running_mean)
        value = apply("normed", "({0} - {1}) * {2}", x, mean, scale)
        return apply("normed", "{0} + {1}", value, per_channel(given.bias)) if given.bias else value
