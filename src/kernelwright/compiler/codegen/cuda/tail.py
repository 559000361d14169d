"""Writes a tail for the accumulators where tensor cores leave them.

Each bit of an element's place in the tile is a bit of its register's number, or of its thread's.
So a value is an unrolled loop over registers, and a reduction folds bits away: those of registers
in that loop, those of lanes by shuffles, and those of warps through shared memory.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen.cuda.translation import expression_in_cpp
from kernelwright.compiler.codegen.cuda.writer import CudaWriter
from kernelwright.compiler.codegen.indexing import Indexer
from kernelwright.compiler.codegen.tail import NEUTRAL, Memory, Place, combined
from kernelwright.compiler.codegen.writer import all_of, digit_of, times, total
from kernelwright.compiler.graph.ir import UNIFORM, Map, Operand, Reduce, Span, Value, ancestry
from kernelwright.compiler.schedule.halo import SCRATCH_UNITS, UNIT_BYTES, Bit
from kernelwright.compiler.schedule.passes import Pass
from kernelwright.compiler.schedule.tile import Dim

# The kernel defines these before the tail.
THREAD, GROUP, SCRATCH = "thread", "group", "scratch"
REGISTER = "r"
WARP = 32


def number_of(bits: Sequence[Bit]) -> str:
    """The number that has these bits, the lowest first."""
    runs: list[tuple[Bit, int, int]] = []  # the first bit, its weight in the number, and a count
    for place, bit in enumerate(bits):
        if runs and bit == runs[-1][0]._replace(weight=runs[-1][0].weight * runs[-1][2]):
            runs[-1] = (*runs[-1][:2], 2 * runs[-1][2])
        else:
            runs.append((bit, 1 << place, 2))
    return total(
        times(digit_of(THREAD if bit.of_thread else REGISTER, bit.weight, count), weight)
        for bit, weight, count in runs
    )


def _mask(bits: Iterable[Bit], of_thread: bool) -> int:
    return sum(bit.weight for bit in set(bits) if bit.of_thread == of_thread)


class CudaTail:
    """``bits`` says where each dimension of the tile lies, and ``numbers`` which tile it is."""

    def __init__(
        self,
        writer: CudaWriter,
        step: Pass,
        memory: Memory,
        axes: Sequence[str],
        numbers: dict[Dim, str],
        bits: dict[Dim, list[Bit]],
    ) -> None:
        self.writer, self.step, self.memory, self.bits = writer, step, memory, bits
        lanes = {dim: number_of(own) for dim, own in bits.items() if own}
        self.indexer = Indexer(writer, step.tile, axes, numbers, lanes)
        self.partial = [reduction for group in step.partials for reduction in group]
        self._held: dict[Value, str] = {}  # the element of an array that belongs to a register
        self._counts: dict[Value, str] = {}  # by the sum that they go with

    def write(self, anchor: Value, accumulator: str) -> None:
        self._held[anchor] = accumulator
        # Stores come first, so that they drain while the reductions run.
        for value in self.step.stores:
            self._reduce_behind(value)
            for place in self.memory.places[value]:
                self._store(place, value.spans, value)
        for reduction in self.partial:
            self._reduce_behind(reduction)
        for reduction in self.partial:
            self._store_partial(reduction)

    def _bits_of(self, dims: Iterable[Dim]) -> list[Bit]:
        return [bit for dim in dims for bit in self.bits[dim]]

    @contextmanager
    def _each_register(
        self, bits: Iterable[Bit], name: str = REGISTER, start: str = ""
    ) -> Iterator[None]:
        """Of those whose numbers differ from ``start`` in these bits alone."""
        mask, counter = _mask(bits, False), "each" if start else name
        step = mask & -mask or 1
        with self.writer.loop(counter, mask + 1, True, step):
            if gaps := (1 << mask.bit_length()) - step - mask:
                self.writer.line(f"if ({counter} & {gaps}) continue;")
            if start:
                self.writer.line(f"index {name} = {start} + {counter};")
            yield

    def _is_leaf(self, value: Value) -> bool:
        return value in self._held or value in self.step.stored_before

    def _element(self, root: Value) -> str:
        known: dict[Value, str] = {}
        for value in ancestry([root], self._is_leaf):
            if value in self._held:
                expression = self._held[value]
            elif value in self.step.stored_before:
                expression = self._load(value, self.memory.places[value][0])
            elif isinstance(value, Operand):
                expression = self._load(value, Place(self.memory.inputs[value.tensor], value.terms))
            elif isinstance(value, Map):
                expression = value.expression.format(*(known[arg] for arg in value.args))
            else:
                raise IllegalSchedule("a sliding window needs a pass of its own")
            known[value] = self.writer.let(value.name, expression)
        return known[root]

    def _load(self, value: Value, place: Place) -> str:
        """Lanes past the end read the first element. Without a branch, equal loads are made once."""
        offset, inside = self.indexer.offset(place.terms), self.indexer.bounds(value.spans)
        offset = self.writer.let(f"{place.buffer.name}_at", offset)
        return f"{self.writer.pointer(place.buffer)}[{offset}{inside and f' * {inside}'}]"

    def _reduce_behind(self, root: Value) -> None:
        for value in ancestry([root], self._is_leaf):
            if isinstance(value, Reduce) and not self._is_leaf(value):
                if value.kind == "squares" and value in self.partial:
                    self._counts[value.args[1]] = self._fold(value, counts=True)
                self._held[value] = self._fold(value)

    def _term(self, reduction: Reduce) -> str:
        source, *centres = map(self._element, reduction.args)
        if reduction.kind == "exps":
            return f"exp({source} - finite_or_zero({centres[0]}))"
        if reduction.kind != "squares":
            return source
        # Deviations from the tile's own mean: a plain sum of squares would cancel.
        share = repr(1 / reduction.length)
        if reduction in self.partial:
            share = f"(1.0 / max_nan({self._counts[reduction.args[1]]}, 1.0))"
        deviation = self.writer.let("deviation", f"{source} - {centres[0]} * {share}")
        return f"{deviation} * {deviation}"

    def _fold(self, reduction: Reduce, counts: bool = False) -> str:
        """Every thread ends with the results, or the ``counts`` of terms, that it took part in."""
        writer, dims = self.writer, self.step.tile.dims
        kind = reduction.kind if reduction.kind in NEUTRAL else "sum"
        folded = self._bits_of(dim for dim in dims if dim.reduced_by(reduction))
        kept = [] if counts else self._bits_of(self.indexer.dims_of(reduction.spans))
        name = writer.names.fresh("count" if counts else reduction.name)
        mask = _mask(kept, False)
        result = f"{name}[{REGISTER} & {mask}]" if mask else f"{name}[0]"
        writer.section(f"{name}, over {1 << len(folded)} elements of the tile.")
        writer.line(f"float {name}[{mask + 1}];")
        with self._each_register([*kept, *folded]):
            term = "1.0" if counts else self._term(reduction)
            if member := self.indexer.members(reduction):
                term = f"tl.where({member}, {term}, {NEUTRAL[kind]})"
            term = writer.let("term", term)
            writer.line(f"if (!({REGISTER} & {_mask(folded, False)})) {result} = {term};")
            writer.line(f"else {result} = {combined(kind, result, term)};")
        threads = [bit for bit in folded if bit.of_thread]
        if lanes := [bit for bit in threads if bit.weight < WARP]:
            with self._each_register(kept):
                for bit in lanes:
                    other = f"shuffle_xor({result}, {bit.weight})"
                    writer.assign(result, combined(kind, result, other))
        if warps := [bit for bit in threads if bit not in lanes]:
            self._fold_warps(kind, result, kept, warps)
        return result

    def _fold_warps(self, kind: str, result: str, kept: list[Bit], warps: list[Bit]) -> None:
        """In as many batches as the scratch needs."""
        writer, count = self.writer, 1 << len(warps)
        # Lanes come first, so that they meet in no bank.
        ordered = sorted(kept, key=lambda bit: (not bit.of_thread, bit.weight))
        fitting = (SCRATCH_UNITS * UNIT_BYTES // (4 * count)).bit_length() - 1
        within, batches = ordered[:fitting], ordered[fitting:]
        first = total([SCRATCH, times(number_of(within), 4 * count)])
        with self._each_register(batches, "batch"):
            with self._each_register(within, start="batch"):
                address = total([first, times(number_of(warps), 4)])
                writer.call(f"store_shared({address}, {result})", self._is_first([*kept, *warps]))
            writer.call(f"sync_group({GROUP})")
            with self._each_register(within, start="batch"):
                at = writer.let("at", first)
                writer.assign(result, f"load_shared({at})")
                for warp in range(1, count):
                    writer.assign(result, combined(kind, result, f"load_shared({at} + {4 * warp})"))
            writer.call(f"sync_group({GROUP})")

    def _is_first(self, bits: Iterable[Bit]) -> str:
        """Of the threads that agree on these bits, and so hold the same."""
        others = 4 * WARP - 1 - _mask(bits, True)
        return f"({THREAD} & {others}) == 0" if others else ""

    def _store(
        self, place: Place, spans: Sequence[Span], value: Value | str, parts: Sequence[Dim] = ()
    ) -> None:
        """``parts`` are the dimensions whose tiles each have a slot of their own."""
        writer, indexer, dims = self.writer, self.indexer, self.indexer.dims_of(spans)
        bits = self._bits_of(dims)
        order, width = indexer.access(place.terms, spans, 2)
        pair = self.bits[order[-1]][0] if width > 1 and not parts else None
        writer.section(f"Stores {place.buffer.name}.")
        with ExitStack() as loops:
            if pair and (pair.of_thread or place.buffer.spec.dtype != "float32"):
                pair = None
            if pair:
                loops.enter_context(self._each_register(set(bits) - {pair}, "first"))
                writer.line("float held;")
                loops.enter_context(self._each_register([pair], start="first"))
            else:
                loops.enter_context(self._each_register(bits))
            result = self._element(value) if isinstance(value, Value) else value
            offset = total([indexer.offset(place.terms), indexer.slot(parts)])
            offset = writer.let(f"{place.buffer.name}_at", offset)
            unique = [indexer.is_first_tile([*dims, *parts]), self._is_first(bits)]
            inside, pointer = all_of([indexer.bounds(spans), *unique]), writer.pointer(place.buffer)
            if pair:
                writer.call(f"store_pair(each, held, {pointer} + {offset}, {result}, {inside or 1})")
            else:
                assignment = f"{pointer}[{offset}] = {expression_in_cpp(result)};"
                writer.line(writer.condition(inside) + assignment)

    def _store_partial(self, reduction: Reduce) -> None:
        parts = [dim for dim in self.step.tile.dims if dim.reduced_by(reduction)]
        place, slots = self.memory.partials[reduction], math.prod(dim.tiles for dim in parts)
        terms = tuple(replace(term, stride=term.stride * slots) for term in place.terms)
        self._store(Place(place.buffer, terms), reduction.spans, reduction, parts)
        if reduction in self.memory.counts:
            nowhere = [UNIFORM] * len(reduction.spans)
            place = Place(self.memory.counts[reduction], ())
            self._store(place, nowhere, self._counts[reduction], parts)
