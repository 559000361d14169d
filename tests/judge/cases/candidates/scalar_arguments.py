"""Uses torch.where and honours the Python int and float it is passed."""

import torch
import torch.nn as nn


class ModelNew(nn.Module):
    def forward(self, x, gain, slope):
        scaled = x * gain
        return torch.where(scaled > 0, scaled, scaled * slope)
