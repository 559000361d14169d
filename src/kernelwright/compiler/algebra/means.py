"""Moves sums, means and average pools ahead of the linear operations before them."""

import math
from dataclasses import dataclass, replace

from torch import Tensor
from torch.fx import Node

from kernelwright.compiler.algebra.convolutions import pooled_convolution
from kernelwright.compiler.algebra.edit import DEEPEST, Edit, is_only_used_once
from kernelwright.compiler.algebra.norms import normalised_later, uniform_dims
from kernelwright.compiler.algebra.windows import (
    Windows,
    before_reshape,
    pool,
    pooled_shape,
    shape_of,
    varies,
    windows_of,
    without,
)
from kernelwright.compiler.graph.anchors import CONVOLUTIONS, PRODUCTS
from kernelwright.compiler.graph.builder import FLOATS, arguments, operation, tensor_of
from kernelwright.compiler.graph.lowering import ALIASES, PERMUTES, RESHAPES, permutation

# A node with some of the windows applied, and which those are.
Partly = tuple[Node, Windows]


def take_mean_first(edit: Edit, node: Node) -> Node | None:
    if not (windows := windows_of(node)):
        return None
    result = _Mover(edit).pooled(arguments(node).input, windows)
    edit.verb = f"{operation(node).strip('_')} is taken before"
    return edit.scaled(result, _terms(node, windows)) if edit.passed else None


def _terms(reduction: Node, windows: Windows) -> int:
    """By which it is larger than the mean."""
    return math.prod(windows.values()) if operation(reduction) == "sum" else 1


@dataclass(frozen=True)
class _Mover:
    edit: Edit
    depth: int = 0

    def pooled(self, node: Node, windows: Windows) -> Node:
        """The node's means, each taken as early as it can be."""
        if windows and self.depth < DEEPEST and is_only_used_once(node) and _keeps_type(node):
            node, done = replace(self, depth=self.depth + 1)._inside(node, windows)
            windows = without(windows, done)
        return pool(self.edit, node, windows)

    def _inside(self, node: Node, windows: Windows) -> Partly:
        name, edit = operation(node), self.edit
        if name in (*RESHAPES, *ALIASES, "clone"):
            return self._reshape(node, windows)
        if name in PERMUTES:
            rank, source = len(shape_of(node)), node.all_input_nodes[0]
            order = permutation(arguments(node), rank)
            earlier = {order[dim] - rank: size for dim, size in windows.items()}
            return edit.permuted(self.pooled(source, earlier), order), windows
        if name in ("add", "sub", "rsub", "neg"):
            return self._linear(node, dict.fromkeys(node.all_input_nodes, windows), windows)
        if name == "mul" or (name == "div" and not node.kwargs.get("rounding_mode")):
            return self._scaling(node, windows)
        if name in PRODUCTS:
            return self._product(node, windows)
        if name in CONVOLUTIONS:
            return pooled_convolution(edit, node, windows, self.pooled), windows
        if inner := windows_of(node):
            return self._nested(node, inner, windows)
        if moved := {dim: windows[dim] for dim in uniform_dims(node) if dim in windows}:
            plain, early = (lambda x: pool(edit, x, moved)), (lambda x: self.pooled(x, moved))
            return normalised_later(edit, node, plain, early), moved
        return node, {}

    def _reshape(self, node: Node, windows: Windows) -> Partly:
        source = node.all_input_nodes[0]
        moved, earlier = before_reshape(shape_of(source), shape_of(node), windows)
        if not moved:
            return node, {}
        shape = pooled_shape(shape_of(node), moved)
        return self.edit.reshaped(self.pooled(source, earlier), shape), moved

    def _nested(self, node: Node, inner: Windows, windows: Windows) -> Partly:
        """Windows of windows are larger windows."""
        source = arguments(node).input
        kept = pooled_shape(shape_of(source), inner)  # a reduction may drop dimensions
        moved, outer = before_reshape(kept, shape_of(node), windows)
        if not moved:
            return node, {}
        joint = {dim: inner.get(dim, 1) * outer.get(dim, 1) for dim in inner | outer}
        result = self.edit.scaled(self.pooled(source, joint), _terms(node, inner))
        return self.edit.reshaped(result, pooled_shape(shape_of(node), moved)), moved

    def _linear(self, node: Node, shares: dict[Node, Windows], moved: Windows) -> Partly:
        """The operation on its pooled sources. A source that is broadcast is its own mean."""
        if not moved:
            return node, {}
        self.edit.passes(node)
        sources = {
            source: self.pooled(source, {d: size for d, size in own.items() if varies(source, d)})
            for source, own in shares.items()
        }
        return self.edit.like(node, sources), moved

    def _scaling(self, node: Node, windows: Windows) -> Partly:
        """A product is linear in one factor, along the dimensions where the other is the same."""
        x, factor = node.args[:2]
        is_larger = isinstance(factor, Node) and shape_of(factor).numel() > _count(x)
        if operation(node) == "mul" and is_larger:
            x, factor = factor, x
        moved = {dim: size for dim, size in windows.items() if not varies(factor, dim)}
        return self._linear(node, {x: moved}, moved) if isinstance(x, Node) else (node, {})

    def _product(self, node: Node, windows: Windows) -> Partly:
        name, given = operation(node), arguments(node)
        left, right, bias = (getattr(given, field or "", None) for field in PRODUCTS[name])
        assert left and right
        shares: dict[Node, Windows] = {left: {}, right: {}}
        if min(len(shape_of(left)), len(shape_of(right))) < 2 or left is right or bias in shares:
            return node, {}
        moved = {}
        for dim, size in windows.items():
            if dim == -1:
                shares[right][-2 if name == "linear" else -1] = size
            elif dim == -2 or name == "linear" or not varies(right, dim):
                shares[left][dim] = size
            elif not varies(left, dim):
                shares[right][dim] = size
            else:
                continue
            moved[dim] = size
        return self._linear(node, shares | ({bias: moved} if bias else {}), moved)


def _count(source: object) -> int:
    return shape_of(source).numel() if isinstance(source, Node) else 0


def _keeps_type(node: Node) -> bool:
    """An integer source has no mean, and a view as another dtype is not linear."""
    values = [source.meta.get("val") for source in (node, *node.all_input_nodes)]
    dtypes = {value.dtype for value in values if isinstance(value, Tensor) and value.dim()}
    return dtypes == {tensor_of(node).dtype} and dtypes <= {*FLOATS}
