"""The arrays that passes read and write."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from kernelwright.apps.least_squares.layout import Layout
from kernelwright.apps.least_squares.stages import Stages


class Report(NamedTuple):
    """Of a step that is ready in the ``trial`` arrays."""

    cost: float
    predicted: float  # decrease of the cost
    rounding: float  # the sum of D x², which scales the cost of rounding the variables
    gradient: float  # its square, in the preconditioner's metric
    iterations: float


def arrays_for(
    layout: Layout, stages: Stages, zeros: Callable[[int, int], Tensor]
) -> dict[str, Tensor]:
    """Copies of the layout's tables, and zeros for all that a pass stores."""
    passes = (each for stage in stages.values() for each in stage)
    shapes = {row.array: (layout.counts[p.count], row.width) for p in passes for row in p.stores}
    arrays = {name: zeros(*shape) for name, shape in shapes.items()}
    return arrays | {name: zeros(*t.shape).copy_(t) for name, t in layout.tables.items()}


def accept_trial(arrays: dict[str, Tensor]) -> None:
    for trial in [name for name in arrays if name.startswith("trial")]:
        values = trial.replace("trial", "values")
        arrays[values], arrays[trial] = arrays[trial], arrays[values]
