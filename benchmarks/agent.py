"""Model-written kernels, submitted through ``kernelwright agent``, beside the best without them."""

import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.markdown import provenance, table
from benchmarks.request import FailedRow, Request, Result
from benchmarks.speed import kernelbench_problems
from kernelwright.base.errors import BadInput, KernelwrightError

TARGET = 1.2
SEARCHES = 2  # times the usual budget: five problems share the cores, and the rival must not suffer
EXAMPLES = Path(__file__).parents[1] / "examples" / "written"
# By kernel, KernelBench's level and number. Each problem is one region.
PROBLEMS = {
    "grouped_phases": ("level1", 72),
    "grouped_rows": ("level1", 75),
    "sparse_phases": ("level1", 81),
    "sliding_minimum": ("level2", 24),
    "sliding_norm": ("level2", 79),
}


def _agent(*words: object) -> Any:
    command = [sys.executable, "-m", "kernelwright", "agent", *map(str, words), "--json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    answer = json.loads(ended.stdout or "{}")
    if not answer or "error" in answer:
        raise KernelwrightError(f"agent {words[0]} {words[1]} failed: {ended.stderr[-2000:]}")
    return answer


def _problem(request: Request, level: str, number: int) -> Path:
    for path in kernelbench_problems(level, request):
        if path.name.startswith(f"{number}_"):
            return path
    raise BadInput(f"{level} has no problem {number}")


def _row(request: Request, name: str) -> Result:
    problem = _problem(request, *PROBLEMS[name])
    budget = SEARCHES * request.budget
    tasks = _agent("profile", problem, "--budget", budget, "--device", request.device)["tasks"]
    if not tasks:
        raise FailedRow(f"{problem.name} is now near its floor")
    [kernel] = _agent("submit", tasks[0]["task"], EXAMPLES / f"{name}.py")["kernels"]
    if kernel["state"] != "correct":
        raise FailedRow(f"{name}: {kernel['reason']}")
    return {
        "kernel": name,
        "problem": "{} {}".format(*PROBLEMS[name]),
        **{key: tasks[0][key] for key in ("rival", "rival_ms", "floor_ms")},
        "parameters": kernel["parameters"],
        # One that does not seem to lead is not timed again.
        **{
            key: (kernel["afresh"] or kernel).get(key)
            for key in ("ms", "speedup", "speedup_interval")
        },
    }


def measure(request: Request) -> Result:
    request.card("agent")
    with ThreadPoolExecutor(request.jobs or 1) as pool:
        rows = list(pool.map(partial(_row, request), PROBLEMS))
    value = statistics.geometric_mean(row["speedup"] for row in rows)
    return {"value": value, "target": TARGET, "budget": SEARCHES * request.budget, "rows": rows}


def headline(result: Result) -> str:
    slowest = min(row["speedup"] for row in result["rows"])
    return (
        f"{result['value']:.2f}x the speed of the generator's or the library's best "
        f"(target {result['target']}x), {slowest:.2f}x in the slowest row"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    rows = [
        {
            "Kernel": f"`{row['kernel']}`",
            "Problem": row["problem"],
            "Floor, ms": f"{row['floor_ms']:.3f}",
            "Rival, ms": f"{row['rival_ms']:.3f}",
            "Written, ms": f"{row['ms']:.3f}",
            "Speedup": f"{row['speedup']:.2f}x",
        }
        for row in result["rows"]
    ]
    text = (
        f"`agent`: {headline(result)}, after up to {result['budget']:g} s of search. The kernels "
        "are in `examples/written`. A model that knows this project wrote them, outside the loop, "
        "for regions that it chose among those furthest from their floor. The speedup is timed "
        f"afresh, in turns with the rival. {provenance(result)}. Later commits read about 1x in "
        "the first three rows, since [the generator has learnt from them]"
        "(agents.md#what-the-examples-taught)."
    )
    return ["## Model-written kernels", "", text, "", *table(rows)]
