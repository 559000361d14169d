"""The figures that sum up a set of problems, as KernelBench defines them."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from kernelwright.judge.verdict import Verdict

THRESHOLDS = (0.0, 1.0, 1.5, 2.0)


def outcome_fields(outcome: Verdict | Exception | None) -> dict[str, Any]:
    """For a row of a summary. The verdict is None where there is none to score."""
    if isinstance(outcome, Verdict):
        names = ("verdict", "reason", "speedup", "too_constant")
        return {name: getattr(outcome, name) for name in names}
    reason = str(outcome or "not reached")
    return {"verdict": None, "reason": reason, "speedup": None, "too_constant": False}


def geometric_mean(values: Sequence[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None


def fast_p(speedups: Sequence[float | None], problems: int) -> dict[str, float]:
    """The share of all problems that are right and over p times as fast.

    There is a speedup for each right one. None was not timed, and counts in fast_0 only.
    """
    gains = [speedup or math.ulp(0) for speedup in speedups]
    return {f"{p:g}": sum(gain > p for gain in gains) / max(problems, 1) for p in THRESHOLDS}


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
