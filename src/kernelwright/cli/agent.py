"""``kernelwright agent`` and ``kernelwright mcp``: for people who bring their own coding agent."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelwright.agents.settings import Switches
from kernelwright.base.extras import require
from kernelwright.base.files import refuse_folders, write_atomically, writing_to
from kernelwright.cli.console import reporting
from kernelwright.cli.llm import forget_keys
from kernelwright.cli.options import (
    AsJson,
    Batch,
    Budget,
    Device,
    Dtype,
    Frozen,
    Length,
    Precision,
    ProblemOrName,
    RandomWeights,
    Tf32,
)

app = typer.Typer(no_args_is_help=True, help="Write kernels with your own coding agent.")

Problem = Annotated[
    str | None, typer.Option(help="A profiled problem's name or file. Default: the latest.")
]


@app.command()
def profile(
    problem: ProblemOrName,
    regions: Annotated[int, typer.Option(min=1, help="The most tasks to make.")] = 5,
    budget: Budget = 60.0,
    device: Device = None,
    tf32: Tf32 = None,
    precision: Precision = None,
    frozen: Frozen = False,
    batch: Batch = None,
    length: Length = None,
    dtype: Dtype = None,
    random_weights: RandomWeights = False,
    as_json: AsJson = False,
) -> None:
    """Search, and list the regions that stay furthest from their floor, as tasks."""
    with reporting(as_json) as show:
        from kernelwright.agents.outside import problems
        from kernelwright.optimizer.job import Options
        from kernelwright.optimizer.named import Example

        options = Options(budget, precision=precision, frozen=frozen)
        example = Example(batch, length, dtype, random_weights)
        result = problems.profile(problem, options, example, device, tf32, regions)
        show(asdict(result), str(result))


@app.command("next")
def next_task(
    task: Annotated[
        str | None, typer.Option(help="A task's id. Default: the one with the most to gain.")
    ] = None,
    language: Annotated[
        str | None, typer.Option(help="On a GPU, triton (the default) or cuda. Otherwise cpp.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write the kernel to start from here.")] = None,
    problem: Problem = None,
    as_json: AsJson = False,
) -> None:
    """Print a task: the rules, the best kernel so far, a direction and skills."""
    with reporting(as_json) as show:
        from kernelwright.agents.outside import assignments

        result = assignments.next_task(problem, task, language)
        if out:
            with writing_to(out):
                refuse_folders(out)
                write_atomically({out: result.kernel})
        show(asdict(result), str(result))


@app.command()
def skills(
    query: Annotated[list[str], typer.Argument(help="A few keywords, or the name of one skill.")],
    task: Annotated[
        str | None, typer.Option(help="A task's id, for only the skills that apply to it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Search the techniques that have made kernels faster."""
    with reporting(as_json) as show:
        from kernelwright.agents.outside import assignments

        result = assignments.skills(" ".join(query), task)
        show(asdict(result), str(result))


@app.command()
def submit(
    task: Annotated[str, typer.Argument(help="The task's id.")],
    files: Annotated[list[Path], typer.Argument(help="Modules that define run.")],
    direction: Annotated[
        str | None, typer.Option(help="The kind of change, such as fusion or reuse.")
    ] = None,
    trials: Annotated[
        int, typer.Option(min=1, help="How many combinations of PARAMETERS to time.")
    ] = Switches.trials,
    as_json: AsJson = False,
) -> None:
    """Judge, tune and time kernels. They run with your rights. Exit 1 if one is not correct."""
    with reporting(as_json) as show:
        from kernelwright.agents.evaluator import Evaluator
        from kernelwright.agents.outside import submissions

        sources = {str(path): submissions.read_kernel(path) for path in files}
        with Evaluator() as evaluator:
            result = submissions.submit(evaluator, task, sources, direction, trials)
        show(asdict(result), str(result))
    if any(kernel.state != "correct" for kernel in result.kernels):
        raise typer.Exit(1)


@app.command()
def export(
    out: Annotated[Path, typer.Option(help="The folder for the export and its report.")],
    problem: Problem = None,
    as_json: AsJson = False,
) -> None:
    """Verify and time the whole model, and export it with the kernels that make it faster."""
    with reporting(as_json) as show:
        from kernelwright.agents.outside import problems

        forget_keys()
        result = problems.export(out, problem)
        show(asdict(result), str(result))


def mcp() -> None:
    """Serve the steps of the command agent to an MCP client, on stdin and stdout."""
    with reporting(as_json=False, is_quiet=True):
        require("the server", "agents", "mcp", "pydantic", "bm25s")
        from kernelwright.agents.outside.server import serve

    serve()
