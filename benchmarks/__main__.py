"""``python -m benchmarks NAME...`` measures figures. Without a name it only writes the page."""

import json
import subprocess
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.figures import BENCHMARKS
from benchmarks.page import PAGE, RESULTS, ROOT, page_text
from benchmarks.request import Request
from kernelwright.base.errors import BadInput
from kernelwright.base.files import write_atomically
from kernelwright.base.target import Target, resolve_device
from kernelwright.cli.console import reporting
from kernelwright.search.tuner import software
from kernelwright.search.workshop import usable_cores

FORMAT = 1


def current_commit() -> str:
    command = "git describe --always --abbrev=40 --dirty --exclude '*'"
    described = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or "unknown"


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(BENCHMARKS))] = None,
    device: Annotated[str, typer.Option(help="cuda or cuda:N; for the judge also cpu.")] = "cuda",
    kernelbench: Annotated[
        Path | None, typer.Option(envvar="KERNELBENCH", help="A clone of KernelBench.")
    ] = None,
    budget: Annotated[float, typer.Option(max=60, help="Seconds of search per problem.")] = 60.0,
    jobs: Annotated[int | None, typer.Option(min=1, help="Searches or judges at once.")] = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="Candidates, for mutants and judge-pool.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds. level2 and mutants resume.")
    ] = None,
    commit: Annotated[str | None, typer.Option(help="For a copy that lacks its history.")] = None,
) -> None:
    with reporting(as_json=False) as show:
        if unknown := [name for name in names or () if name not in BENCHMARKS]:
            raise BadInput(f"unknown benchmark {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
        commit = commit or current_commit()  # before a result file makes the tree dirty
        for name in names or ():
            chosen, benchmark = resolve_device(device), BENCHMARKS[name]
            request = Request(str(chosen), kernelbench, budget, jobs, timeout, count)
            result = {
                "format": FORMAT,
                "name": name,
                "device": Target.of(chosen).name,
                "commit": commit,
                "software": software(),
                "cores": usable_cores(),
                **benchmark.measure(request),
            }
            write_atomically({RESULTS / f"{name}.json": json.dumps(result, indent=1) + "\n"})
            write_atomically({PAGE: page_text()})
            show(result, f"{name}: {benchmark.headline(result)}")
        write_atomically({PAGE: page_text()})


typer.run(main)
