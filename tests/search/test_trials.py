"""Trials that measure device time only."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.measure.timer import NOT_CAPTURED
from kernelwright.search import trials
from kernelwright.search.candidates import Candidate, candidate_named, library_candidates
from kernelwright.search.samples import random_inputs
from kernelwright.search.tuner import Tuner
from kernelwright.search.workshop import Workshop
from tests.support import TF32, region_of


def small_product(device):
    inputs = torch.empty(64, 64, device=device), torch.empty(64, 64, device=device)
    return region_of(lambda x, w: F.linear(x, w).relu(), inputs, TF32)[0]


@pytest.mark.parametrize(("most_bytes", "count"), [(2**28, 10), (3 * 2**15, 3), (1, 1)])
def test_replayed_calls_share_activations_but_no_weights(device, monkeypatch, most_bytes, count):
    monkeypatch.setattr(trials, "MOST_REPLAYED_BYTES", most_bytes)
    described = trials.describe_region(small_product(device), device, TF32)
    inputs = random_inputs(described, device)
    calls = trials.calls_as_in_a_model(lambda *given: given, described, inputs)
    activations, weights = zip(*(call() for call in calls), strict=True)
    assert all(each is inputs[0] for each in activations)
    assert len({each.data_ptr() for each in weights}) == count
    assert {each.stride() for each in weights} == {inputs[1].stride()}


@pytest.mark.gpu
def test_kernels_and_the_library_are_replayed_even_after_a_failed_capture():
    device = torch.device("cuda:0")
    region = small_product(device)
    good, library = candidate_named(region, str(Schedule())), library_candidates(region)[0]
    name = good.program.name
    waits = f"def {name}(x, weight, inner={name}):\n    x.sum().item()\n    return inner(x, weight)"
    bad = Candidate(
        "waits", replace(good.program, launcher=f"{good.program.launcher}\n\n{waits}\n")
    )
    with Workshop(1) as workshop:
        tuner, worker = Tuner(device, TF32, workshop, device_time=True), workshop.runner.worker
        failed, *replayed = (tuner.time(region, each, worker) for each in (bad, good, library))
        with_host = Tuner(device, TF32, workshop).time(region, library, worker)
    assert NOT_CAPTURED in failed.detail
    assert all(0 < trial.ms < with_host.ms for trial in replayed)
