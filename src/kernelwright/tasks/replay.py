"""A stored scenario as a model and its inputs. Generated problem files import this."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any, TypedDict

import torch
from torch import nn
from torch.utils._pytree import key_get, keystr

from kernelwright.base.files import import_file
from kernelwright.base.reading import checked_archive
from kernelwright.judge.calls import as_arguments
from kernelwright.judge.probes import private_rng
from kernelwright.judge.values import copied
from kernelwright.tasks.constructors import Arguments, build_like
from kernelwright.tasks.folder import SOURCE, WEIGHTS, WORKLOADS, Manifest, folder_of, read_manifest
from kernelwright.tasks.values import contents, put_together, take_apart

CPU = torch.device("cpu")
Classes = Mapping[tuple[str, str], type[nn.Module]]  # candidates, by what they replace


def key_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


class Stored(TypedDict):
    """A scenario's .pt file. The bytes are skeletons, as ``take_apart`` makes them."""

    path: str  # of the module; the whole model's is empty
    workload: str
    constructor: bytes  # the class and its arguments; the whole model's come from the source
    constructor_tensors: list[torch.Tensor]
    buffers: dict[str, torch.Tensor]
    training: dict[str, bool]
    call: bytes  # empty if the tensors are the arguments
    inputs: list[torch.Tensor]
    updated: bytes  # paths to what the call replaces within its arguments, such as cache entries


def _same_form(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> bool:
    return [(t.shape, t.dtype) for t in ours] == [(t.shape, t.dtype) for t in theirs]


def import_source_of(folder: Path, manifest: Manifest) -> ModuleType:
    path = folder / SOURCE
    if manifest.source_module in sys.modules:
        return sys.modules[manifest.source_module]
    if manifest.origin and os.path.isdir(os.path.dirname(manifest.origin)):
        origin = Path(manifest.origin)
        sys.path.append(str(origin.parent))
        if os.path.isfile(origin) and origin.read_bytes() == path.read_bytes():
            path = origin  # it may look for data beside itself
    with private_rng(CPU), CPU:
        return import_file(path, manifest.source_module)


def check_weights(folder: Path) -> None:
    """It reads them all, which would take too long for every scenario."""
    with checked_archive(folder / WEIGHTS):
        torch.load(folder / WEIGHTS, mmap=True, weights_only=True)


class Replay:
    def __init__(self, values: Path, manifest: Manifest | None = None) -> None:
        self.folder = folder_of(values)
        self.name = values.relative_to(self.folder).as_posix()
        self.manifest = manifest or read_manifest(self.folder)
        with checked_archive(values):
            self.stored: Stored = torch.load(values, mmap=True, weights_only=False)
        self.updated = self._load(self.stored["updated"], [])
        self._inputs: dict[torch.device, list[torch.Tensor]] = {}

    @functools.cached_property
    def source(self) -> ModuleType:
        """Imported only when needed: most operators can do without the model's libraries."""
        return import_source_of(self.folder, self.manifest)

    def _before_import(self, module: str) -> None:
        if module not in sys.modules and (
            module == self.manifest.source_module or module.split(".")[0] not in sys.modules
        ):
            _ = self.source  # which also makes its neighbours importable

    def _load(self, skeleton: bytes, tensors: Sequence[torch.Tensor]) -> Any:
        return put_together(skeleton, tensors, self._before_import)

    def constructor(self) -> tuple[type[nn.Module], Arguments]:
        if not self.stored["path"]:
            return self.source.Model, (tuple(getattr(self.source, "get_init_inputs", list)()), {})
        tensors = [
            nn.Parameter(t.clone(), t.requires_grad) if isinstance(t, nn.Parameter) else t.clone()
            for t in self.stored["constructor_tensors"]
        ]
        return self._load(self.stored["constructor"], tensors)

    def construct(self, candidates: Classes = MappingProxyType({})) -> nn.Module:
        with private_rng(CPU):  # as when it was captured
            captured, arguments = self.constructor()
            return build_like(candidates.get(key_of(captured), captured), captured, arguments)

    def restore(self, module: nn.Module) -> nn.Module:
        """Gives a module the captured weights, their dtypes and ties, and the captured modes."""
        prefix = self.stored["path"] and self.stored["path"] + "."
        everything = torch.load(self.folder / WEIGHTS, mmap=True, weights_only=True)
        parameters = {
            k.removeprefix(prefix): v for k, v in everything.items() if k.startswith(prefix)
        }
        weights = parameters | self.stored["buffers"]
        tied: dict[int, torch.Tensor] = {}
        for name, own in [
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        ]:
            if (given := weights.get(name)) is None or given.shape != own.shape:
                continue
            # This also fills buffers that no state_dict holds. A layout of its own choice stays.
            like = given if own.is_contiguous() else own
            own.data = torch.empty_like(like, dtype=given.dtype).copy_(given.detach())
            if name in parameters and (first := tied.setdefault(id(given), own)) is not own:
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, first)
        unused = module.load_state_dict(weights, strict=False).unexpected_keys
        if lost := [name for name in unused if name in parameters]:
            raise ValueError(f"it has no parameter named {', '.join(lost[:5])}")
        training = self.stored["training"]
        for name, part in module.named_modules():  # a parent comes before its children
            if name in training:
                part.train(training[name])
        return module

    def arguments(self, tensors: Sequence[torch.Tensor]) -> Arguments:
        return self._load(self.stored["call"], tensors)

    def inputs(self) -> list[torch.Tensor]:
        """The captured values. A whole model draws new ones, so that its integers vary too."""
        if not self.stored["path"]:
            drawn = getattr(self.source, WORKLOADS[self.stored["workload"]])()
            tensors = take_apart(as_arguments(drawn))[1]
            if _same_form(tensors, self.stored["inputs"]):
                return tensors
        device = torch.empty(0).device
        if device not in self._inputs:
            self._inputs[device] = copied(self.stored["inputs"], device)
        return copied(self._inputs[device])


class Harness(nn.Module):
    """Takes and returns plain tensors, and calls ``module`` through its own interface."""

    def __init__(self, replay: Replay, module: nn.Module | None = None) -> None:
        super().__init__()
        self.replay = replay
        self.module = replay.restore(replay.construct()) if module is None else module
        self.training = any(part.training for part in self.module.modules())
        self.is_direct = not replay.stored["call"]

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(self.module, *tensors)

    def run(self, module: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        args, keywords = (tensors, {}) if self.is_direct else self.replay.arguments(tensors)
        output = module(*args, **keywords)
        if isinstance(output, torch.Tensor) and not self.replay.updated:
            return output
        results = {f"result{keystr(path)}": part for path, part in contents(output)}
        for path in self.replay.updated:
            name = f"arguments{keystr(path[1:])}"
            try:
                results[name] = key_get((args, keywords), path)  # type: ignore[arg-type]
            except (LookupError, AttributeError):
                results[name] = None  # the judge then names it as differing
        return results
