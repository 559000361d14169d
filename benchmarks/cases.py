"""Small problems of our own, as files in KernelBench's form."""

import math
from dataclasses import dataclass, field

Sizes = tuple[int, ...]
_PROBLEM = """\
import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
{parameters}
    def forward(self, x):
        return function({arguments})


def function({names}):
    return {expression}


def get_inputs():
    return [torch.rand({x}, dtype=torch.{dtype})]


def get_init_inputs():
    return []
"""
# As in most problems, inputs are positive and norms start as the identity, which hides faults.
_STARTS = {"gain": "ones", "shift": "zeros"}


@dataclass(frozen=True)
class Case:
    name: str
    expression: str  # of x and the weights
    x: Sizes
    weights: dict[str, Sizes] = field(default_factory=dict)
    dtype: str = "float32"

    def problem(self) -> str:
        parameters = ""
        for name, sizes in self.weights.items():
            start = f"torch.{_STARTS.get(name, 'randn')}({sizes}, dtype=torch.{self.dtype})"
            scale = f" * {math.prod(sizes[1:]) ** -0.5:.3g}" if len(sizes) > 1 else ""
            parameters += f"        self.{name} = torch.nn.Parameter({start}{scale})\n"
        return _PROBLEM.format(
            parameters=parameters,
            arguments=", ".join(["x", *(f"self.{name}" for name in self.weights)]),
            names=", ".join(["x", *self.weights]),
            expression=self.expression,
            x=self.x,
            dtype=self.dtype,
        )

    def twin(self) -> str:
        """The reference as a candidate."""
        return self.problem().replace("class Model(", "class ModelNew(")
