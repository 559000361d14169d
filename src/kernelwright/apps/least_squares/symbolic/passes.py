"""A pass does the same arithmetic for each of many items. It becomes CUDA, or runs in PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelwright.apps.least_squares.symbolic.expressions import Expr, ordered, symbol
from kernelwright.apps.least_squares.symbolic.sharing import with_shared_parts

OWN, FIRST = "item", "0"  # any other place names an array with an index for each item


class Row(NamedTuple):
    """The row of an array that an item reads or writes."""

    array: str
    width: int
    place: str = OWN
    has_runs: bool = False  # whether many items in a row have the same index

    def read(self) -> list[Expr]:
        """An input's detail is a row and a column, or else the name of a number."""
        return [symbol((self, column)) for column in range(self.width)]


@dataclass(eq=False)
class Pass:
    """All reads come before the writes. ``count`` names the number of items."""

    title: str
    count: str
    stores: dict[Row, Sequence[Expr]] = field(default_factory=dict)
    adds: dict[Row, Sequence[Expr]] = field(default_factory=dict)
    sums: dict[str, Expr] = field(default_factory=dict)  # over all items, in float64
    written: Sequence[Expr] = ()  # by the user

    def results(self) -> list[Expr]:
        rows = *self.stores.values(), *self.adds.values(), self.sums.values()
        return [each for row in rows for each in row]

    def reads(self) -> list[Row]:
        inputs = (node.detail for node in ordered(self.results()) if node.operation == "input")
        return [*dict.fromkeys(detail[0] for detail in inputs if not isinstance(detail, str))]

    def optimized(self) -> "Pass":
        new = iter(with_shared_parts(self.results(), self.written))
        stores, adds = (
            {row: [next(new) for _ in range(row.width)] for row in rows}
            for rows in (self.stores, self.adds)
        )
        sums = {name: next(new) for name in self.sums}
        return Pass(self.title, self.count, {**stores}, {**adds}, sums)
