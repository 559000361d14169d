"""The simulator that the validator is judged by, and the study that uses it."""

import itertools
import json
import random
from dataclasses import replace

import pytest

from benchmarks.decode import simulator
from benchmarks.decode import validator as study
from benchmarks.decode.mutations import MUTATIONS, mutated
from benchmarks.decode.simulator import Llama, Machine, failure
from benchmarks.page import RESULTS
from kernelwright.decode.schedule import validator
from kernelwright.decode.schedule.launch import PERSISTENT, Launch
from kernelwright.decode.schedule.lowering import Recipe, lower
from kernelwright.decode.schedule.step import Shape

RECIPE = Recipe(Launch(PERSISTENT, 8, 2, 2, 0, 8192, 4), queues=4, splits=2)
BASE = lower(Shape(2, 32, 48, 4, 2, 16, 40), RECIPE)


def first_of(operation):
    return next(at for at, task in enumerate(BASE.tasks) if task.operation == operation)


def edited(at, **changes):
    tasks = list(BASE.tasks)
    tasks[at] = tasks[at]._replace(**changes)
    return replace(BASE, tasks=tuple(tasks))


def aliased(moved, other):
    return replace(BASE, offsets={**BASE.offsets, moved: BASE.offsets[other]})


def elements(spans):
    return {(name, at) for name, begin, end in spans for at in range(begin, end)}


def test_what_the_validator_takes_a_task_to_read_covers_what_it_needs():
    for seed in range(25):
        schedule = study.small_schedule(seed)
        model, step = Llama(schedule.shape, schedule.splits), schedule.step
        assert model.buffers == {name: (o.units, o.width) for name, o in step.operations.items()}
        for task in schedule.tasks:
            stated = step.reads(step.operations[task.operation], task.first, task.count)
            needed = elements(model.inputs(task))
            assert needed <= elements(stated), (seed, task)
            # A merge is charged with its bundles' other heads too.
            assert task.operation.endswith("merge") or needed == elements(stated), (seed, task)


BROKEN = {
    simulator.DEADLOCK: edited(1, waits=((0, 2),)),
    simulator.BAD_READ: edited(first_of("0.k"), waits=()),
    simulator.OVERWRITTEN: aliased("logits", "1.down"),
    simulator.TWO_WRITERS: aliased("0.k", "0.v"),
    simulator.OUT_OF_RANGE: edited(-1, count=99),
    simulator.WRONG_LOGITS: replace(BASE, tasks=BASE.tasks[:-1]),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_each_kind_of_failure_is_shown(kind):
    schedule = BROKEN[kind]
    if kind == simulator.OVERWRITTEN:  # on one queue, so that no other task reads it first
        schedule = replace(schedule, tasks=tuple(t._replace(queue=0) for t in schedule.tasks))
    assert failure(schedule).kind == kind


def test_the_last_layers_value_at_the_same_address_is_stale():
    at, a_layer_early = first_of("1.gated"), BASE.tasks[first_of("0.gated")].waits
    schedule = replace(edited(at, waits=a_layer_early, queue=4), queues=5)
    assert BASE.offsets["1.output"] == BASE.offsets["0.output"]
    rushed = Machine(schedule).run(lambda task, _: task != at)
    assert rushed == (simulator.BAD_READ, at)


def test_holding_a_task_finds_a_race_that_fair_timing_misses():
    """Nothing waits for a spare task, which reads what the last layer overwrites."""
    base = lower(replace(BASE.shape, layers=3), RECIPE)
    merge, after_merges = base.tasks[first_of("0.merge")], base.tasks[first_of("0.down")].waits
    spare = merge._replace(queue=4, signal=base.counters, waits=after_merges)
    apart = {name: 1000 * at for at, name in enumerate(base.offsets)}
    harmless = replace(base, queues=5, tasks=(*base.tasks, spare), offsets=apart)
    racy = replace(harmless, offsets=apart | {"2.attention": apart["0.attention"]})
    machine, chance, clock = Machine(racy), random.Random(0), itertools.count()
    assert not any(machine.run(lambda *_: next(clock) + chance.uniform(0, 20)) for _ in range(20))
    assert failure(harmless) is None
    assert {failure(racy, seed).task for seed in range(20)} == {len(base.tasks)}


@pytest.fixture(scope="module")
def sample():
    return study.summary(each for seed in range(16) for each in study.small_outcomes(seed))


def test_no_unsafe_mutant_is_accepted(sample):
    assert sample["value"] == 0
    assert sample["unsafe"] > 400 and sample["well_formed"] > sample["unsafe"] / 2
    assert sample["safe_accepted"] > sample["safe_refused"]
    assert [row["kind"] for row in sample["rows"] if not row["mutants"]] == [study.REAL_SIZE]


@pytest.mark.parametrize(
    ("rule", "kind"),
    [
        ("_coverage", "shrink a task"),
        ("_thresholds", "lower a threshold"),
        ("_order", "block queues on each other"),
        ("_early_reads", "split a counter"),
        ("_early_writes", "alias a buffer with a recent one"),
    ],
)
def test_the_study_catches_a_validator_that_lacks_a_rule(monkeypatch, rule, kind):
    monkeypatch.setattr(validator, rule, lambda *_: iter(()))
    assert study.summary(study.outcomes(BASE, [[kind]] * 20, seed=0))["value"] > 0


def test_a_mutant_depends_only_on_its_seed_and_is_counted_once():
    before = BASE.text()
    first, again = ([*study.outcomes(BASE, zip(MUTATIONS), seed=1)] for _ in range(2))
    assert first == again and BASE.text() == before
    assert study.summary(first + again)["mutants"] == len(first)


def test_a_mutation_without_a_place_gives_no_mutant():
    alone = lower(BASE.shape, replace(RECIPE, queues=1))
    assert mutated(alone, ["move to another queue"], random.Random(0)) is None


def test_the_recorded_study_meets_its_target():
    result = json.loads((RESULTS / "decode-validator.json").read_bytes())
    assert [row["kind"] for row in result["rows"]][:-2] == [*MUTATIONS]
    assert sum(row["unsafe"] for row in result["rows"]) >= study.LEAST_UNSAFE
    assert (result["value"], result["real"]["refused"]) == (0, 0)
    assert result["real_size_tasks"] > 8000
