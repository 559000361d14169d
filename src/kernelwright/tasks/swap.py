"""Loads candidates and swaps them in. Only the judge's candidate process runs this."""

import importlib
import sys
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path
from types import ModuleType

from torch import nn

from kernelwright.judge.probes import private_rng
from kernelwright.judge.source import read_source
from kernelwright.tasks.constructors import arguments_of, build_like, recording_constructors
from kernelwright.tasks.folder import LEVELS, SOURCE_ALIAS, STARTERS, Task, read_manifest
from kernelwright.tasks.replay import CPU, Classes, Replay, import_source_of, key_of


def _package(name: str, folders: Sequence[Path]) -> None:
    sys.modules[name] = ModuleType(name)
    sys.modules[name].__path__ = [str(folder) for folder in folders]


def load_candidates(tasks: Path, folder: Path, names: Collection[str]) -> Classes:
    """``from ..L1.linear import Linear`` finds the candidate, or else the task's starter."""
    manifest = read_manifest(tasks)
    sys.dont_write_bytecode = True  # the folder is the user's
    package = f"kernelwright_candidates_{uuid.uuid4().hex}"
    _package(package, [folder])
    for level in (f"L{number}" for number in LEVELS):
        _package(f"{package}.{level}", [folder / level, tasks / STARTERS / level])
    alias = sys.modules[SOURCE_ALIAS] = ModuleType(SOURCE_ALIAS)

    def from_source(name: str) -> object:
        if name.startswith("__"):  # inspect asks every loaded module for its __file__
            raise AttributeError(name)
        return getattr(import_source_of(tasks, manifest), name)

    vars(alias)["__getattr__"] = from_source

    def load(task: Task) -> type[nn.Module]:
        read_source(folder / f"{task.name}.py")  # for its limit, and its messages
        if task.module.split(".")[0] not in (*sys.modules, manifest.source_module):
            import_source_of(tasks, manifest)  # the class may be a neighbour's
        module = importlib.import_module(f"{package}.L{task.level}.{task.op}")
        kind = getattr(module, task.class_name, None)
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise ImportError(f"{task.name}.py has no torch.nn.Module named {task.class_name}")
        return kind

    upward = sorted(manifest.tasks, key=lambda task: task.level)
    return {(task.module, task.qualname): load(task) for task in upward if task.name in names}


def swapped(replay: Replay, classes: Classes) -> nn.Module:
    """The scenario's module, with a candidate in place of every instance of these classes."""
    done: dict[nn.Module, nn.Module] = {}  # a module that two parents share stays shared

    def visit(module: nn.Module, path: str, classes: Classes) -> nn.Module:
        if module in done:
            return done[module]
        key, arguments = key_of(type(module)), arguments_of(module)
        new = module
        if key in classes and arguments and path not in replay.manifest.left_out:
            with private_rng(CPU):
                new = build_like(classes[key], type(module), arguments)
        if new is not module or type(module) in classes.values():
            # A candidate may keep the class that it replaces as a part of itself.
            classes = {key: kind for key, kind in classes.items() if kind is not type(new)}
        done[module] = done[new] = new
        for name, child in list(new._modules.items()):
            if child is not None:
                new._modules[name] = visit(child, f"{path}.{name}".lstrip("."), classes)
        return new

    with recording_constructors():
        return replay.restore(visit(replay.construct(classes), replay.stored["path"], classes))
