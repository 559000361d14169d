"""Positions, offsets and bounds for the elements of a tile."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen.writer import (
    Count,
    Writer,
    all_of,
    blocks,
    digit_of,
    multiple,
    times,
    total,
)
from kernelwright.compiler.graph.ir import UNIFORM, Reduce, Span, Term
from kernelwright.compiler.schedule.tile import Digit, Dim, Tile


class Access(NamedTuple):
    """How to go through a value in memory."""

    dims: list[Dim]  # those with several lanes; threads run along the last
    width: int  # lanes in a row that are always adjacent in memory, aligned, and masked alike


class Locator(Protocol):
    """Says where the elements of a value lie."""

    def offset(self, terms: Iterable[Term]) -> str: ...

    def bounds(self, spans: Sequence[Span]) -> str: ...

    def dims_of(self, spans: Sequence[Span]) -> list[Dim]: ...

    def access(self, terms: Iterable[Term], spans: Sequence[Span], widest: int) -> Access: ...


def dim_name(dim: Dim, tile: Tile, axes: Sequence[str]) -> str:
    letters = "".join(axes[axis] for axis in dict.fromkeys(digit.axis for digit in dim.digits))
    last = dim.digits[-1]
    digits = tile.digits(last.axis)
    return letters + ("" if len(digits) == 1 else "_outer" if last == digits[0] else "_inner")


def varies(writer: Writer, tile: Tile, dim: Dim) -> bool:
    """Whether the dimension ends with the first axis, at a length known only at run time."""
    top = tile.digits(0)[:1]
    if not (writer.lengths and top and top[0] in dim.digits):
        return False
    if dim.digits[0] != top[0]:
        raise IllegalSchedule("the axis that varies is not the slowest of its dimension")
    return True


def tile_count(writer: Writer, tile: Tile, dims: Sequence[Dim]) -> Count:
    """How many tiles to number along ``dims``. Those past the run-time length come last, if any."""
    for index, dim in enumerate(dims):
        if varies(writer, tile, dim) and dim.tiles > 1:
            inner = math.prod(other.tiles for other in dims[index + 1 :])
            return multiple(blocks(writer.scaled(dim.size), dim.block), inner)
        if dim.tiles > 1:
            break
    return math.prod(dim.tiles for dim in dims)


def tile_numbers(
    writer: Writer, tile: Tile, axes: Sequence[str], number: str, dims: Sequence[Dim]
) -> dict[Dim, str]:
    """Split a number into a tile number per dimension. The last varies fastest."""
    spanning = [dim for dim in dims if dim.tiles > 1]
    numbers = dict.fromkeys(dims, "0")
    for index, dim in enumerate(spanning):
        below = math.prod(inner.tiles for inner in spanning[index + 1 :])
        name = dim_name(dim, tile, axes) + "_tile" * (dim.block > 1)
        numbers[dim] = writer.let(name, digit_of(number, below, dim.tiles if index else None))
    return numbers


class Indexer:
    """``lanes`` gives each dimension's place within the tile, and ``numbers`` which tile it is.

    With ``clamp``, lanes past the end repeat the last position, unless the caller ``masks`` them.
    """

    def __init__(
        self,
        writer: Writer,
        tile: Tile,
        axes: Sequence[str],
        numbers: dict[Dim, str],
        lanes: dict[Dim, str],
        prefix: str = "",
        clamp: bool = False,
        masks: bool = False,
    ) -> None:
        self.writer, self.tile, self.axes = writer, tile, axes
        self.numbers, self.lanes, self.prefix, self.clamp = numbers, lanes, prefix, clamp
        self.masks = masks

    def _end(self, dim: Dim) -> Count | None:
        """The dimension's size, if some lanes may lie past it."""
        if varies(self.writer, self.tile, dim):
            return self.writer.scaled(dim.size)
        return dim.size if dim.size % dim.block else None

    def _index(self, dim: Dim) -> str:
        return total([times(self.numbers[dim], dim.block), self.lanes.get(dim, 0)])

    def live_lanes(self) -> str:
        """Which are not past the end, or "" if none is."""
        ends = {dim: self._end(dim) for dim in self.lanes}
        return all_of(f"{self._index(dim)} < {end}" for dim, end in ends.items() if end)

    def flat(self, dim: Dim) -> str:
        index = self._index(dim)
        if self.clamp and not self.masks and (end := self._end(dim)):
            index = f"tl.minimum({index}, {total([end, -1])})"
        return self.writer.let(self.prefix + dim_name(dim, self.tile, self.axes), index)

    def _linear(self, weights: dict[Digit, int]) -> list[str]:
        """Summands of a weighted sum of digits. Digits that nest are never taken apart."""
        summands = []
        for dim in self.tile.dims:
            runs: list[list[Digit]] = []
            for previous, digit in zip((None, *dim.digits), dim.digits, strict=False):
                if weight := weights.get(digit):
                    if previous and weights.get(previous) == weight * digit.count:
                        runs[-1].append(digit)
                    else:
                        runs.append([digit])
            for run in runs:
                below = math.prod(d.count for d in dim.digits[dim.digits.index(run[-1]) + 1 :])
                count = None if run[0] == dim.digits[0] else math.prod(d.count for d in run)
                name = self.prefix + dim_name(Dim(tuple(run), 1), self.tile, self.axes)
                number = self.writer.let(name, digit_of(self.flat(dim), below, count))
                summands.append(times(number, weights[run[-1]]))
        return summands

    def _covered(self, axis: int) -> int:
        return self.tile.covered(axis) if self.tile.digits(axis) else 0

    def _is_cut(self, axis: int, grain: int) -> bool:
        digits = self.tile.digits(axis)
        return grain >= self._covered(axis) or any(digit.grain == grain for digit in digits)

    def _shift(self, axis: int) -> int:
        # Operands of the product are indexed by cell, which the shift does not move.
        return 0 if self.clamp else self.tile.shifts.get(axis, 0)

    def position(self, axis: int, grain: int) -> str:
        """The position along an axis, in steps of ``grain``."""
        digits = self.tile.digits(axis)
        name = self.prefix + self.axes[axis]
        if not self._is_cut(axis, grain) or (self._shift(axis) and grain > 1):
            finest = self.position(axis, digits[-1].grain)
            return self.writer.let(
                f"{name}_group", digit_of(finest, grain // digits[-1].grain, None)
            )
        weights = {digit: digit.grain // grain for digit in digits if digit.grain >= grain}
        return self.writer.let(name, total([*self._linear(weights), -self._shift(axis)]))

    def weights(self, terms: Iterable[Term]) -> tuple[dict[Digit, int], int, list[Term]]:
        """An offset as a weight per digit and a constant, and the terms that have no such form."""
        weights: dict[Digit, int] = {}
        constant, irregular = 0, []
        for term in terms:
            axis, top, shift = term.axis, term.grain * term.count, self._shift(term.axis)
            aligned = self._is_cut(axis, term.grain) and (not term.wraps or self._is_cut(axis, top))
            if not aligned or self._overhangs(term) or (shift and (term.wraps or term.grain > 1)):
                irregular.append(term)
                continue
            constant -= shift * term.stride
            for digit in self.tile.digits(axis):
                if digit.grain >= term.grain and not (term.wraps and digit.grain >= top):
                    weights[digit] = weights.get(digit, 0) + term.stride * digit.grain // term.grain
        return weights, constant, irregular

    def _overhangs(self, term: Term) -> bool:
        return self.clamp and not term.wraps and self._covered(term.axis) > term.grain * term.count

    def offset(self, terms: Iterable[Term]) -> str:
        weights, constant, irregular = self.weights(terms)
        summands = self._linear(weights)
        for term in irregular:
            position = self.position(term.axis, term.grain)
            if self._overhangs(term):
                position = f"tl.minimum({position}, {term.count - 1})"
            summands.append(
                times(digit_of(position, 1, term.count if term.wraps else None), term.stride)
            )
        return total([*summands, constant])

    def access(self, terms: Iterable[Term], spans: Sequence[Span], widest: int) -> Access:
        weights, constant, irregular = self.weights(terms)
        dims = [dim for dim in self.dims_of(spans) if dim.block > 1]
        strides = {dim: weights.get(dim.digits[-1], math.inf) for dim in dims}
        # In another layout than the tile's, each thread would touch a line of its own.
        if 1 in strides.values() and strides[dims[-1]] != 1:
            dims.sort(key=lambda dim: -strides[dim])
        run, width = 1, 1
        for dim in reversed(dims):
            before = run
            for digit in reversed(dim.digits):
                ragged = self._covered(digit.axis) > spans[digit.axis].extent
                ragged |= digit == dim.digits[0] and varies(self.writer, self.tile, dim)
                uneven = self._shift(digit.axis) or any(t.axis == digit.axis for t in irregular)
                if weights.get(digit) != run or ragged or uneven:
                    break
                run *= digit.count
                del weights[digit]
            width *= math.gcd(run // before, dim.block)
            if not run // before == dim.size == dim.block:
                break
        apart = *weights.values(), *(term.stride for term in irregular)
        return Access(dims, math.gcd(widest, width, constant, *apart))

    def _in_dims(self, dims: Iterable[Dim]) -> list[str]:
        return [f"{self.flat(dim)} < {end}" for dim in dims if (end := self._end(dim))]

    def _in_axis(self, axis: int, grain: int, extent: int) -> list[str]:
        shift = self._shift(axis)
        if not shift and self._covered(axis) <= extent:
            return []
        if shift or not self._is_cut(axis, grain):
            grain = self.tile.digits(axis)[-1].grain
        position = self.position(axis, grain)
        return [f"{position} < {extent // grain}", *[f"{position} >= 0"] * bool(shift)]

    def dims_of(self, spans: Sequence[Span]) -> list[Dim]:
        """The dimensions along which a value varies."""

        def moves(digit: Digit) -> bool:
            span = spans[digit.axis]
            cut = self._is_cut(digit.axis, span.grain) and not self._shift(digit.axis)
            return span != UNIFORM and (digit.grain >= span.grain or not cut)

        return [dim for dim in self.tile.dims if any(map(moves, dim.digits))]

    def bounds(self, spans: Sequence[Span]) -> str:
        """Which lanes hold an element of a value, or "" if all do."""
        conditions = self._in_dims(self.dims_of(spans))
        for axis, span in enumerate(spans):
            if span != UNIFORM:
                conditions += self._in_axis(axis, span.grain, span.extent)
        return self.writer.let("inside", all_of(conditions)) if conditions else ""

    def slot(self, parts: Sequence[Dim]) -> str:
        """The tile's number among those that differ along these dimensions."""
        tiles = [dim.tiles for dim in parts]
        return total(
            times(self.numbers[dim], math.prod(tiles[at + 1 :])) for at, dim in enumerate(parts)
        )

    def is_first_tile(self, dims: Sequence[Dim]) -> str:
        """Of those that differ only along other dimensions, and so would all write the same."""
        others = [dim for dim in self.tile.dims if dim not in dims and dim.tiles > 1]
        return all_of(f"{self.numbers[dim]} == 0" for dim in others)

    def is_ragged(self, reduction: Reduce) -> bool:
        """Whether cells or windows hang over the end of an axis that is reduced whole."""
        return any(
            self._shift(axis) or self._covered(axis) > limit
            for axis, limit in reduction.limits.items()
            if reduction.spans[axis] == UNIFORM
        )

    def members(self, reduction: Reduce) -> str:
        """Which lanes take part in a reduction, or "" if all do."""
        conditions = self._in_dims(dim for dim in self.tile.dims if dim.reduced_by(reduction))
        for axis, limit in reduction.limits.items():
            if reduction.spans[axis] == UNIFORM:
                conditions += self._in_axis(axis, reduction.args[0].spans[axis].grain, limit)
        return self.writer.let("member", all_of(conditions)) if conditions else ""


class WindowTap:
    """Locates one tap of a sliding window. ``moved`` maps an axis to its position and grain."""

    def __init__(
        self,
        outer: Indexer,
        spans: Sequence[Span],
        moved: dict[int, tuple[str, int]],
        inside: dict[int, str],
    ) -> None:
        self.outer, self.spans, self.moved, self.inside = outer, spans, moved, inside

    def offset(self, terms: Iterable[Term]) -> str:
        terms = list(terms)
        summands = [self.outer.offset(term for term in terms if term.axis not in self.moved)]
        for term in terms:
            if term.axis in self.moved:
                position, grain = self.moved[term.axis]
                index = digit_of(position, term.grain // grain, term.count if term.wraps else None)
                summands.append(times(index, term.stride))
        return total(summands)

    def bounds(self, spans: Sequence[Span]) -> str:
        still = [UNIFORM if axis in self.moved else span for axis, span in enumerate(spans)]
        moves = [axis for axis in self.moved if spans[axis] != UNIFORM]
        return all_of([self.outer.bounds(still), *(self.inside[axis] for axis in moves)])

    def _in_tile(self, spans: Sequence[Span]) -> list[Span]:
        return [
            self.spans[axis] if axis in self.moved and span != UNIFORM else span
            for axis, span in enumerate(spans)
        ]

    def dims_of(self, spans: Sequence[Span]) -> list[Dim]:
        return self.outer.dims_of(self._in_tile(spans))

    def access(self, terms: Iterable[Term], spans: Sequence[Span], widest: int) -> Access:
        """Only axes along which the window stays can make a vector."""
        terms = list(terms)
        widest = math.gcd(widest, *(term.stride for term in terms if term.axis in self.moved))
        still = [term for term in terms if term.axis not in self.moved]
        return self.outer.access(still, self._in_tile(spans), widest)
