"""Writes a tail for the accumulators where tensor cores leave them.

A reduction folds away bits of an element's place: those of registers in a loop, those of lanes by
shuffles, and those of warps through shared memory.
"""

import functools

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen.cuda.folds import Fold, fold_threads
from kernelwright.compiler.codegen.cuda.registers import (
    REGISTER,
    mask_of,
    number_of,
)
from kernelwright.compiler.codegen.cuda.stores import Stores
from kernelwright.compiler.codegen.cuda.translation import expression_in_cpp
from kernelwright.compiler.codegen.tail import NEUTRAL, Memory, Place, combined
from kernelwright.compiler.graph.ir import UNIFORM, Map, Operand, Reduce, Value, ancestry
from kernelwright.compiler.schedule.passes import Pass


class CudaTail:
    def __init__(self, stores: Stores, step: Pass, memory: Memory) -> None:
        self.stores, self.step, self.memory = stores, step, memory
        self.registers, self.writer, self.indexer = stores.registers, stores.writer, stores.indexer
        self.partial = [reduction for group in step.partials for reduction in group]
        self._held: dict[Value, str] = {}  # the element of an array that belongs to a register
        self._folds: dict[Value, Fold] = {}
        self._unfinished: list[Fold] = []  # which have yet to cross threads
        self._counts: dict[Value, str] = {}  # by the sum that they go with

    def write(self, anchor: Value, accumulator: str) -> None:
        self._held[anchor] = accumulator
        # Stores come first, so that they drain while the reductions run.
        for value in self.step.stores:
            self._reduce_behind(value)
            self._finish_folds()
            tail = self._dealt(value)
            for place in self.memory.places[value]:
                tail.stores.write(place, value.spans, functools.partial(tail._element, value))
        # Those that need another's result come last.
        for reduction in sorted(self.partial, key=lambda each: len(each.args)):
            self._reduce_behind(reduction)
        self._finish_folds()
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
                    self._counts[value.args[1]] = self._fold(value, counts=True).result
                needed = (self._folds.get(each) for each in ancestry([value], self._is_leaf))
                if value.kind == "squares" or any(each in self._unfinished for each in needed):
                    self._finish_folds()
                self._folds[value] = self._fold(value)
                self._held[value] = self._folds[value].result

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

    def _fold(self, reduction: Reduce, counts: bool = False) -> Fold:
        """Begins with each thread's own terms, or with the ``counts`` of those."""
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
            term, member = writer.let("term", term), self.indexer.members(reduction)
            first = f"tl.where({member}, {term}, {NEUTRAL[kind]})" if member else term
            is_first = f"!({REGISTER} & {mask_of(folded, False)})"
            writer.line(f"if ({is_first}) {result} = {expression_in_cpp(first)};")
            # One predicated instruction, where choosing a neutral term would take another.
            folding = f"{result} = {combined(kind, result, term)};"
            writer.line(f"else {writer.condition(member)}{folding}")
        self._unfinished.append(Fold(kind, result, kept, folded))
        return self._unfinished[-1]

    def _finish_folds(self) -> None:
        fold_threads(self.registers, self._unfinished)
        self._unfinished.clear()

    def _dealt(self, value: Value) -> "CudaTail":
        """Lanes that have folded together would all compute the same from the results.

        In the tail that this returns, each takes some of those that a thread holds.
        """
        writer, bits = self.writer, self.registers.bits_of(self.indexer.dims_of(value.spans))
        held = [each for each in ancestry([value], self._is_leaf) if each in self._held]
        if not held or any(each not in self._folds for each in held):
            return self
        lanes = set.intersection(*(set(self._folds[each].lanes) for each in held)) - set(bits)
        # The lowest stays, since a thread may store neighbours at once.
        spare = sorted(bit for bit in bits if not bit.of_thread)[:0:-1]
        if not (moves := dict(zip(spare, sorted(lanes), strict=False))):
            return self
        stores = Stores(self.registers.moved(moves), self.stores.room)
        tail, moved = CudaTail(stores, self.step, self.memory), mask_of(moves, False)
        mask = mask_of(bits, False) - moved
        is_mine = f"{number_of([*moves])} == {number_of([*moves.values()])}"
        writer.section("Each lane goes on with its own share of the results.")
        for each in held:
            name = writer.names.fresh(f"own_{each.name}")
            tail._held[each] = own = f"{name}[{REGISTER} & {mask}]"
            writer.line(f"float {name}[{mask + 1}];")
            with self.registers.each(bits):
                condition = writer.condition(f"(({REGISTER} & {moved}) == 0) | ({is_mine})")
                writer.line(f"{condition}{own} = {self._held[each]};")
        return tail

    def _store_partial(self, reduction: Reduce) -> None:
        parts = [dim for dim in self.step.tile.dims if dim.reduced_by(reduction)]
        place = self.memory.first_slots(reduction, self.step.tile)
        self.stores.straight(place, reduction.spans, lambda: self._element(reduction), parts)
        if reduction in self.memory.counts:
            nowhere = [UNIFORM] * len(reduction.spans)
            place = Place(self.memory.counts[reduction], ())
            self.stores.straight(place, nowhere, lambda: self._counts[reduction], parts)
