"""Judges the samples in a KernelBench run folder. A run can be cut short and resumed."""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest, package_digest, write_atomically
from kernelwright.base.finished import finished, keep_finished
from kernelwright.base.progress import progress
from kernelwright.base.reading import checksum
from kernelwright.judge.formats.eval_results import Level, check_ours, result_files
from kernelwright.judge.formats.scores import fast_p, geometric_mean, outcome_fields
from kernelwright.judge.job import Job, Limits
from kernelwright.judge.pool import Outcome, Pool
from kernelwright.judge.verdict import Verdict

FORMAT = 1
_SAMPLE_NAME = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel\.py")


@dataclass(frozen=True, order=True)
class Sample:
    level: int
    problem: int
    number: int
    path: Path


def _numbered(folder: Path, pattern: re.Pattern[str]) -> dict[tuple[int, ...], Path]:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise BadInput(f"cannot read the folder {folder}: {error.strerror}") from error
    paths: dict[tuple[int, ...], Path] = {}
    for match in filter(None, map(pattern.fullmatch, names)):
        path = folder / match[0]
        if (earlier := paths.setdefault(tuple(map(int, match.groups())), path)) != path:
            raise BadInput(f"{earlier} and {path.name} have the same number")
    return dict(sorted(paths.items()))


def _problems_of(level: int, folder: Path) -> dict[int, Path]:
    """``folder`` is a checkout of KernelBench, its folder of levels, or the level's own."""
    name = f"level{level}"
    choices = [folder / "KernelBench" / name, folder / name]
    if folder.resolve().name == name or not re.fullmatch(r"level\d+", folder.resolve().name):
        choices.append(folder)
    for choice in filter(os.path.isdir, choices):
        if paths := _numbered(choice, re.compile(r"(\d+)_.*\.py")):
            return {number: path for (number,), path in paths.items()}
    raise BadInput(f"{folder} holds no problems of level {level}, such as {name}/1_Name.py")


class Run:
    def __init__(self, folder: Path, problems: Path, out: Path) -> None:
        found = _numbered(folder, _SAMPLE_NAME)
        self.samples = [Sample(a, b, c, path) for (a, b, c), path in found.items()]
        if not self.samples:
            raise BadInput(f"{folder} holds no files like level_1_problem_1_sample_0_kernel.py")
        levels = sorted({sample.level for sample in self.samples})
        self.problems = {level: _problems_of(level, problems) for level in levels}
        if len({tuple(paths.values()) for paths in self.problems.values()}) < len(levels):
            raise BadInput(f"the run has several levels, and {problems} holds the problems of one")
        for sample in self.samples:
            if sample.problem not in self.problems[sample.level]:
                raise BadInput(f"{problems} has no problem {sample.problem} for {sample.path.name}")
        self.out, self.outcomes = out, dict[Sample, Outcome]()
        # KernelBench's files know of no levels, so each of several has a folder to itself.
        self.folders = {n: out / f"level{n}" if len(levels) > 1 else out for n in levels}
        for each in self.folders.values():
            check_ours(each)

    def judge(self, pool: Pool, limits: Limits, tf32: bool | None, hardware: str) -> None:
        """Samples that were judged alike before are only read back."""
        settings = asdict(limits), tf32, hardware, package_digest("judge/*.py", "measure/*.py")
        jobs, keys = {}, {}
        for sample in self.samples:
            problem = self.problems[sample.level][sample.problem]
            keys[sample] = digest(FORMAT, *map(_content_key, (problem, sample.path)), settings)
            if earlier := self._earlier_verdict(sample, keys[sample]):
                self.outcomes[sample] = earlier
            else:
                jobs[sample] = Job(
                    problem, sample.path, tf32=tf32, inherits_globals=True, limits=limits
                )
        if self.outcomes:
            progress(f"{len(self.outcomes)} of {len(self.samples)} were judged before")
        self._write_results()  # a folder that cannot be written is found before the work
        waiting = list(jobs)
        try:
            for position, outcome in pool.run(list(jobs.values())) if jobs else ():
                self._record(waiting[position], keys[waiting[position]], outcome)
        except KeyboardInterrupt:
            progress("interrupted: the same command goes on from here")
        finally:
            self._write_results()

    def _verdict_file(self, sample: Sample) -> Path:
        return self.out / "verdicts" / f"{sample.path.stem}.json"

    def _earlier_verdict(self, sample: Sample, key: str) -> Verdict | None:
        kept = finished(self._verdict_file(sample), key)
        return Verdict.from_json(kept["verdict"]) if kept else None

    def _record(self, sample: Sample, key: str, outcome: Outcome) -> None:
        self.outcomes[sample] = outcome
        said = f"not judged: {outcome}"
        if isinstance(outcome, Verdict):
            kept = {"format": FORMAT, "key": key, "verdict": outcome.to_json()}
            keep_finished(self._verdict_file(sample), kept)
            said = f"{outcome.verdict}: {outcome.reason}"
        progress(f"[{len(self.outcomes)}/{len(self.samples)}] {sample.path.name}: {said}")

    def _write_results(self) -> None:
        for number, folder in self.folders.items():
            verdicts: dict[int, dict[int, Verdict]] = {}
            for sample in self.samples:
                outcome = self.outcomes.get(sample)
                if sample.level == number and isinstance(outcome, Verdict):
                    verdicts.setdefault(sample.problem, {})[sample.number] = outcome
            check_ours(folder)  # KernelBench's evaluator may have written in the meantime
            files = result_files(Level(number, self.problems[number], verdicts))
            write_atomically({folder / n: json.dumps(f, indent=2) + "\n" for n, f in files.items()})

    def summary(self) -> dict[str, Any]:
        """Only sample 0 counts, as in KernelBench. A problem that has none counts as wrong, and
        one whose sample 0 could not be judged does not count."""
        rows = [_row(sample, self.outcomes.get(sample)) for sample in self.samples]
        firsts = [row for row in rows if row["sample"] == 0]
        scored = sum(map(len, self.problems.values())) - sum(not r["verdict"] for r in firsts)
        correct = [row for row in firsts if row["verdict"] == "accepted"]
        telling = [row["speedup"] for row in correct if row["speedup"] and not row["too_constant"]]
        return {
            "format": FORMAT,
            "problems": scored,
            "correct": len(correct),
            "too_constant": sum(row["too_constant"] for row in correct),
            "samples": len(rows),
            "not_judged": sum(not row["verdict"] for row in rows),
            "geomean_speedup": geometric_mean(telling),
            "fast_p": fast_p([row["speedup"] for row in correct], scored),
            "out": str(self.out),
            "rows": rows,
        }


def _content_key(path: Path) -> str | None:
    try:
        return checksum(path)
    except BadInput:
        return None  # the judge says what is wrong with it


def _row(sample: Sample, outcome: Outcome | None) -> dict[str, Any]:
    place = {"level": sample.level, "problem": sample.problem, "sample": sample.number}
    return place | outcome_fields(outcome)
