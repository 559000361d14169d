"""Remembers how each module was constructed, so that a candidate can be built the same way."""

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import nn

from kernelwright.tasks.values import PLAIN

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# It is kept on the module, so that layers made by deepcopy have it too.
_ATTRIBUTE = "_kernelwright_arguments"
_FACTORY = ("device", "dtype")


def arguments_of(module: nn.Module) -> Arguments | None:
    return vars(module).get(_ATTRIBUTE)


@functools.cache
def _parameters(constructor: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(constructor).parameters.values())[1:]


def _is_default(value: Any, default: Any) -> bool:
    comparable = isinstance(value, PLAIN) and type(value) is type(default)
    return value is default or (comparable and value == default)


def _shortest_call(parameters: list[inspect.Parameter], values: dict[str, Any]) -> Arguments:
    """Defaults are left out and options are named: candidates often omit or reorder them."""
    args: list[Any] = []
    keywords: dict[str, Any] = {}
    has_extras = any(p.kind is p.VAR_POSITIONAL and values[p.name] for p in parameters)
    for p in parameters:
        value = values[p.name]
        if p.kind is p.VAR_POSITIONAL:
            args += value
        elif p.kind is p.VAR_KEYWORD:
            # timm passes these on to every layer, and they are no part of its interface.
            keywords |= {k: v for k, v in value.items() if v is not None or k not in _FACTORY}
        elif p.kind is p.POSITIONAL_ONLY or (
            p.kind is p.POSITIONAL_OR_KEYWORD and (has_extras or p.default is p.empty)
        ):
            args.append(value)
        elif not _is_default(value, p.default):
            keywords[p.name] = value
    return tuple(args), keywords


def build_like(kind: type[nn.Module], original: type[nn.Module], given: Arguments) -> nn.Module:
    """Where ``kind`` has a default of its own for an option, it gets the original's."""
    args, keywords = given
    own = {
        p.name: p.default
        for p in _parameters(kind.__init__)[len(args) :]
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    defaults = {
        p.name: p.default
        for p in _parameters(original.__init__)[len(args) :]
        if p.default is not p.empty and not _is_default(own.get(p.name, p.default), p.default)
    }
    return kind(*args, **defaults | keywords)


def _observe(frame: FrameType, event: str, _: Any) -> None:
    code = frame.f_code
    # Decorators that transformers uses put a function named new_init in the constructor's place.
    if event != "call" or "init" not in code.co_name or not code.co_argcount:
        return
    module = frame.f_locals.get(code.co_varnames[0])
    if issubclass(type(module), nn.Module) and _ATTRIBUTE not in vars(module):
        constructor = inspect.unwrap(type(module).__init__)  # type: ignore[misc]
        if getattr(constructor, "__code__", None) is code:
            vars(module)[_ATTRIBUTE] = _shortest_call(_parameters(constructor), frame.f_locals)


@contextmanager
def recording_constructors() -> Iterator[None]:
    """A profile hook sees classes that are yet to be imported, and patches none of them."""
    previous = sys.getprofile()
    sys.setprofile(_observe)
    try:
        yield
    finally:
        sys.setprofile(previous)
