"""The tuner's decisions, with a made-up card in place of the workers."""

import itertools
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.target import Target
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.judge.workers import Worker, WorkerCrashed, WorkerError, WorkerTimeout
from kernelwright.search import tuner as tuning
from kernelwright.search.candidates import Candidate, candidate_named
from kernelwright.search.tuner import Tuner
from kernelwright.search.workshop import Workshop
from tests.support import TF32, region_of

NO_MEMORY = WorkerError("OutOfMemoryError: CUDA out of memory.")


class Card:
    """Deeper pipelines are faster, up to five stages. The library takes ``library_ms``."""

    def __init__(self):
        self.timed, self.verified, self.library_ms, self.seconds = [], [], 5.0, 0.0
        self.faults, self.library_fault, self.wrong = iter(()), None, 0
        self.compile_seconds = 0.0

    def call(self, function, timeout, program=None, **_):
        if function == "ceiling":
            return 1e12
        if not program["kernels"]:
            if self.library_fault:
                raise self.library_fault
            return self.library_ms, 0
        schedule = Schedule.parse(program["launcher"].split("Schedule: ")[1].splitlines()[0])
        if function == "compile_program":
            time.sleep(self.compile_seconds)
            return "too much shared memory" if schedule.pipeline > 5 else None
        if function == "verify_program":
            self.verified.append(str(schedule))
            return "off by one" if len(self.verified) <= self.wrong else None
        self.timed.append(str(schedule))
        time.sleep(self.seconds)
        if fault := next(self.faults, None):
            raise fault
        return 1 + 1 / schedule.pipeline, 100 * schedule.pipeline


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(Worker, "call", lambda _, *args, **given: card.call(*args, **given))
    monkeypatch.setattr(Worker, "start", lambda _: None)
    monkeypatch.setattr(Target, "of", lambda _: Target.named("sm_90"))
    return card


@pytest.fixture(scope="module")
def region():
    inputs = torch.empty(8, 64, 32, 32), torch.empty(64, 64, 3, 3)
    return region_of(lambda x, w: F.conv2d(x, w).relu(), inputs, TF32)[0]


def searched(region, budget=60.0, **options):
    with Workshop(3) as workshop:
        tuner = Tuner(torch.device("cuda:0"), TF32, workshop, **options)
        tuner.search({region: 1}, budget)
        winner = tuner.winner(region, guess=True)
    return tuner, winner and winner.name


def outcomes(tuner, region):
    return [trial.outcome for trial in tuner.store.trials(region.key).values()]


def test_the_search_climbs_prunes_and_verifies_its_winner(card, region):
    tuner, winner = searched(region)
    assert "pipeline(5)" in winner
    assert card.verified == [winner]
    assert "pruned" in outcomes(tuner, region)
    assert not any("pipeline(6)" in name for name in card.timed)
    assert len(set(card.timed)) == len(card.timed)


def test_a_second_run_measures_nothing(card, region):
    _, winner = searched(region)
    card.timed.clear()
    assert searched(region)[1] == winner
    assert (card.timed, card.verified) == ([], [winner])


def test_a_larger_budget_goes_on_where_a_smaller_one_stopped(card, region):
    card.seconds = 0.3
    tuner, _ = searched(region, budget=1.0)
    assert not tuner.store.search(region.key)[1]
    assert len(card.timed) <= 6
    card.seconds = 0.0
    assert "pipeline(5)" in searched(region)[1]


def test_a_hang_and_a_fault_cost_one_candidate_each(card, region):
    card.faults = iter([WorkerTimeout("hung"), None, WorkerCrashed("illegal address")])
    tuner, winner = searched(region)
    assert [outcomes(tuner, region).count(each) for each in ("timeout", "crashed")] == [1, 1]
    assert winner in card.timed


def test_a_wrong_leader_never_wins(card, region):
    card.wrong = 1
    _, winner = searched(region)
    assert card.verified[0] != winner == card.verified[1]


def test_the_library_wins_where_it_is_faster_unless_kernels_are_forced(card, region):
    card.library_ms = 0.5
    assert searched(region)[1].startswith("library")
    assert searched(region, force=True)[1].startswith("tile")


def test_a_winner_keeps_within_the_memory_limit(card, region):
    assert "pipeline(3)" in searched(region, most_bytes=300)[1]


def test_without_a_budget_the_cost_model_picks(card, region):
    _, winner = searched(region, budget=0)
    assert card.timed == card.verified == [winner]


def test_a_wrong_guess_is_followed_by_the_next(card, region):
    card.wrong = 1
    _, winner = searched(region, budget=0)
    assert card.verified[0] != winner == card.verified[1]


def test_a_trial_that_outlasts_the_budget_still_counts(card, region):
    card.seconds = 2.0
    _, winner = searched(region, budget=1.0)
    assert card.timed == card.verified == [winner]


def test_kernels_get_a_turn_when_only_the_library_was_timed_within_the_budget(card, region):
    card.compile_seconds = 1.0
    _, winner = searched(region, budget=0.5)
    assert card.timed == card.verified == [winner]


def test_a_library_at_the_floor_ends_the_search_without_a_guess(card, region):
    card.library_ms, card.compile_seconds = 1e-6, 0.5
    assert searched(region)[1].startswith("library")
    assert card.timed == []


def test_a_kernel_wins_only_where_the_library_was_timed(card, region):
    card.library_fault = NO_MEMORY
    with Workshop(3) as workshop:
        tuner = Tuner(torch.device("cuda:0"), TF32, workshop)
        tuner.search({region: 1}, 60.0)
        assert tuner.winners([region], lambda _: False) == {}
        assert tuner.gain_ms(region) is None
        card.library_fault = None
        tuner.search({region: 1}, 60.0)
        assert "pipeline(5)" in tuner.winners([region], lambda _: False)[region].name
        assert tuner.gain_ms(region) == pytest.approx(5.0 - 1.2)


def test_ctrl_c_keeps_the_best_so_far(card, region, monkeypatch):
    wait, waits = tuning.wait, itertools.count()

    def interrupted(*args, **keywords):
        if len(card.timed) >= 3 and next(waits) == 0:
            raise KeyboardInterrupt
        return wait(*args, **keywords)

    monkeypatch.setattr(tuning, "wait", interrupted)
    tuner, winner = searched(region)
    assert tuner.interrupted
    assert winner in card.timed
    assert not tuner.store.search(region.key)[1]


@pytest.mark.gpu
def test_a_real_fault_on_the_card_costs_one_candidate():
    inputs = torch.empty(64, 64, device="cuda"), torch.empty(64, 64, device="cuda")
    region, _ = region_of(F.linear, inputs, TF32)
    good = candidate_named(region, str(Schedule()))
    [kernel] = good.program.kernels
    # A device-side trap spoils the context as an illegal address does, and touches no memory.
    trap = "tl.inline_asm_elementwise('trap;', '=r', [], tl.int32, is_pure=False, pack=1)"
    broken = replace(kernel, source=f"{kernel.source}    {trap}\n")
    bad = Candidate("broken", replace(good.program, kernels=(broken,)))
    with Workshop(1) as workshop:
        tuner = Tuner(torch.device("cuda:0"), TF32, workshop)
        for candidate in (bad, good):
            tuner._time(region, candidate, workshop.runner.worker)
    assert sorted(outcomes(tuner, region)) == ["crashed", "timed"]


def test_no_region_is_charged_for_a_search_whose_library_lacked_memory(card, region):
    inputs = torch.empty(8, 64, 32, 32), torch.empty(64, 64, 3, 3)
    other = region_of(lambda x, w: F.conv2d(x, w).abs(), inputs, TF32)[0]
    card.library_fault = NO_MEMORY
    with Workshop(3) as workshop:
        tuner = Tuner(torch.device("cuda:0"), TF32, workshop)
        tuner.search({region: 1, other: 1}, 60.0)
    assert [tuner.store.search(each.key) for each in (region, other)] == [(0.0, False)] * 2


@pytest.mark.parametrize("starved", [1, 10**6])
def test_a_search_is_charged_for_the_trials_that_had_memory(card, region, starved):
    card.faults, card.seconds = itertools.repeat(NO_MEMORY, starved), 0.05
    with Workshop(3) as workshop:
        tuner = Tuner(torch.device("cuda:0"), TF32, workshop)
        began = time.monotonic()
        tuner.search({region: 1}, 60.0)
        took = time.monotonic() - began
    seconds, finished = tuner.store.search(region.key)
    assert not finished
    assert (seconds > took / 2) == (starved == 1)


def test_a_lack_of_memory_is_not_held_against_a_candidate(card, region):
    card.faults = iter([NO_MEMORY])
    tuner, _ = searched(region)
    assert list(tuner.out_of_memory) == card.timed[:1]
    assert card.timed[0] not in tuner.store.trials(region.key)
    assert card.timed[0] in searched(region)[0].store.trials(region.key)
