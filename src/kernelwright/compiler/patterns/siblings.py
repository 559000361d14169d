"""Small linear layers of one input, such as queries, keys and values, in one launch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.rounding import ceil_div
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.tensors import Draw
from kernelwright.compiler.graph.builder import tensor_of
from kernelwright.compiler.graph.ir import Value
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.draft import Draft, Lines, below
from kernelwright.compiler.patterns.pattern import Choice, Pattern, cut
from kernelwright.compiler.patterns.products import (
    TILE_KNOBS,
    Linear,
    linear_factors,
    packed,
    product_loop,
    stored,
    tile_choices,
    tile_indices,
)
from kernelwright.compiler.patterns.tail import Tail, value_lines
from kernelwright.runtime.program import Program

LARGEST_RESULT = 2**21  # elements; a larger one fills the card alone, with tiles of 128 by 128
MOST_SIBLINGS = 4  # each has its own loop in the kernel


class Sibling(NamedTuple):
    layer: Linear
    tile: Value
    result: Value


@dataclass(frozen=True, eq=False, kw_only=True)
class Siblings(Pattern):
    kind = "siblings"
    knobs = TILE_KNOBS
    siblings: tuple[Sibling, ...]  # in the order of the outputs

    @property
    def shape(self) -> tuple[int, int, int]:
        x = self.siblings[0].layer.x
        return x.count, sum(each.layer.weight.count for each in self.siblings), x.depth

    @property
    def products(self) -> int:
        return math.prod(self.shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape[:2])

    def draws(self) -> dict[str, Draw]:
        draw = Draw("normal", self.shape[2] ** -0.5)
        return {self.names[each.layer.weight.name]: draw for each in self.siblings}

    def choices(self, target: Target) -> list[Choice]:
        return tile_choices(self, target, self.shape, accumulators=1)

    def write(self, choice: Choice) -> Program:
        (rows, columns, depth), width = self.shape, choice["columns"]
        draft = Draft(self, choice, max(rows, columns) * depth)
        layers = [each.layer.inputs_of(self) for each in self.siblings]
        x, weights = layers[0].x, [layer.weight for layer in layers]
        if choice["pack"]:
            x, weights = packed(draft, x), [packed(draft, weight) for weight in weights]
        outs, branches, start = list[str](), list[str | Lines](), 0
        for sibling, weight, spec in zip(self.siblings, weights, self.outputs, strict=True):
            outs.append(f"out{len(outs)}")
            draft.allocate(outs[-1], spec)
            end = start + ceil_div(weight.count, width)
            tests = below("m", rows, choice["rows"]), below("n", weight.count, width)
            tiles = {sibling.tile: "product"}
            lines, result = value_lines(draft, sibling.result, tiles, ("m", "n"), tests)
            branch = [
                *[f"n -= {start * width}"] * bool(start),
                *product_loop(draft, x, {"product": weight}, weight.count, choice),
                *lines,
                stored(draft, result, "n", tests, outs[-1]),
            ]
            branches += [f"if (column_tile >= {start}) & (column_tile < {end}):", branch]
            start = end
        indices, programs = tile_indices(draft, rows, start * width, choice)
        summary = f"{len(outs)} products over a depth of {depth}. A program has a tile of one."
        launch = programs, choice["warps"], choice["pipeline"]
        draft.launch("products", summary, [*indices, *branches], *launch)
        return draft.finish(outs)


def _sibling(product: Node, layer: Linear, first: Node) -> tuple[Sibling, list[Node]]:
    """With as much pointwise work as could be done where the first product is."""
    tail = Tail((layer.x.count, layer.weight.count), tensor_of(product).device)
    tail.start(product, tile := tail.tile("product"))
    for nodes in (tail.longest(), [product]):
        sources = {source for node in nodes for source in node.all_input_nodes} - {*nodes}
        if nodes and all(source < first for source in sources):
            return Sibling(layer, tile, tail.value(nodes[-1])), nodes
    raise Unsupported("its weights are not there yet")


def match_siblings(node: Node, settings: Settings) -> Site | None:
    x, _, _ = linear_factors(node)
    found: dict[Node, tuple[Sibling, list[Node]]] = {}  # by weight
    for product in sorted(user for user in x.users if user >= node):
        try:
            its_x, weight, layer = linear_factors(product)
            is_small = layer.x.count * layer.weight.count <= LARGEST_RESULT
            if its_x is x and is_small and weight not in (x, *found) and len(found) < MOST_SIBLINGS:
                found[weight] = _sibling(product, layer, node)
        except Unsupported:
            continue
    members = [nodes for _, nodes in found.values()]
    if len(found) < 2 or members[0][0] is not node:
        return None
    return cut(
        Siblings,
        [each for nodes in members for each in nodes],
        {x: "x"} | dict.fromkeys(found, "weight"),
        settings.matmul_tf32,
        [nodes[-1] for nodes in members],
        siblings=tuple(sibling for sibling, _ in found.values()),
    )
