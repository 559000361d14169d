"""``kernelwright tasks``: capture tasks from a model, and score candidates inside it."""

from pathlib import Path
from typing import Annotated

import typer

from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, CandidateTimeout, Device, RayAddress
from kernelwright.tasks.recipes import RECIPES

app = typer.Typer(
    no_args_is_help=True, help="Capture tasks from a real model, and score candidates inside it."
)


@app.command()
def recipes(as_json: AsJson = False) -> None:
    """List the models that capture knows by name."""
    with reporting(as_json) as show:
        described = {name: description for name, (description, _) in RECIPES.items()}
        show(described, "\n".join(f"{name:12} {text}" for name, text in described.items()))


@app.command()
def capture(
    model: Annotated[str, typer.Argument(help="A recipe, or a file with Model and get_inputs.")],
    out: Annotated[Path, typer.Option(help="A new folder for the tasks.")],
    small: Annotated[bool, typer.Option("--small", help="Shrink a recipe to suit a CPU.")] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Run a model, and write a task for each class of module that it calls."""
    with reporting(as_json) as show:
        from kernelwright.base.target import resolve_device
        from kernelwright.tasks.capture import capture as capture_tasks
        from kernelwright.tasks.folder import STARTERS
        from kernelwright.tasks.text import manifest_text

        manifest = capture_tasks(model, out, resolve_device(device), small)
        text = f"{manifest_text(manifest)}\nCandidates to start from are in {out / STARTERS}"
        show(manifest.to_json() | {"out": str(out)}, text)


@app.command()
def score(
    tasks: Annotated[list[Path], typer.Argument(help="Task folders, one per model.")],
    candidates: Annotated[Path, typer.Option(help="A folder with files such as L1/linear.py.")],
    mode: Annotated[
        list[str] | None,
        typer.Option(help="eager, compile or cuda_graphs; may be repeated. Default: all three."),
    ] = None,
    timeout: CandidateTimeout = 600.0,  # compiling a whole model takes minutes
    device: Device = None,
    ray: RayAddress = None,
    as_json: AsJson = False,
) -> None:
    """Judge candidates on their scenarios, swap the right ones in, and score the models."""
    with reporting(as_json) as show:
        from kernelwright.base.target import resolve_device
        from kernelwright.judge.job import Limits
        from kernelwright.judge.pool import Pool
        from kernelwright.tasks.score import MODES
        from kernelwright.tasks.score import score as score_candidates
        from kernelwright.tasks.text import score_text

        limits = Limits(seconds=timeout)
        # A cluster's devices are not this machine's.
        has_gpu = device != "cpu" if ray else resolve_device(device).type == "cuda"
        with Pool(device, ray) as pool:
            report = score_candidates(tasks, candidates, pool, has_gpu, mode or MODES, limits)
        show(report, score_text(report))
    results = [
        result
        for model in report["models"]
        for group in (model["tasks"], *model["end_to_end"].values())
        for result in group.values()
    ]
    if any(result["status"] in ("rejected", "unjudged") for result in results):
        raise typer.Exit(1)
