"""What the patterns without a product share. Memory bounds them, so they take large tensors."""

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from kernelwright.base.tensors import Draw
from kernelwright.compiler.codegen.tail import NEUTRAL, reduce_call
from kernelwright.compiler.graph import views
from kernelwright.compiler.graph.builder import is_pointwise, operation, tensor_of
from kernelwright.compiler.graph.ir import UNIFORM, Map, Operand, Reduce, Value, ancestry
from kernelwright.compiler.graph.views import View
from kernelwright.compiler.patterns.draft import Draft
from kernelwright.compiler.patterns.pattern import Pattern
from kernelwright.compiler.patterns.tail import Tail, Tile, is_passive, value_lines

MOST_PRODUCERS = 8  # pointwise nodes in front of a scan or a reduction


@dataclass(frozen=True, eq=False, kw_only=True)
class Stream(Pattern):
    """Its first input, ``x``, is contiguous, and so is its result."""

    @property
    def products(self) -> int:
        return 0

    @property
    def elements(self) -> int:
        return self.inputs["x"].numel

    @property
    def is_worthwhile(self) -> bool:
        """Whether the shape gives these kernels a chance against Inductor's."""
        raise NotImplementedError

    def draws(self) -> dict[str, Draw]:
        return {}


@dataclass(frozen=True, eq=False, kw_only=True)
class RowStream(Stream):
    """Takes ``x`` as rows of one length, and gives an element for each of theirs."""

    length: int
    loaded: Value  # the tile of ``x``
    result: Value

    @property
    def rows(self) -> int:
        return self.elements // self.length


def is_dense(node: Node) -> bool:
    """Whether it is a contiguous tensor of floats."""
    tensor = tensor_of(node)
    return tensor.is_floating_point() and tensor.is_contiguous()


def reductions_in(*values: Value) -> list[Reduce]:
    return [each for each in ancestry(values) if isinstance(each, Reduce)]


def reduced(kind: str, values: str, test: str) -> str:
    """Along a tile's first dimension, where the test holds."""
    kind = kind if kind in NEUTRAL else "sum"
    values = f"tl.where({test}, {values}, {NEUTRAL[kind]})" if test else values
    return reduce_call(kind, values, 0, keep_dims=False)


def reduction_of(reduction: Reduce, names: Sequence[str], test: str, count: str) -> str:
    """As one expression, from the names of its arguments."""
    terms, *earlier = names
    if reduction.kind == "squares":
        terms = " * ".join([f"({terms} - {earlier[0]} / {count})"] * 2)
    elif reduction.kind == "exps":
        terms = f"exp({terms} - finite_or_zero({earlier[0]}))"
    return reduced(reduction.kind, terms, test)


def reduction_lines(
    draft: Draft,
    reduction: Reduce,
    known: dict[Value, str],
    indices: Sequence[str],
    tests: Sequence[str],
    count: str,
) -> list[str]:
    """Reduces the ``count`` columns that a tile has of its rows. ``known`` gets the name."""
    source, *earlier = reduction.args
    lines, terms = value_lines(draft, source, known, indices, tests)
    known[source] = terms
    text = reduction_of(reduction, [terms, *(known[each] for each in earlier)], tests[1], count)
    known[reduction] = draft.names.fresh(f"own_{reduction.name}")
    return [*lines, f"{known[reduction]} = {text}"]


def _has_rows_of(length: int, node: Node) -> bool:
    """Whether a row is some last dimensions, and perhaps an even part of the one before."""
    sizes = itertools.accumulate(reversed(tensor_of(node).shape), operator.mul)
    return all(length % size == 0 or size % length == 0 for size in sizes)


def roots_of(node: Node, lengths: Sequence[int], claimed: Collection[Node]) -> list[Node]:
    """The tensors of such rows from which pointwise work leads to this one, the earliest first."""
    roots, size = [node], tensor_of(node).numel()
    while len(roots) <= MOST_PRODUCERS and node not in claimed:
        if not (is_pointwise(node) or is_passive(node)):
            break
        values = ((source, source.meta.get("val")) for source in node.all_input_nodes)
        floats = (
            source
            for source, value in values
            if isinstance(value, torch.Tensor) and value.is_floating_point()
            if value.numel() == size
        )
        if (source := next(floats, None)) is None:
            break
        roots.append(node := source)
    dense = filter(is_dense, reversed(roots))
    return [root for root in dense if all(_has_rows_of(length, root) for length in lengths)]


class Rows(Tail):
    """Follows the users of a tensor that is cut into rows. Values may also be one to a row."""

    def __init__(self, root: Node, length: int, claimed: Collection[Node], stride: int = 1) -> None:
        tensor = tensor_of(root)
        sizes = (tensor.numel() // (length * stride), length, stride)
        super().__init__(sizes if stride > 1 else sizes[:2], tensor.device)
        self.root, self.claimed, self.loaded = root, claimed, self.tile("x")
        self.builder.views[root] = View(self.loaded, views.reshaped(self.dims, tensor.shape))

    def admits(self, view: View) -> bool:
        return all(
            isinstance(each, (Tile, Map, Operand, Reduce))
            and all(span.count == 1 for span in each.spans[len(self.sizes) :])
            for each in ancestry([view.value])
        )

    def is_whole(self, node: Node) -> bool:
        """Whether the node has an element for each of the root's, in the same order."""
        view = self.builder.views[node]
        is_full = math.prod(view.shape) == self.loaded.numel
        return is_full and view.dims == views.reshaped(self.dims, view.shape)

    def reduces_whole_rows(self, result: Value) -> bool:
        """Whether there are reductions behind the value, and each takes every row whole."""
        reductions = reductions_in(result)
        return bool(reductions) and all(
            each.length == self.sizes[1]
            and each.spans == (self.spans[0], UNIFORM, *self.spans[2:])
            and each.args[0].spans == self.spans
            for each in reductions
        )

    def endings(self, seed: Node) -> Iterator[tuple[list[Node], Value]]:
        """The ways to cut a site around the seed, each with its result. The longest come first."""
        waiting = set(self.root.users)
        while waiting:
            waiting.remove(node := min(waiting))
            if node not in self.claimed and (self.holds(node) or self.absorb(node)):
                waiting.update(node.users)
        for last in sorted(self.nodes, reverse=True):
            if is_passive(last) and operation(last) != "_to_copy":  # it costs nothing outside
                continue
            inside = self._behind(last)
            is_closed = all(inside.issuperset(node.users) for node in inside - {last})
            if seed in inside and is_closed and is_dense(last) and self.is_whole(last):
                yield sorted(inside), self.value(last)

    def _behind(self, last: Node) -> set[Node]:
        inside = {last}
        for node in sorted(self.nodes, reverse=True):
            if not inside.isdisjoint(node.users):
                inside.add(node)
        return inside
