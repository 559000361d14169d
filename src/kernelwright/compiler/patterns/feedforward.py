"""Two linear layers with a wide hidden layer, which is made and used up a slice at a time."""

import itertools
from dataclasses import dataclass, replace

from torch.fx import Node

from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.compiler.codegen.writer import times
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.chain import Chain, follow_layers
from kernelwright.compiler.patterns.draft import Draft, Lines, below, ceil_div, padded, pieces
from kernelwright.compiler.patterns.pattern import Choice, cut
from kernelwright.compiler.patterns.products import Linear, packed, stored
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

    def write(self, choice: Choice) -> Program:
        draft, block, step = Draft(self, choice), choice["rows"], choice["hidden"]
        first, second = self.layers
        x = first.linear.inputs_of(self).x
        up, down = (
            replace(w := each.linear.weight, name=self.names[w.name]) for each in self.layers
        )
        if self.tf32:
            up, down = packed(draft, up), packed(draft, down)
        draft.allocate("out", self.outputs[0])
        rows_test = below("m", self.rows, block)
        across, along = (
            below(f"hidden{axes}", up.count, step) for axes in ("[None, :]", "[:, None]")
        )

        body: list[str | Lines] = [draft.program_id]
        body.append(f"m = ({draft.arange(block, times('program', block))})[:, None]")
        loop = [f"hidden = {draft.arange(step, 'start')}"]
        for start, size in pieces(x.depth, WIDEST_PIECE):
            k, left = f"k_{start}", f"left_{start}"
            tests = [
                f"{k}{axes} < {x.depth}" * (start + size > x.depth)
                for axes in ("[None, :]", "[:, None]")
            ]
            body.append(f"{k} = {draft.arange(size, start)}")
            body.append(f"{left} = {x.load(draft, 'm', f'{k}[None, :]', rows_test, tests[0])}")
            factor = up.load(draft, "hidden[None, :]", f"{k}[:, None]", across, tests[1])
            loop.append(f"product = {draft.dot(left, factor, 'product' if start else None)}")
        lines, value = value_lines(
            draft,
            first.result,
            {first.product: "product"},
            ("m", "hidden[None, :]"),
            (rows_test, across),
        )
        # The padding may hold NaN, which a weight of zero would not remove.
        value = f"tl.where({across}, {value}, 0.0)" if across else value
        loop += [*lines, f"activations = {draft.narrowed(value)}"]

        ending = []
        for start, size in pieces(down.count, WIDEST_PIECE):
            n, acc = f"n_{start}[None, :]", f"acc_{start}"
            test = f"{n} < {down.count}" * (start + size > down.count)
            body.append(f"n_{start} = {draft.arange(size, start)}")
            body.append(f"{acc} = tl.zeros(({block}, {size}), tl.float32)")
            factor = down.load(draft, n, "hidden[:, None]", test, along)
            loop.append(f"{acc} = {draft.dot('activations', factor, acc)}")
            given = {second.product: acc}, ("m", n), (rows_test, test)
            lines, value = value_lines(draft, second.result, *given)
            ending += [*lines, stored(draft, value, n, (rows_test, test))]
        body += [f"for start in range(0, {up.count}, {step}):", loop, *ending]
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
