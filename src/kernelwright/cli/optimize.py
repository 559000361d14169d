"""``kernelwright optimize`` and ``kernelwright bench``."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest, home
from kernelwright.cli import llm as flags
from kernelwright.cli.console import reporting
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

Force = Annotated[
    bool,
    typer.Option(
        "--force", help="Use generated kernels even where they lose. On the CPU, interpret them."
    ),
]
AbsentCard = Annotated[
    str | None, typer.Option(help="Also write kernels for a card that is not here, such as sm_90.")
]
Algebra = Annotated[bool, typer.Option(help="Try rewrites that are equal in exact arithmetic.")]
Shapes = Annotated[
    str | None,
    typer.Option(help="Sizes to cover, such as 1,8,32 or batch=1:64,sequence=128:512."),
]
Backward = Annotated[
    bool, typer.Option("--backward", help="Plan, verify and time forward plus backward.")
]


def optimize(
    context: typer.Context,
    problem: ProblemOrName,
    out: Annotated[Path, typer.Option(help="The folder for the export and its report.")],
    form: Annotated[
        Literal["python", "kernels"],
        typer.Option("--format", help="model_new.py, or a package for Hugging Face's kernels."),
    ] = "python",
    budget: Budget = 60.0,
    device: Device = None,
    force: Force = False,
    target: AbsentCard = None,
    tf32: Tf32 = None,
    precision: Precision = None,
    frozen: Frozen = False,
    algebra: Algebra = True,
    shapes: Shapes = None,
    backward: Backward = False,
    batch: Batch = None,
    length: Length = None,
    dtype: Dtype = None,
    random_weights: RandomWeights = False,
    llm: flags.Model = None,
    llm_url: flags.Url = None,
    llm_preset: flags.Preset = None,
    llm_language: flags.Language = None,
    llm_regions: flags.Regions = None,
    llm_rounds: flags.Rounds = None,
    llm_max_tokens: flags.MaxTokens = None,
    llm_max_cost: flags.MaxCost = None,
    llm_prices: flags.Prices = None,
    llm_reply_tokens: flags.ReplyTokens = None,
    llm_timeout: flags.Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Optimize one model, and export it."""
    with reporting(as_json) as show:
        from kernelwright.agents.source import Agents
        from kernelwright.base.target import resolve_device
        from kernelwright.optimizer.job import Options
        from kernelwright.optimizer.named import Example
        from kernelwright.optimizer.problems import optimize_problem
        from kernelwright.optimizer.sources import resolve_source
        from kernelwright.search.workshop import Workshop

        options = Options(budget, force, target, precision, frozen, shapes, backward, algebra)
        chosen = resolve_device(device or (target and "cpu"))
        agents = Agents(named) if (named := flags.llm_of(context)) else None
        if agents:
            flags.forget_keys()
        source = resolve_source(problem, chosen, Example(batch, length, dtype, random_weights))
        as_package = form == "kernels"
        if as_package and source.is_archive:
            raise BadInput("a package replaces the forward of a class, and a .pt2 file has none")
        with Workshop() as workshop:
            given = source.problem, out, chosen, options, tf32, workshop
            report = optimize_problem(*given, source.name, as_package, agents)
        written = "the package" if as_package else "model_new.py"
        show(report, f"{report}\nWrote {written}, report.json and report.html to {out}")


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
    precision: Precision = None,
    frozen: Frozen = False,
    algebra: Algebra = True,
    shapes: Shapes = None,
    backward: Backward = False,
    as_json: AsJson = False,
) -> None:
    """Optimize a folder of problems, and sum up the speedups."""
    with reporting(as_json) as show:
        from kernelwright.base.target import Target, resolve_device
        from kernelwright.optimizer.bench import Bench, problems_in, summarize, summary_text
        from kernelwright.optimizer.job import Options
        from kernelwright.optimizer.pages import bench_page, write_page

        if timeout is not None and not 0 <= timeout < 1e9:
            raise BadInput(f"timeout must be a number of seconds from 0 up, not {timeout}")
        options = Options(budget, force, target, precision, frozen, shapes, backward, algebra)
        paths = problems_in(folder)
        chosen = resolve_device(device or (target and "cpu"))
        out = out or home() / "bench" / digest(str(folder.resolve()))
        summary = summarize(Bench(out, chosen, options, tf32, jobs).run(paths, timeout))
        name, card = folder.resolve().name, Target.of(chosen).name
        write_page(out, lambda: bench_page(summary, name, card, out))
        text = f"{summary_text(summary)}\nThe exports and report.html are in {out}"
        show(summary | {"out": str(out)}, text)
