"""Problem files in KernelBench's form: ``Model``, ``get_inputs`` and ``get_init_inputs``."""

import ast
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelwright.base.errors import BadInput, describe, is_out_of_memory
from kernelwright.base.files import digest, import_file
from kernelwright.judge.verify import private_rng
from kernelwright.judge.workers import report_wait
from kernelwright.measure.lock import DeviceLock

LARGEST_FILE = 2**22  # bytes


@contextmanager
def blamed_on_user(what: str, path: Path | None = None) -> Iterator[None]:
    """Whatever the user's code raises becomes BadInput, with the line of ``path`` at fault."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}: " if lines else f"{path}: " if path else ""
        verb = "ran out of memory:" if is_out_of_memory(error) else "raised"
        raise BadInput(f"{where}{what} {verb} {describe(error)}") from error


def read_source(path: Path) -> str:
    """The file as Python reads it, with plain line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    if len(content) > LARGEST_FILE:
        raise BadInput(f"{path} is larger than {LARGEST_FILE >> 20} MiB")
    try:
        ast.parse(content)
        return decode_source(content)
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise BadInput(f"{path}{line}: syntax error: {error.msg}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise BadInput(f"{path} is not Python in UTF-8: {describe(error)}") from error


@dataclass(frozen=True)
class Problem:
    path: Path
    source: str
    module: ModuleType

    @classmethod
    def load(cls, path: Path) -> "Problem":
        source = read_source(path)
        if (folder := str(path.absolute().parent)) not in sys.path:
            sys.path.append(folder)  # it may import its neighbours, as a script can
        with blamed_on_user("the file", path), private_rng(torch.device("cpu")):
            module = import_file(path, f"kernelwright_problem_{digest(source)}")
        model = getattr(module, "Model", None)
        if not (isinstance(model, type) and issubclass(model, torch.nn.Module)):
            raise BadInput(f"{path} has no class Model that derives from torch.nn.Module")
        if not callable(getattr(module, "get_inputs", None)):
            raise BadInput(f"{path} has no function get_inputs")
        return cls(path, source, module)

    def build(self, device: torch.device) -> tuple[torch.nn.Module, Any]:
        """The model, in the mode that its constructor leaves it in, and its inputs. Seeded."""
        with private_rng(device):
            with blamed_on_user("get_init_inputs", self.path):
                given: Any = getattr(self.module, "get_init_inputs", list)()
            with blamed_on_user("Model's constructor", self.path):
                model = self.module.Model(*given)
            with blamed_on_user("get_inputs", self.path):
                inputs = self.module.get_inputs()
        # The lock's holder may be using all of the card's memory, or timing something.
        lock = DeviceLock(device, report_wait)
        with lock.held(), blamed_on_user(f"moving the model and its inputs to {device}"):
            return model.to(device), tree_map_only(torch.Tensor, lambda t: t.to(device), inputs)
