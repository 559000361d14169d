"""``kernelwright study``: experiments on a language model as a writer of kernels."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelwright.base.errors import BadInput
from kernelwright.cli import llm as flags
from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson

if TYPE_CHECKING:
    from kernelwright.agents.studies.running import Finding, Subject
    from kernelwright.agents.task import Task

app = typer.Typer(no_args_is_help=True, help="Measure how a language model writes kernels.")

TaskId = Annotated[str, typer.Argument(help="A task's id, as agent profile lists it.")]
Temperature = Annotated[float | None, typer.Option(help="Default: the endpoint's.")]


def _conduct(context: typer.Context, study: "Callable[[Subject], Finding]") -> tuple[Any, str]:
    from kernelwright.agents.studies.running import Subject

    temperature = context.params["temperature"]
    if not 0 <= (temperature or 0) < math.inf:
        raise BadInput(f"temperature must be from 0 up, not {temperature}")
    if not (llm := flags.llm_of(context)):
        raise BadInput("this study needs a model: give --llm")
    endpoint = flags.connected(llm)
    fields, lines = study(Subject(endpoint, llm.model, llm.url, temperature))
    spent = endpoint.spent
    cost = "" if spent.cost is None else f", at a cost of {spent.cost:.4g}"
    lines = [*lines, f"Counted against the caps: {spent.tokens:,} tokens{cost}."]
    return fields | {"spent": spent._asdict()}, "\n".join(lines)


def _task_for_this_machine(id: str) -> "Task":
    from kernelwright.agents.ledger import Ledger

    task = Ledger().task(id)
    task.check_card()
    return task


@app.command()
def calibration(as_json: AsJson = False) -> None:
    """Score the recorded forecasts against what was then measured. No model is asked."""
    with reporting(as_json) as show:
        from kernelwright.agents.ledger import Ledger
        from kernelwright.agents.studies.calibration import calibration

        fields, lines = calibration(Ledger())
        show(fields, "\n".join(lines))


@app.command()
def attribution(
    context: typer.Context,
    task: TaskId,
    run: Annotated[str | None, typer.Option(help="The run to freeze. Default: the latest.")] = None,
    kernels: Annotated[int, typer.Option(min=1, help="The most of each generation.")] = 2,
    samples: Annotated[int, typer.Option(min=1, help="Children of one plan.")] = 3,
    repeats: Annotated[int, typer.Option(min=1, help="Each has plans of its own.")] = 1,
    summarize: Annotated[
        str | None,
        typer.Option(help="Channels that the model first condenses, like debug,profile."),
    ] = None,
    planning: Annotated[bool, typer.Option(help="An analyst plans before the writer.")] = True,
    plans_from: Annotated[
        str | None, typer.Option(help="Another model's attribution, whose plans are replayed.")
    ] = None,
    temperature: Temperature = None,
    llm: flags.Model = None,
    llm_url: flags.Url = None,
    llm_max_tokens: flags.MaxTokens = None,
    llm_max_cost: flags.MaxCost = None,
    llm_prices: flags.Prices = None,
    llm_reply_tokens: flags.ReplyTokens = None,
    llm_timeout: flags.Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Find which feedback helps, by Shapley values on the frozen kernels of a run."""
    with reporting(as_json) as show:
        from kernelwright.agents.evaluator import Evaluator
        from kernelwright.agents.studies.attribution import Design, attribution, frozen_kernels

        summarized = tuple(summarize.split(",")) if summarize else ()
        design = Design(summarized, planning, plans_from, samples, repeats)
        found = _task_for_this_machine(task)
        frozen = frozen_kernels(found, run, kernels)
        with Evaluator() as evaluator:
            given = evaluator, found, frozen, design
            show(*_conduct(context, lambda subject: attribution(subject, *given)))


@app.command()
def greediness(
    context: typer.Context,
    evaluations: Annotated[int, typer.Option(min=1, help="In one search.")] = 50,
    repeats: Annotated[int, typer.Option(min=1, help="Each moves the functions' minima.")] = 1,
    temperature: Temperature = None,
    llm: flags.Model = None,
    llm_url: flags.Url = None,
    llm_max_tokens: flags.MaxTokens = None,
    llm_max_cost: flags.MaxCost = None,
    llm_prices: flags.Prices = None,
    llm_reply_tokens: flags.ReplyTokens = None,
    llm_timeout: flags.Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Find whether a model explores, by black-box search beside random search."""
    with reporting(as_json) as show:
        from kernelwright.agents.studies.greediness import greediness

        show(*_conduct(context, lambda subject: greediness(subject, evaluations, repeats)))


@app.command()
def size_blindness(
    context: typer.Context,
    samples: Annotated[int, typer.Option(min=2, help="For each kernel, size and prompt.")] = 5,
    language: Annotated[str, typer.Option(help="triton, cuda or cpp.")] = "triton",
    temperature: Temperature = None,
    llm: flags.Model = None,
    llm_url: flags.Url = None,
    llm_max_tokens: flags.MaxTokens = None,
    llm_max_cost: flags.MaxCost = None,
    llm_prices: flags.Prices = None,
    llm_reply_tokens: flags.ReplyTokens = None,
    llm_timeout: flags.Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Find whether a model's block sizes depend on the input's size. No kernel is run."""
    with reporting(as_json) as show:
        from kernelwright.agents.studies.size_blindness import size_blindness

        show(*_conduct(context, lambda subject: size_blindness(subject, language, samples)))


@app.command()
def feedback(
    context: typer.Context,
    task: TaskId,
    rounds: Annotated[int, typer.Option(min=1, help="And as many independent samples.")] = 5,
    repeats: Annotated[int, typer.Option(min=1, help="A verdict needs 5.")] = 5,
    language: Annotated[
        str | None, typer.Option(help="Default: triton and cuda, or on the CPU cpp.")
    ] = None,
    temperature: Temperature = None,
    llm: flags.Model = None,
    llm_url: flags.Url = None,
    llm_max_tokens: flags.MaxTokens = None,
    llm_max_cost: flags.MaxCost = None,
    llm_prices: flags.Prices = None,
    llm_reply_tokens: flags.ReplyTokens = None,
    llm_timeout: flags.Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Find whether rounds of feedback beat independent samples, in each language."""
    with reporting(as_json) as show:
        from kernelwright.agents.evaluator import Evaluator
        from kernelwright.agents.settings import CUDA, TRITON
        from kernelwright.agents.studies.feedback_value import feedback_value

        found = _task_for_this_machine(task)
        both = found.capability and not language
        languages = [TRITON, CUDA] if both else [found.language(language)]
        with Evaluator() as evaluator:
            given = evaluator, found, languages, rounds, repeats
            show(*_conduct(context, lambda subject: feedback_value(subject, *given)))
