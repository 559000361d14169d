"""Means over windows that tile some dimensions: a mean over a whole dimension is one window."""

import math
import re
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph.builder import FLOATS, arguments, operation, tensor_of
from kernelwright.compiler.graph.lowering import per_axis, pool_rank
from kernelwright.compiler.graph.nodes import NewNodes

aten = torch.ops.aten
# A size above 1 for each dimension, counted from the end as in broadcasting. A rest is dropped.
Windows = dict[int, int]
_POOLS = {1: aten.avg_pool1d.default, 2: aten.avg_pool2d.default, 3: aten.avg_pool3d.default}


def shape_of(node: Node) -> torch.Size:
    return tensor_of(node).shape


def varies(source: object, dim: int) -> bool:
    """Whether an argument of a pointwise operation does, along the result's dimension."""
    return isinstance(source, Node) and len(shape_of(source)) >= -dim and shape_of(source)[dim] > 1


def named_dims(node: Node) -> list[int]:
    """Those of a reduction or a softmax, counted from the end."""
    given = arguments(node)
    rank, dim = len(shape_of(given.input)), getattr(given, "dim", None)
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    return sorted(dim % rank - rank for dim in dims if rank)


def windows_of(node: Node) -> Windows | None:
    """Of a sum, a mean or an average pool."""
    name = operation(node).lstrip("_")
    if name not in ("sum", "mean") and not re.fullmatch(r"(adaptive_)?avg_pool\dd", name):
        return None
    given = arguments(node)
    before, after = shape_of(given.input), shape_of(node)
    if tensor_of(given.input).dtype != tensor_of(node).dtype:
        return None
    if name in ("sum", "mean"):
        return {dim: before[dim] for dim in named_dims(node) if before[dim] > 1}
    dims = range(-pool_rank(name), 0)
    if name.startswith("adaptive"):
        sizes = [before[dim] // after[dim] for dim in dims]
        tiles = not any(before[dim] % after[dim] for dim in dims)
    else:
        sizes = per_axis(given.kernel_size, len(dims))
        tiles = per_axis(given.stride or sizes, len(dims)) == sizes
        tiles &= not any(per_axis(given.padding, 1)) and not getattr(given, "divisor_override", 0)
        tiles &= all(after[d] == before[d] // size for d, size in zip(dims, sizes, strict=True))
    return {dim: size for dim, size in zip(dims, sizes, strict=True) if size > 1} if tiles else None


def pooled_shape(shape: Sequence[int], windows: Windows) -> list[int]:
    return [shape[dim] // windows.get(dim, 1) for dim in range(-len(shape), 0)]


def without(windows: Windows, dims: Windows) -> Windows:
    return {dim: size for dim, size in windows.items() if dim not in dims}


def pool(new: NewNodes, node: Node, windows: Windows) -> Node:
    """The means, in a tensor of the same rank."""
    shape = shape_of(node)
    if windows and tensor_of(node).dtype not in FLOATS:
        raise Unsupported("a mean of booleans")
    whole = {dim: size for dim, size in windows.items() if size == shape[dim]}
    parts = without(windows, whole)
    if whole:
        node = new(aten.mean.dim, node, sorted(whole), True)
    if parts and (rank := len(shape) - 2) in _POOLS and min(parts) >= -rank:
        return new(_POOLS[rank], node, [parts.get(dim, 1) for dim in range(-rank, 0)])
    for dim, size in parts.items():
        if shape[dim] % size:
            node = new(aten.slice.Tensor, node, dim, 0, shape[dim] // size * size)
        node = new(aten.mean.dim, split(new, node, dim, size), [dim])
    return node


def split(new: NewNodes, node: Node, dim: int, size: int) -> Node:
    """``dim`` becomes two, of which the second has this size and is at ``dim``."""
    shape = [*shape_of(node)]
    at = len(shape) + dim
    return new(aten.reshape.default, node, [*shape[:at], shape[at] // size, size, *shape[at + 1 :]])


def before_reshape(
    before: Sequence[int], after: Sequence[int], windows: Windows
) -> tuple[Windows, Windows]:
    """The windows that have an equal before a reshape, and those equals."""
    moved, equals = Windows(), Windows()
    for old, new in _matching_dims(before, after):
        own = {dim: windows[dim] for dim in new if dim in windows}
        if len(old) == len(new) == 1:
            found = dict.fromkeys(old, windows[new[0]]) if own else {}
        else:
            run = math.prod(own.values())
            found = (
                _run_as_windows(before, old, run) if own == _run_as_windows(after, new, run) else {}
            )
        if found:
            moved, equals = moved | own, equals | found
    return moved, equals


def _run_as_windows(shape: Sequence[int], dims: Sequence[int], run: int) -> Windows:
    """The windows of ``run`` consecutive elements of these dimensions, if there are such."""
    windows = {}
    for dim in dims:
        size = min(run, shape[dim])
        if run % size or shape[dim] % size:
            return {}
        windows[dim], run = size, run // size
    return {dim: size for dim, size in windows.items() if size > 1}


def _matching_dims(
    before: Sequence[int], after: Sequence[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest groups of dimensions that hold the same elements, from the last."""
    shapes = before, after
    waiting = [[dim for dim in range(-len(shape), 0) if shape[dim] > 1] for shape in shapes]
    while waiting[0]:
        groups, sizes = (list[int](), list[int]()), [1, 1]
        while sizes[0] == 1 or sizes[0] != sizes[1]:
            side = int(sizes[1] < sizes[0])
            groups[side].append(waiting[side].pop())
            sizes[side] *= shapes[side][groups[side][-1]]
        yield groups
