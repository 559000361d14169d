"""A linear layer whose outputs are summed per row."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.fc = nn.Linear(n_in, n_out)

    def forward(self, x):
        return self.fc(x).sum(dim=1, keepdim=True)


def get_inputs():
    return [torch.randn(512, 1024) * 20]


def get_init_inputs():
    return [1024, 1024]
