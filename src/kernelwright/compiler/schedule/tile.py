"""Lays a pass's positions out as the dimensions of a Triton tensor, and a grid of such tiles.

Each axis is written in digits, cut wherever a reduction or a cell begins or ends. Digits that
every reduction treats alike are flattened into one dimension. A reduction is *local* when the tile
holds all of its digits whole; otherwise each tile contributes a partial result.
"""

import enum
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.graph.ir import (
    UNIFORM,
    Anchor,
    Convolution,
    Matmul,
    Operand,
    Reduce,
    Span,
    Value,
)
from kernelwright.compiler.schedule.cells import Cells
from kernelwright.compiler.schedule.schedule import Schedule

SMALLEST_PRODUCT_SIDE = 16
LARGEST_SWEEP = 16384  # elements that a program can hold in registers
COALESCED_RUN = 16  # neighbouring elements that a program should read, at least
# A small sweep makes do with shorter runs, for the sake of more programs.
ELEMENTS_PER_RUN, SHORTEST_RUN = 128, 4
TURNED_SIDE = 64  # the longest side of a sweep that transposes


class Side(enum.Enum):
    ROW = "row"  # selects activations
    COLUMN = "column"  # selects weights
    BOTH = "both"  # a phase, a group or a batch of weights: one per program


@dataclass(frozen=True)
class Digit:
    axis: int
    grain: int
    count: int


@dataclass(frozen=True)
class Dim:
    digits: tuple[Digit, ...]  # major first; none in a dimension that only pads a product
    block: int
    side: Side = Side.ROW
    whole: bool = False

    @property
    def size(self) -> int:
        return math.prod(digit.count for digit in self.digits)

    @property
    def tiles(self) -> int:
        return -(-self.size // self.block)

    def reduced_by(self, reduction: Reduce) -> bool:
        return any(reduction.covers(digit.axis, digit.grain) for digit in self.digits)


@dataclass(frozen=True)
class Tile:
    dims: tuple[Dim, ...]  # threads run along the last, which is the fastest in memory
    shifts: dict[int, int]  # per axis, by how much the digits run ahead of the position

    def digits(self, axis: int) -> list[Digit]:
        """Coarsest first."""
        digits = (digit for dim in self.dims for digit in dim.digits if digit.axis == axis)
        return sorted(digits, key=lambda digit: -digit.grain)

    def covered(self, axis: int) -> int:
        """The positions along an axis that its digits count."""
        return max((digit.grain * digit.count for digit in self.digits(axis)), default=1)

    def block(self, side: Side) -> int:
        return math.prod(dim.block for dim in self.dims if dim.side == side)

    @property
    def programs(self) -> int:
        return math.prod(dim.tiles for dim in self.dims)

    def parts(self, reduction: Reduce) -> int:
        return math.prod(dim.tiles for dim in self.dims if dim.reduced_by(reduction))


def power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def step_size(schedule: Schedule, depth: int) -> int:
    """How much of the depth one product takes."""
    return max(min(schedule.tile[2], power_of_two(depth)), SMALLEST_PRODUCT_SIDE)


def digits_of(
    domain: Sequence[Span],
    order: Sequence[int],
    reductions: Sequence[Reduce],
    cells: dict[int, Cells],
    group_size: int = 0,
) -> list[Digit]:
    digits = []
    for axis in order:
        if domain[axis] == UNIFORM and axis not in cells:
            continue
        extent = max(domain[axis].extent, 1) + (cells[axis].shift if axis in cells else 0)
        cuts = {max(domain[axis].grain, 1), cells[axis].size if axis in cells else 0}
        cuts.add(group_size if axis == 1 else 0)
        for reduction in reductions:
            if axis in reduction.limits:
                cuts |= {reduction.args[0].spans[axis].grain, reduction.spans[axis].grain}
        grains = sorted(grain for grain in cuts if 0 < grain < extent)
        if any(coarse % fine for fine, coarse in itertools.pairwise(grains)):
            raise IllegalSchedule("windows and cells do not nest")
        for grain, above in reversed(list(itertools.pairwise([*grains, extent]))):
            digits.append(Digit(axis, grain, -(-above // grain)))
    return digits


def _group(
    digits: list[Digit],
    side: Callable[[Digit], Side],
    whole: Callable[[Digit], bool],
    kind: Callable[[Digit], Hashable],
) -> list[Dim]:
    """Flatten digits of one kind. Those that span programs must also follow one another."""
    groups: dict[Hashable, list[Digit]] = {}
    runs: dict[Side, tuple[Hashable, Digit]] = {}
    for digit in digits:
        key: Hashable = (side(digit), kind(digit))
        if whole(digit):
            # The fastest digit stands alone, so that neighbouring threads touch neighbours.
            key = (key, digit == digits[-1] and power_of_two(digit.count) == digit.count)
        else:
            if side(digit) not in runs or runs[side(digit)][0] != key:
                runs[side(digit)] = (key, digit)
            key = runs[side(digit)]
        groups.setdefault(key, []).append(digit)
    dims = [Dim(tuple(group), 1, side(group[0]), whole(group[0])) for group in groups.values()]
    dims = [replace(dim, block=power_of_two(dim.size)) if dim.whole else dim for dim in dims]
    return sorted(dims, key=lambda dim: digits.index(dim.digits[-1]))


def _fill(dims: list[Dim], side: Side, budget: int, widest: int = LARGEST_SWEEP) -> list[Dim]:
    """Spend what the whole dimensions leave of the budget on the others, fastest first."""
    budget //= math.prod(dim.block for dim in dims if dim.side == side)
    if not budget:
        raise IllegalSchedule("the tile is too small for what it must hold whole")
    free = [i for i, dim in enumerate(dims) if dim.side == side and not dim.whole]
    dims = list(dims)
    for index in reversed(free):
        size = dims[index].size
        block = min(power_of_two(size), budget, widest)
        outer = math.prod(dims[i].size for i in free if i < index)
        # A smaller block wastes less, if slower dimensions can take up the rest of the budget.
        while block > 32 and -size % block > size / 8 and outer * block >= 2 * budget:
            block //= 2
        dims[index] = replace(dims[index], block=block)
        budget //= block
    return dims


def product_tile(
    anchor: Anchor,
    cells: dict[int, Cells],
    domain: Sequence[Span],
    local: Sequence[Reduce],
    partial: Sequence[Reduce],
    schedule: Schedule,
) -> Tile:
    """The tile of a pass that computes the anchor."""
    group_size = 0  # in output channels, if a tile must stay within a group
    if isinstance(anchor, Convolution) and anchor.groups > 1 and not schedule.direct:
        group_size = anchor.output.shape[1] // anchor.groups

    def in_cell(digit: Digit) -> bool:
        return digit.axis in cells and digit.grain < cells[digit.axis].size

    def side(digit: Digit) -> Side:
        if isinstance(anchor, Matmul):
            if not anchor.column_strides[digit.axis]:
                return Side.ROW
            return Side.BOTH if anchor.row_strides[digit.axis] else Side.COLUMN
        if digit.axis == 1 and digit.grain >= group_size > 0:
            return Side.BOTH
        if in_cell(digit) and not schedule.direct:
            return Side.COLUMN if cells[digit.axis].merged else Side.BOTH
        return Side.ROW if digit.axis != 1 else Side.COLUMN

    def whole(digit: Digit) -> bool:
        merged = in_cell(digit) and cells[digit.axis].merged
        return merged or any(reduction.covers(digit.axis, digit.grain) for reduction in local)

    def kind(digit: Digit) -> Hashable:
        edge = digit.axis if schedule.tma and cells else None  # rows of an image leave gaps
        return (
            edge,
            in_cell(digit),
            *(r.covers(digit.axis, digit.grain) for r in (*local, *partial)),
        )

    digits = digits_of(domain, anchor.memory_order, [*local, *partial], cells, group_size)
    dims = _group(digits, side, whole, kind)
    if any(dim.whole and dim.side == Side.BOTH for dim in dims):
        raise IllegalSchedule("a tile cannot span phases, groups or batches of weights")
    smallest = 2 if schedule.direct else SMALLEST_PRODUCT_SIDE
    for which, budget in ((Side.ROW, schedule.tile[0]), (Side.COLUMN, schedule.tile[1])):
        dims = _fill(dims, which, budget)
        block = math.prod(dim.block for dim in dims if dim.side == which)
        if block < smallest and not (schedule.direct and which == Side.COLUMN):
            dims.insert(0, Dim((), smallest // block, which))
    return Tile(tuple(dims), {axis: cell.shift for axis, cell in cells.items() if cell.shift})


def sweep_tile(
    order: Sequence[int],
    domain: Sequence[Span],
    local: Sequence[Reduce],
    partial: Sequence[Reduce],
    loads: Sequence[Value],
    budget: int,
    transposes: bool,
) -> Tile:
    """The tile of a pass that only moves memory. One that ``transposes`` is nearly square."""
    digits = digits_of(domain, order, [*local, *partial], {})

    def whole(digit: Digit) -> bool:
        return any(reduction.covers(digit.axis, digit.grain) for reduction in local)

    def varies(value: Value, digit: Digit) -> bool:
        if isinstance(value, Operand):
            return any(t.axis == digit.axis and t.grain <= digit.grain for t in value.terms)
        return 0 < value.spans[digit.axis].grain <= digit.grain

    def kind(digit: Digit) -> Hashable:
        # Statistics and weights are read once per row, if the digits that they ignore stand apart.
        reads = () if whole(digit) else tuple(varies(value, digit) for value in loads)
        apart = transposes and digit.axis == digits[-1].axis
        return reads, apart, *(r.covers(digit.axis, digit.grain) for r in (*local, *partial))

    dims = _group(digits, lambda _: Side.ROW, whole, kind)
    needed = math.prod(dim.block for dim in dims)
    if dims and not dims[-1].whole:
        run = min(max(budget // ELEMENTS_PER_RUN, SHORTEST_RUN), COALESCED_RUN)
        needed *= min(run, power_of_two(dims[-1].size))
    if needed > LARGEST_SWEEP:
        raise IllegalSchedule("the reduction does not fit in a program's registers")
    dims = _fill(dims, Side.ROW, max(budget, needed), TURNED_SIDE if transposes else LARGEST_SWEEP)
    # The slowest dimensions end up within a thread, where reducing them is free.
    return Tile((*sorted(dims[:-1], key=lambda dim: not dim.whole), *dims[-1:]), {})
