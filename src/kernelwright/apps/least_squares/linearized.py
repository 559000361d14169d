"""A term's Jacobian in the tangent spaces, and its products."""

from collections.abc import Mapping, Sequence

from kernelwright.apps.least_squares.layout import Slot, Term
from kernelwright.apps.least_squares.losses import cost_and_weight
from kernelwright.apps.least_squares.symbolic.derivatives import pulled, pushed
from kernelwright.apps.least_squares.symbolic.expressions import ONE, ZERO, Expr, dot
from kernelwright.apps.least_squares.symbolic.kinds import Values, unit
from kernelwright.apps.least_squares.symbolic.passes import Row

Matrix = Sequence[Values]  # of columns


class Derived:
    """Works each product out from the variables, so that nothing is kept for a factor."""

    def __init__(self, term: Term) -> None:
        self.term, square = term, dot(term.results, term.results)
        self.cost, self.weight = cost_and_weight(term.loss, square, term.scale)

    def times(self, steps: Mapping[Slot, Values]) -> list[Expr]:
        tangents: dict[Expr, Expr] = {}
        for slot, step in steps.items():
            lifted = slot.block.kind.lifted(slot.values(), step)
            tangents.update(zip(slot.values(), lifted, strict=True))
        return pushed(self.term.results, tangents)

    def transposed_times(self, slot: Slot, weights: Values) -> list[Expr]:
        gradient = pulled(self.term.results, weights, slot.values())
        return slot.block.kind.lowered(slot.values(), gradient)

    def jacobian(self, slot: Slot) -> Matrix:
        """By rows or by columns, whichever are fewer."""
        rows, columns = len(self.term.results), slot.block.kind.freedoms
        if rows < sum(each.block.kind.freedoms for each in self.term.slots):
            by_rows = (self.transposed_times(slot, unit(rows, at)) for at in range(rows))
            return [*zip(*by_rows, strict=True)]
        return [self.times({slot: unit(columns, at)}) for at in range(columns)]


class Stored:
    """Reads the Jacobian's entries that vary, and the weight, from ``row``."""

    def __init__(self, derived: Derived) -> None:
        self.term = term = derived.term
        exact = {slot: derived.jacobian(slot) for slot in term.slots}
        entries = [each for matrix in exact.values() for column in matrix for each in column]
        varying = [each for each in (*entries, derived.weight) if each.operation != "constant"]
        self.values = [*dict.fromkeys(varying)] or [ONE]
        self.row = Row(f"jacobians_{term.number}", len(self.values))
        read = dict(zip(self.values, self.row.read(), strict=True))
        self.weight = read.get(derived.weight, derived.weight)
        self._matrices = {
            slot: [[read.get(each, each) for each in column] for column in matrix]
            for slot, matrix in exact.items()
        }

    def times(self, steps: Mapping[Slot, Values]) -> list[Expr]:
        found = [ZERO] * len(self.term.results)
        for slot, step in steps.items():
            rows = zip(*self._matrices[slot], strict=True)
            found = [total + dot(row, step) for total, row in zip(found, rows, strict=True)]
        return found

    def transposed_times(self, slot: Slot, weights: Values) -> list[Expr]:
        return [dot(column, weights) for column in self._matrices[slot]]
