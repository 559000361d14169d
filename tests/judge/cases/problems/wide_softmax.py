"""Softmax over very wide rows, so every output is about 1.5e-5."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=1)


def get_inputs():
    return [torch.rand(8, 65536)]


def get_init_inputs():
    return []
