"""The copy of a model that is profiled. It runs as the original does, compiled or optimized."""

import contextlib
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

import numpy
import torch

from kernelwright.base.errors import BadInput
from kernelwright.judge.probes import private_rng
from kernelwright.optimizer.api import dispatchers_of, saved_of
from kernelwright.optimizer.copies import trial_copy
from kernelwright.optimizer.profiling.findings import caveat
from kernelwright.optimizer.saved import Saved


def _is_optimized(module: torch.nn.Module) -> bool:
    try:
        dispatchers_of(module)
    except BadInput:
        return False
    return True


@contextlib.contextmanager
def private_copy(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    # A module leaves what Module.compile made of it out of its copies, so that travels beside it.
    holder: Any = torch.nn.ModuleDict({"model": model})
    holder.compiled = [module._compiled_call_impl for module in model.modules()]
    with trial_copy(holder) as copies:
        private, compiled = copies.get_submodule("model"), vars(copies)["compiled"]
        for module, call in zip(private.modules(), compiled, strict=True):
            if call is not None:
                module._compiled_call_impl = call
            if _is_optimized(module):  # a copy would share the plan's counts and CUDA graphs
                restore, saved = cast(Any, module.__reduce_ex__(2))
                module.__class__ = type(restore(*saved))
        yield private


@contextlib.contextmanager
def as_written(model: torch.nn.Module) -> Iterator[None]:
    """Within it, neither plans nor ``torch.compile`` stand in for the model's own code."""
    with contextlib.ExitStack() as undo, torch.compiler.set_stance("force_eager"):
        for module in filter(_is_optimized, model.modules()):
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = type(module).__bases__[0]
        yield


def fallbacks_of(model: torch.nn.Module) -> list[dict[str, Any]]:
    """Findings, where an optimized module did not run its plan."""
    return [
        caveat("fallback", f"The original code ran in place of the plan: {reason}.", name)
        for name, module in model.named_modules()
        if _is_optimized(module)
        for reason in sum((each.fallbacks for each in dispatchers_of(module)), Counter[str]())
    ]


def optimized_within(model: torch.nn.Module) -> list[Saved]:
    return [saved_of(module) for module in filter(_is_optimized, model.modules())]


@contextlib.contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as undo, private_rng(device):
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield
