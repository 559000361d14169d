"""The export as a package for Hugging Face's ``kernels``: the plan as a layer, and its operators.

The layer holds no source of the model. It runs the ``forward`` of whichever class it is put on.
"""

import base64
import hashlib
import inspect
import json
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from types import MethodType

import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest, home, import_file, write_cached
from kernelwright.base.version import VERSION
from kernelwright.optimizer.copies import duplicate
from kernelwright.optimizer.dropin import Built
from kernelwright.optimizer.export import check_destination, write_with_records
from kernelwright.optimizer.plan import Plan
from kernelwright.optimizer.render import render
from kernelwright.optimizer.saved import Saved

FORMAT = 1
BACKENDS = ("cpu", "cuda")
INIT, LAYERS, PLAN, METADATA = "__init__.py", "layers.py", "_plan.py", "metadata.json"
_FILES = PLAN, LAYERS, INIT, METADATA  # first the one that marks a folder as ours
_HEADER = f"# Written by Kernelwright {VERSION} (package format {FORMAT}).\n"

_INIT = '''\
"""``layers.Planned`` runs the plan. ``dispatchers`` count its calls and its fallbacks."""

from . import layers
from ._plan import dispatchers
{imports}
__all__ = {names!r}
'''

_LAYERS = '''\
import inspect

import torch

from ._plan import dispatch, dispatchers


class Planned(torch.nn.Module):
    """A call that the plan does not cover runs the original code, so gradients are always right."""

    has_backward = True

    def forward(self, /, *args, **kwargs):
        # kernelize replaces forward on the instance, so the class still has the original.
        return dispatch(dispatchers, type(self).forward, self, args, kwargs)

    # The original's. Arguments are handed on just as they were given, so its defaults apply.
    forward.__signature__ = inspect.signature(lambda {parameters}: None)
'''


def _parameters(kind: type[torch.nn.Module]) -> str:
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(kind.forward).parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1]


def _sources(kind: type[torch.nn.Module], plans: list[Plan]) -> dict[str, str]:
    operators = sorted({each.name for p in plans for each in p.operators})
    imports = "".join(f"from ._plan import {name}\n" for name in operators)
    sources = {
        INIT: _INIT.format(imports=imports, names=["dispatchers", "layers", *operators]),
        LAYERS: _LAYERS.format(parameters=_parameters(kind)),
        PLAN: f"{render(plans)}\n\ndispatchers = make_dispatchers()\n",
    }
    return {name: _HEADER + text for name, text in sources.items()}


def _metadata(name: str, backend: str, capability: int, sources: Mapping[str, str]) -> str:
    words = ["kernelwright", *re.findall(r"[a-z0-9]+", name.lower())]
    sums = {
        file: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        for file, text in sources.items()
    }
    archs = {"archs": [f"{capability // 10}.{capability % 10}"]} if capability else {}
    fields = {
        # The loader keeps one module for each id, so another plan must have another.
        "id": f"_{'_'.join(words)}_{backend}_{digest(sums)}",
        "name": "-".join(words),
        "version": 1,
        "license": "MIT",
        "python-depends": [],
        "backend": {"type": backend, **archs},
        "digest": {"algorithm": "sha256", "files": sums},
    }
    return json.dumps(fields, indent=2) + "\n"


def _variant(folder: Path, backend: str) -> Path:
    return folder / "build" / f"torch-{backend}"


def check_package_destination(folder: Path) -> None:
    """The loader refuses a variant's files beyond its digest, which are not ours to delete."""
    check_destination(folder)
    for variant in (_variant(folder, backend) for backend in BACKENDS):
        check_destination(variant)
        found = {path.name for path in variant.glob("*")} - {"__pycache__"}
        if found and (PLAN not in found or found - {*_FILES}):
            raise BadInput(f"{variant} holds files that Kernelwright did not write")


def build_package(model: torch.nn.Module, plans: list[Plan]) -> Built:
    """The model with the package's own layer in it, as ``kernelize`` would leave it."""
    sources = _sources(type(model), plans)
    folder = home() / "generated" / f"package_{digest(sources)}"
    for name, text in sources.items():
        write_cached(folder / name, text)
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)  # Python trusts what is there
    name = f"kernelwright_package_{uuid.uuid4().hex}"
    code = import_file(folder / INIT, name, names={"__path__": [str(folder)], "__package__": name})
    module = duplicate(model, share_tensors=True)
    module.forward = MethodType(code.layers.Planned.forward, module)
    return Built(module, code.dispatchers, vars(code._plan))


def write_package(folder: Path, kind: type[torch.nn.Module], saved: Saved) -> None:
    """``kind`` is the original class."""
    sources, guards = _sources(kind, saved.plans), saved.plans[0].guards
    # The loader goes by how torch was built, and a build for CUDA also runs a plan for the CPU.
    backends = BACKENDS if guards.device_type == "cpu" else ("cuda",)
    files: dict[Path, str | None] = {}
    for backend in backends:
        metadata = _metadata(saved.report["model"], backend, guards.capability, sources)
        texts = sources | {METADATA: metadata}
        files |= {_variant(folder, backend) / name: texts[name] for name in _FILES}
    if is_outdated := "cpu" not in backends and _variant(folder, "cpu").is_dir():
        files |= {_variant(folder, "cpu") / name: None for name in _FILES}
    write_with_records(folder, files, saved)
    if is_outdated:
        shutil.rmtree(_variant(folder, "cpu"))
