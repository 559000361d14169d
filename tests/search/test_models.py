"""Cost models and the guided search, on a made-up card that departs from the analytic estimate."""

import functools
import itertools
import math
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks import search as contest
from benchmarks.drawn_regions import drawn_region
from kernelwright.base.store import Example, Store
from kernelwright.base.target import Target
from kernelwright.compiler.codegen.generate import program_name
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.judge.workers import Worker
from kernelwright.search import lab as lab_module
from kernelwright.search.cost import CostModel
from kernelwright.search.guided import GuidedProposer
from kernelwright.search.lab import Lab
from kernelwright.search.models import DEFAULT, Analytic, fitted
from kernelwright.search.models.features import features_of, importances, residuals
from kernelwright.search.models.prior import prior
from kernelwright.search.tuner import Tuner
from kernelwright.search.workshop import Workshop
from tests.support import TF32, sites_of

CARD, H100 = torch.device("cuda:0"), Target.named("sm_90")


@pytest.fixture(scope="module")
def regions():
    sizes = [(2048, 512), (4096, 256), (1024, 1024), (8192, 384), (3072, 768)]
    inputs = [torch.empty(shape) for m, n in sizes for shape in ((m, n), (n, n))]

    def layers(*given):
        return [F.linear(x, w).relu() for x, w in zip(given[::2], given[1::2], strict=True)]

    return [site.region for site in sites_of(layers, inputs, TF32)[1]]


def true_ms(region, schedule):
    quirks = 1.6 ** (schedule.warps == 8) * 0.6**schedule.swap * 1.5**schedule.pack_weight
    return CostModel(region.computation, H100).ms(schedule) * quirks


@pytest.fixture
def card(monkeypatch, regions):
    by_name, timed = {program_name(region): region for region in regions}, []

    def call(_, function, timeout, program=None, **rest):
        if function != "time_program":
            return 1e15 if function == "ceiling" else None
        if not program["kernels"]:
            return 100.0, 0
        timed.append(Schedule.parse(program["launcher"].split("Schedule: ")[1].splitlines()[0]))
        return true_ms(by_name[program["name"]], timed[-1]), 0

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(Worker, "start", lambda _: None)
    monkeypatch.setattr(Target, "of", lambda _: H100)
    return timed


@functools.cache
def examples_of(region, count):
    lab, costs = Lab(CARD, TF32, None), CostModel(region.computation, H100)
    drawn = itertools.islice(contest.random_candidates(region, lab, random.Random(0)), count)
    schedules = [Schedule.parse(each.name) for each in drawn]
    return [
        Example(region.key, str(s), features_of(costs, s, False), true_ms(region, s))
        for s in schedules
    ]


@pytest.mark.parametrize("kind", ["forest", "latent"])
def test_a_model_ranks_a_held_out_region_better_than_the_estimate(kind, regions, card):
    training = [example for region in regions[1:] for example in examples_of(region, 60)]
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.inference_mode():
        model = fitted(kind, [*training, replace(training[0], candidate="a_later_step")])
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()
    model = pickle.loads(pickle.dumps(model))  # as the benchmark sends it to its processes
    held_out = examples_of(regions[0], 60)
    truth = np.log2([each.ms for each in held_out])
    estimates = np.array([each.features["estimate"] for each in held_out])

    def misranked(scores):
        return ((scores[:, None] < scores) & (truth[:, None] > truth)).sum()

    assert misranked(estimates + model.corrections(held_out)) < misranked(estimates) / 2
    assert isinstance(fitted(kind, training[:100]), Analytic)


def test_the_prior_teaches_what_the_estimate_does_not_know():
    held_out = [each for each in prior() if int(each.group.split()[1]) // 4 % 4 == 0]
    groups = {each.group for each in held_out}
    model = fitted(DEFAULT, [each for each in prior() if each.group not in groups])
    errors, weights = residuals(held_out), importances(held_out)
    left = errors - model.corrections(held_out)
    assert weights @ left**2 < 0.9 * weights @ errors**2


@pytest.mark.parametrize("seed", [1, 2, 3, 16])
def test_the_prior_has_the_features_that_this_code_gives(seed):
    """If the estimate or a feature has changed, ``python -m benchmarks.prior`` mends that."""
    drawn = drawn_region(seed, torch.device("cpu"))
    costs = CostModel(drawn.region.computation, H100)
    examples = [each for each in prior() if each.group == f"prior {seed}"]
    schedules = [Schedule.parse(each.candidate) for each in examples]
    assert len(examples) > 20
    assert [e.features for e in examples] == [
        features_of(costs, s, drawn.is_replayed) for s in schedules
    ]


def test_earlier_searches_improve_the_first_choices_of_a_new_one(regions, card, monkeypatch):
    monkeypatch.setattr(lab_module, "prior", lambda: prior()[:500])

    def first_choice():
        with Workshop(2) as workshop:
            tuner = Tuner(CARD, TF32, workshop)
            return true_ms(
                regions[0], Schedule.parse(tuner.proposer(regions[0]).propose({}, None).name)
            )

    cold = first_choice()
    with Workshop(2) as workshop:
        lab = Lab(CARD, TF32, workshop)
        for region in regions[1:]:
            drawn = itertools.islice(contest.random_candidates(region, lab, random.Random(0)), 60)
            workshop.interleaved(lab.tried(region, each) for each in drawn)
    assert len(Store("another machine").examples(1000)) == 240
    assert first_choice() < 0.8 * cold


def test_a_guided_search_finds_the_quirks_ends_by_itself_and_repeats_nothing(
    regions, card, monkeypatch
):
    monkeypatch.setattr(lab_module, "prior", list)
    with Workshop(2) as workshop:
        tuner = Tuner(CARD, TF32, workshop)
        tuner.search({regions[0]: 1}, 600)
        winner = Schedule.parse(tuner.winner(regions[0], guess=False).name)
    assert tuner.store.search(regions[0].key)[1] and len(card) == len(set(card))
    assert true_ms(regions[0], winner) <= min(each.ms for each in examples_of(regions[0], 200))


def test_a_search_goes_on_where_the_generator_refuses_every_halo(card):
    given = torch.empty(64, 64, 128, 128), torch.empty(64, 64, 3, 3)
    [site] = sites_of(lambda x, w: F.conv2d(x, w).abs().amin(1) ** 0.7, given, TF32)[1]
    assert "halo" not in GuidedProposer(site.region, H100, Analytic(), False).propose({}, None).name


@pytest.mark.parametrize(("spare_bytes", "in_place"), [(2**26, False), (2**21, True), (-1, False)])
def test_an_image_is_read_in_place_where_only_that_fits(spare_bytes, in_place):
    given = torch.empty(16, 32, 96, 96), torch.empty(32, 8, 3, 3)
    [site] = sites_of(lambda x, w: F.conv2d(x, w, groups=4), given, TF32)[1]
    most_bytes = site.region.outputs[0].nbytes + spare_bytes
    first = GuidedProposer(site.region, H100, Analytic(), False, most_bytes).propose({}, None)
    assert ("packed_image" not in first.program.launcher) == in_place
    assert "sweep" not in first.name


def test_each_search_of_the_contest_has_its_own_measurements(regions, card, monkeypatch):
    monkeypatch.setattr(contest, "RANDOM_DRAWS", 6)
    monkeypatch.setattr(contest, "CHECKPOINTS", (2, 4))
    with Workshop(3) as workshop:
        given = Lab(CARD, TF32, workshop), regions[0], {"forest": Analytic()}, "a"
        with pytest.raises(TimeoutError):
            contest.curves_of(*given, deadline=0)
        curves, measurements = contest.curves_of(*given), len(card)
        assert contest.curves_of(*given) == curves and len(card) == measurements
    assert [*map(len, curves.values())] == [6, 4, 4]
    assert {ms for curve in curves.values() for ms in curve} == {
        true_ms(regions[0], s) for s in card
    }
    result = contest.result_of([contest.row_of("a", curves)], "walk")
    assert [*result["over_random"]] == ["random", "walk", "forest"]
    result |= {"device": "", "software": {}, "commit": ""}
    assert "walk (the default)" in "".join(contest.section([result]))


def test_the_measurements_that_each_search_needs():
    curves = {
        "random": [1.02, *[2.0] * 126],
        "walk": [3, math.inf, 1.03, 1.0],
        "forest": [1.5] * 10,
    }
    row = contest.row_of("a", curves)
    assert row["needed"] == {"random": 64, "walk": 3, "forest": 74}
    assert row["share_of_best"]["random"] == [0.5, 0.5, 1 / 1.02]
    assert contest.result_of([row], "walk")["value"] == pytest.approx(64 / 3)
