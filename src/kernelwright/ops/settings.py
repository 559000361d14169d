"""What the library's launchers share."""

import functools
import re
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from kernelwright.base.target import Target
from kernelwright.runtime.interpreter import interpreting

Choice = dict[str, int]  # a value for each of a kernel's knobs
LEAST_CAPABILITY = 80


def choice_name(choice: Choice) -> str:
    return " ".join(f"{knob}({number})" for knob, number in choice.items())


def choice_named(name: str) -> Choice:
    return {knob: int(number) for knob, number in re.findall(r"(\w+)\((\d+)\)", name)}


@functools.cache
def target_of(device: torch.device) -> Target:
    return Target.of(device)


def has_kernels(device: torch.device) -> bool:
    return target_of(device).capability >= LEAST_CAPABILITY


def aligned(tensor: Tensor) -> Tensor:
    """Row-major, from an address at which 16 bytes can be loaded at once."""
    dense = tensor.contiguous()
    return dense.clone() if dense.data_ptr() % 16 else dense


def as_autocast_would(tensor: Tensor) -> Tensor:
    """Autocast passes over our operators, and over PyTorch's when they are given their output."""
    kind, narrows = tensor.device.type, tensor.is_floating_point() and tensor.dtype != torch.float64
    if narrows and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def current(device: torch.device) -> torch.cuda.device:
    """Kernels are launched on the current card."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def launched_on(x: Tensor) -> AbstractContextManager[object]:
    """For Triton's kernels, which are interpreted on the CPU."""
    return interpreting() if x.is_cpu else current(x.device)


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Arriving:
    """A copy to the host. Waiting for it does not wait for the work that is queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrival = tensor.to("cpu", non_blocking=True), None
        if tensor.is_cuda:
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    def waited_for(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy
