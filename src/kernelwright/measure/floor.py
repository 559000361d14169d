"""The hardware floor: the time that the work would take at the device's measured ceilings."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from kernelwright.base.settings import Settings
from kernelwright.base.tensors import TensorSpec, dtype_name

BANDWIDTH = "bandwidth"  # the other ceilings are named after an arithmetic: a dtype, or tf32
STRICT_FLOAT32 = "strict float32"  # on a card: float32 or three passes of TF32, whichever is faster


@dataclass(frozen=True)
class Floor:
    ms: float
    bound: str  # "memory" or "compute"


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
        formula = flop_registry.get(func.overloadpacket)
        if formula and args[0].is_floating_point() and args[0].itemsize > 1:
            is_convolution = "conv" in func.__name__
            tf32 = self.settings.conv_tf32 if is_convolution else self.settings.matmul_tf32
            arithmetic = dtype_name(args[0].dtype)
            if arithmetic == "float32" and (tf32 or args[0].is_cuda):
                arithmetic = "tf32" if tf32 else STRICT_FLOAT32
            given = _with_a_key_per_head(args) if "scaled_dot_product" in func.__name__ else args
            self.flops[arithmetic] += formula(*given, **(kwargs or {}), out_val=result)
        return result


def _with_a_key_per_head(args: Sequence[Any]) -> list[Any]:
    """PyTorch's formulas for attention refuse heads that share their keys."""

    def widened(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.dim() == 4):
            return value
        return torch.Size((*args[0].shape[:2], *value.shape[2:]))

    return [widened(value) for value in args]


def work(flops: Mapping[str, int], tensors: Iterable[TensorSpec]) -> dict[str, int]:
    """Amounts by ceiling, if each tensor is read or written once."""
    return {**flops, BANDWIDTH: sum(tensor.nbytes for tensor in tensors)}


def floor(amounts: Mapping[str, int], ceiling: Callable[[str], float]) -> Floor:
    times = {name: 1e3 * amount / ceiling(name) for name, amount in amounts.items()}
    memory = times.pop(BANDWIDTH)
    compute = sum(times.values())
    return Floor(max(memory, compute), "memory" if memory >= compute else "compute")
