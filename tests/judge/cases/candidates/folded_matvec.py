"""Sums the current weights on every call and does one matrix-vector product."""

import torch.nn as nn


class ModelNew(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.fc = nn.Linear(n_in, n_out)

    def forward(self, x):
        return (x @ self.fc.weight.sum(dim=0) + self.fc.bias.sum()).unsqueeze(1)
