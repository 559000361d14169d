"""Runs a candidate without values and without a card, so that what it compiles is in its cache.

These functions wreck the process that calls them, which must be a throwaway one.
"""

import contextlib
import importlib
import logging
import os
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # operations on meta tensors import it, which takes seconds
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
from triton.runtime import JITFunction, driver
from triton.runtime.cache import triton_key

from kernelwright.judge.calls import as_arguments
from kernelwright.judge.client import build_environment
from kernelwright.judge.job import Job
from kernelwright.judge.problem import Problem
from kernelwright.runtime.build import _AbsentCard

META, CARD = torch.device("meta"), torch.device("cuda", 0)
NICENESS = 10  # a judge's host time counts, and a compiler's does not
_loaded: dict[str, Any] = {}

# Once, before the fork.
os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
logging.getLogger("torch.utils.cpp_extension").disabled = True  # it remarks that it finds no card
importlib.import_module("torch.utils.cpp_extension")
triton_key()  # it hashes the whole of Triton


def _is_card(value: object) -> bool:
    return isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == "cuda"


class _MetaAsCuda(TorchFunctionMode):
    """Launchers assert ``x.is_cuda``, and allocate on "cuda" by name."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to(META)
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if attribute in ("is_cuda", "device") and args[0].is_meta:
            return attribute == "is_cuda" or CARD
        if func is torch.Tensor.to:
            args = [META if _is_card(arg) else arg for arg in args]
        options = {key: META if _is_card(given) else given for key, given in (kwargs or {}).items()}
        return func(*args, **options)


def _pretend_card(capability: int) -> None:
    """``load_inline`` then chooses the very flags that it will choose beside the card."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": divmod(capability, 10),
        "set_device": None,
        "synchronize": None,
        "manual_seed_all": None,
        "device": contextlib.nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)


class _Driver(_AbsentCard):
    def get_active_torch_device(self) -> torch.device:
        return CARD

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """With it, ``triton.autotune`` compiles each of its configurations."""

        def run_once(call: Callable[[], None], **_: object) -> list[float]:
            call()
            return [1.0] * 3

        return run_once


def _compile_instead_of_launching(capability: int) -> None:
    run = JITFunction.run

    def compile_only(function: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        kernel = run(function, *args, warmup=True, **options)
        # The host's stubs are C, and take as long as a small kernel. They need libcuda to link.
        with contextlib.suppress(Exception):
            CudaUtils()
            CudaLauncher(kernel.src, kernel.metadata)
        return kernel

    driver.set_active(_Driver(capability))
    JITFunction.run = compile_only


def load_problem(job: dict[str, Any], folder: str, capability: int) -> None:
    """A capability of 0 is the CPU."""
    given = Job.from_json(job)
    os.nice(NICENESS)
    os.environ.update(build_environment(Path(folder)))
    if capability:
        _pretend_card(capability)
        _compile_instead_of_launching(capability)
        _MetaAsCuda().__enter__()
    problems = [Problem.load(given.problem, shape) for shape in given.shapes or ("",)]
    _loaded.update(job=given, capability=capability, problems=problems)


def load_candidate() -> None:
    """Importing it builds its extensions."""
    job, problem = _loaded["job"], _loaded["problems"][0]
    _loaded["candidate"] = problem.import_candidate(job.candidate, job.inherits_globals)


def rehearse() -> None:
    """Builds ModelNew and, for a card, calls it once per shape."""
    for problem in _loaded["problems"]:
        with META:
            model = _loaded["candidate"].ModelNew(*problem.init_inputs())
            if not _loaded["capability"]:
                return
            given = as_arguments(problem.module.get_inputs())
            args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(META), given)
        with torch.set_grad_enabled(_loaded["job"].backward):
            model.to(META)(*args, **kwargs)
