"""The ``kernelwright`` command. It imports torch only once there is work to do."""

from pathlib import Path
from typing import Annotated

import typer

from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest, home
from kernelwright.base.version import VERSION
from kernelwright.cli import formats, tasks
from kernelwright.cli.check import check
from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, Device, Tf32

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Budget = Annotated[float, typer.Option(help="Seconds of search per model.")]
Force = Annotated[
    bool,
    typer.Option(
        "--force", help="Use generated kernels even where they lose. On the CPU, interpret them."
    ),
]
AbsentCard = Annotated[
    str | None, typer.Option(help="Also write kernels for a card that is not here, such as sm_90.")
]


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


@app.command()
def optimize(
    problem: Annotated[Path, typer.Argument(help="A file with Model and get_inputs.")],
    out: Annotated[Path, typer.Option(help="The folder for model_new.py and report.json.")],
    budget: Budget = 60.0,
    device: Device = None,
    force: Force = False,
    target: AbsentCard = None,
    tf32: Tf32 = None,
    as_json: AsJson = False,
) -> None:
    """Optimize one model, and export it."""
    with reporting(as_json) as show:
        from kernelwright.base.target import resolve_device
        from kernelwright.optimizer.job import Options
        from kernelwright.optimizer.problems import optimize_problem
        from kernelwright.search.workshop import Workshop

        options = Options(budget, force, target)
        chosen = resolve_device(device or (target and "cpu"))
        with Workshop() as workshop:
            report = optimize_problem(problem, out, chosen, options, tf32, workshop)
        show(report, f"{report}\nWrote model_new.py and report.json to {out}")


@app.command()
def bench(
    folder: Annotated[Path, typer.Argument(help="A folder of problem files.")],
    out: Annotated[
        Path | None, typer.Option(help="The folder for the exports. Default: beside the store.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Stop after this many seconds. Run again to go on.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Problems to work on at once.")] = None,
    budget: Budget = 60.0,
    device: Device = None,
    force: Force = False,
    target: AbsentCard = None,
    tf32: Tf32 = None,
    as_json: AsJson = False,
) -> None:
    """Optimize a folder of problems, and sum up the speedups."""
    with reporting(as_json) as show:
        from kernelwright.base.target import resolve_device
        from kernelwright.optimizer.bench import Bench, problems_in, summarize, summary_text
        from kernelwright.optimizer.job import Options

        if timeout is not None and not 0 <= timeout < 1e9:
            raise BadInput(f"timeout must be a number of seconds from 0 up, not {timeout}")
        options, paths = Options(budget, force, target), problems_in(folder)
        chosen = resolve_device(device or (target and "cpu"))
        out = out or home() / "bench" / digest(str(folder.resolve()))
        summary = summarize(Bench(out, chosen, options, tf32, jobs).run(paths, timeout))
        show(summary | {"out": str(out)}, f"{summary_text(summary)}\nThe exports are in {out}")


for command in (check, formats.check_run, formats.check_solution, formats.solve):
    app.command()(command)
app.add_typer(tasks.app, name="tasks")


def main() -> None:
    app(prog_name="kernelwright")
