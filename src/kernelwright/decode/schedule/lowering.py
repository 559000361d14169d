"""Cuts a step into tasks, deals them out to queues, and derives their waits from what they read."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.rounding import ceil_div, rounded_up
from kernelwright.decode.schedule.launch import MOST_SPLITS, Launch
from kernelwright.decode.schedule.limits import shape_flaws
from kernelwright.decode.schedule.step import (
    ATTENTION,
    EMBEDDING,
    MERGE,
    PRODUCT,
    Access,
    Operation,
    Shape,
    Step,
    step_of,
)
from kernelwright.decode.schedule.tasks import MOST_QUEUES, MOST_WAITS, Schedule, Task

LINE = 32  # values in a line of the cache, which two buffers should not share


@dataclass(frozen=True)
class Recipe:
    """What a lowering can vary."""

    launch: Launch
    queues: int
    splits: int
    counters: int = 1  # of a product; with more, attention need not wait for other heads' rows

    def flaws(self, shape: Shape) -> list[str]:
        sizes = {
            "queues": (self.queues, MOST_QUEUES),
            "splits": (self.splits, MOST_SPLITS),
            "counters": (self.counters, MOST_WAITS),  # the next product waits for them all
        }
        return self.launch.flaws(shape) + [
            f"there must be 1 to {most} {name}, not {size}"
            for name, (size, most) in sizes.items()
            if not 1 <= size <= most
        ]


def lower(shape: Shape, recipe: Recipe) -> Schedule:
    """The result still has to pass the validator."""
    if found := shape_flaws(shape) or recipe.flaws(shape):
        raise IllegalSchedule(found[0])
    step = step_of(shape, recipe.splits)
    lowering = _Lowering(step, recipe)
    for _, stage in itertools.groupby(step.operations.values(), lambda each: each.sources):
        lowering.add(list(stage))
    given = recipe.launch, recipe.queues, recipe.splits, _offsets(step)
    return Schedule(shape, *given, tuple(lowering.tasks))


def _offsets(step: Step) -> dict[str, int]:
    """All layers use the same few buffers, which therefore stay in L2."""
    places: dict[str, int] = {}
    found, end = {}, 0
    for name, operation in step.operations.items():
        role = "down" if name == EMBEDDING else operation.role
        if role not in places:
            places[role], end = end, end + rounded_up(operation.size, LINE)
        found[name] = places[role]
    return found


def _even_cuts(size: int, parts: int) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(size * part // parts for part in range(parts + 1))


def _shares(sizes: Sequence[int], queues: int) -> list[int]:
    """Operations that run side by side get queues in proportion, so that each has one task."""
    shares = [1] * len(sizes)
    for _ in range(queues - len(sizes)):
        shares[max(range(len(sizes)), key=lambda at: sizes[at] / shares[at])] += 1
    return shares


class _Lowering:
    def __init__(self, step: Step, recipe: Recipe) -> None:
        self.step, self.recipe = step, recipe
        self.tasks: list[Task] = []
        # Each stage begins where the last ended, so queues that it left idle get work first.
        self._queues = itertools.cycle(range(recipe.queues))
        self._numbers = itertools.count()
        # By buffer: the values that a counter stands for, the counter, and its signals.
        self._counters: dict[str, list[tuple[int, int, int, int]]] = {}
        self._waits = functools.cache(self._waits_for)
        self._shares = functools.cache(_shares)

    def add(self, stage: list[Operation]) -> None:
        shares = self._shares(tuple(each.units for each in stage), self.recipe.queues)
        for operation, share in zip(stage, shares, strict=True):
            self._add_tasks(operation, list(self._pieces(operation, share)))

    def _pieces(self, operation: Operation, share: int) -> Iterator[tuple[int, int, int]]:
        """The first unit, the count and the queue of each task."""
        launch = self.recipe.launch
        grain = launch.paging(operation).rows if operation.kind == PRODUCT else 1
        grains, most = ceil_div(operation.units, grain), launch.most_units(operation) // grain
        if operation.kind == MERGE:  # it waits for each bundle that it touches
            most = min(most, (MOST_WAITS - 1) * self.step.shape.bundle + 1)
        if not most:
            raise IllegalSchedule(f"the rows of {operation.role} take too many pages")
        for begin, end in _even_cuts(grains, min(share, grains)):
            queue = next(self._queues)
            for low, high in _even_cuts(end - begin, ceil_div(end - begin, most)):
                first = (begin + low) * grain
                yield first, min((high - low) * grain, operation.units - first), queue

    def _add_tasks(self, operation: Operation, pieces: list[tuple[int, int, int]]) -> None:
        groups = {ATTENTION: self.step.shape.bundles, PRODUCT: self.recipe.counters}
        counters = self._counters[operation.name] = []
        for begin, end in _even_cuts(len(pieces), min(groups.get(operation.kind, 1), len(pieces))):
            signal, low = next(self._numbers), pieces[begin][0]
            for first, count, queue in pieces[begin:end]:
                reads = self.step.reads(operation, first, count)
                # A product's input came from its residual, which is therefore complete too.
                waits = self._waits(*reads[:1] if operation.kind == PRODUCT else reads)
                self.tasks.append(Task(operation.name, first, count, queue, signal, waits))
            span = low * operation.width, (first + count) * operation.width
            counters.append((*span, signal, end - begin))

    def _waits_for(self, *reads: Access) -> tuple[tuple[int, int], ...]:
        return tuple(
            (counter, signals)
            for read in reads
            for begin, end, counter, signals in self._counters[read.buffer]
            if begin < read.end and read.begin < end
        )
