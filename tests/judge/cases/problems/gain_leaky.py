"""Scale then leaky ReLU; gain and slope are Python numbers and no sample is negative."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def forward(self, x, gain, slope):
        return F.leaky_relu(x * gain, slope)


def get_inputs():
    return [torch.rand(256, 1024), 3, 0.2]


def get_init_inputs():
    return []
