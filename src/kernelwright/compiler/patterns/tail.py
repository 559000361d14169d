"""The pointwise operations between a pattern's products, lowered as the generator lowers them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.codegen.writer import all_of, digit_of, masked, times, total
from kernelwright.compiler.graph import views
from kernelwright.compiler.graph.anchors import PRODUCTS
from kernelwright.compiler.graph.builder import Builder, apply, arguments, operation, tensor_of
from kernelwright.compiler.graph.ir import SPARE_AXES, UNIFORM, Map, Operand, Span, Value, ancestry
from kernelwright.compiler.graph.lowering import ALIASES, PERMUTES, RESHAPES, lower
from kernelwright.compiler.graph.views import View
from kernelwright.compiler.patterns.draft import Draft


def is_passive(node: Node) -> bool:
    """Whether it leaves the values, and their row-major order, as they are, but for rounding."""
    if operation(node) not in (*RESHAPES, *ALIASES, "clone", "_to_copy"):
        return False
    before, after = tensor_of(arguments(node).input), tensor_of(node)
    is_cast = operation(node) == "_to_copy" and after.is_floating_point()
    return before.device == after.device and (before.dtype == after.dtype or is_cast)


@dataclass(frozen=True, eq=False)
class Tile(Value):
    """What the kernel holds in registers, such as a product."""


class Tail:
    """Follows values over axes of the given sizes, such as a product's rows and columns."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.builder = tuple(sizes), Builder(len(sizes) + len(SPARE_AXES), device)
        spans = [Span(1, size) if size > 1 else UNIFORM for size in sizes]
        self.spans = (*spans, *[UNIFORM] * len(SPARE_AXES))
        self.dims = tuple(views.plain_dim(axis, span) for axis, span in enumerate(spans))
        self.nodes: list[Node] = []

    def tile(self, name: str) -> Tile:
        return Tile(name, self.spans, (), 0)

    def place(self, node: Node, value: Value) -> None:
        self.builder.views[node] = View(value, views.reshaped(self.dims, tensor_of(node).shape))
        self.nodes.append(node)

    def start(self, node: Node, product: Value, at: Node | None = None) -> None:
        """Places a product, with whatever its node adds, at that node or at a part of it."""
        given, dims = arguments(node), views.reshaped(self.dims, tensor_of(at or node).shape)
        field = PRODUCTS[operation(node)][2] if operation(node) in PRODUCTS else None
        if getattr(given, "alpha", 1) != 1:
            product = apply("scaled", "{0} * {1}", product, given.alpha)
        addend, beta = getattr(given, field or "", None), getattr(given, "beta", 1)
        if addend is not None and beta != 0:
            expression = "{0} + {1}" if beta == 1 else "{0} + {2} * {1}"
            product = apply("biased", expression, product, self.builder.operand(addend, dims), beta)
        self.place(at or node, product)

    def value(self, node: Node) -> Value:
        return self.builder.views[node].value

    def holds(self, node: object) -> bool:
        return node in self.builder.views

    def is_in_order(self, node: Node) -> bool:
        """Whether it has the axes in their own order, and the last as its last dimension."""
        view = self.builder.views[node]
        is_whole = view.shape[-1:] == self.sizes[-1:]
        return is_whole and view.dims == views.reshaped(self.dims, view.shape)

    def waiting(self) -> set[Node]:
        return {user for node in self.nodes for user in node.users} - set(self.nodes)

    def admits(self, view: View) -> bool:
        is_map = all(isinstance(each, (Tile, Map, Operand)) for each in ancestry([view.value]))
        return is_map and math.prod(view.shape) == math.prod(self.sizes)

    def absorb(self, node: Node, permutes: bool = False) -> bool:
        """Whether the node's value is admitted, and so it has joined."""
        if not operation(node) or (operation(node) in PERMUTES and not permutes):
            return False
        if any(user in self.nodes for user in node.users):  # a later product reads it from memory
            return False
        try:
            view = lower(self.builder, node)
        except Unsupported:
            return False
        if not isinstance(view, View) or not self.admits(view):
            return False
        self.builder.views[node] = view
        self.nodes.append(node)
        return True

    def follow(self, permutes: bool = False) -> Iterator[Node]:
        """Takes users in graph order until one cannot join, and yields each."""
        while (waiting := self.waiting()) and self.absorb(node := min(waiting), permutes):
            yield node

    def is_closed(self) -> bool:
        """Whether only the last node is used outside."""
        inside = set(self.nodes)
        return all(inside.issuperset(node.users) for node in self.nodes[:-1])

    def longest(self) -> list[Node]:
        """Follows as far as the result is one tile that can be stored. Empty if it never is."""
        found: list[Node] = []
        for node in itertools.chain(self.nodes[-1:], self.follow()):
            is_view = operation(node) in (*RESHAPES, *ALIASES)  # it costs nothing outside
            is_float = tensor_of(node).is_floating_point()
            if self.is_closed() and self.is_in_order(node) and is_float and not is_view:
                found = list(self.nodes)
        return found

    def stop(self, permutes: bool = False) -> tuple[Node, Node]:
        """Follows to the end. Returns the last node, and the one user that could not join."""
        for _ in self.follow(permutes):
            pass
        if len(waiting := self.waiting()) != 1 or not self.is_closed():
            raise Unsupported("an intermediate result is used elsewhere")
        return self.nodes[-1], waiting.pop()


def value_lines(
    draft: Draft,
    value: Value,
    tiles: Mapping[Value, str],
    indices: Sequence[str],
    tests: Sequence[str],
) -> tuple[list[str], str]:
    """Lines that compute a value, and its name. Each axis has its indices, and a test of them."""
    names, lines = dict(tiles), []
    for each in ancestry([value], lambda other: other in tiles):
        if each in tiles:
            continue
        if isinstance(each, Operand):
            name, spec = draft.pattern.operand(each.tensor)
            offsets = total(
                times(digit_of(indices[t.axis], t.grain, t.count if t.wraps else None), t.stride)
                for t in each.terms
            )
            mask = masked(all_of(tests[term.axis] for term in each.terms), "0")
            text = f"tl.load({name}_ptr + ({offsets}){mask})"
            text += ".to(tl.float32)" * (spec.dtype not in ("bool", "float32"))
        elif isinstance(each, Map):
            name, text = each.name, each.expression.format(*(names[arg] for arg in each.args))
        else:
            continue
        names[each] = draft.names.fresh(f"{name}_tile")
        lines.append(f"{names[each]} = {text}")
    return lines, names[value]
