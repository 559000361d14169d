"""MacroEval's score over several models: speedup x correctness x coverage."""

from collections.abc import Mapping, Sequence
from statistics import fmean, geometric_mean
from typing import Any

# Per workload: a status, and a speedup if it was timed. Empty if nothing was swapped in.
Runs = Mapping[str, Mapping[str, Any]]
UNSCORED = ("unavailable", "unjudged")  # neither is the candidate's fault


def macro_score(models: Sequence[Runs]) -> dict[str, Any]:
    """A model is valid if every workload is right, and only a valid model's speedup counts."""
    scored = [runs for runs in models if not any(r["status"] in UNSCORED for r in runs.values())]
    counts = {"models": len(scored), "unscored_models": len(models) - len(scored)}
    if not scored:
        return dict.fromkeys(("score", "speedup", "correctness", "coverage")) | counts
    tried = [list(runs.values()) for runs in scored if runs]
    shares = [fmean(run["status"] == "accepted" for run in runs) for runs in tried]
    valid = [runs for runs, share in zip(tried, shares, strict=True) if share == 1]
    correctness, coverage = fmean(shares or [0.0]), len(valid) / len(scored)
    speedup, score = None, None if valid else 0.0
    if valid and all(run["speedup"] for runs in valid for run in runs):
        speedup = geometric_mean(geometric_mean(run["speedup"] for run in runs) for runs in valid)
        score = speedup * correctness * coverage
    factors = {"speedup": speedup, "correctness": correctness, "coverage": coverage}
    return {"score": score} | factors | counts
