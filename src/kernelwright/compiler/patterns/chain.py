"""Small linear layers in a row. A tile of rows passes through all of them on the chip."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.tensors import Draw
from kernelwright.compiler.codegen.writer import times
from kernelwright.compiler.graph.builder import tensor_of
from kernelwright.compiler.graph.ir import Value
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.draft import Draft, Lines, below, pieces
from kernelwright.compiler.patterns.pattern import Choice, Pattern, cut
from kernelwright.compiler.patterns.products import Linear, awaits, linear_factors, stored
from kernelwright.compiler.patterns.tail import Tail, value_lines
from kernelwright.runtime.program import Program

MOST_LAYERS = 8  # bounds a kernel's size
WIDEST_LAYER = 256
# Every program reads every weight. Beyond this, that takes longer than a launch that shares them.
LARGEST_WEIGHT_BYTES = 2**17
# The first layer's loads are pipelined. With rows enough to fill a card it may be of any depth.
LARGEST_FIRST_WEIGHT_BYTES, MANY_ROWS = 2**18, 4096
Fits = Callable[[Linear, int], bool]  # whether a layer may follow so many


@dataclass(frozen=True)
class Layer:
    linear: Linear
    product: Value
    result: Value


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(Pattern):
    kind = "chain"
    knobs: ClassVar[tuple[str, ...]] = ("rows", "columns", "warps")
    layers: tuple[Layer, ...]

    @property
    def rows(self) -> int:
        return self.layers[0].linear.x.count

    @property
    def products(self) -> int:
        return self.rows * sum(layer.linear.weight.spec.numel for layer in self.layers)

    @property
    def elements(self) -> int:
        return self.rows * sum(layer.linear.weight.count for layer in self.layers)

    def draws(self) -> dict[str, Draw]:
        weights = [layer.linear.weight for layer in self.layers]
        return {self.names[weight.name]: Draw("normal", weight.depth**-0.5) for weight in weights}

    def choices(self, target: Target) -> list[Choice]:
        widths = [layer.linear.weight.count for layer in self.layers]
        held = max(map(sum, itertools.pairwise(widths)))
        found: dict[tuple[int, ...], float] = {}
        for rows, columns, warps in itertools.product(
            (128, 64, 32, 16), (32,) if self.is_strict else (64, 128), (4, 8)
        ):
            rows, columns = min(rows, padded(self.rows)), min(columns, padded(max(widths)))
            if rows * held // (32 * warps) > (48 if self.is_strict else 128):  # registers
                continue
            waves = ceil_div(ceil_div(self.rows, rows), target.multiprocessors)
            found.setdefault((rows, columns, warps), waves * (rows + 64))  # weights cost as 64 do
        ranked = sorted(found, key=found.__getitem__)
        return [dict(zip(self.knobs, knobs, strict=True)) for knobs in ranked]

    def _first_products(self, draft: Draft, rows_test: str) -> Lines:
        first = self.layers[0].linear.inputs_of(self)
        x, weight = first.x, first.weight
        step = min(padded(x.depth), 32 if self.dtype == "float32" else 64)
        across, down = below("k[None, :]", x.depth, step), below("k[:, None]", x.depth, step)
        lines, loop = [], [f"k = {draft.arange(step, 'start')}"]
        loop.append(f"left = {x.load(draft, 'm', 'k[None, :]', rows_test, across)}")
        for start, size in pieces(weight.count, draft.choice["columns"]):
            n, acc = f"n0_{start}[None, :]", f"acc0_{start}"
            lines.append(f"{acc} = tl.zeros(({draft.choice['rows']}, {size}), tl.float32)")
            factor = weight.load(draft, n, "k[:, None]", below(n, weight.count, size), down)
            loop.append(f"{acc} = {draft.dot('left', factor, acc)}")
        sums = (f"acc0_{start}" for start, _ in pieces(weight.count, draft.choice["columns"]))
        loop += awaits(draft, x, sums)
        return [*lines, f"for start in range(0, {x.depth}, {step}):", loop]

    def write(self, choice: Choice) -> Program:
        draft, block = Draft(self, choice), choice["rows"]
        draft.allocate("out", self.outputs[0])
        rows_test = below("m", self.rows, block)
        body: list[str | Lines] = [draft.program_id]
        body.append(f"m = ({draft.arange(block, times('program', block))})[:, None]")
        earlier: list[tuple[int, int]] = []
        for index, layer in enumerate(self.layers):
            weight = layer.linear.weight
            weight = replace(weight, name=self.names[weight.name])
            columns = pieces(weight.count, choice["columns"])
            body += ["", f"# Layer {index}, in pieces of its columns."]
            body += [f"n{index}_{start} = {draft.arange(size, start)}" for start, size in columns]
            body += self._first_products(draft, rows_test) if index == 0 else []
            for start, size in columns:
                n, acc = f"n{index}_{start}[None, :]", f"acc{index}_{start}"
                test = below(n, weight.count, size) if start + size > weight.count else ""
                for k_start, k_size in earlier:
                    k = f"n{index - 1}_{k_start}[:, None]"
                    factor = weight.load(draft, n, k, test, below(k, weight.depth, k_size))
                    left = f"hidden{index - 1}_{k_start}"
                    body.append(f"{acc} = {draft.dot(left, factor, acc if k_start else None)}")
                tests = (rows_test, test)
                lines, value = value_lines(
                    draft, layer.result, {layer.product: acc}, ("m", n), tests
                )
                if layer is self.layers[-1]:
                    body += [*lines, stored(draft, value, n, tests)]
                else:  # the padding may hold NaN, which a weight of zero would not remove
                    value = f"tl.where({test}, {value}, 0.0)" if test else value
                    body += [*lines, f"hidden{index}_{start} = {draft.narrowed(value)}"]
            earlier = columns
        summary = f"A tile of rows passes through {len(self.layers)} layers."
        draft.launch("layers", summary, body, ceil_div(self.rows, block), choice["warps"], 3)
        return draft.finish(["out"])


def _fits(linear: Linear, earlier: int) -> bool:
    weight = linear.weight
    size = weight.spec.numel * weight.spec.torch_dtype.itemsize
    if not earlier:
        is_small = size <= LARGEST_FIRST_WEIGHT_BYTES or linear.x.count >= MANY_ROWS
        return weight.count <= WIDEST_LAYER and is_small
    return earlier < MOST_LAYERS and weight.count <= WIDEST_LAYER and size <= LARGEST_WEIGHT_BYTES


def _next_layer(tail: Tail, fits: Fits, earlier: int) -> Node | None:
    """The layer that alone reads the tail's result, if it fits."""
    try:
        [node] = tail.waiting()
        x, _, linear = linear_factors(node)
    except (ValueError, Unsupported):
        return None
    reads = [arg for arg in (*node.args, *node.kwargs.values()) if tail.holds(arg)]
    is_alone = reads == [x] == tail.nodes[-1:] and tail.is_closed() and tail.is_in_order(x)
    is_alike = tensor_of(x).dtype == tensor_of(tail.nodes[0]).dtype
    return node if is_alone and is_alike and fits(linear, earlier) else None


def follow_layers(first: Node, fits: Fits) -> tuple[tuple[Layer, ...], list[Node], dict[Node, str]]:
    """As many as fit, with their nodes and the roles of their inputs."""
    x, _, linear = linear_factors(first)
    if not fits(linear, 0):
        raise Unsupported("the first layer does not fit")
    layers: list[Layer] = []
    nodes: list[Node] = []
    roles, node = {x: "x"}, first
    while True:
        _, weight, linear = linear_factors(node)
        roles.setdefault(weight, "weight")
        tail = Tail((linear.x.count, linear.weight.count), tensor_of(node).device)
        product = tail.tile("product")
        tail.start(node, product)
        storable = tail.longest()
        following = _next_layer(tail, fits, len(layers) + 1)
        nodes += tail.nodes if following else storable
        layers.append(Layer(linear, product, tail.value(nodes[-1])))
        if not following:
            return tuple(layers), sorted(nodes), roles
        node = following


def match_chain(first: Node, settings: Settings) -> Site | None:
    layers, nodes, roles = follow_layers(first, _fits)
    if len(layers) < 2:
        return None
    return cut(Chain, nodes, roles, settings.matmul_tf32, layers=layers)
