"""KernelBench's levels 1 and 2: one operation, or one with a tail, beside PyTorch's best mode."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import speed
from benchmarks.markdown import table
from benchmarks.request import Request, Result
from kernelwright.optimizer.job import Options

CONSTANT_OUTPUTS = ("9", "23", "36", "80", "83")  # a gain on these says nothing


def _problems(keep: Callable[[str], bool], request: Request) -> list[Path]:
    return [path for path in speed.kernelbench_problems("level2", request) if keep(path.name)]


def _figure(description: str, target: float | None, keep: Callable[[str], bool]) -> speed.Figure:
    problems = partial(_problems, keep)
    return speed.Figure(description, target, "level2", problems, Options(), CONSTANT_OUTPUTS)


def section(results: list[Result]) -> list[str]:
    lines = ["## KernelBench levels 1 and 2", "", *table([*map(speed.figure_cells, results)])]
    for result in results:
        lines.append(speed.conditions(result))
        if "larger_error" in result:
            rows = ", ".join(result["larger_error"]) or "none"
            lines.append(f"  Rows with a larger error than eager's: {rows}.")
    lines.append("")
    for result in (result for result in results if result["name"] in _WITH_ROWS):
        cells = [*map(speed.problem_cells, result["rows"])]
        lines += [f"### Rows of `{result['name']}`", "", *table(cells)]
    return lines


_WITH_ROWS = ("level1", "level2", "level2-fp32")
FIGURES = {
    "level1": speed.Figure(
        "All of level 1", 1.3, "level1", partial(speed.kernelbench_problems, "level1"), Options()
    ),
    "level2": _figure("All of level 2", 2.2, bool),
    "level2-conv": _figure("Its problems with a convolution", 1.9, lambda name: "Conv" in name),
    "level2-no-algebra": replace(
        _figure("All of level 2, without algebra", None, bool),
        folder="level2-no-algebra",
        options=Options(algebra=False),
    ),
    "level2-fp32": replace(
        _figure("Its matrix products, in strict float32", 1.5, lambda name: "Conv" not in name),
        folder="level2-fp32",
        tf32=None,
    ),
}
