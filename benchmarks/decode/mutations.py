"""Seeded changes to a schedule. Some are harmless: it is for the simulator to say which.

Most repair the thresholds that they upset, so that counting signals cannot give them away.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from kernelwright.decode.schedule.tasks import Schedule, Task

T = TypeVar("T")


class Inapplicable(Exception):
    """The schedule has no place for this mutation."""


class Draft:
    """A schedule that is being changed."""

    def __init__(self, schedule: Schedule, chance: random.Random) -> None:
        self.base, self.chance, self.queues = schedule, chance, schedule.queues
        self.tasks, self.offsets = list(schedule.tasks), dict(schedule.offsets)
        self.operations = schedule.step.operations

    def finished(self) -> Schedule:
        return replace(self.base, queues=self.queues, offsets=self.offsets, tasks=(*self.tasks,))

    def one_of(self, choices: Sequence[T]) -> T:
        if not choices:
            raise Inapplicable
        return self.chance.choice(choices)

    def where(self, wanted: Callable[[Task], object]) -> list[int]:
        return [at for at, task in enumerate(self.tasks) if wanted(task)]

    def pick(self, wanted: Callable[[Task], object] = bool) -> tuple[int, Task]:
        at = self.one_of(self.where(wanted))
        return at, self.tasks[at]

    def near(self, at: int, wanted: Callable[[Task], object]) -> tuple[int, Task]:
        """Another task. Near ones make the subtler faults, so half of the draws are of those."""
        others = sorted(set(self.where(wanted)) - {at}, key=lambda other: abs(other - at))
        other = self.one_of(others[: self.one_of((self.queues, len(others)))])
        return other, self.tasks[other]

    def edit(self, at: int, **changes: Any) -> None:
        self.tasks[at] = self.tasks[at]._replace(**changes)

    def take_wait(self, least: int = 0) -> tuple[int, int, int]:
        """Removes one with at least that threshold. Gives its task, counter and threshold."""
        at, task = self.pick(lambda task: any(value >= least for _, value in task.waits))
        wait = self.one_of([wait for wait in task.waits if wait[1] >= least])
        self.edit(at, waits=tuple(each for each in task.waits if each != wait))
        return at, *wait

    def add_wait(self, at: int, counter: int, threshold: int | None = None) -> None:
        if threshold is None:
            threshold = len(self.where(lambda task: task.signal == counter))
        self.edit(at, waits=(*self.tasks[at].waits, (counter, threshold)))

    def redirect(self, counter: int, *counters: int) -> None:
        """Those who wait for ``counter`` wait for all the signals of ``counters`` instead."""
        signals = Counter(task.signal for task in self.tasks)
        whole = {each: signals[each] for each in counters if signals[each]}
        for at in self.where(lambda task: counter in dict(task.waits)):
            kept = {each: value for each, value in self.tasks[at].waits if each != counter}
            self.edit(at, waits=tuple((kept | whole).items()))

    def recount(self, *counters: int) -> None:
        for counter in counters:
            self.redirect(counter, counter)

    def new_counter(self, *tasks: int) -> int:
        counter = 1 + max(task.signal for task in self.tasks)
        for at in tasks:
            self.edit(at, signal=counter)
        return counter

    def fuse_counters(self) -> tuple[int, int]:
        """Gives the counter that is left, and the one that is gone."""
        at, task = self.pick()
        gone = self.near(at, lambda other: other.signal != task.signal)[1].signal
        for each in self.where(lambda other: other.signal == gone):
            self.edit(each, signal=task.signal)
        return task.signal, gone

    def two_buffers(self) -> tuple[str, str]:
        first, second = self.chance.sample([*self.operations], 2)
        return first, second


def drop_a_wait(draft: Draft) -> None:
    draft.take_wait()


def drop_every_wait_for_a_counter(draft: Draft) -> None:
    draft.redirect(draft.pick()[1].signal)


def lower_a_threshold(draft: Draft) -> None:
    at, counter, threshold = draft.take_wait(least=2)
    draft.add_wait(at, counter, draft.one_of((threshold - 1, draft.one_of(range(1, threshold)))))


def raise_a_threshold(draft: Draft) -> None:
    at, counter, threshold = draft.take_wait()
    draft.add_wait(at, counter, threshold + 1)


def retarget_a_wait(draft: Draft) -> None:
    at, counter, _ = draft.take_wait()
    draft.add_wait(at, draft.near(at, lambda task: task.signal != counter)[1].signal)


def wait_for_an_earlier_counter(draft: Draft) -> None:
    at, counter, _ = draft.take_wait()
    draft.add_wait(at, draft.one_of(range(counter)[-3:]))


def add_a_wait(draft: Draft) -> None:
    at, task = draft.pick()
    draft.add_wait(at, draft.near(at, lambda other: other.signal != task.signal)[1].signal)


def change_a_signal(draft: Draft) -> None:
    at, task = draft.pick()
    draft.edit(at, signal=draft.near(at, lambda other: other.signal != task.signal)[1].signal)


def change_a_signal_and_recount(draft: Draft) -> None:
    at, task = draft.pick()
    signal = draft.near(at, lambda other: other.signal != task.signal)[1].signal
    draft.edit(at, signal=signal)
    draft.recount(task.signal, signal)


def exchange_two_signals(draft: Draft) -> None:
    at, task = draft.pick()
    other_at, other = draft.near(at, lambda other: other.signal != task.signal)
    draft.edit(at, signal=other.signal)
    draft.edit(other_at, signal=task.signal)


def merge_two_counters(draft: Draft) -> None:
    kept, gone = draft.fuse_counters()
    draft.redirect(gone, kept)
    draft.recount(kept)


def wait_for_part_of_a_shared_counter(draft: Draft) -> None:
    """Each threshold is still the number of tasks that its waiter needs."""
    kept, gone = draft.fuse_counters()
    for at, task in enumerate(draft.tasks):
        waits = tuple((kept if each == gone else each, value) for each, value in task.waits)
        draft.edit(at, waits=waits)


def split_a_counter(draft: Draft) -> None:
    """One waiter is left with only one of the parts."""
    waiter, counter, _ = draft.take_wait(least=2)
    signallers = draft.where(lambda task: task.signal == counter)
    part = draft.chance.sample(signallers, draft.one_of(range(1, len(signallers))))
    parts = counter, draft.new_counter(*part)
    draft.redirect(counter, *parts)
    draft.add_wait(waiter, draft.one_of(parts))


def move_to_another_queue(draft: Draft) -> None:
    at, task = draft.pick()
    draft.edit(at, queue=draft.one_of([*{*range(draft.queues)} - {task.queue}]))


def swap_within_a_queue(draft: Draft) -> None:
    at, task = draft.pick()
    other_at, other = draft.near(at, lambda other: other.queue == task.queue)
    draft.tasks[at], draft.tasks[other_at] = other, task


def move_within_a_queue(draft: Draft) -> None:
    at, task = draft.pick()
    place, _ = draft.near(at, lambda other: other.queue == task.queue)
    draft.tasks.insert(place, draft.tasks.pop(at))


def block_queues_on_each_other(draft: Draft) -> None:
    """Each of a ring of queues waits for a task that the next has behind its own waiting one.

    All are of one operation, so waits alone have no cycle, and none is for the waiter's own queue.
    """
    size, counts = draft.one_of((2, 2, 3)), Counter(task.operation for task in draft.tasks)
    name = draft.one_of([name for name, count in counts.items() if count >= 2 * size])
    if draft.queues < size:
        raise Inapplicable
    chosen = sorted(draft.chance.sample(draft.where(lambda task: task.operation == name), 2 * size))
    fronts, backs = chosen[:size], chosen[size:]
    for at, queue in enumerate(draft.chance.sample(range(draft.queues), size)):
        draft.edit(fronts[at], queue=queue)
        draft.edit(backs[at], queue=queue)
        shared, own = draft.tasks[backs[at]].signal, draft.new_counter(backs[at])
        draft.redirect(shared, shared, own)
        draft.add_wait(fronts[at - 1], own)


def overtake_an_indirect_producer(draft: Draft) -> None:
    """On a queue of their own, a task stands before an earlier one whose signal it doesn't name."""
    at, early = draft.pick()
    late_at, late = draft.near(
        at, lambda task: task.signal > early.signal and early.signal not in dict(task.waits)
    )
    draft.tasks[min(at, late_at)] = late._replace(queue=draft.queues)
    draft.tasks[max(at, late_at)] = early._replace(queue=draft.queues)
    draft.queues += 1


def shift_a_buffer(draft: Draft) -> None:
    name = draft.one_of([*draft.offsets])
    draft.offsets[name] += draft.one_of((-1, 1)) * draft.one_of((1, 4, 8, 32, 32, 64, 128))


def alias_two_buffers(draft: Draft) -> None:
    moved, other = draft.two_buffers()
    draft.offsets[moved] = draft.offsets[other]


def alias_a_buffer_with_a_recent_one(draft: Draft) -> None:
    names = [*draft.operations]
    at = draft.one_of(range(1, len(names)))
    draft.offsets[names[at]] = draft.offsets[draft.one_of(names[:at][-4:])]


def overlap_the_ends_of_two_buffers(draft: Draft) -> None:
    moved, other = draft.two_buffers()
    last = draft.offsets[other] + draft.operations[other].size - 1
    draft.offsets[moved] = last - last % draft.one_of((1, 4, 32, 32))


def reuse_a_buffer_and_drop_a_wait(draft: Draft) -> None:
    """A task that no longer waits may overwrite what is still being read."""
    at, _, _ = draft.take_wait()
    other = draft.near(at, lambda task: task.operation != draft.tasks[at].operation)[1]
    draft.offsets[draft.tasks[at].operation] = draft.offsets[other.operation]


def drop_a_task(draft: Draft) -> None:
    draft.recount(draft.tasks.pop(draft.pick()[0]).signal)


def duplicate_a_task(draft: Draft) -> None:
    at, task = draft.pick()
    draft.tasks.insert(at, task._replace(queue=draft.one_of(range(draft.queues))))
    draft.recount(task.signal)


def grow_a_task(draft: Draft) -> None:
    (at, task), more = draft.pick(), draft.one_of((1, 4, 16))
    draft.edit(at, first=task.first - draft.one_of((0, more)), count=task.count + more)


def shrink_a_task(draft: Draft) -> None:
    less = draft.one_of((1, 4))
    at, task = draft.pick(lambda task: task.count > less)
    draft.edit(at, first=task.first + draft.one_of((0, less)), count=task.count - less)


def move_the_edge_between_two_tasks(draft: Draft) -> None:
    """They signal different counters, which then no longer stand for the same rows."""
    ends = {(task.operation, task.first + task.count): at for at, task in enumerate(draft.tasks)}
    pairs = [
        (before, at)
        for at, task in enumerate(draft.tasks)
        if (before := ends.get((task.operation, task.first))) is not None
        and draft.tasks[before].signal != task.signal
        and task.count > 1
    ]
    left_at, right_at = draft.one_of(pairs)
    left, right = draft.tasks[left_at], draft.tasks[right_at]
    grain = draft.base.launch.paging(draft.operations[left.operation]).rows
    count = draft.one_of(range(grain, left.count + right.count, grain))
    draft.edit(left_at, count=count)
    draft.edit(right_at, first=left.first + count, count=left.count + right.count - count)


def exchange_the_work_of_two_tasks(draft: Draft) -> None:
    """Each keeps its queue, signal and waits."""
    at, task = draft.pick()
    other_at, other = draft.near(at, lambda other: other.signal != task.signal)
    for place, work in ((at, other), (other_at, task)):
        draft.edit(place, operation=work.operation, first=work.first, count=work.count)


MUTATIONS = {
    mutation.__name__.replace("_", " "): mutation
    for mutation in (
        drop_a_wait,
        drop_every_wait_for_a_counter,
        lower_a_threshold,
        raise_a_threshold,
        retarget_a_wait,
        wait_for_an_earlier_counter,
        add_a_wait,
        change_a_signal,
        change_a_signal_and_recount,
        exchange_two_signals,
        merge_two_counters,
        wait_for_part_of_a_shared_counter,
        split_a_counter,
        move_to_another_queue,
        swap_within_a_queue,
        move_within_a_queue,
        block_queues_on_each_other,
        overtake_an_indirect_producer,
        shift_a_buffer,
        alias_two_buffers,
        alias_a_buffer_with_a_recent_one,
        overlap_the_ends_of_two_buffers,
        reuse_a_buffer_and_drop_a_wait,
        drop_a_task,
        duplicate_a_task,
        grow_a_task,
        shrink_a_task,
        move_the_edge_between_two_tasks,
        exchange_the_work_of_two_tasks,
    )
}


def mutated(schedule: Schedule, kinds: Sequence[str], chance: random.Random) -> Schedule | None:
    """None if one of the kinds does not apply."""
    draft = Draft(schedule, chance)
    try:
        for kind in kinds:
            MUTATIONS[kind](draft)
    except Inapplicable:
        return None
    return draft.finished()
