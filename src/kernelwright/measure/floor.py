"""The hardware floor: the time that the work would take at the device's measured ceilings."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from kernelwright.base.settings import Settings
from kernelwright.base.tensors import TensorSpec, dtype_name
from kernelwright.measure.timer import time_calls

BANDWIDTH = "bandwidth"  # the other ceilings are named after an arithmetic: a dtype, or tf32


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
            dtype = dtype_name(args[0].dtype)
            # A card does strict float32 fastest as three products in TF32.
            passes = 3 if dtype == "float32" and not tf32 and args[0].is_cuda else 1
            arithmetic = "tf32" if (tf32 or passes > 1) and dtype == "float32" else dtype
            given = _with_a_key_per_head(args) if "scaled_dot_product" in func.__name__ else args
            self.flops[arithmetic] += passes * formula(*given, **(kwargs or {}), out_val=result)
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


def measure_ceiling(name: str, device: torch.device) -> float:
    """Bytes or operations per second. Changes the TF32 flags, so it runs in a worker."""
    on_card = device.type == "cuda"
    call: Callable[[], object]
    if name == BANDWIDTH:
        source = torch.rand(2**27 if on_card else 2**25, device=device)
        target = torch.empty_like(source)
        amount, call = 2 * source.nbytes, lambda: target.copy_(source)
    else:
        Settings(matmul_tf32=name == "tf32").apply()
        dtype = torch.float32 if name == "tf32" else getattr(torch, name)
        # Many CPUs emulate 16-bit products, slowly.
        side = 4096 if on_card else 1024 if dtype.itemsize > 2 else 256
        factor = torch.randn(side, side, device=device).to(dtype)
        amount, call = 2 * side**3, lambda: factor @ factor.T
    return 1e3 * amount / statistics.median(time_calls({name: call}, device, rounds=5)[name])
