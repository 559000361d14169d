"""The few integers that a step reads on the device, so that the host need not say anything."""

import torch
from torch import Tensor

from kernelwright.base.errors import KernelwrightError

TOKEN = 0  # the next step's input
POSITION = 1  # of that token; the cache holds all that came before
FAULT = 2  # with the following bits
STALLED, NOT_FINITE = 1, 2  # a wait ran out of patience; the logits allowed no choice


def new_state(device: torch.device) -> Tensor:
    return torch.zeros(4, dtype=torch.int32, device=device)


def raise_on(fault: int) -> None:
    if fault & STALLED:
        raise KernelwrightError("a task gave up waiting for another, so this step is void")
    if fault & NOT_FINITE:
        raise KernelwrightError("the model's logits are not finite; its type may be too narrow")
