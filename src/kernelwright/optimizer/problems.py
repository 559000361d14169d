"""Optimizes a problem file into a folder, in a process of our own."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.memory import host_memory_capped
from kernelwright.base.settings import Settings
from kernelwright.compiler.graph.regions import Region
from kernelwright.judge.problem import Problem, leaving_no_trace
from kernelwright.optimizer.export import (
    MODEL_FILE,
    REPORT_FILE,
    build_export,
    check_destination,
    export_text,
    write_export,
)
from kernelwright.optimizer.graphs import capture
from kernelwright.optimizer.job import Job, Options, as_arguments, check_model
from kernelwright.optimizer.offers import Source
from kernelwright.optimizer.origin import Origin
from kernelwright.optimizer.package import build_package, check_package_destination, write_package
from kernelwright.optimizer.pipeline import run_pipeline
from kernelwright.optimizer.planner import Planner
from kernelwright.optimizer.report import Report
from kernelwright.optimizer.saved import PLAN_FILE, Saved
from kernelwright.search.workshop import Workshop


@contextlib.contextmanager
def opened(path: Path, device: torch.device, tf32: bool | None) -> Iterator[tuple[Problem, Job]]:
    Settings(conv_tf32=True, cudnn_benchmark=True).apply()
    with host_memory_capped() if device.type == "cpu" else contextlib.nullcontext():
        problem = Problem.load(path)
        if tf32 is not None:
            Settings(tf32, tf32, cudnn_benchmark=True).apply()
        model, inputs = problem.build(device)
        check_model(model)
        yield problem, Job(model, as_arguments(inputs))


def regions_of(
    path: Path, device: torch.device, tf32: bool | None
) -> tuple[list[Region], Settings]:
    """Those that take schedules, as a card would run them. Then the flags that they follow."""
    with leaving_no_trace(path), opened(path, device, tf32) as (_, job), torch.no_grad():
        settings, found = Settings.current(), capture(job)
        if not found.graphs and found.omissions:
            raise BadInput(f"{path}: {found.omissions[0]}")
        uses = Planner(job, found, settings).uses
    torch.compiler.reset()
    return [region for region in uses if type(region) is Region], settings


def optimize_problem(
    path: Path,
    folder: Path,
    device: torch.device,
    options: Options,
    tf32: bool | None,
    workshop: Workshop,
    name: str | None = None,  # for the report
    as_package: bool = False,
    source: Source | None = None,
) -> Report:
    """``tf32`` of None keeps PyTorch's defaults, or whatever the file itself sets."""
    (check_package_destination if as_package else check_destination)(folder)
    if path.resolve() in (
        (folder / file).resolve() for file in (MODEL_FILE, REPORT_FILE, PLAN_FILE)
    ):
        raise BadInput(f"the output would overwrite {path}; choose another folder")
    with opened(path, device, tf32) as (problem, job):
        model, origin = job.model, Origin(problem.source, "Model", dict(vars(problem.module)))
        build = (
            partial(build_package, model) if as_package else partial(build_export, model, origin)
        )
        outcome = run_pipeline(job, options, build, workshop, path, source)
    outcome.report["model"] = name or path.stem
    saved = Saved.of(job, outcome.plans, outcome.report)
    if as_package:
        write_package(folder, type(model), saved)
    else:
        write_export(folder, export_text(origin, outcome.plans), saved)
    return outcome.report
