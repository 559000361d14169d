"""What the samples were made from. Their values follow from a formula, and need no seed."""

import shutil
from pathlib import Path

import torch

SAMPLES = Path(__file__).with_name("samples")


def copy_of(name, folder):
    """Python is kept as ``.py.txt``, out of the linter's sight."""
    if (SAMPLES / name).is_file():
        return Path(shutil.copy(SAMPLES / name, folder))
    for path in [*shutil.copytree(SAMPLES / name, folder / name).rglob("*.py.txt")]:
        path.rename(path.with_suffix(""))
    return folder / name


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
