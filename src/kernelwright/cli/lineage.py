"""``kernelwright lineage``: fast kernels walked back to plain ones."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelwright.base.errors import BadInput
from kernelwright.cli import llm as flags
from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson, Budget, Device, Tf32

if TYPE_CHECKING:
    from kernelwright.agents.lineages.record import Lineage
    from kernelwright.agents.settings import LLM


def _listed(name: str | None) -> tuple[dict[str, Any], str]:
    from kernelwright.agents.lineages.record import known_lineages

    known = {
        place: [each for each in lineages if name in (None, each.name)]
        for place, lineages in known_lineages().items()
    }
    if name is not None and not any(known.values()):
        raise BadInput(f"there is no lineage {name!r}; --list names them")
    lines = [
        f"{place}  {each if name else each.headline}" for place in known for each in known[place]
    ]
    return {place: [each.to_json() for each in known[place]] for place in known}, "\n".join(lines)


def _of_expert(kernel: Path, task_id: str, llm: "LLM") -> "Lineage":
    from kernelwright.agents.evaluator import Evaluator
    from kernelwright.agents.ledger import Ledger
    from kernelwright.agents.lineages.expert import ExpertWalk
    from kernelwright.agents.lineages.record import stored_folder
    from kernelwright.agents.outside.submissions import as_module, read_kernel

    source, task = as_module(read_kernel(kernel)), Ledger().task(task_id)
    task.check_card()
    endpoint = flags.connected(llm)
    with Evaluator() as evaluator:
        found = ExpertWalk(task, source, kernel.name, endpoint, evaluator, llm.model).lineage()
    found.write(stored_folder())
    return found


def lineage(
    context: typer.Context,
    problem: Annotated[
        Path | None, typer.Argument(help="A file with Model and get_inputs.", show_default=False)
    ] = None,
    regions: Annotated[int, typer.Option(min=1, help="How many of its heaviest regions.")] = 3,
    budget: Budget = 60.0,
    device: Device = None,
    tf32: Tf32 = None,
    kernel: Annotated[
        Path | None, typer.Option(help="A written kernel, for a language model to take apart.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="The id of the task that it solves.")] = None,
    listing: Annotated[
        bool, typer.Option("--list", help="List the shipped and the stored lineages.")
    ] = False,
    shown: Annotated[str | None, typer.Option("--show", help="Print the one of this name.")] = None,
    llm: flags.Model = None,
    llm_url: flags.Url = None,
    llm_max_tokens: flags.MaxTokens = None,
    llm_max_cost: flags.MaxCost = None,
    llm_prices: flags.Prices = None,
    llm_reply_tokens: flags.ReplyTokens = None,
    llm_timeout: flags.Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Undo a fast kernel's optimizations one at a time, and keep each as a skill."""
    with reporting(as_json) as show:
        if [problem is not None, kernel is not None, listing, shown is not None].count(True) != 1:
            raise BadInput("give one of a problem, --kernel, --list and --show")
        if len({each is None for each in (kernel, task, llm)}) > 1:
            raise BadInput("--kernel, --task and --llm go together")
        named = flags.llm_of(context)
        if problem:
            from kernelwright.agents.lineages.regions import lineages_of
            from kernelwright.base.target import resolve_device
            from kernelwright.optimizer.job import Options

            Options(budget)  # refuses what optimize would
            found = lineages_of(problem, resolve_device(device), tf32, regions, budget)
        elif kernel and task is not None and named:
            found = [_of_expert(kernel, task, named)]
        else:
            return show(*_listed(shown))
        show({"lineages": [each.to_json() for each in found]}, "\n\n".join(map(str, found)))
