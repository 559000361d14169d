"""The tuner's decisions, with a made-up card in place of the workers."""

import functools
import itertools
import math
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.database import Database
from kernelwright.base.files import digest
from kernelwright.base.store import Trial
from kernelwright.base.target import Target
from kernelwright.compiler.codegen.generate import program_name
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.judge.workers import Worker, WorkerCrashed, WorkerError, WorkerTimeout
from kernelwright.measure.timer import NOT_CAPTURED
from kernelwright.optimizer.searched import ceilings_of, describe_trials, search_progress
from kernelwright.search import campaign, lab
from kernelwright.search import tuner as tuning
from kernelwright.search.baseline import PASS_MS
from kernelwright.search.candidates import (
    ESTIMATE,
    Candidate,
    Proposer,
    candidate_named,
    is_library,
)
from kernelwright.search.tuner import Tuner
from kernelwright.search.workshop import Workshop
from tests.support import TF32, region_of

CARD = torch.device("cuda:0")
NO_MEMORY = WorkerError("OutOfMemoryError: CUDA out of memory.")


class Card:
    """Deeper pipelines are faster, up to five stages. The library takes ``library_ms``."""

    def __init__(self):
        self.timed, self.verified, self.library_ms, self.seconds = [], [], 5.0, 0.0
        self.faults, self.library_fault, self.wrong = iter(()), None, 0
        self.compile_seconds, self.free_bytes = 0.0, 2**36
        self.log, self.replayed = [], set()  # each step, with the name of its program
        self.before_step = lambda step, name: None

    def steps(self, step):
        return [name for each, name in self.log if each == step]

    def call(self, function, timeout, program=None, device_time=None, **_):
        if function == "ceiling":
            return 1e12
        step = function.removesuffix("_program") if program["kernels"] else "library"
        self.log.append((step, program["name"]))
        self.before_step(step, program["name"])
        if function == "time_program":
            self.replayed.add(device_time)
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
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (card.free_bytes, 2**36))
    return card


@pytest.fixture(scope="module")
def region():
    inputs = torch.empty(8, 64, 32, 32), torch.empty(64, 64, 3, 3)
    return region_of(lambda x, w: F.conv2d(x, w).relu(), inputs, TF32)[0]


def searched(region, budget=60.0, **options):
    with Workshop(3) as workshop:
        tuner = Tuner(CARD, TF32, workshop, **options)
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


def test_progress_is_in_the_order_of_timing_and_leaves_out_wrong_kernels(card, region):
    card.wrong = 1
    tuner, winner = searched(region)
    found, trials = search_progress({region: 2}, tuner), tuner.store.trials(region.key)
    order = [name for _, name in tuner.timings]
    assert [name for name in order if not is_library(name)] == card.timed
    times = [math.inf if name == card.verified[0] else 2 * trials[name].ms for name in order]
    records = [[at + 1, ms] for at, ms in enumerate(times) if ms < min([math.inf, *times[:at]])]
    assert found == {"measurements": len(order), "from_store": 0, "progress": records}
    assert records[-1][1] == 2 * trials[winner].ms
    again = search_progress({region: 2}, searched(region)[0])
    assert again == found | {"from_store": len(order), "progress": [[len(order), records[-1][1]]]}


def test_a_regions_trials_are_described_beside_its_floor(card, region):
    tuner, winner = searched(region)
    ceilings = ceilings_of([], [region], tuner)
    found = describe_trials(region, winner, tuner, ceilings)
    assert ceilings == pytest.approx({"tf32": 1e12, "bandwidth": 1e12})
    assert found["flops"] == 2 * 8 * 64 * 30 * 30 * 64 * 9
    assert found["floor"] == {"ms": pytest.approx(found["flops"] / 1e9), "bound": "compute"}
    assert (found["chosen_ms"], {*found["library_ms"].values()}) == (1.2, {card.library_ms})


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
    assert not searched(region)[0].is_kept_from_winning(region)
    tuner, winner = searched(region, most_bytes=300)
    assert "pipeline(3)" in winner and tuner.is_kept_from_winning(region)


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


@pytest.mark.parametrize("is_waiting", [True, False])
def test_time_in_which_another_job_has_the_device_is_made_up_for(
    card, region, monkeypatch, is_waiting
):
    """The clock is made up. The first trial takes one and a half budgets."""
    now, turn, turns = [0.0], campaign.Campaign._turn, []
    clock = SimpleNamespace(monotonic=lambda: now[0])
    release = threading.Event()
    card.before_step = lambda step, name: step == "compile" or release.wait(30)

    def slow_turn(self, deadline):
        turns.append(now[0])
        now[0] += 90 * (len(turns) == 1)
        release.set()
        turn(self, deadline)

    for module in (campaign, tuning):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(campaign.Campaign, "_turn", slow_turn)
    with Workshop(3) as workshop:
        workshop.librarians(CARD, 1)[0].worker.is_waiting = is_waiting
        tuner = Tuner(CARD, TF32, workshop)
        tuner.search({region: 1}, 60)
    assert (len(turns) > 1) == is_waiting
    assert tuner.store.search(region.key)[0] == (0 if is_waiting else 90)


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
        tuner = Tuner(CARD, TF32, workshop)
        tuner.search({region: 1}, 60.0)
        assert tuner.winners([region], lambda _: False) == {}
        assert tuner.gain_ms(region) is None
        card.library_fault = None
        tuner.search({region: 1}, 60.0)
        assert "pipeline(5)" in tuner.winners([region], lambda _: False)[region].name
        assert tuner.gain_ms(region) == pytest.approx(5.0 - 1.2)


def test_ctrl_c_keeps_the_best_so_far(card, region, monkeypatch):
    wait, waits = campaign.wait, itertools.count()

    def interrupted(*args, **keywords):
        if len(card.timed) >= 3 and next(waits) == 0:
            raise KeyboardInterrupt
        return wait(*args, **keywords)

    monkeypatch.setattr(campaign, "wait", interrupted)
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
        tuner = Tuner(CARD, TF32, workshop)
        for candidate in (bad, good):
            tuner.time(region, candidate, workshop.runner.worker)
    assert sorted(outcomes(tuner, region)) == ["crashed", "timed"]


def test_no_region_is_charged_for_a_search_whose_library_lacked_memory(card, region):
    inputs = torch.empty(8, 64, 32, 32), torch.empty(64, 64, 3, 3)
    other = region_of(lambda x, w: F.conv2d(x, w).abs(), inputs, TF32)[0]
    card.library_fault = NO_MEMORY
    with Workshop(3) as workshop:
        tuner = Tuner(CARD, TF32, workshop)
        tuner.search({region: 1, other: 1}, 60.0)
    assert [tuner.store.search(each.key) for each in (region, other)] == [(0.0, False)] * 2


@pytest.mark.parametrize("starved", [1, 10**6])
def test_a_search_is_charged_for_the_trials_that_had_memory(card, region, starved):
    card.faults, card.seconds = itertools.repeat(NO_MEMORY, starved), 0.05
    with Workshop(3) as workshop:
        tuner = Tuner(CARD, TF32, workshop)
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


def lookalikes(region, count):
    """Regions that the tuner takes for distinct, at no cost of capturing each."""
    copies = [replace(region) for _ in range(count)]
    for index, copy in enumerate(copies):
        vars(copy).update(vars(region), key=digest(region.key, index))
    return copies


@pytest.fixture(autouse=True)
def walking(request, monkeypatch):
    """Fitting a model would take longer than these searches. test_models.py has the guided ones."""
    if "card" in request.fixturenames:
        monkeypatch.setattr(lab.Lab, "proposer", lambda self, r: lab.Proposer(r, self.target, True))


@pytest.fixture
def proposals(region, monkeypatch):
    """Limits each region to so many schedules that run, and spares the cost model's time."""
    proposer, schedules, ranked_for = Proposer(region, Target.named("sm_90")), [], []
    generated = functools.cache(functools.partial(candidate_named, region))

    def named(other, name):
        if is_library(name):
            return candidate_named(other, name)
        return Candidate(name, replace(generated(name).program, name=program_name(other)))

    class FewProposals:
        def __init__(self, region, *_):
            ranked_for.append(region)
            self.region, self.left = region, iter(schedules)

        def propose(self, trials, _):
            name = next((name for name in self.left if name not in trials), None)
            return name and named(self.region, name)

    def limit(count):
        first = Schedule.parse(proposer.propose({}, None).name)
        varied = itertools.product((4, 8), (False, True), (16, 32, 64), (2, 3, 4, 5))
        for warps, swap, depth, stages in itertools.islice(varied, count):
            changes = {"warps": warps, "swap": swap, "tile": (64, 64, depth), "pipeline": stages}
            schedules.append(str(replace(first, **changes)))
        return ranked_for

    monkeypatch.setattr(lab, "Proposer", FewProposals)
    monkeypatch.setattr(tuning, "candidate_named", named)
    return limit


def tuned(uses, budget=60.0, cores=3, guess=False, **options):
    with Workshop(cores) as workshop:
        tuner = Tuner(CARD, TF32, workshop, **options)
        tuner.search(uses, budget)
        return tuner, tuner.winners(uses, lambda _: guess)


def interrupt_after(card, monkeypatch, compilations):
    """Ends a search at a given amount of work, which no budget in seconds could."""
    turn = campaign.Campaign._turn

    def interrupted(self, deadline):
        if len(card.steps("compile")) >= compilations:
            raise KeyboardInterrupt
        turn(self, deadline)

    monkeypatch.setattr(campaign.Campaign, "_turn", interrupted)


def test_the_budget_follows_the_time(card, region, proposals, monkeypatch):
    proposals(48)
    interrupt_after(card, monkeypatch, 52)
    light, heavy, middling = lookalikes(region, 3)
    with Workshop(2) as workshop:
        tuner = Tuner(CARD, TF32, workshop)
        # A region waits for its baseline, which a busy machine may time after all compilations.
        for each in (light, heavy, middling):
            for library in tuner.libraries(each):
                tuner.store.add_trial(each.key, Trial(library.name, "timed", card.library_ms))
        tuner.search({light: 1, heavy: 9, middling: 3}, 60.0)
    compiled = Counter(card.steps("compile"))
    counts = [compiled[program_name(each)] for each in (heavy, middling, light)]
    assert counts == pytest.approx([27, 16, 9], abs=4)  # as the roots of their times
    seconds = [tuner.store.search(each.key)[0] for each in (heavy, middling, light)]
    assert seconds[0] > seconds[1] > seconds[2] > 0


def test_a_region_near_its_floor_yields_to_one_far_above(card, region, proposals, monkeypatch):
    proposals(48)
    interrupt_after(card, monkeypatch, 20)
    near, far = lookalikes(region, 2)
    with Workshop(2) as workshop:
        tuner = Tuner(CARD, TF32, workshop)
        least = tuner.floor(campaign.region_work(near)).ms
        tuner.store.add_trial(near.key, Trial("tile(64,64,32)", "timed", 1.01 * least))
        tuner.search({near: 2, far: 1}, 60.0)
    assert card.steps("compile").count(program_name(far)) >= 16


def test_each_heavy_region_has_a_first_kernel_before_any_has_a_second(card, region, proposals):
    proposals(4)
    uses = dict(zip(lookalikes(region, 3), (3, 10, 4), strict=True))
    tuned(uses, cores=2, force=True)
    heaviest_first = [program_name(each) for each in sorted(uses, key=uses.get, reverse=True)]
    assert card.steps("compile")[:3] == card.steps("library")[:3] == heaviest_first


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_the_baseline_keeps_the_layout_of_the_input(card, proposals, layout):
    proposals(1)
    x, weight = torch.empty(8, 64, 32, 32), torch.empty(64, 64, 3, 3)
    x = x.contiguous(memory_format=torch.channels_last) if layout == "channels_last" else x
    regions = lookalikes(region_of(lambda x, w: F.conv2d(x, w).relu(), (x, weight), TF32)[0], 2)
    store, first = Tuner(CARD, TF32, None).store, []

    def look(step, _):
        if step == "library" and len(card.steps(step)) == 3:
            first.extend(name for r in regions for name in store.trials(r.key) if "library" in name)

    card.before_step = look
    tuned(dict.fromkeys(regions, 1))
    assert first == [f"library({layout})"] * 2


def test_repeated_regions_are_tuned_once(card, region, proposals):
    proposals(3)
    repeats = [replace(region) for _ in range(5)]
    _, winners = tuned(dict.fromkeys(repeats, 1))
    assert list(winners) == repeats
    steps = Counter(step for step, _ in card.log)
    assert steps == {"library": 2, "compile": 3, "time": 3, "verify": 1}


def test_a_spent_budget_is_not_spent_again_on_many_regions(card, region, proposals):
    ranked_for = proposals(48)
    card.compile_seconds = 0.1
    card.before_step = lambda step, _: time.sleep(0.2 * (step == "library"))
    uses = dict.fromkeys(lookalikes(region, 200), 1)
    began = time.monotonic()
    tuner, winners = tuned(uses, budget=1.0)
    took = time.monotonic() - began
    assert 1.0 <= sum(tuner.store.search(each.key)[0] for each in uses) < min(took, 3.0)
    # Work goes to the regions that can win: no more than one librarian reaches in the time.
    assert max(len(winners), len(ranked_for)) <= len(card.steps("library")) <= 6
    card.log.clear()
    assert tuned(uses, budget=1.0)[1] == winners
    assert card.log == []


def test_the_cost_of_scheduling_is_linear_in_the_regions(card, region, proposals, monkeypatch):
    proposals(2)
    costs, read = Counter(), Database.rows

    def counted_rows(*given, **equal):
        rows = read(*given, **equal)
        costs["rows"] += 1 + len(rows)
        return rows

    def count_lines(frame, event, _):
        costs["lines"] += event == "line"
        return count_lines if frame.f_globals["__name__"].startswith(campaign.__package__) else None

    def cost_per_region(regions):
        costs.clear()
        tracer = sys.gettrace()
        sys.settrace(count_lines)
        try:
            tuner, winners = tuned(dict.fromkeys(regions, 1))
        finally:
            sys.settrace(tracer)
        each = {name: cost / len(regions) for name, cost in costs.items()}
        assert list(winners) == regions
        assert all(tuner.store.search(region.key)[1] for region in regions)
        return each

    monkeypatch.setattr(Database, "rows", counted_rows)
    regions = lookalikes(region, 140)
    few, many = cost_per_region(regions[:20]), cost_per_region(regions[20:])
    assert many["rows"] < 1.2 * few["rows"]
    assert many["lines"] < 1.5 * few["lines"]


def test_compilers_and_librarians_all_work_at_once(card, region, proposals):
    proposals(1)
    meeting, met = threading.Barrier(8 + 6), threading.Event()

    def meet(step, _):
        if step in ("compile", "library") and not met.is_set():
            meeting.wait(timeout=30)
            met.set()

    card.before_step = meet
    assert len(tuned(dict.fromkeys(lookalikes(region, 20), 1), cores=16)[1]) == 20
    assert met.is_set()


@pytest.mark.parametrize(
    ("device", "cores", "regions", "free_gib", "count"),
    [
        ("cuda", 16, 1, 64, 1),
        ("cuda", 16, 9, 64, 3),
        ("cuda", 64, 99, 64, 6),
        ("cuda", 4, 99, 64, 1),
        ("cuda", 16, 99, 9, 2),
        ("cpu", 16, 99, 64, 1),
    ],
)
def test_librarians_are_limited(card, device, cores, regions, free_gib, count):
    card.free_bytes = free_gib * 2**30
    assert len(Workshop(cores).librarians(torch.device(device), regions)) == count


def test_only_the_first_librarian_keeps_its_context(card, region, proposals, monkeypatch):
    proposals(1)
    stopped = []
    monkeypatch.setattr(Worker, "stop", lambda worker: stopped.append(worker))
    with Workshop(8) as workshop:
        Tuner(CARD, TF32, workshop).search(dict.fromkeys(lookalikes(region, 9), 1), 60.0)
        assert [lane.worker in stopped for lane in workshop.librarians(CARD, 9)] == [0, 1, 1]


def test_a_region_whose_library_fails_is_left_alone(card, region, proposals):
    proposals(48)
    card.library_fault, card.compile_seconds = WorkerError("InductorError"), 0.1
    uses = dict.fromkeys(lookalikes(region, 2), 1)
    assert tuned(uses)[1] == {}
    assert len(card.steps("compile")) < 48
    assert len(tuned(uses, budget=0, guess=True)[1]) == 2


def test_another_layout_is_no_baseline(card, region):
    with Workshop(3) as workshop:
        tuner = Tuner(CARD, TF32, workshop)
        for name, ms in (("library(channels_last)", 9.0), (str(Schedule()), 2.0)):
            tuner.store.add_trial(region.key, Trial(name, "timed", ms))
        assert tuner.winner(region, guess=False) is None
        tuner.store.add_trial(region.key, Trial("library(channels_first)", "timed", 3.0))
        assert tuner.winner(region, guess=False).name == str(Schedule())
        assert tuner.gain_ms(region) == 1.0


def test_guesses_are_compiled_side_by_side(card, region, proposals):
    proposals(1)
    meeting = threading.Barrier(3)
    card.before_step = lambda step, _: step == "compile" and meeting.wait(timeout=30)
    uses = dict.fromkeys(lookalikes(region, 6), 1)
    assert len(tuned(uses, budget=0, cores=4, guess=True, force=True)[1]) == 6


def test_late_verifications_yield_to_the_library(card, region, proposals, monkeypatch):
    proposals(1)
    monkeypatch.setattr(tuning, "VERIFICATION_SECONDS", 0.5)
    card.before_step = lambda step, _: time.sleep(0.6 * (step == "verify"))
    uses = dict(zip(lookalikes(region, 4), (1, 4, 2, 3), strict=True))
    tuner, winners = tuned(uses, cores=2)
    kernels = [uses[each] for each, winner in winners.items() if winner.program.kernels]
    assert (len(winners), kernels) == (4, [4, 3])
    assert [tuner.gain_ms(each) for each in uses] == [0, 3.5, 0, 3.5]


def test_device_times_are_kept_apart_from_the_others(card, region, proposals):
    proposals(2)
    tuned({region: 1})
    assert card.replayed == {False}
    card.replayed.clear()
    card.log.clear()
    tuned({region: 1}, device_time=True)
    assert card.replayed == {True}
    assert (len(card.steps("library")), len(card.steps("time"))) == (1, 2)


def test_a_baseline_in_device_time_is_the_anchor_and_a_price_for_its_tail(card, region):
    tuner, _ = searched(region, device_time=True)
    [baseline] = tuner.ranked(region, library=True)
    moved_ms = 2 * region.outputs[0].nbytes / 1e12 * 1e3
    assert baseline.candidate == ESTIMATE
    assert baseline.ms == pytest.approx(card.library_ms + PASS_MS + moved_ms)


def test_a_failed_capture_costs_one_candidate_and_its_process(card, region, monkeypatch):
    card.faults, stopped = iter([WorkerError(f"{NOT_CAPTURED}: it synchronizes")]), []
    monkeypatch.setattr(Worker, "stop", lambda worker: stopped.append(worker))
    with Workshop(3) as workshop:
        tuner = Tuner(CARD, TF32, workshop, device_time=True)
        tuner.search({region: 1}, 60.0)
        assert stopped.count(workshop.runner.worker) == 1
    assert NOT_CAPTURED in tuner.store.trials(region.key)[card.timed[0]].detail
    assert outcomes(tuner, region).count("failed") == 1
