"""A max or average pool of a large channels-first tensor, which no product precedes."""

import functools
import itertools
import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from torch.fx import Node

from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.target import Target
from kernelwright.compiler.codegen.tail import NEUTRAL, combined, reduce_call
from kernelwright.compiler.codegen.writer import all_of, digit_of, masked, times, total
from kernelwright.compiler.graph.builder import arguments, operation
from kernelwright.compiler.graph.ir import Slide
from kernelwright.compiler.graph.lowering import SLIDING_POOLS, pool_slides
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.draft import Draft, below
from kernelwright.compiler.patterns.pattern import Choice, cut
from kernelwright.compiler.patterns.stream import Stream, is_dense
from kernelwright.runtime.program import Program

MOST_LOADS = 160  # of a thread; all are written out
SPREAD_FROM = 4  # with a stride this long, a warp's load of one tap would touch too many lines
WIDEST_SPREAD = 128


@dataclass(frozen=True)
class Axis:
    name: str  # of the variable that holds the result's position
    size: int
    count: int  # of results
    step: int  # in the input's memory
    slide: Slide

    @property
    def taps(self) -> list[int]:
        """Positions in the input, from ``position * stride``."""
        slide = self.slide
        return [tap * slide.dilation - slide.padding for tap in range(slide.size)]

    def tests(self, tap: int, last: int) -> list[str]:
        """Those that can fail while the position is at most ``last``."""
        start = f"{self.name}_start"
        is_beyond = last * self.slide.stride + tap >= self.size
        return [f"{start} >= {-tap}"] * (tap < 0) + [f"{start} < {self.size - tap}"] * is_beyond

    def counted(self, ahead: int, with_padding: bool) -> int | str:
        """How many elements the mean divides by, for the result ``ahead`` of the position."""
        size, stride, padding = self.slide.size, self.slide.stride, self.slide.padding
        low, high = (-padding, self.size + padding) if with_padding else (0, self.size)
        if low == -padding and (self.count - 1) * stride - padding + size <= high:
            return size
        start = total([f"{self.name}_start", ahead * stride - padding])
        return f"(tl.minimum({start} + {size}, {high}) - tl.maximum({start}, {low}))"


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Stream):
    """A thread makes a strip of results down the last axis but one, and reads each line once."""

    kind = "pool"
    knobs = ("strip", "spread", "warps")
    slides: tuple[Slide, ...]
    reduction: Literal["max", "sum"]
    with_padding: bool
    divisor: int | None

    @functools.cached_property
    def axes(self) -> list[Axis]:
        """All planes, and then the pooled axes."""
        rank, shapes = len(self.slides), (self.inputs["x"].shape, self.outputs[0].shape)
        sizes, counts = ((math.prod(shape[:-rank]), *shape[-rank:]) for shape in shapes)
        names = ("plane", *("slab", "line", "column")[-rank:])
        slides = (Slide(1, 1, 0, 1), *self.slides)
        return [
            Axis(names[at], sizes[at], counts[at], math.prod(sizes[at + 1 :]), slides[at])
            for at in range(rank + 1)
        ]

    @property
    def is_worthwhile(self) -> bool:
        return bool(self._forms())

    def _lines(self, strip: int) -> list[int]:
        """The taps along the strip's axis that its results need."""
        axis = self.axes[-2]
        return sorted({at * axis.slide.stride + tap for at in range(strip) for tap in axis.taps})

    def _forms(self) -> list[tuple[int, int]]:
        *outer, down, across = self.axes
        slide, slabs = across.slide, math.prod(axis.slide.size for axis in outer)
        spreads = [1] * (slide.stride >= SPREAD_FROM and slide.size <= WIDEST_SPREAD) + [0]
        return [
            (strip, spread)
            for spread, strip in itertools.product(spreads, (4, 8, 2, 16, 1))
            if strip <= down.count
            if slabs * len(self._lines(strip)) * (1 if spread else slide.size) <= MOST_LOADS
        ]

    def choices(self, target: Target) -> list[Choice]:
        return [
            dict(zip(self.knobs, (*form, warps), strict=True))
            for warps, form in itertools.product((4, 8), self._forms())
        ]

    def _positions(self, draft: Draft, lanes: int) -> tuple[list[str], str, int]:
        """Lines that set each axis's position, the test of a lane, and the number of programs."""
        *outer, down, across = self.axes
        strip, blocks = draft.choice["strip"], ceil_div(across.count, lanes)
        counts = [*(axis.count for axis in outer), ceil_div(down.count, strip)]
        lane, strips = draft.arange(lanes) + "[:, None]" * draft.choice["spread"], math.prod(counts)
        if blocks * lanes <= 1.1 * across.count:  # little is wasted, and the rest is one scalar
            lines = [f"column = program % {blocks} * {lanes} + {lane}"]
            lines.append(f"rest = program // {blocks}")
            test, programs = below("column", across.count, lanes), strips * blocks
        else:
            lines = [f"lane = program * {lanes} + {lane}", f"column = lane % {across.count}"]
            lines.append(f"rest = lane // {across.count}")
            test = below("lane", strips * across.count, lanes)
            programs = ceil_div(strips * across.count, lanes)
        for at, axis in enumerate([*outer, down]):
            digit = digit_of("rest", math.prod(counts[at + 1 :]), counts[at] if at else None)
            digit = times(digit, strip if axis is down else 1)
            lines.append(f"{axis.name} = {'rest * 0' if digit == '0' else digit}")
        lines += [f"{a.name}_start = {times(a.name, a.slide.stride)}" for a in self.axes]
        return lines, test, programs

    def _loads(self, line: int, choice: Choice, test: str) -> Iterator[str]:
        """Of all that the windows hold at one tap along the strip's axis."""
        *outer, down, across = self.axes
        strip, neutral = choice["strip"], NEUTRAL[self.reduction]
        last = (down.count - 1) // strip * strip
        for *slabs, tap in itertools.product(
            *(axis.taps for axis in outer), [0] if choice["spread"] else across.taps
        ):
            tests = [test, *down.tests(line, last)]
            tests += ["in_window"] if choice["spread"] else across.tests(tap, across.count - 1)
            offset = line * down.step + tap
            for axis, slab in zip(outer, slabs, strict=True):
                tests += axis.tests(slab, axis.count - 1)
                offset += slab * axis.step
            address = total(["corner", offset])
            yield f"tl.load({address}{masked(all_of(tests), neutral)}).to(tl.float32)"

    def _result(self, ahead: int, spread: bool) -> list[str]:
        down, kind = self.axes[-2], self.reduction
        first = ahead * down.slide.stride - down.taps[0]
        parts = (f"line_{first + tap}" for tap in down.taps)
        lines = [f"result = {functools.reduce(functools.partial(combined, kind), parts)}"]
        if spread:
            lines.append(f"result = {reduce_call(kind, 'result', 1)}")
        if kind == "max":
            return lines
        counts = [a.counted(ahead * (a is down), self.with_padding) for a in self.axes]
        fixed = math.prod(count for count in counts if isinstance(count, int))
        varying = [count for count in counts if isinstance(count, str)]
        if self.divisor or not varying:
            return [*lines, f"result *= {1 / (self.divisor or fixed)!r}"]
        return [*lines, f"result /= {times(' * '.join(varying), fixed)}"]

    def write(self, choice: Choice) -> Program:
        draft, (*_, down, across) = Draft(self, choice), self.axes
        strip, kind, width = choice["strip"], self.reduction, 1
        if choice["spread"]:
            width = padded(across.slide.size, 1)
        # With more than an element to a thread, Triton may put neighbours into the same one.
        lanes = max(32 * choice["warps"] // width, 1)
        draft.allocate("out", self.outputs[0])
        body, test, programs = self._positions(draft, lanes)
        if choice["spread"]:
            body.append(f"tap = tl.arange(0, {width})[None, :]")
            gaps = times("tap", across.slide.dilation)
            body.append(f"reached = {total(['column_start', gaps, across.taps[0]])}")
            inside = [f"tap < {across.slide.size}", "reached >= 0", f"reached < {across.size}"]
            body.append(f"in_window = {all_of(inside)}")
        starts = [times(f"{axis.name}_start", axis.step) for axis in self.axes[:-1]]
        starts.append("reached" if choice["spread"] else "column_start")
        body.append(f"corner = x_ptr + ({total(starts)})")
        for line in self._lines(strip):
            name, (first, *others) = f"line_{line - down.taps[0]}", self._loads(line, choice, test)
            body += [f"{name} = {first}", *(f"{name} = {combined(kind, name, x)}" for x in others)]
        counts = [axis.count for axis in self.axes]
        places = (times(a.name, math.prod(counts[at + 1 :])) for at, a in enumerate(self.axes))
        body.append(f"place = out_ptr + ({total(places)})")
        for ahead in range(strip):
            is_short = 0 < down.count % strip <= ahead
            tests = all_of([test, f"{down.name} < {down.count - ahead}" * is_short])
            body += self._result(ahead, bool(choice["spread"]))
            body.append(f"tl.store(place + {ahead * across.count}, result{masked(tests)})")
        summary = f"Each lane pools a strip of {strip} windows."
        draft.launch("windows", summary, [draft.program_id, *body], programs, choice["warps"])
        return draft.finish(["out"])


def match_pool(node: Node, claimed: Collection[Node]) -> Site | None:
    if operation(node) not in SLIDING_POOLS:
        return None
    given, nodes = arguments(node), [node]
    if operation(node).endswith("_with_indices"):
        nodes += node.users
        if len(nodes) != 2 or (nodes[1].target, nodes[1].args[1:]) != (operator.getitem, (0,)):
            return None
    if not (is_dense(given.input) and is_dense(nodes[-1])):
        return None
    return cut(
        Pool,
        nodes,
        {given.input: "x"},
        False,
        slides=tuple(pool_slides(node)),
        reduction="max" if operation(node).startswith("max") else "sum",
        with_padding=getattr(given, "count_include_pad", False),
        divisor=getattr(given, "divisor_override", None),
    )
