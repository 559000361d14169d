"""The public functions."""

import copy
import functools
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.judge.probes import private_rng
from kernelwright.optimizer.accept import Acceptance, Rejected
from kernelwright.optimizer.dropin import build_drop_in, twin
from kernelwright.optimizer.export import (
    build_export,
    check_destination,
    export_text,
    write_export,
)
from kernelwright.optimizer.job import Job, Options, Parked, as_arguments, check_model, duplicate
from kernelwright.optimizer.origin import origin_of
from kernelwright.optimizer.pipeline import run_pipeline
from kernelwright.optimizer.plan import Plan
from kernelwright.optimizer.report import Report
from kernelwright.search.workshop import Workshop

Module = TypeVar("Module", bound=torch.nn.Module)
_STATE = "_kernelwright"


@dataclass(frozen=True)
class _State:
    """Kept on the drop-in's class, since its instance's attributes are the original's."""

    original: type[torch.nn.Module]
    plans: list[Plan]
    dispatchers: list[Any]
    report: Report
    example: Parked


def optimize(
    model: Module,
    example_inputs: Any,
    *,
    budget: float = 60.0,
    force: bool = False,
    target: str | None = None,
) -> Module:
    """A faster module that shares ``model``'s parameters, buffers and attributes.

    Args:
        model: Optimized in its present mode, on its present device. It is not changed.
        example_inputs: A tensor, a tuple or list of arguments, or a dict of keyword arguments.
            Calls with other shapes, or that need gradients, run the original code.
        budget: Seconds of search. What earlier runs spent on the same regions counts too.
        force: Use generated kernels even where they lose. Without a GPU they are interpreted.
        target: A card that is not in this machine, such as ``"sm_90"``, to write kernels for too.
    """
    options = Options(budget, force, target)
    check_model(model)
    original = _state(model).original if hasattr(model, _STATE) else type(model)
    job = Job(twin(duplicate(model), original), as_arguments(example_inputs))
    with Workshop() as workshop:
        outcome = run_pipeline(job, options, functools.partial(build_drop_in, job.model), workshop)
    kind, dispatchers = type(outcome.built.module), outcome.built.dispatchers
    state = _State(original, outcome.plans, dispatchers, outcome.report, Parked(job.example))
    setattr(kind, _STATE, state)
    return cast(Module, twin(model, kind))


def _state(module: object) -> _State:
    state = getattr(type(module), _STATE, None)
    if not isinstance(state, _State):
        raise BadInput(f"this {type(module).__name__} was not returned by kernelwright.optimize")
    return state


def report(module: torch.nn.Module) -> Report:
    """A dict with the fields of ``report.json``, and ``calls``. Printing it gives a short table."""
    state = _state(module)
    calls = {
        "planned": sum(dispatcher.planned_calls for dispatcher in state.dispatchers),
        "fallbacks": dict(sum((each.fallbacks for each in state.dispatchers), Counter())),
    }
    return Report(copy.deepcopy(state.report), calls=calls)


def export(module: torch.nn.Module, folder: str | os.PathLike[str]) -> Path:
    """Writes ``model_new.py`` and ``report.json``, once the file has been verified itself.

    Returns the folder.
    """
    state, folder = _state(module), Path(folder)
    check_destination(folder)
    origin = origin_of(state.original)
    job = Job(twin(duplicate(module), state.original), state.example.restored())
    with private_rng(job.device), torch.no_grad():
        acceptance = Acceptance(job, lambda _: build_export(job.model, origin, state.plans))
        try:
            verdict = acceptance.verified(state.plans[0], acceptance.started(state.plans[0]))
        except Rejected as reason:
            raise KernelwrightError(f"the export failed its check: {reason}") from reason
    checked = state.report | {"errors": verdict.errors}
    write_export(folder, export_text(origin, state.plans), checked)
    return folder
