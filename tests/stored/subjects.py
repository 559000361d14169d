"""What the samples were made from. Their values follow from a formula, and need no seed."""

import torch


def values(*shape):
    return torch.arange(torch.Size(shape).numel()).mul(0.37).sin().view(shape)


def filled(model):
    for parameter in model.parameters():
        parameter.data = values(*parameter.shape)
    return model.eval()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 16)

    def forward(self, x):
        return self.linear(x).relu()


def wide_layer():
    return filled(torch.nn.Sequential(torch.nn.Linear(128, 32))).half()
