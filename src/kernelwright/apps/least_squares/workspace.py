"""The arrays that passes read and write."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from kernelwright.apps.least_squares.layout import Layout
from kernelwright.apps.least_squares.symbolic.expressions import ordered
from kernelwright.apps.least_squares.symbolic.passes import Pass, Row


class Report(NamedTuple):
    """Of a step that is ready in the ``trial`` arrays."""

    cost: float
    predicted: float  # decrease of the cost
    rounding: float  # the sum of D x², which scales the cost of rounding the variables
    gradient: float  # its square, in the preconditioner's metric
    iterations: float


@functools.lru_cache(maxsize=1024)
def rows_of(each: Pass) -> list[Row]:
    inputs = (node.detail for node in ordered(each.results()) if node.operation == "input")
    read = [detail[0] for detail in inputs if not isinstance(detail, str)]
    return [*dict.fromkeys([*read, *each.stores, *each.adds])]


def _shapes(layout: Layout, passes: Iterable[Pass]) -> Iterator[tuple[str, tuple[int, int]]]:
    for each in passes:
        for row in rows_of(each):
            if row.array not in layout.tables and (row in each.stores):
                yield row.array, (layout.counts[each.count], row.width)


def arrays_for(
    layout: Layout, passes: Iterable[Pass], zeros: Callable[[int, int], Tensor]
) -> dict[str, Tensor]:
    """Copies of the layout's tables, and zeros for all that a pass stores."""
    arrays = {name: zeros(*shape) for name, shape in dict(_shapes(layout, passes)).items()}
    return arrays | {name: zeros(*t.shape).copy_(t) for name, t in layout.tables.items()}


def accept_trial(arrays: dict[str, Tensor]) -> None:
    for trial in [name for name in arrays if name.startswith("trial")]:
        values = trial.replace("trial", "values")
        arrays[values], arrays[trial] = arrays[trial], arrays[values]
