"""Trials that measure device time only."""

from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.files import import_source
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.measure.timer import NOT_CAPTURED
from kernelwright.optimizer.plan import Guards, Operator, Plan
from kernelwright.optimizer.render import render
from kernelwright.runtime.build import compile_kernel
from kernelwright.runtime.program import Kernel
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


def test_a_kernel_is_compiled_once_for_the_search_and_the_plan(monkeypatch):
    region, _ = region_of(lambda x, w: F.linear(x, w).relu(), [torch.randn(32, 32) for _ in "xw"])
    [kernel] = (program := generate(region, Schedule())).kernels
    first = compile_kernel(kernel, 90)
    operator = Operator(program, tuple(region.inputs.values()), tuple(region.outputs), False)
    plan = Plan("a plan", Guards("cuda", ""), operators=(operator,))
    moved = getattr(import_source(render([plan])), kernel.name)
    monkeypatch.setattr(Kernel, "load", lambda _: moved)
    assert compile_kernel(kernel, 90).hash == first.hash


def test_a_kernel_that_ptxas_got_wrong_is_pruned():
    image = torch.empty(1, 512, 7, 7).bfloat16().contiguous(memory_format=torch.channels_last)
    weight = torch.empty(512, 512, 3, 3).bfloat16()
    region, _ = region_of(lambda x, w: F.conv2d(x, w, padding=1), (image, weight))
    steps = "tile(32,64,128) pipeline(4) swap unpacked parts(8)"
    program = generate(region, Schedule.parse(steps))
    if "s16x2" not in compile_kernel(program.kernels[1], 90).asm["ptx"]:
        pytest.skip("this Triton does not pack the kernel's indices")
    assert "ptxas" in trials.compile_program(asdict(program), 90, 2**18)
