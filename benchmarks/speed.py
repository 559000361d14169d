"""What the speed figures share: problems go through ``Bench``, and their rows into one mean."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.markdown import provenance
from benchmarks.request import Request, Result, require_every_row
from kernelwright.base.errors import BadInput, describe
from kernelwright.base.files import home
from kernelwright.base.progress import progress
from kernelwright.base.target import Target, software
from kernelwright.optimizer.bench import (
    CORES_PER_JOB,
    Bench,
    Row,
    default_jobs,
    problems_in,
    summarize,
    summary_text,
)
from kernelwright.optimizer.criteria import OURS
from kernelwright.optimizer.job import Options
from kernelwright.optimizer.plan import AUTOTUNED, EAGER, PEERS

SLOWEST_ALLOWED = 0.97
WIDEST_STEADY = 1.2  # the top of a speedup's 95% interval, over its bottom
NAMED_PEERS = [peer for peer in PEERS if peer != AUTOTUNED]  # that one is only tried at times


def number_of(row: Row) -> str:
    """KernelBench's files begin with it."""
    return row["problem"].partition("_")[0]


def kernelbench_problems(level: str, request: Request) -> list[Path]:
    """From a clone of the repository, or any folder between it and the problems."""
    if (clone := request.kernelbench) is None:
        raise BadInput("name a clone of KernelBench with --kernelbench or KERNELBENCH")
    for folder in (clone / "KernelBench" / level, clone / level, clone):
        if folder.name == level and folder.is_dir():
            return problems_in(folder)
    raise BadInput(f"{clone} holds no folder {level}")


@dataclass(frozen=True)
class Figure:
    description: str
    target: float | None
    folder: str  # of its rows, which figures may share
    problems: Callable[[Request], list[Path]]
    options: Options
    uncounted: tuple[str, ...] = ()  # numbers of the problems that are checked, but in no mean
    recurrent: tuple[str, ...] = ()  # numbers of those that a second mean leaves out
    cores_per_job: float = CORES_PER_JOB
    tf32: bool | None = True  # None keeps PyTorch's flags, under which matrix products are strict

    def measure(self, request: Request) -> Result:
        device = request.card(self.folder)
        return {
            "description": self.description,
            "budget_seconds": request.budget,
            "jobs": request.jobs or default_jobs(device, self.cores_per_job),
            **self.result(self.rows(request)),
        }

    def rows(self, request: Request) -> list[Row]:
        """More jobs than the default search sooner, but slow the host, which short calls feel.

        Their rows are therefore measured again, from the store, at the default.
        """
        device, began = torch.device(request.device), time.monotonic()
        problems, quiet_jobs = self.problems(request), default_jobs(device, self.cores_per_job)
        earlier = _earlier_rows(request, problems)
        chosen = [path for path in problems if request.includes(path.stem)]
        jobs, options = request.jobs or quiet_jobs, replace(self.options, budget=request.budget)
        bench = Bench(
            home() / "bench" / self.folder, device, options, self.tf32, min(jobs, quiet_jobs)
        )
        searched: list[Row] = []
        if jobs > quiet_jobs:
            search = replace(bench, out=bench.out.with_name(f"{self.folder}-search"), jobs=jobs)
            searched = search.run(chosen, request.timeout)
        if any(row["status"] == "pending" for row in searched):  # Ctrl-C, or the timeout
            rows = searched
        else:
            spent = time.monotonic() - began
            rows = bench.run(chosen, None if request.timeout is None else request.timeout - spent)
        progress(summary_text(summarize(rows)))
        failed = {row["problem"]: row for row in rows if row["status"] == "failed"}
        rows = [failed.get(row["problem"], row) for row in bench.run(problems, timeout=0)]
        return [earlier.get(r["problem"], r) if r["status"] == "pending" else r for r in rows]

    def result(self, rows: Sequence[Row]) -> Result:
        require_every_row(rows)
        kept: list[Row] = [
            {name: value for name, value in row.items() if name not in ("format", "key", "status")}
            | {"counted": number_of(row) not in self.uncounted}
            for row in rows
        ]
        counted = [row for row in kept if row["counted"]]
        mean, more = statistics.geometric_mean, dict[str, object]()
        if not self.tf32:
            more["larger_error"] = [
                r["problem"] for r in counted if (r["error_over_eager"] or 0) > 1
            ]
        if self.recurrent:
            others = [row for row in counted if number_of(row) not in self.recurrent]
            more["without_recurrent"] = mean(row["speedup"] for row in others)
        return {
            "value": mean(row["speedup"] for row in counted),
            "target": self.target,
            **more,
            "over_eager": mean(row["ms"][EAGER] / row["ms"][OURS] for row in counted),
            "correct": sum(row["verified"] for row in rows),
            "slowest": min(row["speedup"] for row in rows),
            "too_slow": [row["problem"] for row in rows if row["speedup"] < SLOWEST_ALLOWED],
            "more_memory": [row["problem"] for row in rows if _needs_more_than_eager(row)],
            # A peer that cannot run a problem flatters its row, so the gap is part of the result.
            "missing_peers": {
                row["problem"]: missing
                for row in rows
                if self.options.every_peer
                and (missing := [peer for peer in NAMED_PEERS if peer not in row["ms"]])
            },
            "rows": kept,
        }


def _earlier_rows(request: Request, problems: Sequence[Path]) -> dict[str, Row]:
    """By problem, those that are not to be measured. Each names the commit that it is from."""
    if (path := request.rest_from) is None:
        return {}
    here = Target.of(torch.device(request.device)).name, software(), request.budget
    names = {problem.stem for problem in problems if not request.includes(problem.stem)}
    try:
        result = json.loads(path.read_bytes())
        there = result["device"], result["software"], result["budget_seconds"]
        marks = {"status": "done", "commit": result["commit"]}
        rows = {row["problem"]: marks | row for row in result["rows"] if row["problem"] in names}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BadInput(f"{path} holds no result: {describe(error)}") from error
    if there != here:
        raise BadInput(f"{path} has another device, software or budget: {there}, not {here}")
    return rows


def _needs_more_than_eager(row: Row) -> bool:
    return (row["peak_bytes"][OURS] or 0) > (row["peak_bytes"][EAGER] or 0)


def headline(result: Result) -> str:
    lacking = len(result.get("missing_peers", ()))
    caution = f"; a peer is missing in {lacking} of {len(result['rows'])} rows" if lacking else ""
    target = f" (target {result['target']}x)" if result["target"] else ""
    return f"{result['value']:.3f}x{target}{caution}"


def figure_cells(result: Result) -> dict[str, object]:
    digits = 3 if 0 < (result["target"] or 0) - result["value"] < 0.01 else 2  # a miss must show
    return {
        "Benchmark": f"`{result['name']}`",
        "Over the best peer": f"**{result['value']:.{digits}f}x**",
        "Target": f"{result['target']}x" if result["target"] else "-",
        "Over eager": f"{result['over_eager']:.2f}x",
        "Correct": f"{result['correct']} of {len(result['rows'])}",
        "Slowest row": f"{result['slowest']:.2f}x",
        "Rows above eager's memory": len(result["more_memory"]),
    }


def conditions(result: Result) -> str:
    earlier: dict[str, list[str]] = {}
    for row in (row for row in result["rows"] if "commit" in row):
        name = number_of(row) if number_of(row).isdigit() else row["problem"].replace("_", " ")
        earlier.setdefault(row["commit"][:10], []).append(name)
    return (
        f"- `{result['name']}`: {result['description']}. {provenance(result)}; "
        f"{result['budget_seconds']:g} s of search each, "
        f"{result['jobs']} searches at once on {result['cores']} cores."
    ) + "".join(f" From commit {at}: rows {_listed(rows)}." for at, rows in earlier.items())


def _listed(names: Sequence[str]) -> str:
    """Three or more numbers in a row are given by their ends."""
    runs: list[list[str]] = []
    for name in names:
        if runs and name.isdigit() and runs[-1][-1] == str(int(name) - 1):
            runs[-1].append(name)
        else:
            runs.append([name])
    return ", ".join(f"{run[0]} to {run[-1]}" if run[2:] else ", ".join(run) for run in runs)


def _speedup_text(row: Row) -> str:
    low, high = row["speedup_interval"]
    return f"{row['speedup']:.2f}x" + f" ({low:.2f} to {high:.2f})" * (high > WIDEST_STEADY * low)


def problem_cells(row: Row) -> dict[str, object]:
    ms, peaks = row["ms"], row["peak_bytes"]
    return {
        "Problem": row["problem"].replace("_", " ") + ("" if row["counted"] else " (not counted)"),
        "Best peer, ms": f"{ms[row['best_peer']]:.3f} ({row['best_peer']})",
        "Ours, ms": f"{ms[OURS]:.3f}",
        "Floor, ms": f"{row['floor_ms']:.3f}" if row["floor_ms"] else "-",
        "Ours over the floor": f"{ms[OURS] / row['floor_ms']:.1f}" if row["floor_ms"] else "-",
        "Speedup": _speedup_text(row),
        "Peak memory over eager's": f"{peaks[OURS] / peaks[EAGER]:.2f}" if peaks[EAGER] else "-",
        "Runs": row["plan"],
    }
