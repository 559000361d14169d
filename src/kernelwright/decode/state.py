"""The few integers that a step reads on the device, so that the host need not say anything."""

import torch
from torch import Tensor

TOKEN = 0  # the next step's input
POSITION = 1  # of that token; the cache holds all that came before
FAULT = 2  # not zero once a wait has run out of patience


def new_state(device: torch.device) -> Tensor:
    return torch.zeros(4, dtype=torch.int32, device=device)
