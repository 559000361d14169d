"""Follows narrow weights through a step, to see whether a product gets them as floats."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.base.tensors import dtype_name
from kernelwright.optimizer.profiling.traffic import (
    GATHERS,
    Storage,
    elements,
    storage_of,
)
from kernelwright.runtime.tracing import tensors_in

MOST_CODES = 256  # a table of up to this size is a codebook, whose indices are the weights


@dataclass(frozen=True)
class _Origin:
    """Of a tensor that is computed from weights alone."""

    narrow: torch.Tensor | None = None  # the largest narrow weight behind it
    floats: int = 0  # the elements of the largest float weight behind it


def _is_narrow(tensor: torch.Tensor) -> bool:
    """Packed weights come in up to 32 bits. Wider integers are indices."""
    if tensor.is_floating_point():
        return tensor.element_size() == 1
    return tensor.dtype != torch.bool and tensor.element_size() <= 4 and not tensor.is_complex()


def _is_mask(tensor: torch.Tensor) -> bool:
    is_byte = tensor.dtype in (torch.uint8, torch.int8)
    return is_byte and int(tensor.min()) >= 0 and int(tensor.max()) <= 1


def _size(tensor: torch.Tensor) -> int:
    return elements(tensor) * tensor.element_size()


class Origins:
    def __init__(self, inputs: Iterable[torch.Tensor]) -> None:
        # None is for what depends on the inputs. A storage that is not listed is a weight's.
        self._known: dict[Storage, _Origin | None] = dict.fromkeys(map(storage_of, inputs))

    def _of(self, tensor: torch.Tensor) -> _Origin | None:
        own = _Origin(tensor) if _is_narrow(tensor) else _Origin(None, elements(tensor))
        return self._known.get(storage_of(tensor), own)

    def follow(
        self,
        name: str,
        named: Mapping[str, Any],
        reads: Iterable[torch.Tensor],
        writes: Iterable[torch.Tensor],
    ) -> bool:
        """Notes what an operator wrote. Returns whether it was at work on narrow weights."""
        origins = {id(tensor): self._of(tensor) for tensor in reads}
        merged = None
        if all(origins.values()):
            if not (name in GATHERS and tensors_in(named)[0].numel() <= MOST_CODES):
                for index in tensors_in([named.get("index"), named.get("indices")]):
                    origins.pop(id(index), None)
            found = [origin for origin in origins.values() if origin]
            narrow = [origin.narrow for origin in found if origin.narrow is not None]
            floats = max((origin.floats for origin in found), default=0)
            merged = _Origin(max(narrow, key=_size, default=None), floats)
        for tensor in writes:
            is_condition = merged and tensor.dtype == torch.bool
            self._known[storage_of(tensor)] = _Origin() if is_condition else merged
        return merged is not None and merged.narrow is not None

    def widened(self, factor: torch.Tensor) -> str | None:
        """The type that a product's factor is stored in, if that saves memory but not work."""
        origin = self._of(factor)
        if not origin or origin.narrow is None or _is_narrow(factor):
            return None
        # Scales are fewer than the weights, and each weight takes at least two bits.
        is_packed = origin.floats < elements(factor) <= 4 * _size(origin.narrow) < 4 * _size(factor)
        is_weight = is_packed and not _is_mask(origin.narrow)
        return dtype_name(origin.narrow.dtype) if is_weight else None
