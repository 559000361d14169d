"""Writes the stores of a tile: straight from its registers, or as runs through shared memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kernelwright.compiler.codegen.cuda.registers import (
    GROUP,
    REGISTER,
    STAGING,
    THREAD,
    WARP,
    Registers,
    mask_of,
    number_from,
    number_of,
)
from kernelwright.compiler.codegen.cuda.runs import Runs, runs_of
from kernelwright.compiler.codegen.cuda.translation import expression_in_cpp
from kernelwright.compiler.codegen.indexing import Indexer
from kernelwright.compiler.codegen.tail import Place
from kernelwright.compiler.codegen.writer import all_of, times, total
from kernelwright.compiler.graph.ir import Span
from kernelwright.compiler.schedule.halo import SECTOR, Bit
from kernelwright.compiler.schedule.tile import Dim

RUN_LANES = 16  # that store a run together
Element = Callable[[], str]  # writes what computes the current register's element, and names it


class Stores:
    """``room`` is in elements: of a buffer through which results may leave."""

    def __init__(self, registers: Registers, room: int) -> None:
        self.registers, self.room = registers, room
        self.writer, self.indexer = registers.writer, registers.indexer

    def write(self, place: Place, spans: Sequence[Span], element: Element) -> None:
        runs = runs_of(place.terms, self.indexer.dims_of(spans), self.registers.bits, self.room)
        if runs and place.buffer.spec.dtype == "float32":
            self._in_runs(place, spans, element, runs)
        else:
            self.straight(place, spans, element)

    def _pair(self, place: Place, spans: Sequence[Span]) -> Bit | None:
        """The bit in which a thread's elements differ that are aligned neighbours in memory."""
        order, width = self.indexer.access(place.terms, spans, 2)
        is_vector = width > 1 and place.buffer.spec.dtype == "float32"
        return (
            bit if is_vector and not (bit := self.registers.bits[order[-1]][0]).of_thread else None
        )

    def _eights(self, place: Place, spans: Sequence[Span]) -> int:
        """The registers' bits that count on along a row, if four lanes may straddle two sectors."""
        order, width = self.indexer.access(place.terms, spans, SECTOR)
        _, *higher = self.registers.bits[order[-1]]
        lanes, registers = higher[:2], higher[2:]
        is_in_a_row = registers == [Bit(False, 2 << place) for place in range(len(registers))]
        straddles = width < SECTOR and lanes == [Bit(True, 1), Bit(True, 2)]
        return mask_of(registers, False) if straddles and is_in_a_row else 0

    @contextmanager
    def _each_element(
        self, bits: Sequence[Bit], pair: Bit | None, start: str = ""
    ) -> Iterator[None]:
        """The two of a pair follow one another."""
        if pair is None:
            with self.registers.each(bits, start=start):
                yield
            return
        with self.registers.each(set(bits) - {pair}, "first", start):
            self.writer.line("float held;")
            with self.registers.each([pair], start="first"):
                yield

    def straight(
        self, place: Place, spans: Sequence[Span], element: Element, parts: Sequence[Dim] = ()
    ) -> None:
        """``parts`` are the dimensions whose tiles each have a slot of their own."""
        writer, indexer, dims = self.writer, self.indexer, self.indexer.dims_of(spans)
        bits, pair = self.registers.bits_of(dims), None if parts else self._pair(place, spans)
        writer.section(f"Stores {place.buffer.name}.")
        eights = self._eights(place, spans) if pair else None
        if eights:
            writer.line(f"Delay {(delay := writer.names.fresh('delay'))};")
        with self._each_element(bits, pair):
            result = element()
            offset = total([indexer.offset(place.terms), indexer.slot(parts)])
            offset = writer.let(f"{place.buffer.name}_at", offset)
            unique = [indexer.is_first_tile([*dims, *parts]), self.registers.is_first(bits)]
            inside, pointer = all_of([indexer.bounds(spans), *unique]), writer.pointer(place.buffer)
            if eights:
                tests = f"{REGISTER} != first, ({REGISTER} & {eights}) == {eights}"
                given = f"held, {delay}, {pointer}, {offset}, {result}, {inside or 1}"
                writer.call(f"store_sectors({tests}, {given})")
            elif pair:
                given = f"held, {pointer} + {offset}, {result}, {inside or 1}"
                writer.call(f"store_pair({REGISTER} != first, {given})")
            else:
                assignment = f"{pointer}[{offset}] = {expression_in_cpp(result)};"
                writer.line(writer.condition(inside) + assignment)

    def _in_runs(self, place: Place, spans: Sequence[Span], element: Element, runs: Runs) -> None:
        writer, dims = self.writer, self.indexer.dims_of(spans)
        bits, pair = self.registers.bits_of(dims), self._pair(place, spans)
        pair = pair if pair in self.registers.bits_of(runs.dims) else None
        writer.section(f"Stores {place.buffer.name}, as runs of {runs.longest}.")
        with self.registers.each(runs.batches, "batch"):
            with self._each_element([b for b in bits if b not in runs.batches], pair, "batch"):
                result = element()
                across = {d: lane for d, lane in self.indexer.lanes.items() if d not in runs.dims}
                first = writer.let("run_at", self._indexer(across, "run_").offset(place.terms))
                terms = [t for t in place.terms if t.stride <= runs.slowest.stride]
                along = self._indexer(self.indexer.lanes, "own_", dict.fromkeys(runs.dims, "0"))
                at = self._staged(runs, number_of(runs.within), first, along.offset(terms))
                inside = all_of([self.indexer.bounds(spans), self.registers.is_first(bits)])
                if pair:
                    writer.call(
                        f"stage_pair({REGISTER} != first, held, {at}, {result}, {inside or 1})"
                    )
                else:
                    writer.call(f"store_shared({at}, {result})", inside)
            writer.line(f"{STAGING}.filled({GROUP});")
            with writer.loop("each", 1 << len(runs.within), True, 4 * WARP // RUN_LANES):
                self._send_run(place, spans, runs)
            writer.line(f"{STAGING}.advance();")

    def _staged(self, runs: Runs, number: str, first: str, offset: str = "0") -> str:
        """A run lies on 16 bytes as it will in memory, which a bulk copy needs."""
        element = total([times(number, runs.pitch), f"({first} & 3)", offset])
        here = self.writer.names.fresh("at")
        self.writer.line(f"auto {here} = {STAGING}.here() + ({expression_in_cpp(element)}) * 4;")
        return here

    def _send_run(self, place: Place, spans: Sequence[Span], runs: Runs) -> None:
        writer, dims = self.writer, self.indexer.dims_of(spans)
        run = writer.let("run", f"each + {THREAD} // {RUN_LANES}")

        def lane(dim: Dim) -> str:
            own = (
                (run, 1 << runs.within.index(bit)) if bit in runs.within else ("batch", bit.weight)
                for bit in self.registers.bits[dim]
            )
            return number_from(own)

        indexer = self._indexer({dim: lane(dim) for dim in dims if dim not in runs.dims}, "run_")
        first, slowest = writer.let("run_at", indexer.offset(place.terms)), runs.slowest
        left = writer.let(
            "left", f"{slowest.count} - {indexer.position(slowest.axis, slowest.grain)}"
        )
        length = f"({left} < {runs.block} ? {left} : {runs.block}) * {slowest.stride}"
        exists = [f"{run} < {1 << len(runs.within)}", indexer.is_first_tile(dims)]
        inside, at = all_of([*exists, indexer.bounds(spans)]), self._staged(runs, run, first)
        given = f"{writer.pointer(place.buffer)}, {first}, {at}, {length}"
        writer.line(f"{writer.condition(inside)}store_run({given});")

    def _indexer(
        self, lanes: dict[Dim, str], prefix: str, numbers: dict[Dim, str] | None = None
    ) -> Indexer:
        """Of other elements of the same tile, or of a tile with other ``numbers``."""
        own = self.indexer
        return Indexer(
            self.writer, own.tile, own.axes, own.numbers | (numbers or {}), lanes, prefix
        )
