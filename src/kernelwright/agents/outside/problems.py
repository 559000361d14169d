"""The steps that load the user's model. They change PyTorch's flags, so they need a process."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kernelwright.agents.evaluator import Evaluator
from kernelwright.agents.handover import furthest_first, task_of
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.outside.records import Profiled, keep, profiled
from kernelwright.agents.outside.results import Export, Profile, WrittenKernel
from kernelwright.agents.outside.standings import standing
from kernelwright.agents.source import stored_offers
from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress
from kernelwright.base.reading import checksum
from kernelwright.base.target import resolve_device
from kernelwright.optimizer.job import Options
from kernelwright.optimizer.named import Example
from kernelwright.optimizer.offers import MODEL_WRITTEN
from kernelwright.optimizer.pipeline import search_alone
from kernelwright.optimizer.problems import opened, optimize_problem
from kernelwright.optimizer.report import Report
from kernelwright.optimizer.sources import resolve_source
from kernelwright.search.workshop import Workshop


def profile(
    problem: str,
    options: Options,
    example: Example,
    device: str | None,
    tf32: bool | None,
    regions: int,
) -> Profile:
    chosen, ledger = resolve_device(device), Ledger()
    source = resolve_source(problem, chosen, example)
    path = source.problem.absolute()
    watched = [path, *[Path(problem)] * source.is_archive]
    files = {str(each.resolve()): checksum(each) for each in watched}
    with (
        Workshop() as workshop,
        opened(path, chosen, tf32) as (_, job),
        search_alone(job, options, workshop, path) as (tuner, uses),
        Evaluator() as evaluator,
    ):
        tasks, furthest = [], furthest_first(tuner, uses)[:regions]
        for number, region in enumerate(furthest, 1):
            progress(f"timing the rivals of task {number} of {len(furthest)}")
            if task := task_of(tuner, region, uses[region], evaluator):
                tasks.append(task)
    ids = [task.id for task in tasks]
    given = str(chosen), tf32, asdict(options)
    keep(ledger, str(path), Profiled(source.name, str(path), files, *given, ids, time.time()))
    rows = sorted((standing(ledger, task) for task in tasks), key=lambda row: -row.spare_ms)
    return Profile(source.name, tuner.target.name, rows)


def export(out: Path, problem: str | None) -> Export:
    found = profiled(ledger := Ledger(), problem)
    for file, before in found.files.items():
        if checksum(Path(file)) != before:
            advice = "profile it again, which keeps the kernels of unchanged regions"
            raise BadInput(f"{file} has changed since it was profiled; {advice}")
    device, options = resolve_device(found.device), Options(**found.options)
    with Workshop() as workshop:
        given = Path(found.path), out, device, options, found.tf32, workshop
        report = optimize_problem(*given, found.name, source=stored_offers)
    written = [_fate(ledger, row, report) for row in report["agents"]["regions"]]
    results = report["summary"], report["verified"], report["speedup"]
    return Export(str(out.absolute()), *results, written, str(report))


def _fate(ledger: Ledger, row: dict[str, Any], report: Report) -> WrittenKernel:
    is_used = any(
        region["name"] == row["region"] and (region["schedule"] or "").startswith(MODEL_WRITTEN)
        for region in report["regions"]
    )
    refusals = [why for plan, why in report["rejected"].items() if MODEL_WRITTEN in plan]
    if is_used:
        reason = "the whole model is faster with it"
    elif not row["offered"]:
        reason = f"it has no clear lead over {row['rival']}"
    elif refusals:
        reason = f"the whole model's plan was rejected ({refusals[0]})"
    else:
        reason = f"another plan won for the whole model ({report['plan']})"
    best = ledger.ranked(row["task"])[0]
    return WrittenKernel(row["task"], row["region"], best.id, is_used, reason)
