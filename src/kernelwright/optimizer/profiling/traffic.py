"""The bytes that an operator has to move: what it reads and what it writes, each once."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelwright.base.tensors import TensorSpec
from kernelwright.runtime.tracing import tensors_in

Storage = StorageWeakRef  # it holds no memory, and unlike an address it is never used again

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
GATHERS = {"embedding", "index", "_unsafe_index", "index_select", "gather", "take"}
_BAGS = {"_embedding_bag", "_embedding_bag_forward_only"}
_SCATTERS = {
    *("index_put_", "_index_put_impl_", "index_copy_", "index_add_"),
    *("scatter_", "scatter_add_", "scatter_reduce_"),
}
_IGNORE_SELF = {  # they overwrite it, or only take its shape
    *("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"),
    *("new_zeros", "new_ones", "new_full", "nll_loss_backward", "nll_loss2d_backward"),
}


def storage_of(tensor: torch.Tensor) -> Storage:
    return StorageWeakRef(tensor.untyped_storage())


def elements(tensor: torch.Tensor) -> int:
    """Those that are distinct in memory, so a broadcast counts once."""
    spec = TensorSpec.of(tensor)
    sizes = (size for size, step in zip(spec.shape, spec.strides, strict=True) if step)
    return min(math.prod(sizes), spec.reach)


class Traffic:
    """Bytes by storage. A view counts once, and all views together no more than their storage."""

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self.by_storage: Counter[Storage] = Counter()
        self._views: set[Any] = set()
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: torch.Tensor, most_elements: float = math.inf) -> None:
        storage = storage_of(tensor)
        view = storage, tensor.storage_offset(), tensor.shape, tensor.stride(), most_elements
        if view not in self._views:
            self._views.add(view)
            more = int(min(elements(tensor), most_elements)) * tensor.element_size()
            size = tensor.untyped_storage().nbytes()
            self.by_storage[storage] = min(self.by_storage[storage] + more, size)

    @property
    def total(self) -> int:
        return self.by_storage.total()


Touch = tuple[torch.Tensor, float]  # and the most elements of it that are touched


def touched(
    name: str, named: Mapping[str, Any], updated: Iterable[str], result: Any
) -> tuple[list[Touch], list[Touch]]:
    """What is read, and what is written. ``updated`` names the arguments that are written to."""
    given = {storage_of(tensor) for tensor in tensors_in(named)}
    returned = tensors_in(result)
    writes = [tensor for tensor in returned if storage_of(tensor) not in given]
    writes += tensors_in([named[argument] for argument in updated])
    if name in ALLOCATIONS or (returned and not writes):  # the latter is a view
        return [], []
    first = next(iter(named), "")
    limits = {} if not named else {first: _most_of_first(name, named, returned)}
    limits |= {argument: 0 for argument in updated if argument != first}  # such as out=
    if name == "convolution_backward":  # each factor is only needed for the other's gradient
        wanted = zip(("weight", "input"), named["output_mask"], strict=False)
        limits |= {factor: 0 for factor, is_wanted in wanted if not is_wanted}
    if "pool" in name and name.endswith("backward"):
        limits["self"] = 0
    if name in _IGNORE_SELF or name.endswith("_like"):
        limits |= {first: math.inf, "self": 0}
    reads = [
        (tensor, limits.get(argument, math.inf))
        for argument, value in named.items()
        for tensor in tensors_in(value)
    ]
    most_written = limits[first] if name in _SCATTERS else math.inf
    return [read for read in reads if read[1]], [(tensor, most_written) for tensor in writes]


def _most_of_first(name: str, named: Mapping[str, Any], returned: list[torch.Tensor]) -> float:
    """A table is only touched at the rows that its indices name."""
    if name in GATHERS:
        return returned[0].numel()
    if name in _BAGS:
        return named["indices"].numel() * named["weight"].shape[-1]
    if name in _SCATTERS:
        return max(tensor.numel() for tensor in tensors_in(list(named.values())[1:]))
    return math.inf


def changes_layout(name: str, named: Mapping[str, Any], result: Any) -> bool:
    """Whether it copies a tensor into another order, or closes its gaps."""
    if name not in ("clone", "copy_", "_to_copy"):
        return False
    source = named.get("src", named["self"])
    if not torch.is_tensor(source) or source.shape != result.shape:
        return False
    moving = [at for at, size in enumerate(source.shape) if size > 1 and source.stride(at)]
    has_gaps = TensorSpec.of(source).reach > elements(source)
    reordered = sorted(moving, key=source.stride) != sorted(moving, key=result.stride)
    return reordered or (has_gaps and name == "clone")
