"""Copies of a model, on which trial runs leave the original alone."""

import copy
import itertools
import operator
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from kernelwright.base.errors import BadInput, describe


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
    # All at once, since the memo goes by addresses, which a replaced value would set free.
    states = [(m, {n: _rebound(each, memo) for n, each in vars(m).items()}) for m in twin.modules()]
    for module, state in states:
        vars(module).update(state)
        if isinstance(module, torch.nn.RNNBase) and not share_tensors:
            module.flatten_parameters()  # or cuDNN would gather the copies on each of its calls
    return twin


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """deepcopy shares functions, so a copy's ``lambda x: self.layer(x)`` runs the original's layer.

    Here they get the ``copies`` of what they have captured. The value itself, if nothing changes.
    """
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if isinstance(value, FunctionType):
        copies[id(value)] = value  # it may have captured itself
        copies[id(value)] = _rebound_function(value, copies)
        return copies[id(value)]
    if isinstance(value, (list, tuple, dict)) and value:
        copies[id(value)] = value  # it may hold itself
        before, structure = tree_flatten(value, is_leaf=lambda each: each is not value)
        after = [_rebound(each, copies) for each in before]
        if not all(map(operator.is_, before, after)):
            copies[id(value)] = tree_unflatten(after, structure)
        return copies[id(value)]
    return value


def _rebound_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    own_cell = CellType()  # for one that calls itself

    def rebound_cell(cell: CellType) -> CellType:
        with suppress(ValueError):  # a variable that was never set
            if cell.cell_contents is function:
                return own_cell
            if (content := _rebound(cell.cell_contents, copies)) is not cell.cell_contents:
                return CellType(content)
        return cell

    closure, given = function.__closure__ or (), (function.__defaults__, function.__kwdefaults__)
    cells, defaults = tuple(map(rebound_cell, closure)), [_rebound(d, copies) for d in given]
    pairs = zip((*cells, *defaults), (*closure, *given), strict=True)
    if all(new is old or new is own_cell for new, old in pairs):
        return function
    code, name = function.__code__, function.__name__
    rebound = FunctionType(code, function.__globals__, name, defaults[0], cells)
    rebound.__kwdefaults__, own_cell.cell_contents = defaults[1], rebound
    vars(rebound).update(vars(function))
    return rebound
