"""Writes the part of a kernel that follows the anchor: loads, arithmetic, reductions and stores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelwright.compiler.codegen.indexing import Indexer, Locator, WindowTap
from kernelwright.compiler.codegen.writer import Buffer, all_of, digit_of, masked, times, total
from kernelwright.compiler.graph.ir import (
    UNIFORM,
    Map,
    Operand,
    Reduce,
    Span,
    Term,
    Value,
    Window,
    ancestry,
)
from kernelwright.compiler.graph.printer import as_tuple
from kernelwright.compiler.schedule.passes import Pass
from kernelwright.compiler.schedule.tile import Dim, Tile

NEUTRAL = {"sum": "0.0", "max": 'float("-inf")', "min": 'float("inf")'}
MOST_UNROLLED_TAPS = 9  # of a window, whose loads are then in flight together


@dataclass(frozen=True)
class Place:
    """Where a value lies in memory."""

    buffer: Buffer
    terms: tuple[Term, ...]
    parts: int = 1  # the value is the sum of this many, which divide the buffer evenly

    @property
    def part_stride(self) -> int:
        return self.buffer.spec.numel // self.parts


@dataclass(frozen=True)
class Memory:
    inputs: dict[str, Buffer]
    places: dict[Value, list[Place]]  # a value that is returned twice has two
    partials: dict[Reduce, Place]  # per result, one element from each tile that contributes
    counts: dict[Reduce, Buffer]  # per contributing tile, the elements behind a sum

    def first_slots(self, reduction: Reduce, tile: Tile) -> Place:
        """Where the first tile's partial results lie. Those of the others follow each."""
        place, slots = self.partials[reduction], tile.parts(reduction)
        terms = tuple(replace(term, stride=term.stride * slots) for term in place.terms)
        return Place(place.buffer, terms)


def reduce_call(kind: str, operand: str, axis: int, keep_dims: bool = True) -> str:
    kept = ", keep_dims=True" if keep_dims else ""
    if kind == "sum":
        return f"tl.sum({operand}, {axis}{kept})"
    return f"tl.reduce({operand}, {axis}, {kind}_nan{kept})"


def combined(kind: str, first: str, second: str) -> str:
    return f"{first} + {second}" if kind == "sum" else f"{kind}_nan({first}, {second})"


class Tail:
    """``order`` lists the tile's vector dimensions, those that are cheapest to reduce first."""

    def __init__(self, step: Pass, memory: Memory, indexer: Indexer, order: Sequence[Dim]) -> None:
        self.step, self.memory, self.indexer, self.order = step, memory, indexer, order
        self.writer = indexer.writer
        self.vector_dims = [dim for dim in step.tile.dims if dim.block > 1]
        self.partial = {reduction for group in step.partials for reduction in group}

    def write(self, known: dict[Value, str]) -> None:
        """``known`` holds the anchor, in a pass that computes it."""
        for reduction in (r for group in self.step.partials for r in group):
            self._store_partial(reduction, self._evaluate(reduction, known, self.indexer))
        for value in self.step.stores:
            result = self._evaluate(value, known, self.indexer)
            for place in self.memory.places[value]:
                self._store(place, value.spans, result)

    def _evaluate(self, root: Value, known: dict[Value, str], where: Locator) -> str:
        stored = self.step.stored_before

        def is_leaf(value: Value) -> bool:
            return value in known or value in stored or isinstance(value, Window)

        for value in ancestry([root], is_leaf):
            if value in known:
                continue
            if value in stored:
                known[value] = self._load(value, self.memory.places[value][0], where)
            elif isinstance(value, Operand):
                place = Place(self.memory.inputs[value.tensor], value.terms)
                known[value] = self._load(value, place, where)
            elif isinstance(value, Map):
                expression = value.expression.format(*(known[arg] for arg in value.args))
                known[value] = self.writer.let(value.name, expression)
            elif isinstance(value, Reduce):
                known[value] = self._reduce(value, *(known[arg] for arg in value.args))
            else:
                assert isinstance(value, Window)
                known[value] = self._slide(value)
        return known[root]

    def _load(self, value: Value, place: Place, where: Locator) -> str:
        pointer = self.writer.pointer(place.buffer)
        starts = (total([pointer, part * place.part_stride]) for part in range(place.parts))
        parts = [self._load_from(start, value, place, where) for start in starts]
        return self.writer.let(value.name, " + ".join(parts))

    def _load_from(self, pointer: str, value: Value, place: Place, where: Locator) -> str:
        dims = [dim for dim in where.dims_of(value.spans) if dim.block > 1]
        mask, offset = where.bounds(value.spans), where.offset(place.terms)
        if dims and any(term.wraps for term in place.terms):  # it may not vary along all of them
            offset = total([offset, f"tl.zeros({self._shape(dims)}, tl.int32)"])
        offset = self.writer.let(f"{place.buffer.name}_at", offset)
        if dims and len(self.vector_dims) > 1:
            order, width = where.access(place.terms, value.spans, place.buffer.widest_vector)
            offset, mask = (self._turned(each, order) for each in (offset, mask))
            load = f"load_flat({pointer}, {offset}, {width}{masked(mask)})"
            if len(dims) > 1:
                load = f"tl.reshape({load}, {as_tuple(dim.block for dim in order)})"
            if order != dims:
                load = f"tl.permute({load}, {as_tuple(map(order.index, dims))})"
            if dims != self.vector_dims:
                # Indexing, unlike a reshape, keeps this load's layout from spreading to the tile.
                load += f"[{', '.join(':' if d in dims else 'None' for d in self.vector_dims)}]"
        else:
            load = f"tl.load({total([pointer, offset])}{masked(mask, '0')})"
        widen = ".to(tl.float32)" if place.buffer.spec.dtype in ("float16", "bfloat16") else ""
        return self.writer.let(value.name, load + widen)

    def _shape(self, dims: Sequence[Dim]) -> str:
        return as_tuple(dim.block if dim in dims else 1 for dim in self.vector_dims)

    def _turned(self, tensor: str, order: Sequence[Dim]) -> str:
        """With these dimensions of the tile in this order. It must not vary along others."""
        axes = [self.vector_dims.index(dim) for dim in order]
        if not tensor or axes == sorted(axes):
            return tensor
        others = [axis for axis in range(len(self.vector_dims)) if axis not in axes]
        whole = f"tl.broadcast_to({tensor}, {self._shape(order)})"
        return self.writer.let("turned", f"tl.permute({whole}, {as_tuple([*others, *axes])})")

    def _store(
        self, place: Place, spans: Sequence[Span], result: str, parts: Sequence[Dim] = ()
    ) -> None:
        """``parts`` are the dimensions whose tiles each have a slot of their own."""
        dims = self.indexer.dims_of(spans)
        mask = all_of([self.indexer.bounds(spans), self.indexer.is_first_tile([*dims, *parts])])
        offset = total([self.indexer.offset(place.terms), self.indexer.slot(parts)])
        if self.vector_dims and not any(dim.block > 1 for dim in dims):
            offset = total([offset, f"tl.zeros({self._shape([])}, tl.int32)"])
        offset = self.writer.let(f"{place.buffer.name}_at", offset)
        pointer = self.writer.pointer(place.buffer)
        if len(self.vector_dims) > 1:
            order, width = self.indexer.access(place.terms, spans, place.buffer.widest_vector)
            offset, result, mask = (self._turned(each, order) for each in (offset, result, mask))
            self.writer.line(f"store_flat({pointer}, {offset}, {result}, {width}{masked(mask)})")
        else:
            self.writer.line(f"tl.store({total([pointer, offset])}, {result}{masked(mask)})")

    def _store_partial(self, reduction: Reduce, result: str) -> None:
        parts = [dim for dim in self.step.tile.dims if dim.reduced_by(reduction)]
        place = self.memory.first_slots(reduction, self.step.tile)
        self._store(place, reduction.spans, result, parts)
        if reduction in self.memory.counts:
            nowhere = [UNIFORM] * len(reduction.spans)
            place = Place(self.memory.counts[reduction], ())
            self._store(place, nowhere, self._count(reduction), parts)

    def _fold(self, name: str, kind: str, operand: str, reduction: Reduce) -> str:
        for dim in self.order:
            if dim.reduced_by(reduction):
                call = reduce_call(kind, operand, self.vector_dims.index(dim))
                operand = self.writer.let(name, call)
        return self.writer.let(name, operand)

    def _count(self, reduction: Reduce) -> str:
        """How many of the tile's elements stand behind each of its results, as a scalar."""
        dims = [dim for dim in self.step.tile.dims if dim.reduced_by(reduction)]
        lanes = math.prod(dim.block for dim in dims)
        if self.indexer.is_ragged(reduction):
            ones = f"tl.full({self._shape(dims)}, 1.0, tl.float32)"
            members = f"tl.where({self.indexer.members(reduction)}, {ones}, 0.0)"
            return self.writer.let("count", f"tl.sum({members})" if self.vector_dims else members)
        factors = []
        for dim in (dim for dim in dims if dim.size % dim.block):
            left = total([dim.size, times(self.indexer.numbers[dim], -dim.block)])
            factors.append(left if dim.tiles == 1 else f"tl.minimum({left}, {dim.block})")
            lanes //= dim.block
        return self.writer.let("count", " * ".join([*factors, f"{lanes}.0"]))

    def _reduce(self, reduction: Reduce, source: str, centre: str = "") -> str:
        kind: str = reduction.kind
        if kind == "squares":
            # Deviations from the tile's own mean: a plain sum of squares would cancel.
            mean = f"{centre} * {1 / reduction.length!r}"
            if reduction in self.partial:
                mean = f"{centre} / tl.maximum({self._count(reduction)}, 1.0)"
            deviation = self.writer.let("deviation", f"{source} - {self.writer.let('mean', mean)}")
            kind, source = "sum", f"{deviation} * {deviation}"
        elif kind == "exps":
            kind, source = "sum", f"exp({source} - finite_or_zero({centre}))"
        if mask := self.indexer.members(reduction):
            source = f"tl.where({mask}, {source}, {NEUTRAL[kind]})"
        return self._fold(reduction.name, kind, source, reduction)

    def _slide(self, window: Window) -> str:
        writer, source = self.writer, window.args[0]
        kind = "max" if window.kind == "max" else "sum"
        shape = self._shape(self.indexer.dims_of(window.spans))
        result = writer.variable(window.name, f"tl.full({shape}, {NEUTRAL[kind]}, tl.float32)")
        averages = window.kind.startswith("mean")
        count = writer.variable("count", f"tl.zeros({shape}, tl.float32)") if averages else ""
        taps = math.prod(slide.size for slide in window.slides.values())
        valid = self.indexer.bounds(window.spans)
        centres = {
            axis: self.indexer.position(axis, 1) if window.spans[axis].count > 1 else "0"
            for axis in window.slides
        }
        tap = writer.names.fresh("tap")
        loop = "tl.static_range" if taps <= MOST_UNROLLED_TAPS else "range"
        with writer.block(f"for {tap} in {loop}({taps}):"):
            moved, inside, padded, below = {}, {}, [], taps
            for axis, slide in window.slides.items():
                below //= slide.size
                step = times(digit_of(tap, below, slide.size), slide.dilation)
                start: list[str | int] = [times(centres[axis], slide.stride), -slide.padding]
                if step == "0" and centres[axis] == "0":
                    step = f"{tap} * 0"  # keeps the position a Triton value
                position = writer.let(f"{self.indexer.axes[axis]}_tap", total([*start, step]))
                grain, size = source.spans[axis]
                moved[axis] = (position, grain)
                inside[axis] = all_of([f"{position} >= 0", f"{position} < {size}"])
                padded.append(f"{position} < {size + slide.padding}")
            mask = writer.let("present", all_of([*inside.values(), valid]))
            element = self._evaluate(
                source, {}, WindowTap(self.indexer, window.spans, moved, inside)
            )
            element = f"tl.where({mask}, {element}, {NEUTRAL[kind]})"
            writer.line(f"{result} = {combined(kind, result, element)}")
            if averages:
                counted = all_of(padded) if window.kind == "mean_with_padding" else mask
                writer.line(f"{count} += tl.where({counted}, 1.0, 0.0)")
        return writer.let("mean", f"{result} / {count}") if averages else result
