"""The public functions."""

import copy
import functools
import os
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from kernelwright.base.errors import BadInput
from kernelwright.judge.problem import blamed_on_user
from kernelwright.optimizer.copies import trial_copy
from kernelwright.optimizer.dropin import Built, build_drop_in, twin
from kernelwright.optimizer.export import (
    build_export,
    check_destination,
    export_text,
    write_export,
)
from kernelwright.optimizer.job import Job, Options, Parked, as_arguments, check_model
from kernelwright.optimizer.offers import Source
from kernelwright.optimizer.origin import origin_of
from kernelwright.optimizer.package import build_package, check_package_destination, write_package
from kernelwright.optimizer.pipeline import run_pipeline
from kernelwright.optimizer.report import Report
from kernelwright.optimizer.saved import Saved, environment, weights_signature
from kernelwright.optimizer.shapes import shapes_text
from kernelwright.search.workshop import Workshop

Module = TypeVar("Module", bound=torch.nn.Module)
_STATE = "_kernelwright"


@dataclass(frozen=True)
class _State:
    """Kept on the drop-in's class, since its instance's attributes are the original's."""

    original: type[torch.nn.Module]
    saved: Saved
    dispatchers: list[Any]
    example: Parked | None


def optimize(
    model: Module,
    example_inputs: Any,
    *,
    budget: float = 60.0,
    precision: str | None = None,
    frozen: bool = False,
    shapes: Any = None,
    backward: bool | None = None,
    algebra: bool = True,
    force: bool = False,
    target: str | None = None,
    source: Source | None = None,
) -> Module:
    """As the public function, whose ``llm`` has become a ``source`` of candidates."""
    check_model(model)
    trains = model.training and torch.is_grad_enabled() and not frozen
    options = Options(
        budget,
        force,
        target,
        precision,
        frozen,
        shapes_text(shapes),
        backward=bool(backward),
        algebra=algebra,
        also_backward=backward is None and trains,
    )
    with torch.inference_mode(False), Workshop() as workshop, _private(model) as private:
        job = Job(private, as_arguments(example_inputs))
        build = functools.partial(build_drop_in, job.model)
        outcome = run_pipeline(job, options, build, workshop, source=source)
        saved = Saved.of(job, outcome.plans, outcome.report)
        return _dressed(model, outcome.built, saved, Parked(job.example))


def _original(model: torch.nn.Module) -> type[torch.nn.Module]:
    return _state(model).original if hasattr(model, _STATE) else type(model)


def _private(model: torch.nn.Module) -> AbstractContextManager[torch.nn.Module]:
    """A copy for trial runs, with the original ``forward``."""
    return trial_copy(twin(model, _original(model)))


def _dressed(model: Module, built: Built, saved: Saved, example: Parked | None) -> Module:
    kind = type(built.module)
    setattr(kind, _STATE, _State(_original(model), saved, built.dispatchers, example))
    kind.__reduce_ex__ = _reduced  # type: ignore[method-assign, assignment]
    if not hasattr(kind, "__deepcopy__"):
        kind.__deepcopy__ = _deep_copy  # type: ignore[attr-defined]
    if not hasattr(kind, "__copy__"):
        kind.__copy__ = lambda self: twin(copy.copy(twin(self, _original(self))), kind)  # type: ignore[attr-defined]
    return cast(Module, twin(model, kind))


def _deep_copy(self: torch.nn.Module, memo: dict[int, Any]) -> torch.nn.Module:
    """It shares the plan and its counts."""
    clone = memo[id(self)] = object.__new__(type(self))
    clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
    return clone


def _reduced(self: torch.nn.Module, protocol: Any) -> tuple[Any, ...]:
    """Pickled as the original model with its saved plan, since the class is made at run time."""
    return unpickled, (twin(self, _original(self)), _state(self).saved.text())


def unpickled(model: torch.nn.Module, text: str) -> torch.nn.Module:
    """Pickles name this function, so it stays where it is."""
    saved = Saved.parse(text, "the pickle")
    kinds = {plan.guards.device_type for plan in saved.plans}
    if Job(model, ((), {})).device.type not in kinds:  # by map_location; calls will say so
        return _dressed(model, build_drop_in(model, saved.plans), saved, None)
    return _restored(model, saved, None)


def load(path: str | os.PathLike[str], model: Module, example_inputs: Any = None) -> Module:
    """``model``, run by the plan that ``export`` wrote to this folder. Nothing is searched.

    If the card, torch, Triton or Kernelwright has changed, the plan is verified again: on
    ``example_inputs``, or else on random inputs of the example's shapes.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise BadInput(
            f"load takes an export's folder and then the model, not {type(path).__name__}"
        )
    check_model(model)
    saved = Saved.read(Path(path))
    # One without an environment has no checksum, so it may hold anything.
    with nullcontext() if saved.environment else blamed_on_user("the plan", Path(path)):
        if saved.weights != weights_signature(model):
            raise BadInput(
                f"the plan is for a {saved.report['model']} with other weight shapes or types"
            )
        return _restored(model, saved, example_inputs)


def _restored(model: Module, saved: Saved, example_inputs: Any) -> Module:
    given = None if example_inputs is None else as_arguments(example_inputs)
    device = Job(model, given or ((), {})).device
    if saved.environment != environment(device):
        with torch.inference_mode(False), _private(model) as private:
            job = Job(private, given or saved.drawn_example(device))
            saved = saved.moved_to(job).verified(job, functools.partial(build_drop_in, job.model))
    built = build_drop_in(twin(model, _original(model)), saved.plans)
    return _dressed(model, built, saved, given and Parked(given))


def _state(module: object) -> _State:
    state = getattr(type(module), _STATE, None)
    if not isinstance(state, _State):
        raise BadInput(f"this {type(module).__name__} was not returned by kernelwright.optimize")
    return state


def dispatchers_of(module: torch.nn.Module) -> list[Any]:
    return _state(module).dispatchers


def saved_of(module: torch.nn.Module) -> Saved:
    return _state(module).saved


def report(module: torch.nn.Module) -> Report:
    """A dict with the fields of ``report.json``, and ``calls``. Printing it gives a short table."""
    state = _state(module)
    calls = {
        "planned": sum(dispatcher.planned_calls for dispatcher in state.dispatchers),
        "fallbacks": dict(sum((each.fallbacks for each in state.dispatchers), Counter())),
    }
    return Report(copy.deepcopy(state.saved.report), calls=calls)


def export(
    module: torch.nn.Module, folder: str | os.PathLike[str], *, format: str = "python"
) -> Path:
    """Writes the kernels, ``plan.json``, ``report.json`` and ``report.html``, once verified.

    ``format`` is ``"python"`` for ``model_new.py``, or ``"kernels"`` for a Hugging Face package.
    Returns the folder.
    """
    state, folder = _state(module), Path(folder)
    if format not in ("python", "kernels"):
        raise BadInput(f"format must be 'python' or 'kernels', not {format!r}")
    (check_destination if format == "python" else check_package_destination)(folder)
    with torch.inference_mode(False), _private(module) as model:
        device = Job(module, ((), {})).device
        example = state.example.restored() if state.example else state.saved.drawn_example(device)
        job = Job(model, example)
        if format == "kernels":
            saved = state.saved.verified(job, functools.partial(build_package, model))
            write_package(folder, state.original, saved)
        else:
            origin = origin_of(state.original)
            saved = state.saved.verified(job, functools.partial(build_export, model, origin))
            write_export(folder, export_text(origin, saved.plans), saved)
    return folder
