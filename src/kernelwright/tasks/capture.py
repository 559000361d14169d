"""Turns a model and a run of it into a task folder."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import keystr

from kernelwright.base.errors import BadInput, describe, is_out_of_memory
from kernelwright.base.files import drafting, write_atomically
from kernelwright.base.progress import progress
from kernelwright.base.room import require_room
from kernelwright.base.version import VERSION
from kernelwright.judge.calls import as_arguments
from kernelwright.judge.probes import private_rng
from kernelwright.judge.problem import Problem, blamed_on_user
from kernelwright.judge.values import copied
from kernelwright.measure.compare import compare
from kernelwright.measure.lock import DeviceLock
from kernelwright.tasks import recipes, sources
from kernelwright.tasks.constructors import recording_constructors
from kernelwright.tasks.folder import (
    MANIFEST,
    SOURCE,
    STARTERS,
    WEIGHTS,
    WORKLOADS,
    Manifest,
    Task,
    values_of,
)
from kernelwright.tasks.levels import levels_in, names_of
from kernelwright.tasks.recorder import MOST_SCENARIOS, Recorder, Recording
from kernelwright.tasks.replay import CPU, Harness, Replay
from kernelwright.tasks.values import contents, put_together, take_apart


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """It appears whole or not at all, and never in place of the user's files."""
    with drafting(out) as scratch:
        if out.exists() and not (out.is_dir() and not any(out.iterdir())):
            raise BadInput(f"{out} exists and is not an empty folder")
        (draft := scratch / "tasks").mkdir()
        try:
            yield draft
        except Exception as error:  # torch.save does not say why it failed
            require_room(describe(error), out.parent)
            raise
        draft.replace(out)


def _load(model: str, small: bool, draft: Path) -> tuple[Problem, Path | None]:
    """The problem, and the user's file if it is theirs."""
    if model in recipes.RECIPES:
        write_atomically({draft / SOURCE: recipes.source_of(model, small)})
        return Problem.load(draft / SOURCE), None
    if not (origin := Path(model).absolute()).exists():
        raise BadInput(f"{model} is neither a file nor a recipe ({', '.join(recipes.RECIPES)})")
    if small:
        raise BadInput("--small is for recipes; a problem file sets its own sizes")
    problem = Problem.load(origin)
    (draft / SOURCE).write_bytes(origin.read_bytes())
    return problem, origin


def _record(problem: Problem, device: torch.device, scratch: Path) -> Recorder:
    with private_rng(CPU), recording_constructors():
        model = problem.model()
    with blamed_on_user(f"moving the model to {device}"):
        recorder = Recorder(model.to(device), scratch)
    for workload, name in WORKLOADS.items():
        if draw := getattr(problem.module, name, None):
            progress(f"running the {workload} workload")
            with private_rng(device):
                with blamed_on_user(name, problem.path):
                    skeleton, tensors = take_apart(as_arguments(draw()))
                    arguments = put_together(skeleton, copied(tensors, device), lambda _: None)
                with blamed_on_user("the model", problem.path):
                    recorder.run(workload, arguments)
    return recorder


def _check_replay(original: nn.Module, replay: Replay, device: torch.device) -> None:
    """A module that was altered after its construction cannot be replaced by a new one."""
    for name, buffer in original.named_buffers():
        buffer.copy_(replay.stored["buffers"][name])
    results = []
    for harness in (Harness(replay).to(device), Harness(replay, original)):
        with private_rng(device):
            results.append(dict(contents(harness(*copied(replay.stored["inputs"], device)))))
    for path in results[0] | results[1]:
        ours, theirs = (result.get(path) for result in results)
        if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
            differs = compare(ours, theirs, theirs).failure is not None
        else:
            differs = repr(ours) != repr(theirs)
        if differs:
            where = f" at {keystr(path)}" if path else ""
            raise ValueError(f"built anew from its arguments and weights, it differs{where}")


def _store(
    recording: Recording, problem: Path, manifest: Manifest, device: torch.device
) -> str | None:
    """Returns the reason if the scenario cannot be a problem."""
    if recording.failure:
        require_room(recording.failure, problem.parent)
        return recording.failure
    try:
        recording.save(values_of(problem))
        if recording.scenario.modules != [""]:
            _check_replay(recording.module, Replay(values_of(problem), manifest), device)
    except Exception as error:
        if is_out_of_memory(error):
            raise BadInput(f"out of memory while replaying {problem.parent.name}") from error
        require_room(describe(error), problem.parent)
        values_of(problem).unlink(missing_ok=True)
        return describe(error).removeprefix("ValueError: ")
    return None


def _write_tasks(recorder: Recorder, manifest: Manifest, draft: Path, device: torch.device) -> None:
    by_class: dict[type[nn.Module], list[Recording]] = {}
    for recording in recorder.recordings.values():
        by_class.setdefault(type(recording.module), []).append(recording)
    levels, names = levels_in(recorder.model), names_of(list(by_class))
    for kind in sorted(by_class, key=lambda kind: (levels[kind], names[kind])):
        task = Task(levels[kind], names[kind], kind.__module__, kind.__qualname__, [])
        progress(f"replaying {task.name}")
        for recording in by_class[kind]:
            scenario, is_whole = recording.scenario, recording.module is recorder.model
            scenario.problem = f"problems/{task.name}/{len(task.scenarios)}.py"
            if failure := _store(recording, draft / scenario.problem, manifest, device):
                if is_whole:
                    raise BadInput(f"the model cannot be captured: {failure}")
                manifest.left_out |= dict.fromkeys(scenario.modules, failure)
                continue
            write_atomically({draft / scenario.problem: sources.scenario_problem(scenario)})
            task.scenarios.append(scenario)
            if is_whole:
                manifest.workloads |= dict.fromkeys(scenario.calls, scenario.problem)
        if beyond := recorder.unrecorded[kind]:
            progress(f"{beyond} calls lie beyond its first {MOST_SCENARIOS} scenarios")
        if task.scenarios:
            text = sources.starter(task, kind, manifest.source_module)
            write_atomically({draft / STARTERS / f"{task.name}.py": text})
            manifest.tasks.append(task)


def _software() -> dict[str, str]:
    libraries = [name for name in ("torch", "transformers", "timm") if name in sys.modules]
    return {"kernelwright": VERSION} | {n: str(sys.modules[n].__version__) for n in libraries}


def capture(model: str, out: Path, device: torch.device, small: bool = False) -> Manifest:
    """``model`` is a recipe's name, or the path of a problem file."""
    with _new_folder(out.resolve()) as draft, torch.no_grad():
        problem, origin = _load(model, small, draft)
        with DeviceLock(device).held():
            recorder = _record(problem, device, draft.parent)
            parameters = dict(recorder.model.named_parameters(remove_duplicate=False))
            torch.save(copied(parameters, CPU), draft / WEIGHTS)
            name, where = (origin.stem, str(origin)) if origin else (model, None)
            manifest = Manifest(name, where, problem.module.__name__, _software(), {}, [], {})
            _write_tasks(recorder, manifest, draft, device)
        if not manifest.workloads:
            raise BadInput("the model cannot be captured: its own forward never ran")
        write_atomically({draft / MANIFEST: json.dumps(manifest.to_json(), indent=1) + "\n"})
    return manifest
