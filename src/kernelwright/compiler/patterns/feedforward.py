"""Two linear layers with a wide hidden layer, which is made and used up a slice at a time."""

import itertools
from dataclasses import dataclass, replace

from torch.fx import Node

from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.compiler.codegen.writer import times
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.chain import Chain, Layer, follow_layers
from kernelwright.compiler.patterns.draft import Draft, Lines, below, pieces
from kernelwright.compiler.patterns.pattern import Choice, cut
from kernelwright.compiler.patterns.products import Linear, Matrix, packed, stored
from kernelwright.compiler.patterns.tail import value_lines
from kernelwright.runtime.program import Program

# With wider ends or fewer rows, two kernels with square tiles are as fast.
WIDEST_END, LEAST_ROWS = 192, 8192
MOST_ACCUMULATORS = 160  # per thread, of both products
WIDEST_PIECE = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class FeedForward(Chain):
    kind = "feedforward"
    knobs = ("rows", "hidden", "warps", "pipeline")

    def choices(self, target: Target) -> list[Choice]:
        first, second = (layer.linear.weight for layer in self.layers)
        size, found = first.spec.torch_dtype.itemsize, []
        shapes = ((64, 4), (128, 8), (128, 4))
        for hidden, stages, (rows, warps) in itertools.product((64, 32, 128), (2, 3), shapes):
            hidden = min(hidden, padded(first.count))
            staged = rows * first.depth + stages * hidden * (first.depth + second.count)
            held = rows * (hidden + second.count) // (32 * warps)
            if held <= MOST_ACCUMULATORS and staged * size <= target.shared_bytes:
                found.append((rows, hidden, warps, stages))
        return [dict(zip(self.knobs, knobs, strict=True)) for knobs in dict.fromkeys(found)]

    def _weights(self, draft: Draft, layer: Layer) -> Matrix:
        weight = layer.linear.weight
        weight = replace(weight, name=self.names[weight.name])
        return packed(draft, weight) if self.tf32 else weight

    def _widen(self, draft: Draft, rows_test: str) -> tuple[list[str], list[str]]:
        """The lines before the loop, and those in it that make a slice of ``activations``."""
        layer, before, loop = self.layers[0], [], []
        x, weight = layer.linear.inputs_of(self).x, self._weights(draft, layer)
        n = "hidden[None, :]"
        test = below(n, weight.count, draft.choice["hidden"])
        for start, size in pieces(x.depth, WIDEST_PIECE):
            left, across, down = f"left_{start}", f"k_{start}[None, :]", f"k_{start}[:, None]"
            in_row, in_column = (
                f"{k} < {x.depth}" * (start + size > x.depth) for k in (across, down)
            )
            before.append(f"k_{start} = {draft.arange(size, start)}")
            before.append(f"{left} = {x.load(draft, 'm', across, rows_test, in_row)}")
            factor = weight.load(draft, n, down, test, in_column)
            loop.append(f"product = {draft.dot(left, factor, 'product' if start else None)}")
        given = {layer.product: "product"}, ("m", n), (rows_test, test)
        lines, value = value_lines(draft, layer.result, *given)
        # The padding may hold NaN, which a weight of zero would not remove.
        value = f"tl.where({test}, {value}, 0.0)" if test else value
        return before, [*loop, *lines, f"activations = {draft.narrowed(value)}"]

    def write(self, choice: Choice) -> Program:
        draft, block, step = Draft(self, choice), choice["rows"], choice["hidden"]
        rows_test, layer = below("m", self.rows, block), self.layers[1]
        before, loop = self._widen(draft, rows_test)
        weight, after = self._weights(draft, layer), []
        draft.allocate("out", self.outputs[0])
        for start, size in pieces(weight.count, WIDEST_PIECE):
            n, k, acc = f"n_{start}[None, :]", "hidden[:, None]", f"acc_{start}"
            tests = rows_test, f"{n} < {weight.count}" * (start + size > weight.count)
            before.append(f"n_{start} = {draft.arange(size, start)}")
            before.append(f"{acc} = tl.zeros(({block}, {size}), tl.float32)")
            factor = weight.load(draft, n, k, tests[1], below(k, weight.depth, step))
            loop.append(f"{acc} = {draft.dot('activations', factor, acc)}")
            lines, value = value_lines(draft, layer.result, {layer.product: acc}, ("m", n), tests)
            after += [*lines, stored(draft, value, n, tests)]
        body: Lines = [
            draft.program_id,
            f"m = ({draft.arange(block, times('program', block))})[:, None]",
            *before,
            f"for start in range(0, {weight.depth}, {step}):",
            [f"hidden = {draft.arange(step, 'start')}", *loop],
            *after,
        ]
        summary = "A tile of rows passes through both layers, a slice of the hidden one at a time."
        programs = ceil_div(self.rows, block)
        draft.launch("layers", summary, body, programs, choice["warps"], choice["pipeline"])
        return draft.finish(["out"])


def _fits(linear: Linear, earlier: int) -> bool:
    if earlier:
        return earlier == 1 and linear.weight.count <= WIDEST_END
    return linear.x.count >= LEAST_ROWS and linear.x.depth <= min(WIDEST_END, linear.weight.count)


def match_feedforward(first: Node, settings: Settings) -> Site | None:
    layers, nodes, roles = follow_layers(first, _fits)
    if len(layers) < 2:
        return None
    site = cut(FeedForward, nodes, roles, settings.matmul_tf32, layers=layers)
    assert isinstance(site.region, FeedForward)
    return None if site.region.is_strict else site
