"""Profiles a model or a problem file."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress
from kernelwright.base.target import Target, software
from kernelwright.measure.floor import BANDWIDTH, fastest_arithmetic, floor
from kernelwright.measure.timer import Estimate
from kernelwright.optimizer.job import Job, as_arguments
from kernelwright.optimizer.problems import opened
from kernelwright.optimizer.profiling.attribution import Launch, Step
from kernelwright.optimizer.profiling.counters import (
    NoCounters,
    matched,
    read_counters,
    tensor_core_use,
)
from kernelwright.optimizer.profiling.findings import caveat, diagnose
from kernelwright.optimizer.profiling.observation import Observation, observe
from kernelwright.optimizer.profiling.result import FORMAT, Profile, check_folder, write_profile
from kernelwright.optimizer.profiling.rows import (
    Ceilings,
    Counters,
    charges_of,
    kernel_rows,
    module_rows,
)
from kernelwright.optimizer.profiling.split import coverage_of, split_of
from kernelwright.optimizer.profiling.subject import fallbacks_of, private_copy
from kernelwright.optimizer.profiling.trace import trace_of

Counted = Sequence[tuple[Launch, Counters]]


def profile(
    model: torch.nn.Module,
    example_inputs: Any,
    *,
    backward: bool = False,
    out: str | os.PathLike[str] | None = None,
) -> Profile:
    """Where a step's time goes: a dict like ``profile.json``. Printing it gives a short table.

    Args:
        model: Profiled in its present mode, on its present device. It may be compiled, or a result
            of ``optimize``. It is not changed.
        example_inputs: A tensor, a tuple or list of arguments, or a dict of keyword arguments.
        backward: Profile a training step, with its backward pass but no optimizer.
        out: A folder for ``profile.json``, ``trace.json`` and ``report.html``.
    """
    if not isinstance(model, torch.nn.Module):
        raise BadInput(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(out, (str, os.PathLike, type(None))):
        raise BadInput(f"out must be the path of a folder, not {type(out).__name__}")
    example, folder = as_arguments(example_inputs), None if out is None else Path(out)
    if folder:
        check_folder(folder)
    with torch.inference_mode(False), private_copy(model) as private:
        job = Job(private, example, backward=bool(backward))
        seen = observe(job)
    note = "Hardware counters need a process of their own: use the command kernelwright profile."
    name = type(getattr(model, "_orig_mod", model)).__name__
    return _finished(job, seen, name, folder, (), note if job.on_card else None)


def profile_problem(
    path: Path,
    name: str,
    folder: Path | None,
    device: torch.device,
    tf32: bool | None,
    backward: bool,
    counters: bool,
) -> Profile:
    """In a process of our own, whose flags it sets."""
    if folder:
        check_folder(folder)
    with opened(path, device, tf32) as (_, built):
        job = Job(built.model, built.example, backward=backward)
        seen = observe(job, path)
    counted: Counted = ()
    note = None
    if counters and job.on_card:
        arguments = str(path), str(device), json.dumps(tf32), json.dumps(backward)
        counted, note = _counted(seen.steps[0], arguments)
    return _finished(job, seen, name, folder, counted, note)


def _counted(step: Step, arguments: Sequence[str]) -> tuple[Counted, str]:
    progress("Reading hardware counters with Nsight Compute")
    try:
        counted = matched(step.launches, read_counters(arguments))
    except NoCounters as reason:
        return (), f"No hardware counters: {reason}"
    return counted, f"Nsight Compute counted {len(counted)} of {len(step.launches)} launches."


def _finished(
    job: Job, seen: Observation, name: str, folder: Path | None, counted: Counted, note: str | None
) -> Profile:
    progress("Finding the floors")
    ceilings, steps = Ceilings(job.device), seen.steps
    busy = seen.tensor_cores | tensor_core_use(counted)
    by_step = [charges_of(step, ceilings, job.on_card, busy) for step in steps]
    charges = [charge for each in by_step for charge in each]
    types = {name: type(module).__name__ for name, module in job.model.named_modules()}
    floor_ms = _floor_ms(seen, ceilings, job.on_card)
    split = split_of(seen.timings, steps, floor_ms)
    findings, opportunities = diagnose(charges, len(steps), split, ceilings, job.on_card)
    groups: dict[str, float] = defaultdict(float)
    for charge in charges:
        groups[charge.group] += charge.ms / len(steps)
    on_tensor_cores = sum(charge.ms for charge in charges if charge.tensor_cores) / len(steps)
    samples = {"eager": seen.timings.eager, "graphed": seen.timings.graphed}
    result = Profile(
        format=FORMAT,
        model=name,
        training=job.model.training,
        device=Target.of(job.device).name,
        software=software(),
        settings=asdict(job.settings),
        backward=job.backward,
        summary=_summary(split),
        times_ms={way: asdict(Estimate.of(each)) for way, each in samples.items() if each},
        split=split,
        work={"flops": seen.flops, "least_bytes": seen.least_bytes},
        ceilings=ceilings.used,
        coverage=coverage_of(seen.timings, steps),
        modules=module_rows(charges, steps, types),
        kernels=kernel_rows(charges, len(steps), counted),
        groups=dict(sorted(groups.items(), key=lambda pair: -pair[1])),
        tensor_core_share=on_tensor_cores / (sum(groups.values()) or 1) if job.on_card else None,
        findings=[*fallbacks_of(job.model), *findings, *_caveats(seen, floor_ms, split)],
        opportunities=opportunities,
        counters_note=note,
    )
    if folder:
        middle = len(steps) // 2
        write_profile(folder, result, trace_of(steps[middle], by_step[middle], types))
    return result


def _caveats(seen: Observation, floor_ms: float, split: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if seen.uncounted:
        message = f"The floor is too low, because the count stopped at {seen.uncounted}"
        yield caveat("uncounted", message)
    if floor_ms > split["floor_ms"]:
        message = (
            f"The kernels beat the floor of {floor_ms:.3g} ms, through caches or a better "
            "algorithm, or because the ceilings are too low. kernelwright probe measures them anew."
        )
        yield caveat("beats_floor", message)


def _floor_ms(seen: Observation, ceilings: Ceilings, on_card: bool) -> float:
    """The whole model's, which no fusion can beat. So it is the same however the model runs."""
    amounts = {fastest_arithmetic(name, on_card): n for name, n in seen.flops.items() if n}
    return floor(amounts | {BANDWIDTH: seen.least_bytes}, ceilings.rate).ms


def _summary(split: dict[str, Any]) -> str:
    total = split["total_ms"]
    least, launch, rest = (split[f"{part}_ms"] for part in ("floor", "launch", "inefficiency"))
    return (
        f"A step takes {total:.4g} ms: {least:.3g} ms of floor ({least / total:.0%}), "
        f"{launch:.3g} ms of launch overhead ({launch / total:.0%}) "
        f"and {rest:.3g} ms of kernel inefficiency ({rest / total:.0%})."
    )
