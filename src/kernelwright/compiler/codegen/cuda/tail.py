"""Writes a tail for the accumulators where tensor cores leave them.

A reduction folds away bits of an element's place: those of registers in a loop, those of lanes by
shuffles, and those of warps through shared memory.
"""

import functools

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen.cuda.registers import (
    GROUP,
    REGISTER,
    SCRATCH,
    WARP,
    mask_of,
    number_of,
)
from kernelwright.compiler.codegen.cuda.stores import Stores
from kernelwright.compiler.codegen.tail import NEUTRAL, Memory, Place, combined
from kernelwright.compiler.codegen.writer import times, total
from kernelwright.compiler.graph.ir import UNIFORM, Map, Operand, Reduce, Value, ancestry
from kernelwright.compiler.schedule.halo import SCRATCH_UNITS, UNIT_BYTES, Bit
from kernelwright.compiler.schedule.passes import Pass


class CudaTail:
    def __init__(self, stores: Stores, step: Pass, memory: Memory) -> None:
        self.stores, self.step, self.memory = stores, step, memory
        self.registers, self.writer, self.indexer = stores.registers, stores.writer, stores.indexer
        self.partial = [reduction for group in step.partials for reduction in group]
        self._held: dict[Value, str] = {}  # the element of an array that belongs to a register
        self._counts: dict[Value, str] = {}  # by the sum that they go with

    def write(self, anchor: Value, accumulator: str) -> None:
        self._held[anchor] = accumulator
        # Stores come first, so that they drain while the reductions run.
        for value in self.step.stores:
            self._reduce_behind(value)
            for place in self.memory.places[value]:
                self.stores.write(place, value.spans, functools.partial(self._element, value))
        for reduction in self.partial:
            self._reduce_behind(reduction)
        for reduction in self.partial:
            self._store_partial(reduction)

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
        offset, inside = self.indexer.offset(place.terms), self.indexer.bounds(value.spans)
        return self.writer.load(place.buffer, [offset], inside)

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
        folded = self.registers.bits_of(dim for dim in dims if dim.reduced_by(reduction))
        kept = [] if counts else self.registers.bits_of(self.indexer.dims_of(reduction.spans))
        name = writer.names.fresh("count" if counts else reduction.name)
        mask = mask_of(kept, False)
        result = f"{name}[{REGISTER} & {mask}]" if mask else f"{name}[0]"
        writer.section(f"{name}, over {1 << len(folded)} elements of the tile.")
        writer.line(f"float {name}[{mask + 1}];")
        with self.registers.each([*kept, *folded]):
            term = "1.0" if counts else self._term(reduction)
            if member := self.indexer.members(reduction):
                term = f"tl.where({member}, {term}, {NEUTRAL[kind]})"
            term = writer.let("term", term)
            writer.line(f"if (!({REGISTER} & {mask_of(folded, False)})) {result} = {term};")
            writer.line(f"else {result} = {combined(kind, result, term)};")
        threads = [bit for bit in folded if bit.of_thread]
        if lanes := [bit for bit in threads if bit.weight < WARP]:
            with self.registers.each(kept):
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
        with self.registers.each(batches, "batch"):
            with self.registers.each(within, start="batch"):
                address = total([first, times(number_of(warps), 4)])
                writer.call(
                    f"store_shared({address}, {result})", self.registers.is_first([*kept, *warps])
                )
            writer.call(f"sync_group({GROUP})")
            with self.registers.each(within, start="batch"):
                at = writer.let("at", first)
                writer.assign(result, f"load_shared({at})")
                for warp in range(1, count):
                    writer.assign(result, combined(kind, result, f"load_shared({at} + {4 * warp})"))
            writer.call(f"sync_group({GROUP})")

    def _store_partial(self, reduction: Reduce) -> None:
        parts = [dim for dim in self.step.tile.dims if dim.reduced_by(reduction)]
        place = self.memory.first_slots(reduction, self.step.tile)
        self.stores.straight(place, reduction.spans, lambda: self._element(reduction), parts)
        if reduction in self.memory.counts:
            nowhere = [UNIFORM] * len(reduction.spans)
            place = Place(self.memory.counts[reduction], ())
            self.stores.straight(place, nowhere, lambda: self._counts[reduction], parts)
