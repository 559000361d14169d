"""A problem file with what real models have: a cache, keywords, copied layers and tied weights."""

import copy
from dataclasses import dataclass

import torch
from torch import nn


class Cache:
    def __init__(self):
        self.entries = {}


@dataclass
class Mixed:
    values: torch.Tensor
    length: int


class Scale(nn.Module):
    def __init__(self, width, factor=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))
        self.factor = factor

    def forward(self, x):
        return x * self.weight * self.factor


class Mixer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = Scale(width, factor=0.5)
        self.layer_idx = 0

    def forward(self, x, *, cache):
        past = cache.entries.get(0)
        cache.entries[0] = x if past is None else torch.cat([past, x])
        return Mixed(self.scale(x + cache.entries[0].mean(0)), len(cache.entries[0]))


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mixer = Mixer(width)
        self.tail = nn.Sequential(nn.Dropout(), nn.Tanh())

    def forward(self, x, cache):
        return x + self.tail(self.mixer(x, cache=cache).values)


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 2 * width), nn.Linear(2 * width, 11)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList([layer := Layer(width), copy.deepcopy(layer)])
        self.altered = nn.LeakyReLU()
        self.altered.negative_slope = 0.5
        self.eval()

    def forward(self, tokens):
        x, rest = self.embed(tokens).chunk(2, dim=1)
        cache = Cache()
        for layer in self.layers:
            x = layer(x, cache)
        return self.head(self.altered(torch.cat([x, rest], dim=1)))


def get_init_inputs():
    return [4]


def get_inputs():
    return [torch.randint(11, (6,))]
