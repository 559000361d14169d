"""Checks a problem's numbers on the device, orders its factors, and traces their residuals."""

import copy
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernelwright.apps.least_squares.problem import Factor, Picked, Variables
from kernelwright.apps.least_squares.symbolic.expressions import ONE, Expr, ordered
from kernelwright.apps.least_squares.symbolic.geometry import Pose, Rotation, vector
from kernelwright.apps.least_squares.symbolic.kinds import Kind
from kernelwright.apps.least_squares.symbolic.passes import FIRST, OWN, Row
from kernelwright.base.errors import BadInput, describe
from kernelwright.base.tensors import dtype_name

LEAST_RUN = 8  # factors in a row with one variable, from which a warp sums their shares first
MOST_OPERATIONS, MOST_RESIDUALS = 5000, 64
MOST_ARGUMENTS = 128  # of all factors, each of which is code in the kernels


class Block(NamedTuple):
    """One ``Variables``."""

    number: int
    kind: Kind
    is_free: bool
    has_flags: bool


class Slot(NamedTuple):
    """An argument of a residual."""

    block: Block
    place: str = OWN
    has_runs: bool = False

    def row(self, what: str, width: int | None = None) -> Row:
        """By default as wide as the tangent."""
        width = width or self.block.kind.freedoms
        return Row(f"{what}_{self.block.number}", width, self.place, self.has_runs)

    def values(self, what: str = "values") -> list[Expr]:
        return self.row(what, self.block.kind.size).read()


class Term(NamedTuple):
    """One ``Factor``. Its slots are the free ones."""

    number: int
    name: str
    results: tuple[Expr, ...]
    slots: tuple[Slot, ...]
    loss: str
    scale: Expr


def _flattened(result: Any) -> list[Expr]:
    if isinstance(result, Pose):
        return [*result.rotation.quaternion, *result.translation]
    if isinstance(result, tuple | list):
        return [each for part in result for each in _flattened(part)]
    return [*(result.quaternion if isinstance(result, Rotation) else vector(result))]


def _all_within(values: Tensor, least: float, most: float) -> bool:
    ends = torch.stack(values.aminmax()).tolist() if values.numel() else []
    return all(least <= end <= most for end in ends)


def _traced(factor: Factor, slots: Sequence[Slot]) -> tuple[list[Expr], Any]:
    try:
        result = factor._residual(*(slot.block.kind.shown(slot.values()) for slot in slots))
        results = _flattened(result)
    except Exception as error:
        cause = str(error) if isinstance(error, BadInput) else describe(error)
        raise BadInput(f"{factor._name} cannot be traced with symbols: {cause}") from error
    if not 0 < len(results) <= MOST_RESIDUALS:
        raise BadInput(f"{factor._name} must give 1 to {MOST_RESIDUALS} values, not {len(results)}")
    if (count := len(ordered(results))) > MOST_OPERATIONS:
        raise BadInput(f"{factor._name} has {count:,} operations; the limit is {MOST_OPERATIONS:,}")
    return [each * 1 for each in results], result  # which makes a number of a condition


class Layout:
    """``tables`` and ``indices`` are on the device, by the names that the terms' rows have."""

    def __init__(
        self, factors: Sequence[Factor], dtype: torch.dtype, device: torch.device, sorts: bool
    ) -> None:
        self.dtype, self.device = dtype, device
        if (count := sum(len(factor._arguments) for factor in factors)) > MOST_ARGUMENTS:
            raise BadInput(
                f"the factors have {count} arguments in all, and the limit is {MOST_ARGUMENTS}: "
                "state all factors of one type as one Factor, with arrays for arguments"
            )
        self.blocks: dict[Variables, Block] = {}
        self.tables: dict[str, Tensor] = {}
        self.indices: dict[str, Tensor] = {}
        self.counts: dict[str, int] = {}
        self.orders: list[Tensor | None] = []  # each term's items, as the user numbers them
        self.slots: list[list[Slot]] = []
        self.terms: list[Term] = []
        self.returned: list[Any] = []  # by each residual
        self.public = {a.variables for f in factors for a in f._arguments if not a.is_private}
        for number, factor in enumerate(factors):
            self._add(number, factor, sorts)

    def _block(self, variables: Variables, place: str) -> Block:
        if variables in self.blocks:
            return self.blocks[variables]
        number, kind, flags = len(self.blocks), variables._kind, variables._fixed
        table = variables._table.to(self.device, self.dtype, copy=bool(kind.quaternions()))
        # A finite sum shows the same in one launch, where the exact test takes five.
        if not math.isfinite(table.sum()) and not (is_finite := table.isfinite()).all():
            row, column = (~is_finite).nonzero()[0].tolist()
            value, where = variables._table[row, column].item(), f"row {row}, column {column}"
            too_large = f", too large for {dtype_name(self.dtype)}," * bool(np.isfinite(value))
            raise BadInput(f"{place} has {value}{too_large} in {where}")
        for stored in kind.quaternions():
            norms = table[:, stored].norm(dim=1, keepdim=True)
            if not _all_within(norms, math.ulp(0), sys.float_info.max):
                row = int((~((norms > 0) & norms.isfinite())).nonzero()[0, 0])
                raise BadInput(f"{place} has a quaternion of no usable length in row {row}")
            table[:, stored] /= norms
        self.tables[f"values_{number}"], self.counts[f"variables_{number}"] = table, len(table)
        if flags is not None:
            self.tables[f"fixed_{number}"] = flags.to(table).expand(len(table), kind.freedoms)
        self.blocks[variables] = Block(number, kind, variables._is_free, flags is not None)
        return self.blocks[variables]

    def _checked_indices(self, argument: Picked, place: str) -> Tensor | None:
        if argument.indices is None:
            return None
        indices, count = argument.indices.to(self.device, torch.int64), len(argument.variables)
        if not _all_within(indices, 0, count - 1):
            at = int(((indices < 0) | (indices >= count)).nonzero()[0])
            found = f"the index {int(indices[at])} in row {at}"
            raise BadInput(f"{place} has {found}, but there are {count} variables")
        return indices.int()

    def _add(self, number: int, factor: Factor, sorts: bool) -> None:
        # A factor's own constants are put in its order, and it may be listed twice.
        arguments = [
            each._replace(variables=copy.copy(each.variables)) if each.is_private else each
            for each in factor._arguments
        ]
        count = factor._count
        if is_robust := factor._loss != "linear":
            arguments.append(Picked(Variables([factor._scale], fixed=True), None))
        places = [f"argument {at + 1} of {factor._name}" for at in range(len(arguments))]
        blocks = [*map(self._block, (each.variables for each in arguments), places)]
        indices = [*map(self._checked_indices, arguments, places)]

        # Sorted by the variable that most factors share, a warp adds to it once.
        shared = [
            (len(each.variables), at)
            for at, each in enumerate(arguments)
            if blocks[at].is_free and each.indices is not None and each.rows > 1
            if LEAST_RUN * len(each.variables) <= count
        ]
        order = None
        if sorts and shared and (keys := indices[min(shared)[1]]) is not None:
            is_short = min(shared)[0] <= 2**15  # a radix sort takes a pass for each byte
            order = (keys.short() if is_short else keys).argsort(stable=True)
        slots = [
            self._slot(f"index_{number}_{at}", argument, blocks[at], indices[at], order, count)
            for at, argument in enumerate(arguments)
        ]
        scale = slots.pop().values()[0] if is_robust else ONE
        results, returned = _traced(factor, slots)
        free = tuple(dict.fromkeys(slot for slot in slots if slot.block.is_free))
        self.terms.append(Term(number, factor._name, tuple(results), free, factor._loss, scale))
        self.counts[f"factors_{number}"] = count
        self.orders.append(order)
        self.slots.append(slots)
        self.returned.append(returned)

    def _slot(
        self,
        name: str,
        argument: Picked,
        block: Block,
        indices: Tensor | None,
        order: Tensor | None,
        count: int,
    ) -> Slot:
        if len(argument.variables) == 1:
            return Slot(block, FIRST, has_runs=True)
        if order is not None and argument.is_private:
            # Indexing and gather give a row of 16 bytes a whole block of threads.
            table = self.tables[values := f"values_{block.number}"]
            columns = torch.arange(width := table.shape[1], device=self.device)
            self.tables[values] = table.take(columns.add(order[:, None], alpha=width))
            return Slot(block)
        if indices is None and order is None:
            return Slot(block)
        if indices is None:
            indices = torch.arange(count, dtype=torch.int32, device=self.device)
        indices = indices.expand(count)
        self.indices[name] = indices = indices.contiguous() if order is None else indices[order]
        has_runs = block.is_free and LEAST_RUN * int(indices.diff().count_nonzero()) <= count
        return Slot(block, name, has_runs)
