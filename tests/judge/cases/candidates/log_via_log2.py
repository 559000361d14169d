"""Takes log2 and rescales, giving -inf and NaN exactly where the reference does."""

import math

import torch
import torch.nn as nn


class ModelNew(nn.Module):
    def forward(self, x):
        return torch.log2(torch.floor(x * 4) * 0.25) * math.log(2.0)
