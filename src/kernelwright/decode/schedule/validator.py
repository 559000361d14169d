"""Certifies that a schedule ends, and computes the step, however its queues are interleaved.

Task A *precedes* B if B is later in A's queue, or waits for a counter that A signals, or by a chain
of these. A wait must be for all of a counter's signals, since a count does not say whose they are.
Each task then has a clock: for every queue, how many of its tasks precede this one.
"""

import bisect
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelwright.base.errors import BadInput
from kernelwright.base.target import Target
from kernelwright.decode.schedule.launch import MOST_SPLITS
from kernelwright.decode.schedule.limits import shape_flaws
from kernelwright.decode.schedule.step import LOGITS, PRODUCT, Access
from kernelwright.decode.schedule.tasks import MOST_QUEUES, MOST_WAITS, Schedule, Task

# Beyond these a schedule is refused: no check is ever skipped.
MOST_TASKS, MOST_ARENA = 200_000, 2**28
MOST_COUNT = 2**16 - 1  # a counter's number and its threshold share a word
ALIGNMENT = 4  # values that a thread loads at once
MOST_FLAWS = 20
Clock = NDArray[np.int32]


def flaws(schedule: Schedule, target: Target | None = None) -> list[str]:
    """Empty for a safe schedule. Each check relies on those before, so the first to fail tells."""
    for check in (_sizes, _references, _coverage, _thresholds, _order):
        if found := list(itertools.islice(check(schedule), MOST_FLAWS)):
            return found
    return list(_fit(schedule, target)) if target and target.capability else []


def certify(schedule: Schedule, target: Target | None = None) -> None:
    if found := flaws(schedule, target):
        raise BadInput(f"the schedule is refused: {'; '.join(found[:3])}")


def _named(at: int, task: Task) -> str:
    return f"task {at} ({task.operation} from {task.first})"


def _sizes(schedule: Schedule) -> Iterator[str]:
    yield from shape_flaws(schedule.shape) or schedule.launch.flaws(schedule.shape)
    sizes = len(schedule.tasks), schedule.queues, schedule.splits
    limits = {"tasks": MOST_TASKS, "queues": MOST_QUEUES, "splits": MOST_SPLITS}
    for size, (name, most) in zip(sizes, limits.items(), strict=True):
        if not 1 <= size <= most:
            yield f"there must be 1 to {most} {name}, not {size}"


def _references(schedule: Schedule) -> Iterator[str]:
    operations, launch = schedule.step.operations, schedule.launch
    for name in sorted(operations.keys() ^ schedule.offsets.keys()):
        yield f"{name} has no offset" if name in operations else f"{name[:80]!r} is no buffer"
    for name, offset in schedule.offsets.items():
        if name in operations and (offset % ALIGNMENT or not 0 <= offset <= MOST_ARENA):
            yield f"the offset of {name} must be a multiple of {ALIGNMENT} up to {MOST_ARENA}"
    most = {name: launch.most_units(each) for name, each in operations.items()}
    grain = {name: launch.paging(o).rows for name, o in operations.items() if o.kind == PRODUCT}
    for at, task in enumerate(schedule.tasks):
        if (name := task.operation) not in operations:
            yield f"task {at} is of {name[:80]!r}, which is no operation"
        elif not 1 <= task.count <= most[name]:
            yield f"{_named(at, task)} must have 1 to {most[name]} units, not {task.count}"
        elif not 0 <= task.first <= operations[name].units - task.count:
            yield f"{_named(at, task)} is outside its {operations[name].units} units"
        elif task.first % grain.get(name, 1):
            yield f"{_named(at, task)} must begin at a multiple of {grain[name]}"
        elif not 0 <= task.queue < schedule.queues:
            yield f"{_named(at, task)} is in queue {task.queue}, of {schedule.queues}"
        elif not 0 <= task.signal <= MOST_COUNT or len(task.waits) > MOST_WAITS:
            limits = f"a counter from 0 to {MOST_COUNT}, and have at most {MOST_WAITS} waits"
            yield f"{_named(at, task)} must signal {limits}"


def _writers(schedule: Schedule) -> dict[str, list[int]]:
    """Of each buffer, in the order of what they write."""
    found: dict[str, list[int]] = {name: [] for name in schedule.step.operations}
    for at, task in sorted(enumerate(schedule.tasks), key=lambda pair: pair[1].first):
        found[task.operation].append(at)
    return found


def _coverage(schedule: Schedule) -> Iterator[str]:
    """So every value has one writer, and each key head's token is appended once."""
    for name, writers in _writers(schedule).items():
        spans = [(schedule.tasks[at].first, schedule.tasks[at].count) for at in writers]
        reached = 0
        for first, count in [*spans, (schedule.step.operations[name].units, 0)]:
            if first != reached:
                how_many = "no" if first > reached else "a second"
                yield f"unit {min(first, reached)} of {name} has {how_many} task"
                break
            reached += count


def _thresholds(schedule: Schedule) -> Iterator[str]:
    signals = Counter(task.signal for task in schedule.tasks)
    for at, task in enumerate(schedule.tasks):
        for counter, threshold in task.waits:
            if not 1 <= threshold == signals[counter] <= MOST_COUNT:
                wait = f"waits for {threshold} on counter {counter}"
                yield f"{_named(at, task)} {wait}, which {signals[counter]} tasks signal"


def running_order(schedule: Schedule) -> tuple[list[int], list[int]]:
    """The tasks that can ever run, each after all that precede it; and those that queues stop at.

    Waits and the queues' own order are followed together, since a cycle may need both.
    """
    tasks, order = schedule.tasks, []
    missing = Counter(task.signal for task in tasks)
    queues: list[list[int]] = [[] for _ in range(schedule.queues)]
    for at in reversed(range(len(tasks))):
        queues[tasks[at].queue].append(at)
    ready, blocked = queues.copy(), defaultdict[int, list[list[int]]](list)
    while ready:
        queue = ready.pop()
        while queue:
            task = tasks[queue[-1]]
            if unmet := [counter for counter, _ in task.waits if missing[counter]]:
                blocked[unmet[0]].append(queue)
                break
            order.append(queue.pop())
            missing[task.signal] -= 1
            if not missing[task.signal]:
                ready += blocked.pop(task.signal, [])
    return order, sorted(queue[-1] for queue in queues if queue)


class _Clocks(NamedTuple):
    starts: Clock  # by task and queue
    queues: Clock  # by task
    ends: Clock  # by task: its queue's count once it has ended

    def after(self, tasks: list[int]) -> Clock:
        """The least clock of a task that all of these precede."""
        clock = np.zeros_like(self.starts[0])
        np.maximum.at(clock, self.queues[tasks], self.ends[tasks])
        return clock


def _clocks(schedule: Schedule, order: list[int]) -> _Clocks:
    tasks, size = schedule.tasks, schedule.queues
    starts, ends = np.zeros((len(tasks), size), np.int32), np.zeros(len(tasks), np.int32)
    of_queues = np.zeros((size, size), np.int32)
    of_counters = np.zeros((schedule.counters, size), np.int32)
    for at in order:
        task = tasks[at]
        clock, signalled = of_queues[task.queue], of_counters[task.signal]
        for counter, _ in task.waits:
            np.maximum(clock, of_counters[counter], out=clock)
        starts[at] = clock
        ends[at] = clock[task.queue] = clock[task.queue] + 1
        np.maximum(signalled, clock, out=signalled)
    return _Clocks(starts, np.array([task.queue for task in tasks], np.int32), ends)


def _order(schedule: Schedule) -> Iterator[str]:
    order, stuck = running_order(schedule)
    for at in stuck:
        yield f"deadlock: {_named(at, schedule.tasks[at])} waits for ever"
    if stuck:
        return
    clocks, writers, step = _clocks(schedule, order), _writers(schedule), schedule.step
    readers = defaultdict[Access, list[int]](list)
    for at, task in enumerate(schedule.tasks):
        for access in step.reads(step.operations[task.operation], task.first, task.count):
            readers[access].append(at)
    yield from _early_reads(schedule, clocks, writers, readers)
    yield from _early_writes(schedule, clocks, writers, readers)


def _early_reads(
    schedule: Schedule,
    clocks: _Clocks,
    writers: dict[str, list[int]],
    readers: dict[Access, list[int]],
) -> Iterator[str]:
    """Only the writers of the very range need precede its reader."""

    @functools.cache
    def begins(buffer: str) -> list[int]:
        width = schedule.step.operations[buffer].width
        return [schedule.tasks[at].first * width for at in writers[buffer]]

    for (buffer, begin, end), tasks in readers.items():
        first, last = (bisect.bisect_right(begins(buffer), at) for at in (begin, end - 1))
        needed = clocks.after(writers[buffer][first - 1 : last])
        for early in np.flatnonzero((clocks.starts[tasks] < needed).any(1))[:1]:
            reader = _named(tasks[early], schedule.tasks[tasks[early]])
            yield f"race: {reader} may read {buffer}[{begin}:{end}] before it is written"


def _early_writes(
    schedule: Schedule,
    clocks: _Clocks,
    writers: dict[str, list[int]],
    readers: dict[Access, list[int]],
) -> Iterator[str]:
    """Of two buffers that overlap, every use of one must precede every write of the other."""
    users = {name: tasks.copy() for name, tasks in writers.items()}
    for access, tasks in readers.items():
        users[access.buffer] += tasks
    names = list(users)
    used = np.stack([clocks.after(users[name]) for name in names])
    used[names.index(LOGITS)] = MOST_TASKS + 1  # the sampler reads them after the step
    written = np.stack([clocks.starts[writers[name]].min(0) for name in names])
    begins = np.array([schedule.offsets[name] for name in names])
    ends = begins + [schedule.step.operations[name].size for name in names]
    for at, name in enumerate(names):
        others = np.flatnonzero((begins[:at] < ends[at]) & (ends[:at] > begins[at]))
        ordered = (used[others] <= written[at]).all(1) | (used[at] <= written[others]).all(1)
        for other in others[~ordered][:1]:
            yield f"race: {names[other]} and {name} overlap, and may be in use together"


def _fit(schedule: Schedule, target: Target) -> Iterator[str]:
    """A block that is not resident would keep the others waiting."""
    if schedule.shape.dtype == "float32":
        yield "float32 runs only on the CPU"
    if schedule.queues > target.multiprocessors:
        yield f"{schedule.queues} queues need as many multiprocessors, not {target.multiprocessors}"
    if (needed := schedule.launch.shared_bytes(schedule.shape)) > target.shared_bytes:
        yield f"a block needs {needed} bytes of shared memory, and has {target.shared_bytes}"
