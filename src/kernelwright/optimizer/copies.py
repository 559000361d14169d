"""Copies of a model, on which trial runs leave the original alone."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch

from kernelwright.base.errors import BadInput, describe
from kernelwright.judge.values import unchanged


def duplicate(model: torch.nn.Module, share_tensors: bool = False) -> torch.nn.Module:
    # deepcopy refuses tensors that autograd computed, such as the weight under weight_norm.
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach() for t in attributes if isinstance(t, torch.Tensor) and not t.is_leaf}
    if share_tensors:
        memo |= {id(t): t for t in itertools.chain(model.parameters(), model.buffers())}
    try:
        twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise BadInput(f"the model cannot be copied for trial runs: {describe(error)}") from error
    states = [vars(module) for module in twin.modules()]
    for state, rebound in zip(states, _Rebinding(memo).of(states), strict=True):
        state.update(rebound)
    for module in twin.modules():
        if isinstance(module, torch.nn.RNNBase) and not share_tensors:
            module.flatten_parameters()  # or cuDNN would gather the copies on each of its calls
    return twin


@contextmanager
def trial_copy(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """A copy may still reach the original's layers, as through a global.

    What it updates there is compared with nothing, so that is undone and refused.
    """
    buffers = [
        (f"{path}.{name}".lstrip("."), module, name, buffer, buffer.detach().to("cpu", copy=True))
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_meta
    ]
    updated = []
    try:
        yield duplicate(model)
    finally:
        for label, module, name, buffer, values in buffers:
            is_intact = unchanged(values, buffer.detach().cpu())
            if not (is_intact and getattr(module, name, None) is buffer):
                updated.append(label)
                module._buffers[name] = buffer
            if not is_intact:
                buffer.resize_(values.shape).data.copy_(values)
    if updated:
        raise BadInput(
            f"a copy of the model updated the original's {updated[0]}, which has been restored. "
            "Reach that layer through the model's attributes, not a global or an outside object"
        )


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        return (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, CellType):
        with suppress(ValueError):  # a variable that was never set
            return (value.cell_contents,)
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else ()


class _Rebinding:
    """deepcopy shares functions, so a copy's ``lambda x: self.layer(x)`` runs the original's layer.

    Whatever leads to an original is made again here, around its copy. All else stays shared.
    """

    def __init__(self, copies: dict[int, Any]) -> None:
        self._copies = copies
        self._stale: set[int] = set()
        self._made: dict[int, Any] = {}
        self._unfilled: list[tuple[Any, Any]] = []

    def of(self, root: Any) -> Any:
        self._mark_stale(root)
        rebound = self._rebound(root)
        while self._unfilled:
            self._fill(*self._unfilled.pop())
        return rebound

    def _mark_stale(self, root: Any) -> None:
        holders: dict[int, list[int]] = {id(root): []}
        waiting, stale = [root], []
        while waiting:
            holder = waiting.pop()
            for held in _held_by(holder):
                if (own := self._copies.get(id(held), held)) is not held:
                    stale.append(id(holder))
                if id(own) not in holders:
                    waiting.append(own)
                holders.setdefault(id(own), []).append(id(holder))
        while stale:
            if (key := stale.pop()) not in self._stale:
                self._stale.add(key)
                stale += holders[key]

    def _rebound(self, value: Any) -> Any:
        value = self._copies.get(id(value), value)
        if id(value) in self._stale and id(value) not in self._made:
            self._made[id(value)] = self._remade(value)
        return self._made.get(id(value), value)

    def _remade(self, value: Any) -> Any:
        """What can change is filled later, so that it may be part of a cycle."""
        if isinstance(value, MethodType):
            return MethodType(*map(self._rebound, _held_by(value)))
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))(map(self._rebound, value))
        made: Any
        if isinstance(value, FunctionType):
            cells = tuple(map(self._rebound, value.__closure__ or ()))
            made = FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
            vars(made).update(vars(value))
        else:
            made = CellType() if isinstance(value, CellType) else copy.copy(value)
        self._unfilled.append((made, value))
        return made

    def _fill(self, made: Any, value: Any) -> None:
        held = [*map(self._rebound, _held_by(value))]
        if isinstance(value, FunctionType):
            *_, made.__defaults__, made.__kwdefaults__ = held
        elif isinstance(value, partial):
            made.__setstate__((*held, dict(vars(value))))
        elif isinstance(value, CellType):
            [made.cell_contents] = held
        elif isinstance(value, dict):
            for key, each in zip(value, held, strict=True):
                made[key] = each
        else:
            made[:] = held
