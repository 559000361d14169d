"""``python -m benchmarks NAME...`` measures figures. Without a name it only writes the page."""

import json
import re
import subprocess
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.figures import BENCHMARKS
from benchmarks.page import PAGE, RESULTS, ROOT, page_text
from benchmarks.request import Request, Result
from benchmarks.resume import carried_in
from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.files import write_atomically
from kernelwright.base.progress import progress
from kernelwright.base.target import Target, resolve_device, software
from kernelwright.cli.console import reporting
from kernelwright.search.workshop import usable_cores

FORMAT = 1


def current_commit() -> str:
    command = "git describe --always --abbrev=40 --dirty --exclude '*'"
    described = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or "unknown"


def text_of(result: Result) -> str:
    """A peer's error may quote a stack trace, whose folders are one machine's."""
    return re.sub(r'(File \\")/[^"]*/', r"\1", json.dumps(result, indent=1)) + "\n"


def measured(name: str, request: Request, commit: str) -> Result:
    return {
        "format": FORMAT,
        "name": name,
        "device": Target.of(torch.device(request.device)).name,
        "commit": commit,
        "software": software(),
        "cores": usable_cores(),
        **BENCHMARKS[name].measure(request),
    }


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(BENCHMARKS))] = None,
    device: Annotated[str, typer.Option(help="cuda or cuda:N; for some also cpu.")] = "cuda",
    kernelbench: Annotated[
        Path | None, typer.Option(envvar="KERNELBENCH", help="A clone of KernelBench.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(envvar="KERNELWRIGHT_DATA", help="A folder with real inputs.")
    ] = None,
    budget: Annotated[float, typer.Option(max=60, help="Seconds of search per problem.")] = 60.0,
    jobs: Annotated[int | None, typer.Option(min=1, help="Searches or judges at once.")] = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="Candidates, for mutants and judge-pool.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Seconds for all. Run again to go on.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Work only on rows named like this, such as '*LSTM*'.")
    ] = None,
    rest_from: Annotated[
        Path | None, typer.Option(help="An earlier result, for the rows that --only leaves out.")
    ] = None,
    state: Annotated[
        Path | None, typer.Option(help="A file that carries rows and trials between machines.")
    ] = None,
    commit: Annotated[str | None, typer.Option(help="For a copy that lacks its history.")] = None,
) -> None:
    began, unfinished = time.monotonic(), []
    with reporting(as_json=False) as show, carried_in(state):
        if unknown := [name for name in names or () if name not in BENCHMARKS]:
            raise BadInput(f"unknown benchmark {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
        commit = commit or current_commit()  # before a result file makes the tree dirty
        for name in names or ():
            left = None if timeout is None else max(timeout - (time.monotonic() - began), 0)
            if timeout and not left:
                unfinished.append(f"{name}: not reached")
                continue
            chosen, patterns = str(resolve_device(device)), tuple(only or ())
            limits = budget, jobs, left, count
            request = Request(chosen, kernelbench, *limits, patterns, rest_from, data)
            try:
                result = measured(name, request, commit)
            except BadInput:
                raise
            except KernelwrightError as error:  # the others may still use the machine's time
                unfinished.append(f"{name}: {error}")
                continue
            write_atomically({RESULTS / f"{name}.json": text_of(result)})
            write_atomically({PAGE: page_text()})
            progress(headline := f"{name}: {BENCHMARKS[name].headline(result)}")
            show(result, headline)
        write_atomically({PAGE: page_text()})
        if unfinished:
            raise KernelwrightError("\n".join(unfinished))


if __name__ == "__main__":
    typer.run(main)
