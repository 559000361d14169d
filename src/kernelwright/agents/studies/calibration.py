"""How good the recorded forecasts were. It asks no model."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from kernelwright.agents.forecasts import AUDITED_SHARE, BINS, Answer, Forecast, bin_of
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.studies.running import Finding, shown
from kernelwright.optimizer.report import table

Array = NDArray[np.float64]
BUCKETS = 10
LEAST_SCORED = 30  # with fewer, an accuracy is uncertain by over 18 points either way
_SCORES = "accuracy", "brier", "crps", "calibration_error"


def scores(forecasts: Array, truths: Array, weights: Array) -> dict[str, Any]:
    """A row for each kernel: its probabilities, and a 1 in its true bin."""
    shares, confidence = weights / weights.sum(), forecasts.max(axis=1)
    is_hit = forecasts.argmax(axis=1) == truths.argmax(axis=1)
    buckets = np.minimum((confidence * BUCKETS).round(9).astype(int), BUCKETS - 1)
    reliability = [
        {
            "from": int(bucket) / BUCKETS,
            "count": int((inside := buckets == bucket).sum()),
            "share": float(shares[inside].sum()),
            "confidence": float(np.average(confidence[inside], weights=shares[inside])),
            "accuracy": float(np.average(is_hit[inside], weights=shares[inside])),
        }
        for bucket in np.unique(buckets)
    ]
    errors = forecasts - truths
    return {
        "accuracy": float(shares @ is_hit),
        "brier": float(shares @ (errors**2).sum(axis=1) / 2),
        "crps": float(shares @ (errors.cumsum(axis=1)[:, :-1] ** 2).mean(axis=1)),
        "calibration_error": sum(
            row["share"] * abs(row["confidence"] - row["accuracy"]) for row in reliability
        ),
        "reliability": reliability,
    }


def _group(forecasts: Sequence[Forecast], times: Mapping[str, float]) -> dict[str, Any]:
    """An audited reject stands for all those that were not drawn."""
    scored = [each for each in forecasts if each.probabilities and each.attempt in times]
    counts = {"scored": len(scored), "too_few": len(scored) < LEAST_SCORED}
    if not scored:
        return counts | {"forecast": None, "base_rate": None}
    truths = np.eye(BINS)[[bin_of(each.parent_ms / times[each.attempt]) for each in scored]]
    weights = np.array([1 / AUDITED_SHARE if e.decision == "audited" else 1.0 for e in scored])
    base_rate = np.tile(np.average(truths, axis=0, weights=weights), (len(scored), 1))
    return counts | {
        "forecast": scores(np.array([each.probabilities for each in scored]), truths, weights),
        "base_rate": scores(base_rate, truths, weights),
    }


def _of_model(forecasts: Sequence[Forecast], times: Mapping[str, float]) -> dict[str, Any]:
    answers, by_decision = Counter(each.answer for each in forecasts), defaultdict(list)
    batches = defaultdict(list)
    for each in forecasts:
        by_decision[each.decision].append(each)
        if each.attempt in times:
            batches[each.batch].append((times[each.attempt], each.decision == "audited"))
    return {
        "forecasts": len(forecasts),
        "tokens": sum(each.tokens for each in forecasts),
        "answers": {name: answers[name] for name in get_args(Answer)},
        "coverage": answers["sure"] / len(forecasts),
        "audited_rejects": len(by_decision["audited"]),
        "audited_fastest": sum(min(batch)[1] for batch in batches.values()),
        "groups": {
            "shortlisted": _group(by_decision["shortlisted"], times),
            "audited": _group(by_decision["audited"], times),
            "all": _group(forecasts, times),
        },
    }


def _lines(model: str, found: Mapping[str, Any]) -> list[str]:
    answers = ", ".join(f"{count} {name}" for name, count in found["answers"].items())
    rows = [["", "scored", "accuracy", "Brier", "CRPS", "calibration error"]]
    for name, group in found["groups"].items():
        for title, kind in ((name, "forecast"), ("  its base rate", "base_rate")):
            cells = (shown(group[kind] and group[kind][score], ".3f") for score in _SCORES)
            rows.append([title, str(group["scored"]), *cells])
    lines = [
        f"{model}: {found['forecasts']} forecasts ({answers}), {found['tokens']:,} tokens",
        f"Coverage, the share that was sure: {found['coverage']:.0%}",
        *table(rows),
        f"Of {found['audited_rejects']} audited rejects, "
        f"{found['audited_fastest']} were the fastest that their round measured.",
    ]
    if pooled := found["groups"]["all"]["forecast"]:
        rows = [["confidence from", "count", "mean confidence", "accuracy"]]
        for row in pooled["reliability"]:
            rates = shown(row["confidence"]), shown(row["accuracy"])
            rows.append([f"{row['from']:.1f}", str(row["count"]), *rates])
        lines += table(rows)
    if thin := [name for name, group in found["groups"].items() if group["too_few"]]:
        lines.append(f"Too little data (under {LEAST_SCORED} scored) for: {', '.join(thin)}.")
    return lines


def calibration(ledger: Ledger) -> Finding:
    """Only a correct kernel has a speed, so only those are scored."""
    times, by_model = {}, defaultdict(list)
    for record in ledger.store.records("forecasts"):
        by_model[record["model"]].append(forecast := Forecast(**record))
        attempt = forecast.decision != "rejected" and ledger.attempt(forecast.attempt)
        if attempt and attempt.ms:
            times[attempt.id] = attempt.ms
    found = {model: _of_model(forecasts, times) for model, forecasts in by_model.items()}
    lines = [line for model, each in found.items() for line in ("", *_lines(model, each))][1:]
    nothing = "No forecasts are on record. `optimize --llm MODEL --llm-preset forecast` makes them."
    return Finding({"models": found}, lines or [nothing])
