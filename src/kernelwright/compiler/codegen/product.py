"""Writes a kernel that computes the anchor as an implicit matrix product, then its tail."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen.boxes import LONGEST_EDGE, Box, Edge, box_of
from kernelwright.compiler.codegen.copies import by_phase
from kernelwright.compiler.codegen.factors import Factors
from kernelwright.compiler.codegen.indexing import Indexer, tile_count, tile_numbers
from kernelwright.compiler.codegen.prologue import Pixels, apply_prologue
from kernelwright.compiler.codegen.tail import Memory, Tail, reduce_call
from kernelwright.compiler.codegen.writer import (
    Count,
    Launch,
    Writer,
    all_of,
    blocks,
    digit_of,
    masked,
    multiple,
    times,
    total,
)
from kernelwright.compiler.graph.ir import Computation, Convolution, Term
from kernelwright.compiler.graph.printer import as_tuple
from kernelwright.compiler.schedule.cells import Cells
from kernelwright.compiler.schedule.passes import Pass
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.tile import SMALLEST_PRODUCT_SIDE, Dim, Side, Tile, step_size

MOST_RESIDENT_STEPS = 16
EXACT_PROGRAMS = 512  # few, so that the launch costs little when it has nothing to do


def tile_lanes(writer: Writer, dims: Sequence[Dim]) -> dict[Dim, str]:
    """An arange per vector dimension, each along its own axis of the tensor."""
    vectors = [dim for dim in dims if dim.block > 1]
    slices = [", ".join(":" if other is dim else "None" for other in vectors) for dim in vectors]
    return {
        dim: writer.arange(dim.block) + f"[{where}]" * (len(vectors) > 1)
        for dim, where in zip(vectors, slices, strict=True)
    }


def side_lanes(writer: Writer, name: str, dims: Sequence[Dim]) -> tuple[str, dict[Dim, str]]:
    """One arange for a side of a matrix, and each dimension's digit of it. The last is fastest."""
    below = block = math.prod(dim.block for dim in dims)
    lane, lanes = writer.let(name, writer.arange(block)), {}
    for dim in dims:
        count = dim.block if below < block else None
        below //= dim.block
        lanes[dim] = digit_of(lane, below, count)
    return lane, lanes


def as_tile(writer: Writer, acc: str, dims: Sequence[Dim], tile: Tile, reshape: bool) -> str:
    """Give an accumulator, which counts through ``dims``, the tile's dimensions. No data moves."""
    wanted = [dim for dim in tile.dims if dim.block > 1]
    if reshape:
        acc = f"tl.reshape({acc}, {as_tuple(dim.block for dim in dims)})"
    if dims != wanted:
        acc = f"tl.permute({acc}, {as_tuple(dims.index(dim) for dim in wanted)})"
    for axis, dim in enumerate(wanted):
        if not dim.digits:  # lanes that only filled the smallest product
            lane = tile_lanes(writer, wanted)[dim]
            acc = reduce_call("sum", f"tl.where({lane} == 0, {acc}, 0.0)", axis)
    return writer.let("product", acc)


class ProductKernel:
    def __init__(
        self,
        writer: Writer,
        computation: Computation,
        schedule: Schedule,
        cells: dict[int, Cells],
        factors: Factors,
        step: Pass,
        memory: Memory,
    ) -> None:
        self.memory = memory
        self.writer, self.computation, self.schedule = writer, computation, schedule
        self.cells, self.factors, self.step, self.tile = cells, factors, step, step.tile
        self.axes = computation.anchor.axes
        self.sides = (Side.COLUMN, Side.ROW) if schedule.swap else (Side.ROW, Side.COLUMN)
        self.factor = {Side.ROW: factors.rows, Side.COLUMN: factors.columns}
        # A thread holds neighbours along the right factor's outer bits, and a warp along the left
        # factor's inner bits. Whole dimensions go there, so that reducing them stays in a warp.
        self.lane_order = {
            side: sorted(
                (dim for dim in self.tile.dims if dim.side == side and dim.block > 1),
                key=lambda dim: (dim.whole == (side == self.sides[0]), dim.block * dim.whole),
            )
            for side in self.sides
        }
        self.numbers: dict[Dim, str] = {}
        self.taps: dict[int, str] = {}
        self.depth = ""
        # An image that is read in place needs each pixel's position, for masks or a prologue.
        anchor, packing = computation.anchor, factors.packing
        self.in_place = bool(packing and not packing.image)
        self.prologue = self.in_place and isinstance(anchor, Convolution) and bool(anchor.prologue)
        self.masked_axes = packing.masked if packing else ()
        # Lanes past the end load nothing. Many reads of one address take several times as long.
        self.live: dict[Side, str] = {}
        self.boxes: dict[Side, Box] = {}
        self.low_parts: dict[str, str] = {}  # by the variable of a high part that was loaded
        self.first_taps: dict[int, str] = {}
        self.corners: dict[int, str] = {}  # per axis of the image, where each row's run begins

    def write(self, summary: str, exact: bool = False) -> Launch:
        """The ``exact`` form skips gaps, and only acts if the image holds NaN or infinity."""
        writer, schedule = self.writer, self.schedule
        if writer.lengths and (schedule.tma or schedule.persistent):
            raise IllegalSchedule("tma and persistent need fixed sizes")
        if schedule.persistent and not exact:
            if schedule.persistent >= self.tile.programs:
                raise IllegalSchedule("there are too few tiles for so many persistent programs")
            with writer.standing_in(self.tile.programs, schedule.persistent):
                self._write_tiles(exact)
            programs: Count = schedule.persistent
        else:
            programs = self._write_tiles(exact)
        return writer.finish(summary, programs, schedule.warps, 1 if exact else schedule.pipeline)

    def _write_tiles(self, exact: bool) -> Count:
        """Returns how many programs they need."""
        writer, schedule = self.writer, self.schedule
        rows = [dim for dim in self.tile.dims if dim.side == Side.ROW]
        row_tiles = math.prod(dim.tiles for dim in rows)
        repeats = min(
            -(-self.tile.programs // EXACT_PROGRAMS) if exact else schedule.resident, row_tiles
        )
        if exact:
            assert self.factors.non_finite
            with writer.block(f"if tl.load({writer.pointer(self.factors.non_finite)}) == 0:"):
                writer.line("return")
        live_tiles = tile_count(writer, self.tile, rows)
        row_program, programs = self._split_program(blocks(live_tiles, repeats))
        origin = self._write_depth()
        columns = self._starts(Side.COLUMN, exact)

        with ExitStack() as loop:
            weights = self._load_resident(columns) if schedule.resident > 1 and not exact else []
            if repeats > 1:
                loop.enter_context(writer.block(f"for repeat in range({repeats}):"))
                row_program = f"{row_program} * {repeats} + repeat"
                if isinstance(live_tiles, str) or row_tiles % repeats:
                    # The last program does its last tile again.
                    row_program = f"tl.minimum({row_program}, {total([live_tiles, -1])})"
            row_program = writer.let("row_tile", row_program)
            self.numbers |= tile_numbers(writer, self.tile, self.axes, row_program, rows)
            starts = {Side.ROW: self._starts(Side.ROW, exact, origin), Side.COLUMN: columns}
            if schedule.tma and not (exact or self.boxes):
                raise IllegalSchedule("neither factor's tile is an aligned box")
            shape = as_tuple(self.tile.block(side) for side in self.sides)
            acc = writer.variable("acc", f"tl.zeros({shape}, tl.float32)")
            self._write_product(acc, starts, weights, exact)
            if exact:
                self._add_non_finite(acc, starts)
            elif self.factors.non_finite and self.in_place:
                writer.section("A gap that met NaN or infinity has left NaN in the sums.")
                sums = writer.let("sums", f"tl.sum(tl.sum({acc}, 1))")
                flag = writer.pointer(self.factors.non_finite)
                writer.line(f"tl.store({flag}, 1, mask={sums} != {sums})")

            writer.section("The tail, on the tile in registers.")
            lanes = tile_lanes(writer, self.tile.dims)
            indexer = Indexer(writer, self.tile, self.axes, self.numbers, lanes)
            order = [*self.lane_order[self.sides[1]], *self.lane_order[self.sides[0]]]
            dims = [dim for side in self.sides for dim in self.lane_order[side]]
            product = as_tile(writer, acc, dims, self.tile, reshape=len(dims) > 2)
            if schedule.parts > 1:
                [place] = self.memory.places[self.computation.anchor]
                writer.line(
                    f"{writer.pointer(place.buffer)} += {self._part()} * {place.part_stride}"
                )
            Tail(self.step, self.memory, indexer, order).write({self.computation.anchor: product})
        return multiple(programs, schedule.parts)

    def _part(self) -> str:
        return self.writer.let("part", digit_of(self.writer.program_id(), 1, self.schedule.parts))

    def _depth_range(self, size: int) -> str:
        """The program's share of the depth, in whole steps."""
        if (parts := self.schedule.parts) == 1:
            return f"0, {self.depth}"
        if not self.depth.isdigit():
            raise IllegalSchedule("phases that differ in depth cannot be cut into parts")
        share = -(-int(self.depth) // (size * parts)) * size
        if share * (parts - 1) >= int(self.depth):
            raise IllegalSchedule("the depth is too short for so many parts")
        first = self.writer.let("first", f"{self._part()} * {share}")
        if share * parts == int(self.depth):
            return f"{first}, {first} + {share}"
        return f"{first}, tl.minimum({first} + {share}, {self.depth})"

    def _split_program(self, row_programs: Count) -> tuple[str, Count]:
        """Neighbouring programs share the larger factor, so that it leaves memory only once."""
        writer = self.writer
        program = writer.let("tile", digit_of(writer.program_id(), self.schedule.parts, None))
        others = [d for side in (Side.BOTH, Side.COLUMN) for d in self.tile.dims if d.side == side]
        # Phases share their input. Batches of weights share nothing, and so vary slowest.
        batches = [dim for dim in others if dim.side == Side.BOTH and not self.cells]
        others = [dim for dim in others if dim not in batches]
        column_programs = math.prod(dim.tiles for dim in others)
        each = multiple(row_programs, column_programs)
        batch = digit_of(program, each, None)
        self.numbers |= tile_numbers(writer, self.tile, self.axes, batch, batches)
        within = digit_of(program, 1, each) if batches else program
        if self.factors.rows.buffer.spec.nbytes >= self.factors.columns.buffer.spec.nbytes:
            row, column = (
                digit_of(within, column_programs, None),
                digit_of(within, 1, column_programs),
            )
        else:
            row, column = digit_of(within, 1, row_programs), digit_of(within, row_programs, None)
        self.numbers |= tile_numbers(writer, self.tile, self.axes, column, others)
        return row, multiple(each, math.prod(dim.tiles for dim in batches))

    def _write_depth(self) -> str:
        """Work out the taps of this program's phase. Returns the offset of the first."""
        writer = self.writer
        indexer = Indexer(writer, self.tile, self.axes, self.numbers, {}, clamp=True)
        origin = []
        for axis, cell in self.cells.items():
            name, phase = self.axes[axis], "0"
            if not cell.merged and cell.size > 1:
                inner = Term(axis, 1, cell.size, 1, wraps=True)
                phase = writer.let(f"{name}_phase", indexer.offset([inner]))
            known = slice(1 if phase == "0" else None)
            self.taps[axis] = writer.let(f"{name}_taps", by_phase(phase, cell.taps[known]))
            stride = self.factors.tap_strides[axis]
            pairs = zip(cell.starts, cell.taps, strict=True)
            lowest = 0 if self.in_place else cell.lowest
            starts = [(start - lowest) * stride if taps else 0 for start, taps in pairs]
            self.first_taps[axis] = by_phase(phase, cell.starts[known])
            origin.append(by_phase(phase, starts[known]))
        fixed = math.prod(int(taps) for taps in self.taps.values() if taps.isdigit())
        varying = [taps for taps in self.taps.values() if not taps.isdigit()]
        self.depth = writer.let("depth", " * ".join([*varying, str(fixed * self.factors.run)]))
        return total(origin)

    @property
    def _deepest(self) -> int:
        return self.factors.run * math.prod(max(cell.taps) for cell in self.cells.values())

    def _tap_count(self, axis: int) -> Count:
        return int(self.taps[axis]) if self.taps[axis].isdigit() else self.taps[axis]

    def _box(self, side: Side) -> Box | None:
        anchor, factor, run = self.computation.anchor, self.factor[side], self.factors.run
        slides, depth = {}, self._deepest
        if (size := step_size(self.schedule, depth)) > LONGEST_EDGE:
            return None
        if side == Side.ROW and isinstance(anchor, Convolution):
            if self.prologue or run % size:  # a step must stay within one tap
                return None
            sizes = anchor.image.shape[2:] if self.in_place else factor.buffer.spec.shape[1:]
            strides, depth = self.factors.tap_strides, run
            slides = {a: Edge(sizes[a - 2], strides[a], axis=a) for a in self.cells}
        numbers = dict.fromkeys(self.tile.dims, "0") | self.numbers
        indexer = Indexer(self.writer, self.tile, self.axes, numbers, {}, clamp=True)
        box = box_of(factor, indexer, self.lane_order[side], slides, depth)
        return box and replace(box, rounds=self.computation.tf32 and not factor.rounded)

    def _load_box(self, side: Side, first: str, size: int) -> str:
        writer, box, taps = self.writer, self.boxes[side], {}
        if side == Side.ROW and self.cells:
            tap, first = digit_of(first, self.factors.run, None), digit_of(first, 1, box.depth)
            for axis, cell in reversed(self.cells.items()):
                count = self._tap_count(axis)
                step, lowest = times(digit_of(tap, 1, count), cell.step), cell.lowest
                taps[axis] = total([self.first_taps[axis], step, 0 if self.in_place else -lowest])
                tap = digit_of(tap, count, None)
        turned = ".T" * (side != self.sides[0])
        load = box.load(writer, first, size, taps) + turned
        if not box.factor.to_low_part:
            return writer.let(f"{side.value}s", load)
        return self._loaded_in_parts(side, load, box.load(writer, first, size, taps, True) + turned)

    def _starts(self, side: Side, exact: bool, origin: str = "0") -> str:
        """A pointer per row or column of the tile, to the start of its run along the depth.

        A box needs none.
        """
        writer, factor = self.writer, self.factor[side]
        if self.schedule.tma and not exact and (box := self._box(side)):
            self.boxes[side] = box
            return ""
        lane, lanes = side_lanes(writer, side.value, self.lane_order[side])
        # A prologue reads its operands wherever a lane points.
        masks, prefix = not (side == Side.ROW and self.prologue), f"{side.value}_"
        indexer = Indexer(
            writer, self.tile, self.axes, self.numbers, lanes, prefix, clamp=True, masks=masks
        )
        live = indexer.live_lanes()
        self.live[side] = live and writer.let(f"{side.value}_live", live)
        if side == Side.ROW and (self.masked_axes or self.prologue):
            self._write_corners(indexer, lane)
        offset = total([indexer.offset(factor.terms), origin])
        moving = {digit.axis for dim in lanes for digit in dim.digits}
        if not any(term.axis in moving for term in factor.terms):
            offset = total([offset, f"{lane} * 0"])
        return writer.let(f"{side.value}_ptrs", f"{writer.pointer(factor.buffer)} + ({offset})")

    def _write_corners(self, indexer: Indexer, lane: str) -> None:
        anchor = self.computation.anchor
        assert isinstance(anchor, Convolution)
        terms = {a: Term(a, cell.size, cell.count, cell.advance) for a, cell in self.cells.items()}
        if self.prologue:
            batch, outputs = anchor.output.shape[:2]
            terms[0] = Term(0, 1, batch, 1)
            group = Term(1, outputs // anchor.groups, anchor.groups, self.factors.run)
            self.corners[1] = indexer.offset([group] * (anchor.groups > 1))
        for axis, term in terms.items():
            if self.prologue or axis in self.masked_axes:
                corner = [indexer.offset([term]), self.first_taps.get(axis, "0"), f"{lane} * 0"]
                self.corners[axis] = self.writer.let(f"{self.axes[axis]}_corner", total(corner))

    def _pixels(self, k: str, tap: str, across: str, in_depth: str) -> Pixels:
        """Where in the image the rows are at steps ``k``. ``tap`` counts through the filter."""
        anchor, positions, inside = self.computation.anchor, {}, {}
        assert isinstance(anchor, Convolution)
        for axis, cell in reversed(self.cells.items()):
            taps = self._tap_count(axis)
            if axis in self.corners:
                step = times(digit_of(tap, 1, taps), cell.step)
                position = total([f"{self.corners[axis]}{across}", step])
                positions[axis] = position = self.writer.let(f"{self.axes[axis]}_tap", position)
            if axis in self.masked_axes:
                bounds = [f"{position} >= 0", f"{position} < {anchor.image.shape[axis]}"]
                inside[axis] = all_of(bounds)
            tap = digit_of(tap, taps, None)
        if self.prologue:
            positions[0] = f"{self.corners[0]}{across}"
            channel = total([self.corners[1], f"{k} % {self.factors.run}"])
            positions[1] = self.writer.let("channel", channel)
        present = all_of([*inside.values(), in_depth])
        return Pixels(positions, inside, present and self.writer.let("present", present))

    def _image_digits(self) -> list[tuple[str, int]]:
        """The depth's digits in the image as (count, stride), fastest first."""
        digits = [(str(self.factors.run), self.factors.rows.stride)]
        for axis, cell in reversed(self.cells.items()):
            taps, stride = self.taps[axis], cell.step * self.factors.tap_strides[axis]
            count, inner = digits[-1]
            if taps.isdigit() and count.isdigit() and int(count) * inner == stride:
                digits[-1] = (str(int(count) * int(taps)), inner)
            elif taps != "1":
                digits.append((taps, stride))
        return digits

    def _image_offset(self, k: str) -> str:
        summands, digits = [], self._image_digits()
        for count, stride in digits[:-1]:
            summands.append(times(f"{k} % {count}", stride))
            k = f"{k} // {count}"
        return total([*summands, f"{k} * {digits[-1][1]}".removesuffix(" * 1")])

    def _load(self, side: Side, starts: str, first: str, size: int) -> str:
        """``size`` steps of the depth from ``first``, oriented for the factor's place."""
        if side in self.boxes:
            return self._load_box(side, first, size)
        writer, factor, digits = self.writer, self.factor[side], self._image_digits()
        k = writer.let("k", total([first, writer.arange(size)]))
        aligned = not (first.isdigit() and int(first) % size)
        if side == Side.COLUMN or len(digits) == 1:
            steps = times(k, factor.stride) if factor.stride else f"({k} * 0)"
        else:
            if int(digits[0][0]) % size == 0 and aligned:
                lanes = f"{writer.arange(size)} * {factor.stride}".removesuffix(" * 1")
                steps = f"{self._image_offset(first)} + {lanes}"
            else:
                steps = self._image_offset(k)
            assert self.factors.packing
            if (vector := self.factors.packing.vector) > 1:
                steps = f"tl.max_contiguous(tl.multiple_of({steps}, {vector}), {vector})"
        steps = writer.let("steps", steps)
        along, across = ("[None, :]", "[:, None]")[:: 1 if side == self.sides[0] else -1]
        if first.isdigit():
            ragged = int(first) + size > int(self.depth)
        else:
            ragged = (int(self.depth) if self.depth.isdigit() else self.factors.run) % size != 0
        live = self.live[side] and self.live[side] + across
        mask, pixels = all_of([f"{k}{along} < {self.depth}" * ragged, live]), None
        if side == Side.ROW and self.corners:
            # Steps that stay within one tap share their masks.
            one_tap = aligned and self.factors.run % size == 0
            tap = digit_of(first if one_tap else k + along, self.factors.run, None)
            pixels = self._pixels(k + along, tap, across, mask)
            mask = pixels.present
        address = f"{starts}{across} + {steps}{along}"
        load = f"tl.load({address}{masked(mask, '0.0')})"
        if factor.to_low_part:
            low = f"tl.load({address} + {factor.to_low_part}{masked(mask, '0.0')})"
            return self._loaded_in_parts(side, load, low)
        return writer.let(f"{side.value}s", self._prepared(side, load, pixels))

    def _prepared(self, side: Side, load: str, pixels: Pixels | None) -> str:
        """After the prologue and the rounding, where no packing has seen to them."""
        if pixels and self.prologue:
            anchor, loaded = self.computation.anchor, self.writer.let("loaded", load)
            assert isinstance(anchor, Convolution)
            load = apply_prologue(self.writer, anchor, self.memory.inputs, loaded, pixels)
        is_rounded_here = self.computation.tf32 and not self.factor[side].rounded
        return f"round_tf32({load})" if is_rounded_here else load

    def _computes(self, side: Side) -> bool:
        """Whether the factor passes through registers on its way to the tensor cores."""
        is_rounded = self.factor[side].rounded or side in self.boxes
        is_reshaped = side in self.boxes and len(self.boxes[side].edges) > 1
        is_rounded_here = self.computation.tf32 and not is_rounded
        return is_rounded_here or is_reshaped or (side == Side.ROW and self.prologue)

    def _loaded_in_parts(self, side: Side, high: str, low: str) -> str:
        name = self.writer.let(f"{side.value}s_high", high)
        self.low_parts[name] = self.writer.let(f"{side.value}s_low", low)
        return name

    def _two_parts(self, side: Side, loaded: str) -> str:
        if loaded in self.low_parts:
            return f"{loaded}, {self.low_parts[loaded]}"
        high = self.writer.let(f"{side.value}s_high", f"high_part({loaded})")
        return f"{high}, low_part({loaded}, {high})"

    def _load_resident(self, columns: str) -> list[tuple[int, int, str]]:
        """All of the program's weights, as (first step, steps, variable)."""
        if not self.depth.isdigit():
            raise IllegalSchedule("weights cannot stay resident when phases differ in depth")
        self.writer.section("The weights stay on chip for all of this program's tiles.")
        chunks: list[tuple[int, int, str]] = []
        first = 0
        while (remaining := int(self.depth) - first) > 0:
            size = step_size(self.schedule, remaining)
            if size - remaining >= SMALLEST_PRODUCT_SIDE:
                size //= 2
            chunks.append((first, size, self._load(Side.COLUMN, columns, str(first), size)))
            first += size
            if len(chunks) > MOST_RESIDENT_STEPS:
                raise IllegalSchedule("the weights are too deep to stay resident")
        return chunks

    def _write_product(
        self,
        acc: str,
        starts: dict[Side, str],
        weights: list[tuple[int, int, str]],
        finite_only: bool,
    ) -> None:
        def multiply(operands: dict[Side, str]) -> None:
            if finite_only:
                rows = operands[Side.ROW]
                finite = f'tl.abs({rows}.to(tl.float32)) < float("inf")'
                operands[Side.ROW] = self.writer.let("finite", f"tl.where({finite}, {rows}, 0.0)")
            if self.schedule.triple:
                parts = (self._two_parts(side, operands[side]) for side in self.sides)
                self.writer.line(f"{acc} += triple_dot({', '.join(parts)})")
                return
            left, right = (operands[side] for side in self.sides)
            precision = "tf32" if self.computation.tf32 else "ieee"
            stated = f', input_precision="{precision}"' * (
                self.computation.anchor.output.dtype == "float32"
            )
            product = f"tl.dot({left}, {right}, {acc}{stated})"
            is_awaited = not weights and self._computes(self.sides[0])
            self.writer.line(f"{acc} = awaited({product})" if is_awaited else f"{acc} = {product}")

        for first, size, columns in weights:
            rows = self._load(Side.ROW, starts[Side.ROW], str(first), size)
            multiply({Side.ROW: rows, Side.COLUMN: columns})
        if not weights:
            size = step_size(self.schedule, self._deepest)
            with self.writer.block(f"for k0 in range({self._depth_range(size)}, {size}):"):
                multiply({side: self._load(side, starts[side], "k0", size) for side in self.sides})

    def _add_non_finite(self, acc: str, starts: dict[Side, str]) -> None:
        """Add the products of NaN and infinity one by one, where they meet a real weight."""
        writer = self.writer
        with writer.block(f"for k1 in range({self.depth}):"):
            offsets = {Side.ROW: self._image_offset("k1"), Side.COLUMN: "k1"}
            loaded = {}
            for side, across in zip(self.sides, ("[:, None]", "[None, :]"), strict=True):
                address = f"{starts[side]} + ({offsets[side]})"
                mask, pixels = self.live[side], None
                if side == Side.ROW and self.corners:
                    pixels = self._pixels("k1", digit_of("k1", self.factors.run, None), "", mask)
                    mask = pixels.present
                load = self._prepared(side, f"tl.load({address}{masked(mask, '0.0')})", pixels)
                loaded[side] = writer.let(f"{side.value}s", f"{load}.to(tl.float32){across}")
            gap = f"{loaded[Side.COLUMN]}.to(tl.int32, bitcast=True) == -(2**31)"
            skipped = f'({gap}) | (tl.abs({loaded[Side.ROW]}) < float("inf"))'
            writer.line(f"{acc} += tl.where({skipped}, 0.0, {' * '.join(loaded.values())})")
