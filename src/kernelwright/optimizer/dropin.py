"""The drop-in module: the model's own state, under a subclass with another ``forward``."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.base.files import import_source
from kernelwright.optimizer.plan import Plan
from kernelwright.optimizer.render import render


@dataclass(frozen=True)
class Built:
    """Plans, made runnable."""

    module: torch.nn.Module
    dispatchers: list[Any]  # one for each plan
    namespace: dict[str, Any]  # of the code that they run


def subclass(model: torch.nn.Module, forward: Callable[..., Any]) -> type[torch.nn.Module]:
    base = type(model)
    # Libraries read the signature of forward, so it stays the original's.
    wrapper = functools.wraps(base.forward)(forward)
    return type(base.__name__, (base,), {"forward": wrapper, "__module__": base.__module__})


def twin(model: torch.nn.Module, kind: type[torch.nn.Module]) -> torch.nn.Module:
    """Shares all of the model's attributes, so that neither can go stale."""
    module = object.__new__(kind)
    object.__setattr__(module, "__dict__", vars(model))
    return module


def build_drop_in(model: torch.nn.Module, plans: list[Plan]) -> Built:
    code = import_source(render(plans))
    dispatchers, original = code.make_dispatchers(), type(model).forward

    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return code.dispatch(dispatchers, original, self, args, kwargs)

    return Built(twin(model, subclass(model, forward)), dispatchers, vars(code))
