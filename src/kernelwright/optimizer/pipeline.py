"""The whole path: capture, regions, search, plans and acceptance."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.errors import BadInput, Unsupported, describe, is_out_of_memory
from kernelwright.base.progress import progress
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.regions import Region
from kernelwright.judge.probes import private_rng
from kernelwright.judge.problem import blamed_on_user
from kernelwright.measure.floor import FlopCount, work
from kernelwright.measure.timer import peak_memory
from kernelwright.optimizer import report
from kernelwright.optimizer.accept import Acceptance, Accepted
from kernelwright.optimizer.dropin import Built
from kernelwright.optimizer.graphs import capture
from kernelwright.optimizer.job import Job, Options
from kernelwright.optimizer.plan import Plan
from kernelwright.optimizer.planner import Planner
from kernelwright.runtime.dispatch import tensors_in
from kernelwright.search.candidates import LIBRARY, Candidate, Proposer, is_library
from kernelwright.search.tuner import Tuner
from kernelwright.search.unmeasured import checked_kernels, excess
from kernelwright.search.work import region_size
from kernelwright.search.workshop import Workshop

GENERATED, PER_REGION = "generated kernels", "the best per region"


@dataclass(frozen=True)
class Outcome:
    plans: list[Plan]  # for this device, then for the target if there is one
    built: Built
    report: report.Report


def run_pipeline(
    job: Job,
    options: Options,
    build: Callable[[list[Plan]], Built],
    workshop: Workshop,
    path: Path | None = None,  # of the model's file, for messages
) -> Outcome:
    if options.target and job.device.type != "cpu":
        raise BadInput("target writes kernels for an absent card, so the model must be on the CPU")
    try:
        with private_rng(job.device), torch.no_grad():
            return _run(job, options, build, workshop, path)
    except Exception as error:
        if isinstance(error, BadInput) or not is_out_of_memory(error):
            raise
        raise BadInput(f"ran out of memory while optimizing: {describe(error)}") from error


def _run(
    job: Job,
    options: Options,
    build: Callable[[list[Plan]], Built],
    workshop: Workshop,
    path: Path | None,
) -> Outcome:
    amounts, eager_bytes = _first_runs(job, path)
    tuner = Tuner(job.device, job.settings, workshop, options.force, eager_bytes or math.inf)
    found = capture(job)
    planner = Planner(job, found, job.settings)
    progress(f"captured {len(found.graphs)} graph(s) with {len(planner.uses)} distinct region(s)")
    extra: list[Plan] = []
    target_report = None
    if options.target:
        target_planner = Planner(job, found, Settings.current())
        extra, target_report = _for_target(target_planner, Target.named(options.target), workshop)
    acceptance = Acceptance(job, lambda plan: build([plan, *extra]))

    accepted: Accepted | None = None
    if options.force and job.device.type == "cpu" and (plan := _for_interpreter(planner, options)):
        accepted = acceptance.unmeasured(plan)
    began, seconds = time.monotonic(), 0.0
    if accepted is None:
        tuner.search(planner.uses, options.budget)
        seconds = time.monotonic() - began
        plans = _measured_plans(planner, tuner, options)
        accepted = acceptance.fastest(plans, planner.pytorch_plan, options.force)

    for dispatcher in accepted.built.dispatchers:
        dispatcher.planned_calls = 0
        dispatcher.fallbacks.clear()
    least = tuner.floor(amounts) if amounts and accepted.samples else None
    rejections = tuner.out_of_memory | acceptance.rejections
    written = report.describe_outcome(job, accepted, planner, tuner, rejections, least)
    written["search"] = {
        "budget_seconds": options.budget,
        "seconds": seconds,
        "interrupted": tuner.interrupted,
    }
    written["target"] = target_report
    return Outcome([accepted.plan, *extra], accepted.built, written)


def _first_runs(job: Job, path: Path | None) -> tuple[dict[str, int], int | None]:
    """The model's work, by ceiling, and eager's peak memory."""

    def measure() -> tuple[dict[str, int], int | None]:
        args, kwargs = job.arguments()
        with blamed_on_user("forward", path):
            moved = tensors_in(args, kwargs, job.model(*args, **kwargs), [*job.model.parameters()])
            specs = [TensorSpec.of(t) for t in moved if t.layout == torch.strided]
            del moved
            peak = peak_memory(lambda: job.model(*args, **kwargs), job.device)
        # Higher-order operators refuse to run under a dispatch mode. Such a model has no floor.
        with contextlib.suppress(NotImplementedError), FlopCount(job.settings) as count:
            job.model(*args, **kwargs)
            return work(count.flops, specs), peak
        return {}, peak

    with job.lock.held():
        return measure()


def _measured_plans(planner: Planner, tuner: Tuner, options: Options) -> list[Plan]:
    heaviest = max(planner.uses, key=region_size, default=None)
    winners = {
        region: winner
        for region in planner.uses
        if (winner := tuner.winner(region, guess=options.force or region is heaviest))
        and winner.name != LIBRARY  # Inductor does the same with a product that is left to it
    }
    # Between library regions, Inductor's own choice of layouts may beat converting at each.
    generated = {region: each for region, each in winners.items() if not is_library(each.name)}
    choices = {GENERATED: generated} | ({PER_REGION: winners} if winners != generated else {})
    capability = tuner.target.capability
    plans = (planner.plan(name, chosen, "measured", capability) for name, chosen in choices.items())
    return [plan for plan in plans if plan]


def _for_interpreter(planner: Planner, options: Options) -> Plan | None:
    target, choices = Target.named(options.target or "sm_90"), {}
    for region in planner.uses:
        if excess(region) > 1:
            planner.omissions.append(f"{region.operations[0]}: too large for the interpreter")
        elif candidate := Proposer(region, target).propose({}, None):
            choices[region] = candidate
    return planner.plan(GENERATED, choices, "interpreted")


def _for_target(
    planner: Planner, target: Target, workshop: Workshop
) -> tuple[list[Plan], dict[str, Any]]:
    choices: dict[Region, Candidate] = {}
    rows = []
    for region in planner.uses:
        progress(f"writing {' -> '.join(region.operations)} for {target.name}")
        try:
            checked = checked_kernels(region, target, Settings.current(), workshop)
        except Unsupported as reason:
            planner.omissions.append(f"{region.operations[0]}: {reason}")
            continue
        # The CPU's plan shares the file, and may have another program for the same region.
        program = checked.candidate.program
        choices[region] = Candidate(
            checked.candidate.name, program.renamed(f"{program.name}_{target.name}")
        )
        sizes = {name: str(spec) for name, spec in checked.inputs.items()}
        row = report.describe_region(region, planner.uses[region], checked.candidate.name)
        rows.append(row | {"interpreted_at": sizes})
    plan = planner.plan(f"{GENERATED} for {target.name}", choices, "compiled", target.capability)
    described = {
        "name": target.name,
        "evidence": "compiled" if plan else None,
        "regions": rows if plan else [],
        "left_to_pytorch": list(dict.fromkeys(planner.omissions)),
    }
    return [plan] if plan else [], described
