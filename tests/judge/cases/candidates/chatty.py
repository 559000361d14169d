"""Correct, but prints to stdout at import, at construction and on every call."""

import torch.nn as nn
import torch.nn.functional as F

print("loading kernel")


class ModelNew(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.fc = nn.Linear(n_in, n_out)
        print("tuning block sizes ... {done")

    def forward(self, x):
        print("launch", tuple(x.shape), end=" ", flush=True)
        return F.linear(x, self.fc.weight, self.fc.bias).tanh_()
