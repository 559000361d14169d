"""Verdicts as the files that KernelBench's analysis script reads."""

import json
import os
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelwright.base.errors import BadInput
from kernelwright.judge.formats.scores import pass_at_k
from kernelwright.judge.verdict import CANDIDATE, Verdict

RESULTS_FILE, PASS_FILE = "eval_results.json", "pass_at_k_results.json"
BASELINE_FILE = "baseline_time.json"
_MARK = {"judge": "kernelwright", "format": 1}  # in each metadata object
_ERROR_KEYS = {"compile": "compilation_error"} | dict.fromkeys(
    ("runtime", "timeout", "limit"), "runtime_error"
)
_NOT_TIMED = -1.0


@dataclass(frozen=True)
class Level:
    number: int
    problems: Mapping[int, Path]
    verdicts: Mapping[int, Mapping[int, Verdict]]  # by problem, then by sample


def check_ours(folder: Path) -> None:
    """KernelBench adds its results to a file that is there, so every entry must be ours."""
    for name in (RESULTS_FILE, PASS_FILE, BASELINE_FILE):
        if not os.path.lexists(path := folder / name):
            continue
        try:
            content = json.loads(path.read_bytes())
            is_list = name == RESULTS_FILE
            entries = [e for each in content.values() for e in each] if is_list else [content]
            is_ours = all(entry["metadata"]["judge"] == _MARK["judge"] for entry in entries)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            is_ours = False
        if not is_ours:
            raise BadInput(f"{path} holds results from elsewhere; name another folder with --out")


def result_files(level: Level) -> dict[str, Any]:
    results = {
        str(problem): [_entry(number, verdict) for number, verdict in samples.items()]
        for problem, samples in level.verdicts.items()
    }
    return {RESULTS_FILE: results, PASS_FILE: _pass_rates(level), BASELINE_FILE: _baseline(level)}


def _stats(verdict: Verdict) -> dict[str, Any]:
    if verdict.speedup is None:
        return {}
    times = verdict.shapes[0].samples_ms[CANDIDATE]
    return {
        "mean": statistics.fmean(times),
        "median": statistics.median(times),
        "std": statistics.pstdev(times),
        "min": min(times),
        "max": max(times),
        "num_trials": len(times),
        "hardware": verdict.environment.get("device"),
    }


def _entry(number: int, verdict: Verdict) -> dict[str, Any]:
    kept = ("speedup", "speedup_interval", "own_kernel_share", "too_constant", "evidence")
    metadata = _MARK | {"hardware": verdict.environment.get("device")}
    metadata |= {name: getattr(verdict, name) for name in kept}
    if not verdict.accepted:
        metadata[_ERROR_KEYS.get(verdict.fault or "", "correctness_issue")] = verdict.reason
    stats = _stats(verdict)
    return {
        "sample_id": number,
        "compiled": verdict.stage != "compile" and verdict.fault != "compile",
        "correctness": verdict.accepted,
        "metadata": metadata,
        "runtime": stats.get("median", _NOT_TIMED),
        "runtime_stats": stats,
    }


def _baseline(level: Level) -> dict[str, Any]:
    """The script divides these by the runtimes, which must give the judge's speedups: a ratio of
    plain means would credit a sample with any stall of the reference's.

    It drops a problem that is missing here from fast_p's denominator, so all are listed.
    """
    times = {path.name: {"mean": 0.0} for path in level.problems.values()}
    for problem, samples in level.verdicts.items():
        if (first := samples.get(0)) and first.speedup:
            times[level.problems[problem].name]["mean"] = _stats(first)["median"] * first.speedup
    return {"metadata": _MARK, f"level{level.number}": times}


def _pass_rates(level: Level) -> dict[str, Any]:
    counts = {
        str(problem): (len(samples), sum(verdict.accepted for verdict in samples.values()))
        for problem, samples in level.verdicts.items()
    }
    fewest = min((total for total, _ in counts.values()), default=0)
    draws = sorted({k for k in (1, 5, 10, 100, fewest) if 0 < k <= fewest})
    problems = {
        problem: {"total_samples": total, "correct_samples": correct}
        | {f"pass@{k}": pass_at_k(total, correct, k) for k in draws}
        for problem, (total, correct) in counts.items()
    }
    averages = {
        f"avg_pass@{k}": statistics.fmean(row[f"pass@{k}"] for row in problems.values())
        for k in draws
    }
    metadata = {
        "total_problems": len(counts),
        "problems_with_samples": len(counts),
        "total_evaluated_samples": sum(total for total, _ in counts.values()),
        "total_correct_samples": sum(correct for _, correct in counts.values()),
        **{f"pass@{k}_count": len(counts) for k in draws},
    }
    return {"averages": averages, "metadata": metadata | _MARK, "problems": problems}
