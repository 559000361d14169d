"""The export: the user's source, the plans and ``ModelNew`` in one file, beside the report."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest, import_source, refuse_folders, write_atomically
from kernelwright.base.version import VERSION
from kernelwright.optimizer.copies import duplicate
from kernelwright.optimizer.dropin import Built
from kernelwright.optimizer.origin import Origin
from kernelwright.optimizer.pages import PAGE_FILE, optimize_page, write_page
from kernelwright.optimizer.plan import Plan
from kernelwright.optimizer.render import heading, render
from kernelwright.optimizer.rewording import apart_from, without_refused_words
from kernelwright.optimizer.saved import PLAN_FILE, Saved

FORMAT = 1
MODEL_FILE, REPORT_FILE = "model_new.py", "report.json"
_HEADER = f"""\
# Written by Kernelwright {VERSION} (export format {FORMAT}).
# The original source comes first, then the kernels, and ModelNew at the end.
"""
_ORIGINAL = "ORIGINAL_CLASS"
_MODEL_NEW = f'''\
class ModelNew({_ORIGINAL}):
    """Takes the original's arguments and ``state_dict``.

    A call that the plan does not cover runs the original code, and is counted with its reason in
    ``ModelNew.dispatchers[0].fallbacks``.
    """

    dispatchers = make_dispatchers()

    def forward(self, /, *args, **kwargs):
        route = dispatch_under_autograd if torch.is_grad_enabled() else dispatch
        return route(ModelNew.dispatchers, ModelNew.__base__.forward, self, args, kwargs)


# Libraries read the signature of forward, so it stays the original's.
ModelNew.forward.__wrapped__ = ModelNew.__base__.forward
'''


def export_text(origin: Origin, plans: list[Plan]) -> str:
    ours = f"{render(plans, ['late_gradients.py'])}\n\n{_MODEL_NEW}"
    ours = apart_from(origin.names, ours).replace(f"({_ORIGINAL}):", f"({origin.class_name}):")
    text = f"{_HEADER}\n{origin.source.strip()}\n\n\n{heading('Added by Kernelwright')}\n{ours}"
    return without_refused_words(text)


def build_export(model: torch.nn.Module, origin: Origin, plans: list[Plan]) -> Built:
    """The model's weights and attributes, under the classes that the exported text defines."""
    code = import_source(export_text(origin, plans), anew=True)
    classes = {id(kind): vars(code).get(name) for name, kind in origin.names.items()}
    module = duplicate(model, share_tensors=True)
    for child in module.modules():
        child.__class__ = classes.get(id(type(child))) or type(child)
    module.__class__ = code.ModelNew
    return Built(module, code.ModelNew.dispatchers, vars(code))


def check_destination(folder: Path) -> None:
    """Before the work, so that none of it is lost to a folder that cannot be written."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise BadInput(f"cannot write to {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput(f"cannot write to {folder}: permission denied")
    refuse_folders(*(folder / name for name in (MODEL_FILE, REPORT_FILE, PAGE_FILE, PLAN_FILE)))


def _report_text(report: Mapping[str, Any]) -> str:
    return json.dumps(report, indent=2) + "\n"


def export_digest(folder: Path, report: Mapping[str, Any] | None = None) -> str:
    """Of its files. A writer gives its own ``report``, since another may have followed it."""
    contents = {}
    for name in (MODEL_FILE, PLAN_FILE, REPORT_FILE):
        with contextlib.suppress(OSError, ValueError):
            contents[name] = (folder / name).read_text(encoding="utf-8")
    return digest(contents | ({REPORT_FILE: _report_text(report)} if report else {}))


def write_export(folder: Path, text: str, saved: Saved) -> None:
    write_with_records(folder, {folder / MODEL_FILE: text}, saved)


def write_with_records(folder: Path, files: Mapping[Path, str | None], saved: Saved) -> None:
    """Adds what every kind of export holds. The page comes last, so that it cannot cost them."""
    records = {PLAN_FILE: saved.text(), REPORT_FILE: _report_text(saved.report), PAGE_FILE: None}
    write_atomically({**files, **{folder / name: text for name, text in records.items()}})
    write_page(folder, lambda: optimize_page(saved.report, saved.plans))
