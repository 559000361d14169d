"""A matrix product with a long inner dimension, so summation order shows in the result."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, a, b):
        return a @ b


def get_inputs():
    return [torch.randn(384, 8192), torch.randn(8192, 384)]


def get_init_inputs():
    return []
