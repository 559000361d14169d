"""Each rule of the validator, on a schedule that breaks only that rule."""

from dataclasses import replace

import pytest

from kernelwright import BadInput
from kernelwright.base.target import Target
from kernelwright.decode.schedule.launch import PERSISTENT, Launch
from kernelwright.decode.schedule.lowering import Recipe, lower
from kernelwright.decode.schedule.step import Shape
from kernelwright.decode.schedule.validator import MOST_FLAWS, MOST_TASKS, certify, flaws

SHAPE = Shape(2, 32, 48, 4, 2, 16, 40)
RECIPE = Recipe(Launch(PERSISTENT, 8, 2, 2, 0, 8192, 4), queues=4, splits=2)
BASE = lower(SHAPE, RECIPE)


def tasks_of(operation, schedule=BASE):
    return [at for at, task in enumerate(schedule.tasks) if task.operation == operation]


def edited(at, schedule=BASE, **changes):
    tasks = list(schedule.tasks)
    tasks[at] = tasks[at]._replace(**changes)
    return replace(schedule, tasks=tuple(tasks))


def placed(name, offset, schedule=BASE):
    return replace(schedule, offsets={**schedule.offsets, name: offset})


GATED, ATTENTION = tasks_of("0.gated")[0], tasks_of("0.attention")[0]
[(OUTPUT_COUNTER, OUTPUTS)] = BASE.tasks[GATED].waits
APART = replace(BASE, offsets={name: 1000 * at for at, name in enumerate(BASE.offsets)})
BROKEN = {
    "head_dim is 24": replace(BASE, shape=replace(SHAPE, head_dim=24)),
    "must divide num_attention_heads": replace(BASE, shape=replace(SHAPE, key_heads=3)),
    "weights must be": replace(BASE, shape=replace(SHAPE, head_weights="int3")),
    "the ring holds": replace(BASE, launch=replace(RECIPE.launch, depth=8)),
    "flight must be": replace(BASE, launch=replace(RECIPE.launch, flight=8)),
    "tasks, not 0": replace(BASE, tasks=()),
    f"tasks, not {MOST_TASKS + 1}": replace(BASE, tasks=BASE.tasks[:1] * (MOST_TASKS + 1)),
    "queues, not 257": replace(BASE, queues=257),
    "splits, not 33": replace(BASE, splits=33),
    "0.attention has no offset": replace(BASE, offsets={}),
    "'2.q' is no buffer": placed("2.q", 0),
    "offset of 0.q": placed("0.q", -4),
    "offset of 0.k": placed("0.k", 10_002),
    "offset of 0.v": placed("0.v", 2**40),
    "is no operation": edited(1, operation="q"),
    "units, not 0": edited(1, count=0),
    "1 to 1 units, not 2": edited(ATTENTION, count=2),
    "outside its 40 units": edited(-1, first=40),
    "outside its 64 units": edited(1, first=-4),
    "must begin at a multiple of 4": edited(1, first=2),
    "queue 4, of 4": edited(1, queue=4),
    "queue -1, of 4": edited(1, queue=-1),
    "must signal a counter from 0": edited(-1, signal=2**16),
    "at most 8 waits": edited(1, waits=BASE.tasks[1].waits * 9),
    "of logits has no task": replace(BASE, tasks=BASE.tasks[:-1]),
    "of logits has a second task": replace(BASE, tasks=(*BASE.tasks, BASE.tasks[-1])),
    f"waits for {OUTPUTS - 1} on": edited(GATED, waits=((OUTPUT_COUNTER, OUTPUTS - 1),)),
    f"waits for {OUTPUTS + 1} on": edited(GATED, waits=((OUTPUT_COUNTER, OUTPUTS + 1),)),
    "which 0 tasks signal": edited(GATED, waits=((999, 0),)),
    "deadlock: task 0": edited(0, waits=((0, 1),)),
    "may read 0.output[0:32] before": edited(GATED, waits=()),
    "0.k and 0.v overlap": placed("0.v", APART.offsets["0.k"] + 28, APART),
    "embedding and 0.output overlap": placed("0.output", APART.offsets["embedding"], APART),
    "1.down and logits overlap": placed("logits", APART.offsets["1.down"], APART),
}
SAFE = {
    "as lowered": BASE,
    "buffers that touch": placed("0.v", APART.offsets["0.k"] + 32, APART),
    "a dead buffer's place": placed("logits", APART.offsets["1.gated"], APART),
    "one queue and no waits": replace(
        BASE, tasks=tuple(task._replace(queue=0, waits=()) for task in BASE.tasks)
    ),
    "listed queue by queue": replace(BASE, tasks=(*sorted(BASE.tasks, key=lambda t: -t.queue),)),
}


@pytest.mark.parametrize("flaw", BROKEN)
def test_a_broken_rule_is_named(flaw):
    assert flaw in flaws(BROKEN[flaw])[0]


@pytest.mark.parametrize("case", SAFE)
def test_a_safe_schedule_is_accepted(case):
    assert flaws(SAFE[case]) == []


def test_queues_that_block_each_other_are_a_deadlock():
    """Waits alone have no cycle, and no task waits for one of its own queue."""
    front, other_front, back, other_back = tasks_of("logits")
    schedule = edited(back, queue=0, signal=100)
    schedule = edited(other_back, schedule, queue=1, signal=101)
    waits = BASE.tasks[front].waits
    schedule = edited(front, schedule, queue=0, waits=(*waits, (101, 1)))
    assert flaws(edited(other_front, schedule, queue=1)) == []
    found = flaws(edited(other_front, schedule, queue=1, waits=(*waits, (100, 1))))
    assert [flaw.partition(" (")[0] for flaw in found] == [
        f"deadlock: task {at}" for at in (front, other_front)
    ]


def test_a_race_is_found_among_over_8000_tasks():
    shape = Shape(16, 2048, 8192, 32, 8, 64, 128256)
    schedule = lower(shape, replace(RECIPE, queues=108, splits=13))
    assert len(schedule.tasks) > 8000 and flaws(schedule) == []
    [flaw] = flaws(edited(tasks_of("15.down", schedule)[-1], schedule, waits=()))
    assert "may read 15.gated" in flaw


def test_a_reader_needs_only_the_writers_of_its_own_range():
    schedule = lower(SHAPE, replace(RECIPE, queues=8, counters=2))
    first, *_, last = tasks_of("0.attention", schedule)
    own, others = schedule.tasks[first].waits, schedule.tasks[last].waits
    assert not {*own} & {*others} and flaws(schedule) == []
    alone = replace(edited(first, schedule, queue=8, waits=(others[0], *own[1:])), queues=9)
    assert "may read 0.q[0:32]" in flaws(alone)[0]


def test_every_block_must_be_resident():
    needed = RECIPE.launch.shared_bytes(SHAPE)
    assert flaws(BASE, Target("card", 90, needed, 4)) == []
    crowded, large = flaws(BASE, Target("card", 90, needed - 1, 3))
    assert "4 queues need" in crowded and f"needs {needed} bytes" in large


def test_a_refusal_is_short():
    lost = replace(BASE, tasks=tuple(task._replace(queue=9) for task in BASE.tasks))
    assert len(flaws(lost)) == MOST_FLAWS < len(BASE.tasks)
    with pytest.raises(BadInput, match=r"refused: task 0 [^;]*; task 1 [^;]*; task 2 [^;]*$"):
        certify(lost)
