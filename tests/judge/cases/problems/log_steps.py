"""Log of values floored to quarter steps: the right answer holds -inf and NaN at many positions."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x):
        return torch.log(torch.floor(x * 4) / 4)


def get_inputs():
    return [torch.randn(256, 1024) + 1]


def get_init_inputs():
    return []
