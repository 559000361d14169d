"""Computes the transposed product and returns a transposed view of it."""

import torch
import torch.nn as nn


class ModelNew(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.fc = nn.Linear(n_in, n_out)

    def forward(self, x):
        return torch.tanh(torch.addmm(self.fc.bias[:, None], self.fc.weight, x.t())).t()
