"""The ``kernelwright`` command. It imports torch only once there is work to do."""

from collections.abc import Callable
from typing import Annotated

import typer

from kernelwright.base.version import VERSION
from kernelwright.cli import agent, dataset, formats, study, tasks
from kernelwright.cli.bundle import bundle_adjust
from kernelwright.cli.check import check
from kernelwright.cli.doctor import doctor
from kernelwright.cli.floor import decode_floor
from kernelwright.cli.generate import calibrate_reset, generate
from kernelwright.cli.lineage import lineage
from kernelwright.cli.optimize import bench, optimize
from kernelwright.cli.probe import probe
from kernelwright.cli.profile import profile
from kernelwright.cli.render import render
from kernelwright.cli.schedules import decode_schedule, decode_tune, decode_validate
from kernelwright.cli.train import train

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kernelwright {VERSION}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Makes PyTorch models faster with generated, verified Triton kernels."""


def _add(*commands: Callable[..., None], panel: str | None = None) -> None:
    for command in commands:
        app.command(rich_help_panel=panel)(command)


_add(optimize, bench, profile, probe, check)
_add(formats.check_run, formats.check_solution, formats.solve)
_add(generate, calibrate_reset, panel="Decoding")
_add(decode_schedule, decode_validate, decode_tune, decode_floor, panel="Decoding")
_add(render, bundle_adjust, lineage, train, doctor, agent.mcp)
app.add_typer(agent.app, name="agent")
app.add_typer(study.app, name="study")
app.add_typer(tasks.app, name="tasks")
app.add_typer(dataset.app, name="dataset")


def main() -> None:
    app(prog_name="kernelwright")
