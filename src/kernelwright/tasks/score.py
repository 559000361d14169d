"""Judges candidates on their scenarios, then inside the model. It never imports one."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest, write_atomically
from kernelwright.base.progress import progress
from kernelwright.base.reading import checksum
from kernelwright.judge.job import Job, Limits
from kernelwright.judge.pool import Outcome, Pool
from kernelwright.judge.verdict import REFERENCE, Verdict
from kernelwright.tasks import sources
from kernelwright.tasks.folder import LEVELS, Manifest, Task, folder_of, read_manifest, values_of
from kernelwright.tasks.macro import macro_score
from kernelwright.tasks.replay import check_weights

FORMAT = 1
MODES = ("eager", "compile", "cuda_graphs")
Result = dict[str, Any]


def _candidate_files(folder: Path) -> list[Path]:
    return sorted(path for level in LEVELS for path in folder.glob(f"L{level}/*.py"))


def _version_of(folder: Path) -> str:
    """Builds are kept by the text of the judged file, which must change when a candidate does."""
    paths = sorted(path for level in LEVELS for path in folder.glob(f"L{level}/*"))
    return digest([(path.name, checksum(path)) for path in paths if os.path.isfile(path)])


def _result(outcome: Outcome) -> Result:
    if not isinstance(outcome, Verdict):
        status = "unavailable" if isinstance(outcome, BadInput) else "unjudged"
        return {"status": status, "reason": str(outcome), "speedup": None}
    samples = outcome.shapes[0].samples_ms.get(REFERENCE) if outcome.shapes else None
    return {
        "status": outcome.verdict,
        "reason": outcome.reason,
        "speedup": outcome.speedup if outcome.accepted else None,
        "reference_ms": median(samples) if samples else None,
        "verdict": outcome.to_json(),
    }


def _task_result(task: Task, results: list[Result]) -> Result:
    """A scenario that PyTorch itself cannot pass is left aside. A judge's failure is not."""
    scenarios: list[Result] = [
        {"problem": scenario.problem, "calls": sum(scenario.calls.values())} | result
        for scenario, result in zip(task.scenarios, results, strict=True)
    ]
    order = ("rejected", "unjudged", "accepted", "unavailable")
    decisive = min(scenarios, key=lambda each: order.index(each["status"]))
    status, speedup = decisive["status"], None
    passed = [each for each in scenarios if each["status"] == "accepted"]
    reason = f"{decisive['problem']}: {decisive['reason']}"
    if status == "accepted":
        reason = f"right on {len(passed)} of {len(scenarios)} scenarios"
        if all(each["speedup"] and each["reference_ms"] for each in passed):
            times = [(each["calls"] * each["reference_ms"], each["speedup"]) for each in passed]
            speedup = sum(ms for ms, _ in times) / sum(ms / gain for ms, gain in times)
    return {"status": status, "reason": reason, "speedup": speedup, "scenarios": scenarios}


@dataclass(frozen=True)
class _Trial:
    problem: Path  # a scenario's, in the task folder
    names: tuple[str, ...]  # of the tasks whose candidates are swapped in
    mode: str | None = None


@dataclass
class _Scorer:
    candidates: Path
    pool: Pool
    limits: Limits
    scratch: Path
    has_gpu: bool

    def _run(self, trials: Sequence[_Trial]) -> list[Result]:
        version, jobs = _version_of(self.candidates), []
        for trial in trials:
            values, folder = values_of(trial.problem), Path(tempfile.mkdtemp(dir=self.scratch))
            job = Job(folder / "problem.py", folder / "candidate.py", limits=self.limits)
            candidate = sources.job_candidate(
                folder_of(values), self.candidates, trial.names, version
            )
            problem = sources.job_problem(values, trial.mode)
            write_atomically({job.problem: problem, job.candidate: candidate})
            jobs.append(job)
        results: dict[int, Result] = {}
        for position, outcome in self.pool.run(jobs):
            trial, results[position] = trials[position], _result(outcome)
            what = " ".join(filter(None, ["/".join(trial.problem.parts[-3:]), trial.mode]))
            progress(f"{what}{'' if trial.names else ', unswapped'}: {results[position]['status']}")
        return [results[position] for position in range(len(jobs))]

    def judge(self, trials: Sequence[_Trial]) -> list[Result]:
        """A rejection stands only if the unswapped model passes in the candidate's place."""
        results = self._run(trials)
        doubtful = [
            position
            for position, result in enumerate(results)
            if result["status"] == "rejected" and trials[position].mode
        ]
        controls = self._run([_Trial(trials[i].problem, (), trials[i].mode) for i in doubtful])
        for position, control in zip(doubtful, controls, strict=True):
            if control["status"] != "accepted":
                status = "unjudged" if control["status"] == "unjudged" else "unavailable"
                reason = f"the unswapped model fails too: {control['reason']}"
                results[position] = {"status": status, "reason": reason, "speedup": None}
        return results

    def model(self, folder: Path, manifest: Manifest, modes: Sequence[str]) -> Result:
        given = [task for task in manifest.tasks if (self.candidates / f"{task.name}.py").is_file()]
        trials = [
            _Trial(folder / s.problem, (task.name,)) for task in given for s in task.scenarios
        ]
        results = iter(self.judge(trials))
        tasks = {t.name: _task_result(t, [next(results) for _ in t.scenarios]) for t in given}
        accepted = tuple(name for name, task in tasks.items() if task["status"] == "accepted")

        runs: dict[str, dict[str, Result]] = {mode: {} for mode in modes}
        wanted: dict[tuple[str, str], _Trial] = {}
        unjudged = [name for name, task in tasks.items() if task["status"] == "unjudged"]
        for mode in modes:
            for workload, problem in manifest.workloads.items():
                if mode == "cuda_graphs" and not self.has_gpu:
                    runs[mode][workload] = _result(BadInput("CUDA graphs need a GPU"))
                elif unjudged:  # scoring without it would hold the judge's failure against it
                    reason = f"{unjudged[0]} is unjudged"
                    runs[mode][workload] = {"status": "unjudged", "reason": reason, "speedup": None}
                elif accepted:
                    wanted[mode, workload] = _Trial(folder / problem, accepted, mode)
        for (mode, workload), result in zip(wanted, self.judge([*wanted.values()]), strict=True):
            runs[mode][workload] = result
        return {
            "name": manifest.name,
            "folder": str(folder),
            "task_count": len(manifest.tasks),
            "tasks": tasks,
            "swapped": list(accepted),
            "end_to_end": runs,
        }


def score(
    folders: Sequence[Path],
    candidates: Path,
    pool: Pool,
    has_gpu: bool,
    modes: Sequence[str] = MODES,
    limits: Limits | None = None,
) -> Result:
    if unknown := [mode for mode in modes if mode not in MODES]:
        raise BadInput(f"unknown mode {unknown[0]!r}; choose among {', '.join(MODES)}")
    modes = list(dict.fromkeys(modes))
    manifests = {folder.resolve(): read_manifest(folder) for folder in folders}
    known = {task.name for manifest in manifests.values() for task in manifest.tasks}
    names = [f"{path.parent.name}/{path.stem}" for path in _candidate_files(candidates)]
    if not known.intersection(names):
        example = min(known, default="L1/linear")
        raise BadInput(f"{candidates} has no candidate for these tasks, such as {example}.py")
    for folder in manifests:
        check_weights(folder)
    with tempfile.TemporaryDirectory() as scratch:
        scorer = _Scorer(candidates.resolve(), pool, limits or Limits(), Path(scratch), has_gpu)
        models = [scorer.model(folder, manifest, modes) for folder, manifest in manifests.items()]
    return {
        "format": FORMAT,
        "scores": {mode: macro_score([m["end_to_end"][mode] for m in models]) for mode in modes},
        "models": models,
        "unmatched": [name for name in names if name not in known],
    }
