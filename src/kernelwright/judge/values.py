"""Walks and copies the nested values that models take and return."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kernelwright.base.tensors import TensorSpec
from kernelwright.measure.compare import chunks_on

Weights = dict[str, torch.Tensor]


def is_float(value: object) -> bool:
    """8-bit floats do not count: PyTorch can neither draw them nor compute with them."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_floating_point() and value.numel() > 0 and value.itemsize > 1


def storage(tensor: torch.Tensor) -> torch.Tensor:
    """All that a tensor spans, as one vector. Unlike an expanded tensor, it can be written."""
    return tensor.as_strided((TensorSpec.of(tensor).reach,), (1,))


def copied_tensor(
    tensor: torch.Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    tensor, device = tensor.detach(), device or tensor.device
    if tensor.layout != torch.strided:
        return tensor.to(device, dtype, copy=True)
    return storage(tensor).to(device, dtype, copy=True).as_strided(tensor.shape, tensor.stride())


def tensors_within(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value, "") if isinstance(leaf, torch.Tensor)]


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A deep copy in which ``change`` replaces each tensor, once however often it occurs."""
    tensors = {id(tensor): tensor for tensor in tensors_within(value)}
    return copy.deepcopy(value, {key: change(tensor) for key, tensor in tensors.items()})


def copied(value: Any, device: torch.device | None = None) -> Any:
    """A deep copy. Its tensors have the same strides, gaps and overlaps included."""
    return with_tensors(value, lambda tensor: copied_tensor(tensor, device))


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Everything within tuples, lists, mappings, dataclasses and plain objects, by path."""
    if isinstance(value, Mapping):
        children = [(f"[{key!r}]", child) for key, child in value.items()]
    elif isinstance(value, (tuple, list)):
        children = [(f"[{index}]", child) for index, child in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    elif not isinstance(value, torch.Tensor) and hasattr(value, "__dict__") and path.count(".") < 4:
        children = [(f".{name}", child) for name, child in vars(value).items()]
    else:
        yield path, value
        return
    for step, child in children:
        yield from leaves(child, path + step)


def unchanged(before: torch.Tensor, after: torch.Tensor) -> bool:
    """``after`` may have been widened, or lie on another device."""
    if before.shape != after.shape:
        return False
    if before.itemsize == after.itemsize == 1:  # 8-bit floats cannot be compared
        before, after = before.view(torch.uint8), after.view(torch.uint8)
    for _, (new, old) in chunks_on(None, after, before):
        same = torch.equal(new, old) or ((new == old) | (old.isnan() & new.isnan())).all()
        if not same:
            return False
    return True
