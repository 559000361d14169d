"""The two rates: of mutants rejected, and of unmutated kernels rejected."""

import collections
import os

import torch

from benchmarks.markdown import provenance, table
from benchmarks.mutants.faults import KINDS
from benchmarks.mutants.study import CHANGES, Study
from benchmarks.mutants.subjects import SUBJECTS
from benchmarks.request import Request, Result
from kernelwright.base.target import Target, software

TARGET = 0.98
MUTANTS = 300  # that change the result
MOST_JUDGES = 12
BYTES_PER_JUDGE = 5 * 2**30  # of the card; each holds up to four CUDA contexts


def _tally(rows: list[Result]) -> dict[str, int]:
    changed = [row for row in rows if row["effect"] in CHANGES]
    effects = collections.Counter(row["effect"] for row in rows)
    return {
        "planted": len(rows),
        "invalid": effects["invalid"],
        "harmless": effects["none"],
        "changed": len(changed),
        "rejected": sum(row["verdict"] == "rejected" for row in changed),
    }


def summary(rows: list[Result]) -> Result:
    unmutated = [row for row in rows if row["kind"] == "unmutated"]
    mutants = [row for row in rows if row["kind"] != "unmutated"]
    total, wronged = _tally(mutants), sum(row["verdict"] == "rejected" for row in unmutated)
    return {
        "value": total["rejected"] / total["changed"],
        "target": TARGET,
        **total,
        "unmutated": len(unmutated),
        "unmutated_rejected": wronged,
        "unmutated_rejected_share": wronged / len(unmutated),
        "kinds": {kind: _tally([row for row in mutants if row["kind"] == kind]) for kind in KINDS},
        "rows": rows,
    }


def _judges_that_fit(device: str) -> int:
    judges = min(len(os.sched_getaffinity(0)), MOST_JUDGES)
    if device == "cpu":
        return judges
    return max(
        min(judges, torch.cuda.get_device_properties(device).total_memory // BYTES_PER_JUDGE), 1
    )


def measure(request: Request) -> Result:
    conditions = f"{Target.of(torch.device(request.device)).name} {software()}"
    judges = request.jobs or _judges_that_fit(request.device)
    study = Study(request.device, conditions, judges, request.timeout)
    return summary(study.rows(SUBJECTS, request.count or MUTANTS))


def headline(result: Result) -> str:
    return (
        f"{result['value']:.1%} rejected: {result['rejected']} of the {result['changed']} mutants "
        f"that change the result (target: {result['target']:.0%} of 300 or more), and "
        f"{result['unmutated_rejected']} of {result['unmutated']} unmutated programs (target: none)"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    kinds = [
        {
            "Kind of fault": kind,
            "Planted": tally["planted"],
            "Do not compile": tally["invalid"],
            "Change nothing": tally["harmless"],
            "Change the result": tally["changed"],
            "Rejected": tally["rejected"],
        }
        for kind, tally in result["kinds"].items()
    ]
    survivors = [
        {
            "Accepted mutant of": row["problem"],
            "Kind": row["kind"],
            "Code": f"`{row['before']}`",
            "Became": f"`{row['after']}`",
            "Effect": f"{row['difference']:.1e}" if "difference" in row else row["effect"],
        }
        for row in result["rows"]
        if row.get("effect") in CHANGES and row["verdict"] == "accepted"
    ]
    text = f"`mutants`: {headline(result)}. {provenance(result)}."
    return ["## Planted faults", "", text, "", *table(kinds), *(survivors and table(survivors))]
