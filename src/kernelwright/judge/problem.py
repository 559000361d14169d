"""Problem files in KernelBench's form: ``Model``, ``get_inputs`` and ``get_init_inputs``."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelwright.base.errors import BadInput, describe, is_out_of_memory
from kernelwright.base.files import digest, import_file
from kernelwright.judge.probes import private_rng
from kernelwright.judge.shapes import Shape
from kernelwright.judge.source import read_source
from kernelwright.judge.values import with_tensors
from kernelwright.judge.workers import report_wait
from kernelwright.measure.lock import DeviceLock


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


@contextmanager
def interrupted_after(seconds: float) -> Iterator[None]:
    """For the user's code in the main thread of a process of our own."""

    def interrupt(*_: object) -> None:
        raise BadInput(f"the problem itself gave no result within {seconds:g} s")

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@contextmanager
def leaving_no_trace(path: Path) -> Iterator[None]:
    """The next problem may have neighbours of the same names, and expects torch's defaults."""
    search_path, known, dtype = list(sys.path), set(sys.modules), torch.get_default_dtype()
    try:
        with torch.enable_grad():
            yield
    finally:
        folder = path.absolute().parent
        for name in sys.modules.keys() - known:
            file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "/")
            top = name.partition(".")[0]
            if file in (path, folder / f"{top}.py") or file.is_relative_to(folder / top):
                del sys.modules[name]
        sys.path[:] = search_path
        torch.set_default_dtype(dtype)
        torch.set_default_device(None)
        torch.set_float32_matmul_precision("highest")


@dataclass(frozen=True)
class Problem:
    path: Path
    source: str
    module: ModuleType

    @classmethod
    def load(cls, path: Path, shape: str = "", source: str | None = None) -> "Problem":
        """``source`` is the file as another process has read it. It may have changed since."""
        source = read_source(path) if source is None else source
        tree = Shape.parse(shape).applied_to(source)
        if (folder := str(path.absolute().parent)) not in sys.path:
            sys.path.append(folder)  # it may import its neighbours, as a script can
        with blamed_on_user("the file", path), private_rng(torch.device("cpu")):
            module = import_file(path, f"kernelwright_problem_{digest(source, shape)}", tree)
        model = getattr(module, "Model", None)
        if not (isinstance(model, type) and issubclass(model, torch.nn.Module)):
            raise BadInput(f"{path} has no class Model that derives from torch.nn.Module")
        if not callable(getattr(module, "get_inputs", None)):
            raise BadInput(f"{path} has no function get_inputs")
        return cls(path, source, module)

    def import_candidate(self, path: Path, inherits_globals: bool) -> ModuleType:
        """Only in a throwaway process. It may import its neighbours too."""
        sys.path.append(str(path.parent))
        inherited = vars(self.module) if inherits_globals else {}
        names = {k: v for k, v in inherited.items() if k[:2] != "__" and k != "ModelNew"}
        return import_file(path, "kernelwright_candidate", names=names)

    def init_inputs(self) -> Any:
        with blamed_on_user("get_init_inputs", self.path):
            return getattr(self.module, "get_init_inputs", list)()

    def model(self) -> torch.nn.Module:
        """In the mode that its constructor leaves it in."""
        given = self.init_inputs()
        with blamed_on_user("Model's constructor", self.path):
            return self.module.Model(*given)

    def build(self, device: torch.device) -> tuple[torch.nn.Module, Any]:
        """The model and its inputs. Seeded."""
        with private_rng(device):
            model = self.model()
            with blamed_on_user("get_inputs", self.path):
                inputs = self.module.get_inputs()
        # The lock's holder may be using all of the card's memory, or timing something.
        lock = DeviceLock(device, report_wait)
        with lock.held(), blamed_on_user(f"moving the model and its inputs to {device}"):
            return model.to(device), with_tensors(inputs, lambda t: t.to(device))
