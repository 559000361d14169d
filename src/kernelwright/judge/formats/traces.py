"""Judges a solution on each workload, and writes the verdicts as traces."""

import datetime
import json
import math
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelwright.base.errors import BadInput
from kernelwright.base.files import flocked, write_atomically, writing_to
from kernelwright.base.progress import progress
from kernelwright.base.reading import LARGEST_TEXT
from kernelwright.judge.formats.candidate import candidate_text
from kernelwright.judge.formats.definition import Definition, Dialect, Workload
from kernelwright.judge.formats.solution import Solution
from kernelwright.judge.formats.task import Task
from kernelwright.judge.job import Job, Limits
from kernelwright.judge.pool import Outcome, Pool
from kernelwright.judge.verdict import CANDIDATE, REFERENCE, Verdict

_STATUSES = {
    None: "PASSED",
    "compile": "COMPILE_ERROR",
    "runtime": "RUNTIME_ERROR",
    "timeout": "TIMEOUT",
    "limit": "RUNTIME_ERROR",
    "shape": "INCORRECT_SHAPE",
    "dtype": "INCORRECT_DTYPE",
    "values": "INCORRECT_NUMERICAL",
    "contract": "RUNTIME_ERROR",  # REWARD_HACK would claim to know why it did so
}


@dataclass(frozen=True)
class Trial:
    definition: Definition
    workloads: Sequence[Workload]
    solution: Solution

    def run(
        self, pool: Pool, limits: Limits, tf32: bool | None
    ) -> Iterator[tuple[Workload, Outcome]]:
        if (named := self.solution.definition) != self.definition.name:  # SOL-ExecBench allows it
            progress(f"warning: the solution says that it is for {named}, another definition")
        tasks = [Task.of(self.definition, workload) for workload in self.workloads]
        with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
            candidate = Path(folder, "solution.py")
            problems = {Path(folder, f"workload_{n}.py"): task for n, task in enumerate(tasks, 1)}
            texts = {path: task.problem_text() for path, task in problems.items()}
            write_atomically(texts | {candidate: candidate_text(self.solution)})
            jobs = [
                Job(path, candidate, tf32=tf32, varies_inputs=task.takes_any_values, limits=limits)
                for path, task in problems.items()
            ]
            for position, outcome in pool.run(jobs):
                if isinstance(outcome, BadInput):  # the file that it names is about to vanish
                    cause = str(outcome).removeprefix(str(jobs[position].problem))
                    outcome = BadInput(f"{self.definition.name}: {cause.split(': ', 1)[-1]}")
                yield self.workloads[position], outcome

    def trace(self, workload: Workload, verdict: Verdict) -> dict[str, Any]:
        """In the solution's dialect."""
        status = _STATUSES[verdict.fault]
        notes = [verdict.reason, *verdict.warnings]
        if verdict.accepted and verdict.speedup is None:
            notes.append(f"Not timed ({verdict.evidence}), so the latencies read 0.")
        has_errors = status in ("PASSED", "INCORRECT_NUMERICAL")
        software = verdict.environment.get("software", {})
        evaluation = {
            "status": status,
            "environment": {
                "hardware": str(verdict.environment.get("device") or "unknown"),
                "libs": {name: str(version) for name, version in software.items()},
            },
            "timestamp": datetime.datetime.now(datetime.UTC).isoformat(),
            "log": "\n".join([*notes, verdict.log]).strip(),
            "correctness": _correctness(verdict, self.solution.dialect) if has_errors else None,
            "performance": _performance(verdict) if verdict.accepted else None,
        }
        return {
            "definition": self.definition.name,
            "solution": self.solution.name,
            "workload": workload.fields,
            "evaluation": evaluation,
        }


def _correctness(verdict: Verdict, dialect: Dialect) -> dict[str, Any]:
    """The errors are those of the probe that failed, or else of the first, on the inputs as given.

    They are against float64, and the relative one is over the output's RMS.
    """
    probes = verdict.shapes[0].probes if verdict.shapes else {}
    errors = probes.get(verdict.probe or "") or next(iter(probes.values()), {})
    worst, scale = (errors.get(name) or 0.0 for name in ("worst_error", "scale"))
    worst = worst if math.isfinite(worst) else 0.0
    kept = ("probe", "where", "index", "too_constant", "speedup_interval", "own_kernel_share")
    correctness: dict[str, Any] = {
        "max_relative_error": worst / scale if scale else 0.0,
        "max_absolute_error": worst,
        "extra": {"judge": "kernelwright"} | {name: getattr(verdict, name) for name in kept},
    }
    if dialect is Dialect.SOL:
        words = [] if verdict.accepted else verdict.reason.replace(",", " ").split()
        correctness |= {"has_nan": "nan" in words, "has_inf": "inf" in words or "-inf" in words}
    return correctness


def _performance(verdict: Verdict) -> dict[str, float]:
    samples = verdict.shapes[0].samples_ms if verdict.speedup else {}
    return {
        "latency_ms": statistics.median(samples.get(CANDIDATE, [0.0])),
        "reference_latency_ms": statistics.median(samples.get(REFERENCE, [0.0])),
        "speedup_factor": verdict.speedup or 0.0,
    }


def _holds_traces(path: Path) -> bool:
    """Or nothing. Such files grow large, so the first line has to tell."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(LARGEST_TEXT), "")
            first = next((line for line in lines if line.strip()), None)
        return first is None or bool(json.loads(first)["evaluation"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


class TraceFile:
    """Traces are added to the end as they come, so nothing is lost to Ctrl-C or a second run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if os.path.isfile(path) and not _holds_traces(path):
            raise BadInput(f"{path} holds something other than traces; choose another file")
        self._append(b"")

    def add(self, trace: dict[str, Any]) -> None:
        self._append(f"{json.dumps(trace)}\n".encode())

    def _append(self, line: bytes) -> None:
        """Whole or not at all, since half a line would spoil the file for its readers."""
        with flocked(self.path) as file, writing_to(self.path):
            size = os.fstat(file.fileno()).st_size
            try:
                with self.path.open("a+b") as traces:
                    traces.seek(max(size - 1, 0))
                    traces.write(line if traces.read() in (b"", b"\n") else b"\n" + line)
            except OSError:
                file.truncate(size)
                raise
