"""Two products of one input that meet pointwise, such as ``silu(gate(x)) * up(x)``."""

import math
from dataclasses import dataclass, replace

from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.tensors import Draw
from kernelwright.compiler.codegen.writer import masked
from kernelwright.compiler.graph.anchors import PRODUCTS
from kernelwright.compiler.graph.builder import apply, arguments, operation, tensor_of
from kernelwright.compiler.graph.ir import Value
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.draft import Draft, below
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

_SPLITS = ("split", "split_with_sizes", "chunk", "tensor_split")


@dataclass(frozen=True, eq=False, kw_only=True)
class Gated(Pattern):
    kind = "gated"
    knobs = TILE_KNOBS
    layers: dict[Value, Linear]  # by the tile that each gives
    result: Value
    joint_bias: str | None = None  # the node of a bias that has both layers' columns

    @property
    def shape(self) -> tuple[int, int, int]:
        first = next(iter(self.layers.values()))
        return first.x.count, first.weight.count, first.x.depth

    @property
    def products(self) -> int:
        return 2 * math.prod(self.shape)

    @property
    def elements(self) -> int:
        return 2 * math.prod(self.shape[:2])

    def draws(self) -> dict[str, Draw]:
        draw = Draw("normal", self.shape[2] ** -0.5)
        return {self.names[layer.weight.name]: draw for layer in self.layers.values()}

    def choices(self, target: Target) -> list[Choice]:
        return tile_choices(self, target, self.shape, accumulators=2)

    def write(self, choice: Choice) -> Program:
        (rows, columns, depth), draft = self.shape, Draft(self, choice, self.largest_factor)
        layers = {tile.name: layer.inputs_of(self) for tile, layer in self.layers.items()}
        x, weights = layers["gate"].x, {name: layer.weight for name, layer in layers.items()}
        if choice["pack"]:
            x, weights = packed(draft, x), {name: packed(draft, w) for name, w in weights.items()}
        draft.allocate("out", self.outputs[0])
        indices, programs = tile_indices(draft, rows, columns, choice)
        tests = below("m", rows, choice["rows"]), below("n", columns, choice["columns"])
        body = [*indices, *product_loop(draft, x, weights, columns, choice)]
        if self.joint_bias:
            name, spec = self.operand(self.joint_bias)
            for half, acc in enumerate(weights):
                address = f"{name}_ptr + ({half * columns} + n) * {spec.strides[0]}"
                body.append(f"{acc} += tl.load({address}{masked(tests[1])}).to(tl.float32)")
        tiles = {tile: tile.name for tile in self.layers}
        lines, result = value_lines(draft, self.result, tiles, ("m", "n"), tests)
        body += [*lines, stored(draft, result, "n", tests)]
        summary = f"Both products over a depth of {depth}, from one read of the input."
        draft.launch("products", summary, body, programs, choice["warps"], choice["pipeline"])
        return draft.finish(["out"])

    @property
    def largest_factor(self) -> int:
        return max(self.shape[:2]) * self.shape[2]


def _halves(node: Node) -> tuple[list[Node], list[Node]]:
    """The nodes that cut a result in two along its last dimension, and the two halves."""
    whole, users = tensor_of(node), list(node.users)
    between = users if len(users) == 1 and operation(users[0]) in _SPLITS else []
    halves = list(between[0].users) if between else users
    if len(halves) != 2 or not (between or all(operation(half) == "slice" for half in halves)):
        raise Unsupported("not cut in two")
    # Views of the same storage, so their offsets tell which is which.
    halves.sort(key=lambda half: tensor_of(half).storage_offset())
    expected = whole.chunk(2, -1)
    if whole.shape[-1] % 2 or any(
        (got.shape, got.stride(), got.storage_offset())
        != (wanted.shape, wanted.stride(), wanted.storage_offset())
        for got, wanted in zip(map(tensor_of, halves), expected, strict=True)
    ):
        raise Unsupported("not cut into its first and second half")
    return between, halves


def _match_joint(node: Node, settings: Settings) -> Site | None:
    x, weight, both = linear_factors(node)
    given, spec, columns = arguments(node), both.weight.spec, both.weight.count // 2
    bias = getattr(given, PRODUCTS[operation(node)][2] or "", None)
    if (getattr(given, "alpha", 1), getattr(given, "beta", 1)) != (1, 1):
        return None
    if bias is not None and tensor_of(bias).shape != (2 * columns,):
        return None
    tail = Tail((both.x.count, columns), tensor_of(node).device)
    gate, up, users = tail.tile("gate"), tail.tile("up"), list(node.users)
    if len(users) == 1 and operation(users[0]) == "glu":
        if (arguments(users[0]).dim + 1) % tensor_of(node).dim():
            return None
        between: list[Node] = []
        tail.place(users[0], apply("glu", "{0} * sigmoid({1})", gate, up))
    else:
        between, halves = _halves(node)
        for half, tile in zip(halves, (gate, up), strict=True):
            tail.place(half, tile)
    if not (nodes := tail.longest()):
        return None
    first = replace(both.weight, spec=replace(spec, shape=(columns, spec.shape[1])))
    second = replace(first, start=columns * spec.strides[0])
    return cut(
        Gated,
        sorted([node, *between, *nodes]),
        {x: "x"} | {weight: "weight"} | ({bias: "bias"} if bias else {}),
        settings.matmul_tf32,
        layers={gate: Linear(both.x, first), up: Linear(both.x, second)},
        result=tail.value(nodes[-1]),
        joint_bias=bias and bias.name,
    )


def _match_pair(node: Node, other: Node, settings: Settings) -> Site | None:
    (x, weight, first), (same_x, other_weight, second) = map(linear_factors, (node, other))
    if same_x is not x or first.weight.count != second.weight.count:
        return None
    tail = Tail((first.x.count, first.weight.count), tensor_of(node).device)
    layers: dict[Value, Linear] = {tail.tile("gate"): first, tail.tile("up"): second}
    for product, tile in zip((node, other), layers, strict=True):
        tail.start(product, tile)
    if not (nodes := tail.longest()):
        return None
    roles = {x: "x"} | {weight: "gate_weight"} | {other_weight: "up_weight"}
    result = tail.value(nodes[-1])
    return cut(Gated, sorted(nodes), roles, settings.matmul_tf32, layers=layers, result=result)


def match_gated(node: Node, settings: Settings) -> Site | None:
    x, _, _ = linear_factors(node)
    for other in x.users:
        try:
            if other > node and (site := _match_pair(node, other, settings)):
                return site
        except Unsupported:
            continue
    return _match_joint(node, settings)
