"""Adds nodes to a graph, for the rewrites."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from kernelwright.compiler.graph.builder import tensor_of
from kernelwright.compiler.graph.capture import add_node

aten = torch.ops.aten


class NewNodes:
    """Called as an operator would be. Nodes go to the graph's insertion point."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.made: list[Node] = []

    def __call__(self, function: Any, *args: Any, **keywords: Any) -> Node:
        self.made.append(add_node(self.graph, function, *args, **keywords))
        return self.made[-1]

    def like(self, node: Node, sources: dict[Node, Node]) -> Node:
        """The node's operation, with some of its sources replaced."""
        given = (node.args, node.kwargs)
        args, keywords = torch.fx.node.map_arg(given, lambda old: sources.get(old, old))
        return self(node.target, *args, **keywords)

    def with_weights(self, layer: Node, weight: Node, bias: Node | None) -> Node:
        """A linear layer or a convolution, with these in place of its own."""
        rest = {k: v for k, v in layer.kwargs.items() if k not in ("weight", "bias")}
        return self(layer.target, layer.args[0], weight, bias, *layer.args[3:], **rest)

    def reshaped(self, node: Node, shape: Sequence[int]) -> Node:
        is_same = tensor_of(node).shape == tuple(shape)
        return node if is_same else self(aten.reshape.default, node, list(shape))

    def permuted(self, node: Node, order: list[int]) -> Node:
        return node if order == sorted(order) else self(aten.permute.default, node, order)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        is_same = tensor_of(node).dtype == dtype
        return node if is_same else self(aten._to_copy.default, node, dtype=dtype)

    def scaled(self, node: Node, factor: Node | float) -> Node:
        return node if factor == 1 else self(aten.mul.Tensor, node, factor)

    def dense(self, node: Node) -> Node:
        if tensor_of(node).is_contiguous():
            return node
        return self(aten.clone.default, node, memory_format=torch.contiguous_format)

    def laid_out(self, node: Node, like: torch.Tensor) -> Node:
        """Later views, and the model's caller, rely on the layout that PyTorch gives."""
        node = self.reshaped(node, like.shape)
        order = sorted(range(like.dim()), key=lambda dim: -like.stride()[dim])
        if tensor_of(node).permute(order).is_contiguous():
            return node
        dense = self.dense(self.permuted(node, order))
        return self.permuted(dense, [order.index(dim) for dim in range(like.dim())])
