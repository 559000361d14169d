"""Recognises what comes from problems that the user wants to keep out of training."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelwright.base.errors import BadInput, describe
from kernelwright.base.progress import progress
from kernelwright.judge.calls import as_arguments
from kernelwright.judge.problem import Problem, leaving_no_trace
from kernelwright.training.data.drawing import Shape
from kernelwright.training.data.programs import program_of

REPORT_EVERY = 50


class Trace(TorchDispatchMode):
    """In inference mode, operators such as ``linear`` arrive whole, as a region has them."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []
        self.shapes: set[Shape] = set()

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.operations.append(func.overloadpacket.__name__)
        values = tree_leaves([args, kwargs, result])
        self.shapes.update(tuple(each.shape) for each in values if isinstance(each, torch.Tensor))
        return result


def _traced(path: Path) -> Trace:
    """Without values if its code allows that, since a problem's tensors may take many GiB."""
    with leaving_no_trace(path):
        problem = Problem.load(path)
        for device in ("meta", "cpu"):
            try:
                with torch.device(device), torch.inference_mode():
                    model = problem.model()
                    args, keywords = as_arguments(problem.module.get_inputs())
                    with Trace() as trace:
                        model(*args, **keywords)
                return trace
            except Exception as error:
                failure = describe(error)
    raise BadInput(f"{path} cannot be run, and so cannot be excluded: {failure}")


def _files(place: Path) -> list[Path]:
    found = sorted(place.rglob("[!_.]*.py")) if place.is_dir() else [place] * place.is_file()
    if not found:
        raise BadInput(f"exclude: {place} is no problem file, nor a folder with any")
    return found


class Exclusion:
    def __init__(self, places: Sequence[Path]) -> None:
        paths = [path for place in places for path in _files(place)]
        self._names = {path.stem for path in paths}
        self._programs: set[str] = set()
        self._problems: list[tuple[set[str], set[Shape]]] = []
        for done, path in enumerate(paths, 1):
            trace = _traced(path)
            self._programs.add(program := program_of(trace.operations))
            self._problems.append(({*program.split()}, trace.shapes))
            if done % REPORT_EVERY == 0:
                progress(f"{done} of {len(paths)} excluded problems are traced")

    def holds(self, program: str, shapes: Collection[Shape], name: str | None = None) -> bool:
        """Whether it is one of the problems at any size, or a piece of one at the problem's own.

        A piece may have been rewritten, so one of its operators and its largest input suffice.
        """
        largest = max(shapes, key=lambda shape: torch.Size(shape).numel(), default=None)
        is_piece = any(
            largest in known and not operators.isdisjoint(program.split())
            for operators, known in self._problems
        )
        return is_piece or program in self._programs or name in self._names
