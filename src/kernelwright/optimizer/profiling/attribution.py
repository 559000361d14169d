"""Finds each kernel's step, modules and operator in the profiler's records, and so its work."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from kernelwright.optimizer.profiling.events import Event
from kernelwright.optimizer.profiling.ledger import Key, Work, key_of

COMPILED_CODE = "compiled code"


@dataclass(frozen=True)
class Place:
    """Where in the model a span of the host's time lies."""

    step: int
    modules: tuple[str, ...] = ("",)  # that are being called, outermost first
    phase: str = "forward"
    operator: Event | None = None  # the outermost that does work itself
    work: Work | None = None  # all of that operator's
    in_copy: bool = False  # the operator is making an argument contiguous
    compiled: Event | None = None

    @property
    def operator_name(self) -> str | None:
        return self.operator.name if self.operator else None


@dataclass(frozen=True)
class Launch:
    """One run of a kernel. On a CPU, of an operator or of the compiled code between operators."""

    event: Event
    place: Place
    ns: int


@dataclass
class Step:
    span: Event
    launches: list[Launch] = field(default_factory=list)  # in the order in which they were made
    spans: list[Event] = field(default_factory=list)  # on the host

    @property
    def ns(self) -> int:
        return sum(launch.ns for launch in self.launches)


def attributed(
    events: Sequence[Event], calls: Mapping[Key, list[Work]], on_card: bool
) -> list[Step]:
    spans = [event for event in events if event.kind not in ("kernel", "launch")]
    spans.sort(key=lambda event: (event.start, -event.end))
    steps = [Step(span) for span in spans if span.kind == "step"]
    placed = _placed(spans, [step.span.start for step in steps], calls)
    for span, place in placed:
        steps[place.step].spans.append(span)
    for launch in _kernels(events, placed, steps) if on_card else _operators(placed):
        steps[launch.place.step].launches.append(launch)
    return steps


def _step_at(starts: Sequence[int], time: int) -> int:
    return max(bisect_right(starts, time) - 1, 0)


def _placed(
    spans: Sequence[Event], starts: Sequence[int], calls: Mapping[Key, list[Work]]
) -> list[tuple[Event, Place]]:
    parents = _parents(spans)
    delegating = {parents[at] for at, span in enumerate(spans) if span.kind == "subclass"}
    places: list[Place] = []
    makers: dict[int, tuple[str, ...]] = {}  # the modules, by the number of autograd's node
    numbers: list[int] = []
    seen: Counter[tuple[int, Key]] = Counter()
    for at, (span, parent) in enumerate(zip(spans, parents, strict=True)):
        place = Place(_step_at(starts, span.start)) if parent is None else places[parent]
        if span.kind == "module":
            if span.name:  # every place is within the model itself already
                place = replace(place, modules=(*place.modules, span.name))
        elif span.kind == "node":
            # An update of a view makes several nodes, of which only the first is announced.
            nearest = bisect_right(numbers, span.sequence)
            modules = makers[numbers[nearest - 1]] if nearest else ("",)
            place = Place(place.step, modules, "backward")
        elif span.kind == "compiled":
            place = replace(place, compiled=span)
        elif place.operator:
            if span.name in ("aten::contiguous", "aten::clone"):
                place = replace(place, in_copy=True)
        elif span.kind in ("operator", "wrapper") and at not in delegating:
            if works := calls.get(key := key_of(span.name, span.shapes)):
                work = works[seen[place.step, key] % len(works)]
                seen[place.step, key] += 1
                place = replace(place, operator=span, work=work)
            elif span.kind == "operator":
                place = replace(place, operator=span)
        if place.phase == "forward" and span.sequence >= (numbers[-1] if numbers else 0):
            # Each operator shows the next node's number, so the last to show it made that node.
            makers[span.sequence] = place.modules
            numbers.append(span.sequence)
        places.append(place)
    return list(zip(spans, places, strict=True))


def _parents(spans: Sequence[Event]) -> list[int | None]:
    """For spans in the order of their starts. Those of unknown origin need not nest."""
    parents: list[int | None] = []
    stacks: dict[int, list[int]] = defaultdict(list)
    for at, span in enumerate(spans):
        stack = stacks[span.lane]
        while stack and spans[stack[-1]].end <= span.start:
            stack.pop()
        parents.append(stack[-1] if stack else None)
        if span.kind != "other":
            stack.append(at)
    return parents


def _kernels(
    events: Sequence[Event], placed: Sequence[tuple[Event, Place]], steps: Sequence[Step]
) -> list[Launch]:
    # The profiler's notes on its own overhead are numbered otherwise, and must not displace ours.
    by_id = {span.id: place for span, place in placed if span.kind == "other"}
    by_id |= {span.id: place for span, place in placed if span.kind != "other"}
    launched = {event.id: event.start for event in events if event.kind == "launch"}
    starts = [step.span.start for step in steps]
    launches = []
    for kernel in sorted((e for e in events if e.kind == "kernel"), key=lambda e: (e.id, e.start)):
        place = by_id.get(kernel.link) if kernel.link else None
        place = place or Place(_step_at(starts, launched.get(kernel.id, kernel.start)))
        launches.append(Launch(kernel, place, kernel.end - kernel.start))
    return launches


def _operators(placed: Sequence[tuple[Event, Place]]) -> list[Launch]:
    compiled = [span for span, _ in placed if span.kind == "compiled"]
    outer = {span.id for span, after in pairwise(compiled) if after.start < span.end}
    within: Counter[int] = Counter()
    for span, place in placed:
        if place.operator is span and place.compiled:
            within[place.compiled.id] += span.end - span.start
    launches = []
    for span, place in placed:
        if place.operator is span:
            launches.append(Launch(span, place, span.end - span.start))
        elif place.compiled is span and not place.operator and span.id not in outer:
            own_ns = span.end - span.start - within[span.id]
            launches.append(Launch(replace(span, name=COMPILED_CODE), place, own_ns))
    return launches


def typical(steps: Sequence[Step]) -> list[Step]:
    """The middle half by time, without the first step, in which the profiler sets itself up."""
    ranked = sorted(steps[1:], key=lambda step: step.ns)
    return ranked[len(ranked) // 4 : len(ranked) - len(ranked) // 4]
