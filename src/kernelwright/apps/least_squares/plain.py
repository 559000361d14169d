"""Runs passes in PyTorch, one operation at a time over all items."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kernelwright.apps.least_squares.layout import Layout
from kernelwright.apps.least_squares.stages import Stages
from kernelwright.apps.least_squares.symbolic.expressions import Expr, ordered
from kernelwright.apps.least_squares.symbolic.passes import FIRST, OWN, Pass, Row
from kernelwright.apps.least_squares.workspace import Report, arrays_for

ITEMS_AT_ONCE = 2**17
TORCH_NAMES = {"power": "pow", "equal": "eq"}


@functools.lru_cache(maxsize=1024)
def _program(each: Pass) -> list[tuple[Expr, list[Expr]]]:
    """Each node, with the values that are not needed after it."""
    nodes, results = ordered(each.results()), set(each.results())
    last_reader = {operand: node for node in nodes for operand in node.operands}
    spent = defaultdict(list)
    for operand, node in last_reader.items():
        if operand not in results:
            spent[node].append(operand)
    return [(node, spent[node]) for node in nodes]


class PlainRunner:
    STORES_ABOVE = 0.0  # every operation is a trip through memory

    def __init__(self, layout: Layout, stages: Stages) -> None:
        self.layout, self.stages = layout, stages
        self._like = torch.empty(0, dtype=layout.dtype, device=layout.device)
        self.arrays = arrays_for(layout, stages, lambda n, width: self._like.new_zeros(width, n).T)
        self._indices = {name: each.long() for name, each in layout.indices.items()}
        self._numbers: dict[str, float] = {}
        self._sums = defaultdict[str, float](float)

    def _input(self, detail: str | tuple[Row, int], items: slice) -> Tensor:
        if isinstance(detail, str):
            return self._like.new_tensor(self._numbers[detail])
        row, column = detail[0], self.arrays[detail[0].array][:, detail[1]]
        if row.place in (OWN, FIRST):
            return column[items if row.place == OWN else 0]
        return column.index_select(0, self._indices[row.place][items])

    def _run(self, each: Pass, items: slice) -> None:
        known: dict[Expr, Tensor] = {}
        for node, spent in _program(each):
            if node.operands:
                operation = getattr(torch, TORCH_NAMES.get(node.operation, node.operation))
                known[node] = operation(*(known[operand] for operand in node.operands))
            elif node.operation == "input":
                known[node] = self._input(node.detail, items)
            else:
                known[node] = self._like.new_tensor(node.detail)
            for operand in spent:
                del known[operand]

        def columns(values: Iterable[Expr]) -> list[Tensor]:
            return [known[value].expand(items.stop - items.start) for value in values]

        for name, column in zip(each.sums, columns(each.sums.values()), strict=True):
            self._sums[name] += float(column.sum(dtype=torch.float64))
        for row, values in each.adds.items():
            self._add(row, columns(values), items)
        # A value may be a view of what is overwritten.
        stored = {row: torch.stack(columns(values)) for row, values in each.stores.items()}
        for row, table in stored.items():
            self.arrays[row.array][items] = table.T

    def _add(self, row: Row, columns: Sequence[Tensor], items: slice) -> None:
        for target, column in zip(self.arrays[row.array].T, columns, strict=True):
            if row.place == OWN:
                target[items] += column
            elif row.place == FIRST:
                target += column.sum()
            else:
                target.scatter_add_(0, self._indices[row.place][items], column)

    def run(self, *stages: str) -> None:
        for each in (each for stage in stages for each in self.stages[stage]):
            count = self.layout.counts[each.count]
            for first in range(0, count, ITEMS_AT_ONCE):
                self._run(each, slice(first, min(first + ITEMS_AT_ONCE, count)))

    def _iterate(self, tolerance: float, most: int) -> tuple[float, int]:
        """As ``iterate`` in ``kernels/step.cuh``."""
        alpha = beta = first = before = 0.0
        for done in range(most + 1):
            self._numbers |= {"alpha": alpha, "beta": beta}
            self.run("advance")
            remaining = self._sums.pop("remaining", 0.0)
            first = first if done else remaining
            if done == most or not remaining > tolerance * first:
                break
            self.run("multiply_eliminated", "solve_eliminated", "multiply")
            beta = remaining / before if done else 0.0
            curvature = self._sums.pop("curvature") - (beta * remaining / alpha if done else 0.0)
            if not 0 < curvature < torch.inf:
                break
            alpha, before = remaining / curvature, remaining
        return first, done

    def finish(self) -> Report:
        self.run("move", "multiply_eliminated", "move_eliminated", "judge")
        sums, self._sums = self._sums, defaultdict(float)
        return Report(sums["cost"], sums["predicted"], sums["rounding"], 0.0, 0)

    def step(self, damping: float, tolerance: float, most: int) -> Report:
        self._numbers["damping"] = damping
        self.run("linearize_eliminated", "invert_eliminated", "linearize", "invert")
        gradient, iterations = self._iterate(tolerance, most)
        return self.finish()._replace(gradient=gradient, iterations=iterations)
