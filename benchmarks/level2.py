"""KernelBench's level 2: an anchor and a tail, beside the best of PyTorch's three modes."""

from functools import partial
from pathlib import Path

from benchmarks import speed
from benchmarks.markdown import table
from benchmarks.request import Request, Result
from kernelwright.optimizer.job import Options

CONSTANT_OUTPUTS = ("9", "23", "36", "80", "83")  # a gain on these says nothing


def _problems(word: str, request: Request) -> list[Path]:
    return [path for path in speed.kernelbench_problems("level2", request) if word in path.name]


def _figure(description: str, target: float, word: str = "") -> speed.Figure:
    problems = partial(_problems, word)
    return speed.Figure(description, target, "level2", problems, Options(), CONSTANT_OUTPUTS)


def section(results: list[Result]) -> list[str]:
    lines = ["## KernelBench level 2", "", *table([*map(speed.figure_cells, results)])]
    lines += map(speed.conditions, results)
    rows = {row["problem"]: row for result in reversed(results) for row in result["rows"]}
    ordered = sorted(rows.values(), key=lambda row: speed.number_of(row).zfill(6))
    return [*lines, "", "## Rows", "", *table([*map(speed.problem_cells, ordered)])]


FIGURES = {
    "level2": _figure("All of KernelBench level 2", 1.5),
    "level2-conv": _figure("Its problems with a convolution", 1.9, "Conv"),
}
