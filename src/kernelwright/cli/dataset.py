"""``kernelwright dataset``: training data from what the optimizer has verified."""

from pathlib import Path
from typing import Annotated

import typer

from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, Device, Tf32

app = typer.Typer(no_args_is_help=True, help="Write training data from verified kernels.")


@app.command()
def steps(
    problems: Annotated[list[Path], typer.Argument(help="Problem files, or folders of them.")],
    out: Annotated[Path, typer.Option(help="The folder for train.jsonl and test.jsonl.")],
    budget: Annotated[float, typer.Option(help="Seconds of search per problem.")] = 60.0,
    per_step: Annotated[int, typer.Option(min=1, help="Most records of a kind of step.")] = 100,
    device: Device = None,
    target: Annotated[
        str | None, typer.Option(help="A card to compile for, without timing. Default: sm_90.")
    ] = None,
    tf32: Tf32 = None,
    as_json: AsJson = False,
) -> None:
    """Write single steps of schedules, each with its reasoning and its measured change."""
    with reporting(as_json) as show:
        from kernelwright.base.target import card_for, resolve_device
        from kernelwright.optimizer.bench import problems_in
        from kernelwright.optimizer.dataset import StepDataset
        from kernelwright.optimizer.job import Options
        from kernelwright.search.workshop import Workshop

        Options(budget, target=target)  # refuses what optimize would
        chosen = resolve_device(device or (target and "cpu"))
        card = card_for(chosen, target)
        paths = [p for each in problems for p in (problems_in(each) if each.is_dir() else [each])]
        with Workshop() as workshop:
            summary = StepDataset(chosen, card, workshop, budget, tf32).write(paths, out, per_step)
        counts = " and ".join(f"{count} to {split}" for split, count in summary["records"].items())
        show(summary | {"out": str(out)}, f"Wrote {summary['evidence']} steps to {out}: {counts}")
