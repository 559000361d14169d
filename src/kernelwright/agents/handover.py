"""Turns the regions that the tuner has left furthest from their floor into tasks."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, replace

from kernelwright.agents import feedback, form
from kernelwright.agents.evaluator import Evaluator
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.settings import STATIC
from kernelwright.agents.task import Task
from kernelwright.base.progress import progress
from kernelwright.compiler.codegen.generate import program_name
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.patterns.pattern import LibraryCall
from kernelwright.judge.workers import WorkerError
from kernelwright.measure.floor import BANDWIDTH
from kernelwright.runtime.program import Program
from kernelwright.search.candidates import Candidate, candidate_named, library_candidates
from kernelwright.search.prospects import AT_THE_FLOOR, UNTIMED_OVER_FLOOR, converts_layout
from kernelwright.search.trials import describe_region
from kernelwright.search.tuner import Tuner
from kernelwright.search.work import bounding_work


def furthest_first(tuner: Tuner, uses: Mapping[Region, int]) -> list[Region]:
    """By what reaching the floor would save. A written kernel has fixed sizes, and no format."""

    def spare_ms(region: Region) -> float:
        floor, trials = tuner.floor(bounding_work(region)).ms, tuner.ranked(region)
        ms = trials[0].ms or 0.0 if trials else UNTIMED_OVER_FLOOR * floor
        return uses[region] * (ms - floor) * (ms > AT_THE_FLOOR * floor)

    spare = {r: spare_ms(r) for r in uses if not (r.varies or isinstance(r, LibraryCall))}
    return sorted((r for r in spare if spare[r] > 0), key=lambda region: -spare[region])


def _rivals(tuner: Tuner, region: Region) -> list[Candidate]:
    """Our fastest verified kernel, and the library's way, which may so far be an estimate."""
    ours = [t for t in tuner.ranked(region, library=False) if t.outcome == "verified"]
    ours = ours or tuner.ranked(region, library=False)
    times = {trial.candidate: trial.ms for trial in tuner.ranked(region, library=True)}
    libraries = library_candidates(region)
    library = min(
        libraries, key=lambda c: (times.get(c.name) or math.inf, converts_layout(region, c))
    )
    return [*(candidate_named(region, trial.candidate) for trial in ours[:1]), library]


def blank_task(tuner: Tuner, region: Region, uses: int) -> Task:
    """Its ``id`` is final, but nothing has been timed for it."""
    amounts, source = bounding_work(region), region.source("run")
    floor = tuner.floor(amounts)
    return Task(
        key=region.key,
        name=program_name(region),
        operations=region.operations,
        region=json.loads(json.dumps(describe_region(region, tuner.device, tuner.settings))),
        uses=uses,
        card=tuner.target.name,
        capability=tuner.target.capability,
        device_time=tuner.device_time and tuner.on_card,
        floor_ms=floor.ms,
        bound=floor.bound,
        moved_bytes=amounts.pop(BANDWIDTH),
        flops=sum(amounts.values()),
        best={},
        best_name="",
        best_ms=math.inf,
        start=form.in_pytorch(source),
        most_bytes=tuner.most_bytes if math.isfinite(tuner.most_bytes) else None,
    )


def task_of(tuner: Tuner, region: Region, uses: int, evaluator: Evaluator) -> Task | None:
    """It is kept in the store. None if there is nothing to set a written kernel against."""
    task, timed = blank_task(tuner, region, uses), []
    for rival in _rivals(tuner, region):
        try:
            timed.append((evaluator.time(task, rival.program), rival))
        except WorkerError as error:
            progress(f"{task.name}: {rival.name} cannot be timed: {error}")
    if not timed:
        return None
    best_ms, best = min(timed, key=lambda pair: pair[0])
    task = replace(task, best=asdict(best.program), best_name=best.name, best_ms=best_ms)
    start_ms, program = timed[0][0], timed[0][1].program
    if program.kernels:
        task = replace(task, start=form.as_source(program))
    return _with_feedback(task, program, start_ms, evaluator)


def _with_feedback(task: Task, program: Program, ms: float, evaluator: Evaluator) -> Task:
    found = evaluator.profiled(task, program, ms)
    said = {STATIC: feedback.static_text(task.start)} | found.feedback
    Ledger().add_task(
        task := replace(task, start_ms=ms, feedback=said, bottleneck=found.bottleneck)
    )
    return task
