"""Whole random networks, on candidates that no search or verification has filtered."""

import contextlib
import os
import random
import re
from dataclasses import asdict, replace
from functools import partial
from unittest import mock

import pytest
import torch

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import Target
from kernelwright.compiler.patterns import find_streams
from kernelwright.compiler.patterns.pattern import OVERLAP_KNOB, Pattern, choice_name
from kernelwright.compiler.schedule.halo_space import halo_points
from kernelwright.compiler.schedule.space import neighbours, starting_points
from kernelwright.judge.verify import UNJUDGED
from kernelwright.optimizer import planner as planning
from kernelwright.optimizer.dropin import build_drop_in
from kernelwright.optimizer.graphs import capture
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.plan import COMPILE
from kernelwright.optimizer.proof import Prover
from kernelwright.runtime.tracing import tracing_settings
from kernelwright.search.candidates import candidate_named
from kernelwright.search.cost import CostModel
from kernelwright.search.trials import compile_program
from kernelwright.search.unmeasured import quick_to_interpret
from tests.optimizer.random_graphs import RandomGraph, RandomNetwork
from tests.support import STRICT, TF32, fresh_buffers_poisoned

FIRST = int(os.environ.get("KERNELWRIGHT_TEST_FIRST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", "3")))
DTYPES = (torch.float32, torch.float32, torch.float16, torch.bfloat16)


def drawn_names(rng, region, target):
    """Of candidates that the search could reach. Not all are legal."""
    overlap = target.capability >= 90 and rng.random() < 0.7
    if isinstance(region, Pattern):
        choices = region.choices(target)
        for choice in rng.sample(choices, len(choices)):
            yield choice_name(choice | {OVERLAP_KNOB: 1} if overlap else choice)
        return
    computation, costs = region.computation, CostModel(region.computation, target)
    # Halos are only offered where each multiprocessor gets several boxes.
    halos = list(halo_points(computation, replace(target, multiprocessors=rng.choice([1, 3]))))
    others = list(starting_points(computation, target, halos=False))
    for attempt in range(200):
        schedule = rng.choice(halos if halos and attempt < 100 else others)
        for _ in range(rng.randint(0, 3)):
            schedule = rng.choice([schedule, *neighbours(computation, schedule, target)])
        with contextlib.suppress(IllegalSchedule):
            costs.ms(schedule)
            yield str(replace(schedule, overlap=overlap))


def drawn_candidate(rng, region, target):
    """Like the tuner, it passes over those that do not fit the card."""
    compiled = 0
    for name in drawn_names(rng, region, target):
        try:
            candidate = candidate_named(region, name)
        except IllegalSchedule:
            continue
        if not compile_program(asdict(candidate.program), target.capability, target.shared_bytes):
            return candidate
        if (compiled := compiled + 1) == 4:
            break
    return None


def drawn_plan(rng, device, backward):
    """A network, its planner and a plan with kernels of ours. None if this one has none."""
    on_card = device.type == "cuda"
    graph = RandomGraph(rng, device, rng.choice(DTYPES), 2**19 if on_card else 2**10)
    model = RandomNetwork(graph)
    model.example[0].requires_grad_(backward)
    job = Job(model, (model.example, {}), backward=backward)
    frozen = not backward and rng.random() < 0.15
    planner = planning.Planner(job, capture(job, frozen), job.settings, frozen, algebra=True)
    algebra = planner.has_algebra and rng.random() < 0.7
    target = Target.of(device) if on_card else Target.named("sm_90")
    draw = partial(drawn_candidate, rng) if on_card else quick_to_interpret
    regions = planner.uses if algebra else planner.written_uses
    choices = {region: chosen for region in regions if (chosen := draw(region, target))}
    evidence = "measured" if on_card else "interpreted"
    plan = planner.plan("random", choices, evidence, target.capability * on_card, algebra=algebra)
    return plan and (graph, planner, plan)


def is_rounding(failure):
    """A limit follows PyTorch's own error, which in a handful of values may be small by chance."""
    found = re.search(r"error (\S+) is over ([\w.+-]+)", failure)
    return found and float(found[1]) < max(2 * float(found[2]), torch.finfo().smallest_normal)


def failure_of(job, plan):
    built = Prover(job, lambda plan: build_drop_in(job.model, [plan])).started(plan)
    with tracing_settings():
        failure = job.verify(built.module).failure
    return failure or next(iter(built.dispatchers[0].fallbacks), None)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_networks_are_right_on_random_candidates(seed, device, record_property):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch._dynamo.reset()
    rng.choice([STRICT, TF32, TF32]).apply()
    # Inductor takes most of the time, so it compiles the code around the kernels in few graphs.
    compiles_rest = seed % 20 == 19
    leaves_rest = mock.patch.object(planning, "needs_inductor", lambda _: compiles_rest)
    any_streams = mock.patch.object(planning, "find_streams", partial(find_streams, any_size=True))
    with leaves_rest, any_streams, fresh_buffers_poisoned(), torch.no_grad():
        drawn = None
        while not drawn:
            drawn = drawn_plan(rng, device, backward=seed % 40 == 8)
        graph, planner, plan = drawn
        described = f"{graph.dtype} {graph.names} {plan.rewrites} {[*plan.choices.values()]}"
        record_property("graph", described)
        failure = failure_of(planner.job, plan)
        if failure and failure.startswith(UNJUDGED):
            pytest.skip(failure)
        if failure and is_rounding(failure):
            pytest.xfail(f"refused for its rounding: {failure}")
        is_shared = failure and (compiles_rest or planner.job.backward)
        if is_shared and (theirs := failure_of(planner.job, planner.pytorch_plan(COMPILE))):
            pytest.xfail(f"torch.compile fails too: {theirs}; ours: {failure}")
    assert failure is None, described
