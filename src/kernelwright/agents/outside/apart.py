"""The steps that load the user's model, as the server's worker calls them. Arguments are JSON."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kernelwright.agents.outside import problems
from kernelwright.base.errors import KernelwrightError
from kernelwright.optimizer.job import Options
from kernelwright.optimizer.named import Example

Json = dict[str, Any]


def answer(step: Callable[[], Any]) -> Json:
    """An error is a part of it, since a worker would cut the message short."""
    try:
        result = step()
    except KernelwrightError as error:
        return {"error": str(error)}
    return {"fields": asdict(result), "text": str(result)}


def profile(problem: str, options: Json, example: Json, **more: Any) -> Json:
    return answer(lambda: problems.profile(problem, Options(**options), Example(**example), **more))


def export(out: str, problem: str | None) -> Json:
    return answer(lambda: problems.export(Path(out).expanduser(), problem))
