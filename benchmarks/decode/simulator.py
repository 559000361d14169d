"""Runs a schedule's tasks in many interleavings, on memory that records who wrote it.

It shares nothing with the validator. Even what a task reads is derived again, from a Llama layer.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernelwright.decode.schedule.step import MOST_BUNDLED, Shape
from kernelwright.decode.schedule.tasks import Schedule, Task

DEADLOCK, OUT_OF_RANGE, WRONG_LOGITS = "deadlock", "out of range", "wrong logits"
BAD_READ, OVERWRITTEN, TWO_WRITERS = "bad read", "overwritten while read", "two writers"
RANDOM_RUNS = 2

Span = tuple[str, int, int]  # a buffer, and a range of its elements
# Of a task's start (False) or end (True). Of the events that can happen, the lowest does.
Priority = Callable[[int, bool], float]


class Failure(NamedTuple):
    kind: str
    task: int | None = None


class Llama:
    """The buffers of a step, and the values that each result depends on."""

    def __init__(self, shape: Shape, splits: int) -> None:
        self.shape, self.splits = shape, splits
        queries, keys = shape.heads * shape.head_dim, shape.key_heads * shape.head_dim
        self.partial = shape.bundle * shape.head_dim + MOST_BUNDLED
        rows = {"q": queries, "k": keys, "v": keys, "gated": shape.intermediate}
        rows |= {"output": shape.hidden, "down": shape.hidden}
        layer = {role: (count, 1) for role, count in rows.items()}
        layer["attention"] = shape.heads // shape.bundle * splits, self.partial
        layer["merge"] = shape.heads, shape.head_dim
        # The units of each buffer, and the values in a unit.
        self.buffers = {"embedding": (1, shape.hidden), "logits": (shape.vocabulary, 1)}
        for at in range(shape.layers):
            self.buffers |= {f"{at}.{role}": size for role, size in layer.items()}

    def whole(self, buffer: str) -> Span:
        units, width = self.buffers[buffer]
        return buffer, 0, units * width

    def output(self, task: Task) -> Span:
        width = self.buffers[task.operation][1]
        return task.operation, task.first * width, (task.first + task.count) * width

    def inputs(self, task: Task) -> list[Span]:
        if task.operation == "embedding":
            return []
        if task.operation == "logits":
            return [self.whole(f"{self.shape.layers - 1}.down")]
        layer, role = task.operation.split(".")
        stream = f"{int(layer) - 1}.down" if int(layer) else "embedding"
        begin, end = task.first, task.first + task.count
        match role:
            case "attention":
                return [span for unit in range(begin, end) for span in self._attended(layer, unit)]
            case "merge":
                return [span for head in range(begin, end) for span in self._merged(layer, head)]
            case "output":
                return [self.whole(f"{layer}.merge"), (stream, begin, end)]
            case "gated":
                return [self.whole(f"{layer}.output")]
            case "down":
                return [self.whole(f"{layer}.gated"), (f"{layer}.output", begin, end)]
        return [self.whole(stream)]

    def _attended(self, layer: str, unit: int) -> Iterator[Span]:
        """The position decides which split holds the new key and value, so any may need them."""
        shape, bundle = self.shape, unit // self.splits
        for head in range(bundle * shape.bundle, (bundle + 1) * shape.bundle):
            key_head = head * shape.key_heads // shape.heads
            for role, at in (("q", head), ("k", key_head), ("v", key_head)):
                yield f"{layer}.{role}", at * shape.head_dim, (at + 1) * shape.head_dim

    def _merged(self, layer: str, head: int) -> Iterator[Span]:
        bundle, place = divmod(head, self.shape.bundle)
        size = self.shape.head_dim
        for split in range(self.splits):
            unit = (bundle * self.splits + split) * self.partial
            mean, weight = unit + place * size, unit + self.shape.bundle * size + place
            yield f"{layer}.attention", mean, mean + size
            yield f"{layer}.attention", weight, weight + 1


def _out_of_range(schedule: Schedule, model: Llama) -> Failure | None:
    counters = range(max((task.signal + 1 for task in schedule.tasks), default=0))
    for at, task in enumerate(schedule.tasks):
        units, _ = model.buffers.get(task.operation, (-1, 0))
        if not (
            0 <= task.first <= task.first + task.count <= units
            and 0 <= task.queue < schedule.queues
            and task.signal in counters
            and all(counter in counters for counter, _ in task.waits)
        ):
            return Failure(OUT_OF_RANGE, at)
    placed = all(schedule.offsets.get(name, -1) >= 0 for name in model.buffers)
    return None if placed else Failure(OUT_OF_RANGE)


class Machine:
    """For a schedule whose accesses are in range.

    Addresses that no access tells apart share a cell. A cell holds the name of the buffer that was
    last written there, which with the address gives the element, or else the task that is writing.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.tasks, offsets = schedule.tasks, schedule.offsets
        model = Llama(schedule.shape, schedule.splits)
        inputs = [dict.fromkeys(model.inputs(task)) for task in self.tasks]
        outputs, logits = [*map(model.output, self.tasks)], model.whole("logits")
        spans = {logits, *outputs}.union(*inputs)
        edges = sorted({offsets[name] + edge for name, *both in spans for edge in both})
        cell = {edge: at for at, edge in enumerate(edges)}
        tags = {name: name for name in model.buffers}  # the same object compares fastest
        self.cells = len(edges)

        def placed(name: str, begin: int, end: int) -> tuple[slice, list[object]]:
            low, high = cell[offsets[name] + begin], cell[offsets[name] + end]
            return slice(low, high), [tags[name]] * (high - low)

        places = {span: placed(*span) for span in spans}
        self.reads = [[places[span] for span in each] for each in inputs]
        self.writes, self.logits = [places[span] for span in outputs], places[logits]
        self.queues: dict[int, list[int]] = defaultdict(list)
        for at, task in enumerate(self.tasks):
            self.queues[task.queue].append(at)

    def run(self, priority: Priority) -> Failure | None:
        """A task's inputs must be right when it starts and ends. Between, its output is garbage."""
        tasks, left = self.tasks, {queue: each[::-1] for queue, each in self.queues.items()}
        memory: list[object] = [None] * self.cells
        counters: dict[int, int] = defaultdict(int)
        blocked: dict[tuple[int, int], list[int]] = defaultdict(list)
        events: list[tuple[float, int, bool]] = []

        def poll(queue: int) -> None:
            at = left[queue][-1]
            for wait in tasks[at].waits:
                if counters[wait[0]] < wait[1]:
                    return blocked[wait].append(queue)
            heapq.heappush(events, (priority(at, False), at, False))

        for queue in left:
            poll(queue)
        while events:
            _, at, ending = heapq.heappop(events)
            for cells, wanted in self.reads[at]:
                if memory[cells] != wanted:
                    return Failure(OVERWRITTEN if ending else BAD_READ, at)
            cells, result = self.writes[at]
            if not ending:
                if int in map(type, memory[cells]):
                    return Failure(TWO_WRITERS, at)
                memory[cells] = [at] * len(result)
                heapq.heappush(events, (priority(at, True), at, True))
                continue
            memory[cells] = result
            queue, signal = tasks[at].queue, tasks[at].signal
            counters[signal] += 1
            for woken in blocked.pop((signal, counters[signal]), ()):
                poll(woken)
            left[queue].pop()
            if left[queue]:
                poll(queue)
        if stuck := [each[-1] for each in left.values() if each]:
            return Failure(DEADLOCK, min(stuck))
        cells, wanted = self.logits
        return None if memory[cells] == wanted else Failure(WRONG_LOGITS)

    def interleavings(self, chance: random.Random, suspects: Sequence[int]) -> Iterator[Priority]:
        """Holding a queue keeps each of its tasks open until nothing else at all can happen.

        So once each queue has been held, every task has been overtaken by all that can overtake it.
        """
        queue_of, draw = [task.queue for task in self.tasks], chance.random

        def held(queue: int) -> Priority:
            return lambda at, ending: (2 if ending else -1) if queue_of[at] == queue else draw()

        def ranked(queue: int, rank: int) -> Priority:
            return lambda at, _: rank if queue_of[at] == queue else draw()

        yield lambda at, ending: draw() + ending  # as many tasks open as can be
        yield from (lambda at, ending: draw() for _ in range(RANDOM_RUNS))
        yield from map(held, sorted(self.queues, key=lambda queue: queue not in suspects))
        for starved_or_rushed in (2, -1):
            yield ranked(chance.choice(queue_of or [0]), starved_or_rushed)


def failure(schedule: Schedule, seed: int = 0, suspects: Sequence[int] = ()) -> Failure | None:
    """The first that an interleaving shows. Naming suspect queues only finds it sooner."""
    if found := _out_of_range(schedule, Llama(schedule.shape, schedule.splits)):
        return found
    machine = Machine(schedule)
    runs = map(machine.run, machine.interleavings(random.Random(seed), suspects))
    return next(filter(None, runs), None)
