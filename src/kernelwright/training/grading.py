"""Grades kernels through the judge's pool."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch

from kernelwright.agents import form, judged
from kernelwright.agents.ledger import State
from kernelwright.agents.settings import TRITON
from kernelwright.agents.task import Task
from kernelwright.base.errors import KernelwrightError
from kernelwright.base.files import digest, home
from kernelwright.base.progress import progress
from kernelwright.judge import pool
from kernelwright.judge.job import Job
from kernelwright.judge.verdict import Verdict
from kernelwright.search.unmeasured import INTERPRETED_ELEMENTS, INTERPRETED_PRODUCTS
from kernelwright.search.workshop import usable_cores
from kernelwright.training import only_kernels
from kernelwright.training.config import Judging
from kernelwright.training.team import Team

MOST_REMEMBERED = 100_000
MOST_HOST_JUDGES = 8
REPORT_EVERY = 25
_WATCHED = f"from {only_kernels.__name__} import watched\n\nrun = watched(run, {{}})\n"
_ON_THE_HOST = "numpy", "tolist"  # PyTorch's dispatcher sees neither
_CHANCE = re.compile(r"(?<=judged_)[0-9a-f]+|(?<= at 0x)[0-9a-f]+")


@dataclass(frozen=True)
class Grade:
    state: State | Literal["cheating", "unjudged"]  # the last is no score: the judge failed
    detail: str = ""
    source: str = ""
    passed: float = 0.0  # the share of the judge's probes
    speedup: float | None = None  # over eager PyTorch: the low end of its interval
    coverage: float | None = None  # the share of the device's time in its own kernels

    @property
    def is_correct(self) -> bool:
        return self.state == "correct"

    @property
    def gain(self) -> float:
        """A right kernel that was not timed counts as level with PyTorch."""
        return (self.speedup or 1.0) * self.is_correct

    @property
    def own_share(self) -> float:
        """One that was not timed was watched, so its kernels did all the work."""
        return 1.0 if self.coverage is None else self.coverage


def _flaw(source: str | None) -> Grade | None:
    """What the text alone shows."""
    if source is None:
        return Grade("no_code", "the reply has no block that defines run")
    try:
        form.declared(source)
    except (form.BadForm, RecursionError) as error:
        return Grade("compile", str(error), source)
    if form.language_of(source) != TRITON:
        return Grade("cheating", "it has no Triton kernel", source)
    for node in ast.walk(form.parsed(source)):
        if isinstance(node, ast.Attribute) and node.attr in _ON_THE_HOST:
            return Grade("cheating", f"line {node.lineno}: {node.attr} leaves the device", source)
    return None


def grade_of(outcome: pool.Outcome, is_timed: bool) -> Grade:
    if not isinstance(outcome, Verdict):
        return Grade("unjudged", str(outcome))
    if not outcome.accepted:
        state, detail = judged.fault_in(outcome)
        if only_kernels.REFUSAL in outcome.reason:
            return Grade("cheating", outcome.reason[outcome.reason.index(only_kernels.REFUSAL) :])
        probes = [probe["passed"] for shape in outcome.shapes for probe in shape.probes.values()]
        # If every probe passed, a later call failed.
        passed = sum(probes) / (len(probes) + all(probes)) if outcome.fault == "values" else 0.0
        return Grade(state, _CHANCE.sub("", detail.replace(str(home()), "")), passed=passed)
    if outcome.too_constant:
        return Grade("unjudged", "the task's output hardly depends on its inputs")
    is_idle_on_host = not is_timed and outcome.evidence != "interpreted"
    if is_idle_on_host or outcome.own_kernel_share == 0:
        return Grade("cheating", "its kernels never run")
    speedup = outcome.speedup_interval[0] if outcome.speedup_interval else outcome.speedup
    return Grade("correct", "The judge accepts it.", "", 1.0, speedup, outcome.own_kernel_share)


class Grader:
    """On a card it also times. With ``allows_pytorch``, that may do a part of the work there."""

    def __init__(self, config: Judging, team: Team, allows_pytorch: bool = False) -> None:
        self._config, self._team = config, team
        self._device = config.judge or ("cuda" if config.ray else team.device.type)
        self.is_timed = self._device != "cpu"
        self._wrapping = "" if allows_pytorch and self.is_timed else _WATCHED.format(self.is_timed)
        self._pool: pool.Pool | None = None
        self._known: dict[tuple[str, str], Grade] = {}

    def __enter__(self) -> Self:
        self._team.first(self._open)
        return self

    def _open(self) -> None:
        is_shared = not (self.is_timed or self._config.ray)
        judges = min(usable_cores(), MOST_HOST_JUDGES) if is_shared else 1
        self._pool = pool.Pool(self._device, self._config.ray, judges_per_device=judges)

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.close()

    def can_judge(self, task: Task) -> bool:
        """In the interpreter, a right kernel for a large task would run out of time."""
        elements = max(spec.numel for spec in (*task.inputs.values(), *task.outputs))
        is_small = elements <= INTERPRETED_ELEMENTS and task.flops <= 2 * INTERPRETED_PRODUCTS
        return self.is_timed or is_small

    def grades(self, kernels: Sequence[tuple[Task, str | None]]) -> list[Grade]:
        torch.cuda.empty_cache()  # or a right kernel might fail for want of memory
        return self._team.first(lambda: self._grades(kernels))

    def _job(self, task: Task, source: str) -> Job:
        # Whichever card the task was made on, each judge draws on its own.
        task = replace(task, region=task.region | {"device": self._device.partition(":")[0]})
        candidate = judged.candidate_file(task, form.as_program(task.name, source), self._wrapping)
        job = judged.job_for(task, candidate, self._config.judge_seconds, self.is_timed)
        # A verdict's words reach the next turn's prompt, so a resumed run needs the same ones.
        return job if self.is_timed else replace(job, seed=int(digest(task.id, source), 16))

    def _grades(self, kernels: Sequence[tuple[Task, str | None]]) -> list[Grade]:
        """Equal kernels are judged once, so noise in their times gives neither an advantage."""
        assert self._pool
        if len(self._known) > MOST_REMEMBERED:
            self._known.clear()
        flaws = [_flaw(source) for _, source in kernels]
        mark = form.fingerprint if self.is_timed else digest  # those words name lines
        keys = [(task.id, mark(source or "")) for task, source in kernels]
        fresh = {
            key: (task, source)
            for key, flaw, (task, source) in zip(keys, flaws, kernels, strict=True)
            if source and not flaw and key not in self._known
        }
        order, found = [*fresh], {}
        for at, outcome in self._pool.run([self._job(*each) for each in fresh.values()]):
            found[order[at]] = grade_of(outcome, self.is_timed)
            if len(found) % REPORT_EVERY == 0:
                progress(f"{len(found)} of {len(fresh)} kernels are judged")
        if failures := [each.detail for each in found.values() if each.state == "unjudged"]:
            progress(f"{len(failures)} of {len(found)} kernels were not judged: {failures[0]}")
            if len(failures) == len(found) and len({task for task, _ in found}) > 1:
                raise KernelwrightError(f"the judge fails on every task: {failures[0]}")
        self._known |= {key: each for key, each in found.items() if each.state != "unjudged"}
        return [
            flaw or replace(found.get(key) or self._known[key], source=source or "")
            for key, flaw, (_, source) in zip(keys, flaws, kernels, strict=True)
        ]
