"""The hardware floor: the time that the work would take at the device's measured ceilings."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelwright.base.settings import Settings
from kernelwright.base.tensors import TensorSpec, is_strided
from kernelwright.measure.flops import by_name, product_of

BANDWIDTH = "bandwidth"  # the other ceilings are named after an arithmetic: a dtype, or tf32
STRICT_FLOAT32 = "strict float32"  # on a card: float32 or three passes of TF32, whichever is faster


@dataclass(frozen=True)
class Floor:
    ms: float
    bound: str  # "memory" or "compute"


def fastest_arithmetic(arithmetic: str, on_card: bool) -> str:
    """The ceiling for products that are to be as accurate as in ``arithmetic``."""
    return STRICT_FLOAT32 if on_card and arithmetic == "float32" else arithmetic


class FlopCount(TorchDispatchMode):
    """Counts the operations in products and convolutions, per arithmetic."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.flops: Counter[str] = Counter()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if product := product_of(func._schema.name):
            named = by_name(func, args, kwargs or {})
            first, *_ = factors = product.factors_in(named)
            results = [each for each in tree_leaves(result) if torch.is_tensor(each)]
            # Not every device has a product in the narrower types, with which to find a ceiling.
            if is_strided(first) and results and first.is_floating_point() and first.itemsize > 1:
                arithmetic = product.arithmetic(named, self.settings)
                flops = product.flops(factors, named, results[0])
                self.flops[fastest_arithmetic(arithmetic, first.is_cuda)] += flops
        return result


def work(flops: Mapping[str, int], tensors: Iterable[TensorSpec]) -> dict[str, int]:
    """Amounts by ceiling, if each tensor is read or written once."""
    return {**flops, BANDWIDTH: sum(tensor.nbytes for tensor in tensors)}


def floor(amounts: Mapping[str, int], ceiling: Callable[[str], float]) -> Floor:
    times = {name: 1e3 * amount / ceiling(name) for name, amount in amounts.items()}
    memory = times.pop(BANDWIDTH)
    compute = sum(times.values())
    return Floor(max(memory, compute), "memory" if memory >= compute else "compute")
