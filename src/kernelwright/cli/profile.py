"""The command that shows where a model's time goes."""

from pathlib import Path
from typing import Annotated

import typer

from kernelwright.cli.console import reporting
from kernelwright.cli.options import (
    AsJson,
    Batch,
    Device,
    Dtype,
    Length,
    ProblemOrName,
    RandomWeights,
    Tf32,
)


def profile(
    problem: ProblemOrName,
    out: Annotated[
        Path | None, typer.Option(help="A folder for profile.json, trace.json and report.html.")
    ] = None,
    backward: Annotated[
        bool, typer.Option("--backward", help="Profile forward plus backward.")
    ] = False,
    device: Device = None,
    tf32: Tf32 = None,
    counters: Annotated[
        bool, typer.Option(help="On a card, also read Nsight Compute's counters, which is slow.")
    ] = True,
    batch: Batch = None,
    length: Length = None,
    dtype: Dtype = None,
    random_weights: RandomWeights = False,
    as_json: AsJson = False,
) -> None:
    """Show where one model's time goes, and how far it is from the device's limits."""
    with reporting(as_json) as show:
        from kernelwright.base.target import resolve_device
        from kernelwright.optimizer.named import Example
        from kernelwright.optimizer.profiling.api import profile_problem
        from kernelwright.optimizer.sources import resolve_source

        chosen = resolve_device(device)
        source = resolve_source(problem, chosen, Example(batch, length, dtype, random_weights))
        result = profile_problem(source.problem, source.name, out, chosen, tf32, backward, counters)
        written = f"\nWrote profile.json, trace.json and report.html to {out}" if out else ""
        show(result, f"{result}{written}")
