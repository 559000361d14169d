"""Returns a tuple: row mean, row variance and the integer position of the row maximum."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x):
        return x.mean(dim=1), x.var(dim=1), x.argmax(dim=1)


def get_inputs():
    return [torch.randn(384, 1000) + 0.5]


def get_init_inputs():
    return []
