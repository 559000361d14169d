"""KernelBench's level 2: an anchor and a tail, beside the best of PyTorch's three modes."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.files import home
from kernelwright.optimizer.accept import OURS
from kernelwright.optimizer.bench import Bench, Row, default_jobs, problems_in
from kernelwright.optimizer.job import Options
from kernelwright.optimizer.plan import EAGER

CONSTANT_OUTPUTS = ("9", "23", "36", "80", "83")  # a gain on these says nothing
SLOWEST_ALLOWED = 0.97


@dataclass(frozen=True)
class Figure:
    description: str
    target: float
    word: str = ""  # that a problem's file name must hold

    def problems(self, kernelbench: Path) -> list[Path]:
        """From a clone of the repository, or any folder between it and the problems."""
        for folder in (kernelbench / "KernelBench" / "level2", kernelbench / "level2", kernelbench):
            if folder.name == "level2" and folder.is_dir():
                return [path for path in problems_in(folder) if self.word in path.name]
        raise BadInput(f"{kernelbench} holds no folder level2")

    def measure(self, request: Request) -> Result:
        device, jobs = torch.device(request.device), request.jobs
        if request.kernelbench is None:
            raise BadInput("name a clone of KernelBench with --kernelbench or KERNELBENCH")
        if device.type != "cuda":
            raise BadInput("level 2 is measured on a GPU")
        problems, options = self.problems(request.kernelbench), Options(request.budget)
        rows = measured_rows(problems, home() / "bench", device, options, jobs, request.timeout)
        return {
            "description": self.description,
            "budget_seconds": request.budget,
            "jobs": jobs or default_jobs(device),
            **self.result(rows),
        }

    def result(self, rows: Sequence[Row]) -> dict[str, Any]:
        if missing := [f"{r['problem']}: {r['summary']}" for r in rows if r["status"] != "done"]:
            raise KernelwrightError("a figure needs every row:\n" + "\n".join(missing))
        kept: list[Row] = [
            {name: value for name, value in row.items() if name not in ("format", "key", "status")}
            | {"counted": row["problem"].partition("_")[0] not in CONSTANT_OUTPUTS}
            for row in rows
        ]
        counted = [row for row in kept if row["counted"]]
        peaks = [(row["problem"], row["peak_bytes"]) for row in rows]
        return {
            "value": statistics.geometric_mean(row["speedup"] for row in counted),
            "target": self.target,
            "over_eager": statistics.geometric_mean(
                r["ms"][EAGER] / r["ms"][OURS] for r in counted
            ),
            "correct": sum(row["verified"] for row in rows),
            "slowest": min(row["speedup"] for row in rows),
            "too_slow": [row["problem"] for row in rows if row["speedup"] < SLOWEST_ALLOWED],
            "more_memory": [name for name, p in peaks if (p[OURS] or 0) > (p[EAGER] or 0)],
            "rows": kept,
        }


def measured_rows(
    problems: Sequence[Path],
    out: Path,
    device: torch.device,
    options: Options,
    jobs: int | None,
    timeout: float | None,
) -> list[Row]:
    """More jobs than the default search sooner, but slow the host, which short calls feel.

    Their rows are therefore measured again, from the store, at the default.
    """
    began, quiet_jobs = time.monotonic(), default_jobs(device)
    if jobs and jobs > quiet_jobs:
        rows = Bench(out / "level2-search", device, options, True, jobs).run(problems, timeout)
        if any(row["status"] == "pending" for row in rows):  # Ctrl-C or the timeout cut it short
            return rows
    left = None if timeout is None else timeout - (time.monotonic() - began)
    bench = Bench(out / "level2", device, options, True, min(jobs or quiet_jobs, quiet_jobs))
    return bench.run(problems, left)


def headline(result: Result) -> str:
    return f"{result['value']:.3f}x (target {result['target']}x)"


def _figure_cells(result: Result) -> dict[str, object]:
    return {
        "Benchmark": f"`{result['name']}`",
        "Over the best peer": f"**{result['value']:.2f}x**",
        "Target": f"{result['target']}x",
        "Over eager": f"{result['over_eager']:.2f}x",
        "Correct": f"{result['correct']} of {len(result['rows'])}",
        "Slowest row": f"{result['slowest']:.2f}x",
        "Rows above eager's memory": len(result["more_memory"]),
    }


def _problem_cells(row: Row) -> dict[str, object]:
    ms, peaks = row["ms"], row["peak_bytes"]
    return {
        "Problem": row["problem"].replace("_", " ") + ("" if row["counted"] else " (not counted)"),
        "Best peer, ms": f"{ms[row['best_peer']]:.3f} ({row['best_peer']})",
        "Ours, ms": f"{ms[OURS]:.3f}",
        "Floor, ms": f"{row['floor_ms']:.3f}" if row["floor_ms"] else "-",
        "Speedup": f"{row['speedup']:.2f}x",
        "Peak memory over eager's": f"{peaks[OURS] / peaks[EAGER]:.2f}" if peaks[EAGER] else "-",
        "Runs": row["plan"],
    }


def section(results: list[Result]) -> list[str]:
    lines = ["## KernelBench level 2", "", *table([*map(_figure_cells, results)])]
    for result in results:
        lines.append(
            f"- `{result['name']}`: {result['description']}. {provenance(result)}; "
            f"{result['budget_seconds']:g} s of search each, "
            f"{result['jobs']} searches at once on {result['cores']} cores."
        )
    rows = {row["problem"]: row for result in reversed(results) for row in result["rows"]}
    ordered = sorted(rows.values(), key=lambda row: row["problem"].partition("_")[0].zfill(6))
    return [*lines, "", "## Rows", "", *table([*map(_problem_cells, ordered)])]


FIGURES = {
    "level2": Figure("All of KernelBench level 2", 1.5),
    "level2-conv": Figure("Its problems with a convolution", 1.9, "Conv"),
}
