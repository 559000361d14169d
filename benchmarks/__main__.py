"""``python -m benchmarks NAME...`` measures figures. Without a name it only writes the page."""

import json
import subprocess
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.level2 import FIGURES, measured_rows
from benchmarks.page import PAGE, RESULTS, ROOT, page_text
from kernelwright.base.errors import BadInput
from kernelwright.base.files import home, write_atomically
from kernelwright.base.target import Target, resolve_device
from kernelwright.cli.console import reporting
from kernelwright.optimizer.bench import default_jobs
from kernelwright.optimizer.job import Options
from kernelwright.search.tuner import software
from kernelwright.search.workshop import usable_cores


def current_commit() -> str:
    command = "git describe --always --abbrev=40 --dirty --exclude '*'"
    described = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or "unknown"


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(FIGURES))] = None,
    kernelbench: Annotated[
        Path | None, typer.Option(envvar="KERNELBENCH", help="A clone of KernelBench.")
    ] = None,
    budget: Annotated[float, typer.Option(max=60, help="Seconds of search per problem.")] = 60.0,
    jobs: Annotated[int | None, typer.Option(min=1, help="Problems to search at once.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds. Run again to go on.")] = None,
    commit: Annotated[str | None, typer.Option(help="For a copy that lacks its history.")] = None,
) -> None:
    with reporting(as_json=False) as show:
        for name in names or ():
            if name not in FIGURES:
                raise BadInput(f"unknown benchmark {name!r}; choose from {', '.join(FIGURES)}")
            if kernelbench is None:
                raise BadInput("name a clone of KernelBench with --kernelbench or KERNELBENCH")
            figure, device = FIGURES[name], resolve_device("cuda")
            problems, out = figure.problems(kernelbench), home() / "bench"
            rows = measured_rows(problems, out, device, Options(budget), jobs, timeout)
            result = {
                "name": name,
                "description": figure.description,
                "device": Target.of(device).name,
                "commit": commit or current_commit(),
                "software": software(),
                "budget_seconds": budget,
                "jobs": jobs or default_jobs(device),
                "cores": usable_cores(),
                **figure.result(rows),
            }
            write_atomically({RESULTS / f"{name}.json": json.dumps(result, indent=1) + "\n"})
            show(result, f"{name}: {result['value']:.3f}x (target {figure.target}x)")
        write_atomically({PAGE: page_text()})


typer.run(main)
