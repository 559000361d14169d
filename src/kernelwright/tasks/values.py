"""Arguments and results of any structure, taken apart into tensors and the rest."""

import enum
import functools
import io
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import GetAttrKey, KeyPath, MappingKey, SequenceKey

from kernelwright.base.tensors import TensorSpec

PLAIN = (bool, int, float, str, type(None))
_DEVICE = "device"
# Layers that differ only in their number do the same work.
_POSITION = re.compile(r"(layer|block)_(idx|id|index|num|number)")


def take_apart(value: Any) -> tuple[bytes, list[torch.Tensor]]:
    """A pickle without tensors or devices, and the distinct tensors in order of appearance."""
    places: dict[int, int] = {}
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | str | None:
            if isinstance(part, torch.Tensor):
                if places.setdefault(id(part), len(tensors)) == len(tensors):
                    tensors.append(part)
                return places[id(part)]
            return _DEVICE if isinstance(part, torch.device) else None

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue(), tensors


class _Unpickler(pickle.Unpickler):
    tensors: Sequence[torch.Tensor]
    before_import: Callable[[str], None]

    def persistent_load(self, place: Any) -> Any:
        if place != _DEVICE:
            return self.tensors[place]
        return self.tensors[0].device if self.tensors else torch.device("cpu")

    def find_class(self, module: str, name: str) -> Any:
        self.before_import(module)
        return super().find_class(module, name)


def put_together(
    skeleton: bytes, tensors: Sequence[torch.Tensor], before_import: Callable[[str], None]
) -> Any:
    """New objects around these tensors, so a cache starts every call in its captured state."""
    unpickler = _Unpickler(io.BytesIO(skeleton))
    unpickler.tensors, unpickler.before_import = tensors, before_import
    return unpickler.load()


def _is_record(value: Any) -> bool:
    opaque = callable(value) or isinstance(value, (torch.Tensor, enum.Enum, type(io)))
    return hasattr(value, "__dict__") and not opaque


def contents(
    value: Any, path: KeyPath = (), within: tuple[int, ...] = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """The tensors and plain values inside, each with a path that ``key_get`` can follow."""
    parts: list[tuple[Any, Any]] = []
    if isinstance(value, (torch.Tensor, *PLAIN)):
        yield path, value
    elif isinstance(value, Mapping):
        parts = [(MappingKey(key), part) for key, part in value.items()]
    elif isinstance(value, (tuple, list)):
        parts = [(SequenceKey(index), part) for index, part in enumerate(value)]
    elif _is_record(value):
        parts = [(GetAttrKey(name), part) for name, part in vars(value).items()]
    for step, part in parts:
        if id(part) not in within:
            yield from contents(part, (*path, step), (*within, id(value)))


def outline(value: Any) -> str:
    """What tells one scenario from another. A cache's length and a tensor's values do not."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            return f"{value.layout}{list(value.shape)}"
        spec = TensorSpec.of(value)
        return str(spec) if value.is_contiguous() else f"{spec} with strides {list(spec.strides)}"
    if isinstance(value, Mapping):
        return f"{{{outline_call((), value)}}}"
    if isinstance(value, (tuple, list)):
        return f"({outline_call(value, {})})"
    if isinstance(value, functools.partial):
        return f"partial({outline_call((value.func, *value.args), value.keywords)})"
    if _is_record(value):
        tensors = {k: v for k, v in vars(value).items() if isinstance(v, torch.Tensor)}
        return type(value).__name__ + (f"({outline_call((), tensors)})" if tensors else "")
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return repr(value)


def outline_call(args: Sequence[Any], keywords: Mapping[Any, Any]) -> str:
    named = (f"{k}={outline(v)}" for k, v in keywords.items() if not _POSITION.fullmatch(str(k)))
    return ", ".join([*map(outline, args), *named])
