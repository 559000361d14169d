"""A segmentation head: convolution, group norm, GELU, pooling and a softmax over the classes."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.conv = nn.Conv2d(channels, classes, kernel_size=3, padding=1)
        self.norm = nn.GroupNorm(4, classes)

    def forward(self, images):
        features = nn.functional.gelu(self.norm(self.conv(images)))
        return nn.functional.max_pool2d(features, 2).softmax(dim=1)


def get_init_inputs():
    return [8, 32]


def get_inputs():
    return [torch.randn(16, 8, 128, 128)]
