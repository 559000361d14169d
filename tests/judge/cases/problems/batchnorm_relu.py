"""BatchNorm1d, left in training mode as constructed, followed by ReLU."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.bn = nn.BatchNorm1d(features)

    def forward(self, x):
        return torch.relu(self.bn(x))


def get_inputs():
    return [torch.randn(512, 384) * 2 + 1]


def get_init_inputs():
    return [384]
