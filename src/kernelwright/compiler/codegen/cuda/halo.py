"""Writes a convolution whose warps have roles: some load, and the others multiply and finish."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from kernelwright.compiler.codegen.cuda.loaders import Loaders
from kernelwright.compiler.codegen.cuda.loops import Loops, digits_by_axis
from kernelwright.compiler.codegen.cuda.registers import (
    GROUP,
    REGISTER,
    SCRATCH,
    STAGING,
    THREAD,
    Registers,
    number_of,
)
from kernelwright.compiler.codegen.cuda.stores import Stores
from kernelwright.compiler.codegen.cuda.tail import CudaTail
from kernelwright.compiler.codegen.cuda.translation import expression_in_cpp
from kernelwright.compiler.codegen.cuda.writer import CudaWriter
from kernelwright.compiler.codegen.factors import Factors
from kernelwright.compiler.codegen.tail import Memory
from kernelwright.compiler.codegen.writer import Launch, all_of, digit_of, times, total
from kernelwright.compiler.schedule.halo import (
    BARRIER_UNITS,
    CHANNELS,
    LEFT_ROWS,
    SCRATCH_UNITS,
    UNIT_BYTES,
    UNIT_CHANNELS,
    Bit,
    Halo,
    Product,
)
from kernelwright.compiler.schedule.passes import Pass
from kernelwright.compiler.schedule.tile import Dim

# Three warp groups start with 168 registers a thread. The loaders hand some over.
LOADER_REGISTERS, MULTIPLIER_REGISTERS = 104, 200
SPARE_PIECES = 3  # of the weights' ring: those still in use by the last group, and one on its way
_OWN_NAMES = (
    *(THREAD, GROUP, SCRATCH, STAGING, REGISTER, "shared", "images", "filters", "baton"),
    *("pixels", "taps", "resident", "acc", "multiply", "box", "turn", "chunk", "held", "first"),
    *("each", "batch", "row"),
)


def _paired(products: Sequence[Product]) -> Iterator[tuple[Product, Product | None]]:
    """A product is eight channels deep, so with four it takes two taps. Gaps cannot be negative."""
    waiting = list(products)
    while waiting:
        one = waiting.pop(0)
        other = next((p for p in waiting if p.slot == one.slot and _is_after(p, one)), None)
        if other:
            waiting.remove(other)
        yield one, other


def _is_after(later: Product, earlier: Product) -> bool:
    return later.tap > earlier.tap and later.pixel > earlier.pixel


class HaloKernel:
    def __init__(
        self, writer: CudaWriter, halo: Halo, factors: Factors, step: Pass, memory: Memory
    ) -> None:
        self.writer, self.halo, self.step, self.memory = writer, halo, step, memory
        self.anchor, self.axes = halo.anchor, halo.anchor.axes
        self.image, self.filters = factors.rows.buffer, factors.columns.buffer
        writer.names.taken.update(_OWN_NAMES)
        self.loops = Loops(writer, halo, step.tile)

    def write(self, summary: str) -> Launch:
        writer, halo = self.writer, self.halo
        self._write_setup()
        with writer.block(f"if ({GROUP} == {halo.groups})"):
            if halo.groups == 2:
                writer.line(f"lower_registers<{LOADER_REGISTERS}>();")
            Loaders(self.loops, self.image, self.filters, self.memory.inputs).write()
        with writer.block("else"):
            if halo.groups == 2:
                writer.line(f"raise_registers<{MULTIPLIER_REGISTERS}>();")
            self._multiply_and_finish()
        boxes = math.prod(self.loops.boxes.values())
        units = halo.filters_start + halo.filter_stages * halo.piece_units
        programs = min(halo.schedule.persistent or boxes, boxes)
        return writer.launch(summary, programs, 4 * halo.groups + 4, units * UNIT_BYTES)

    def _write_setup(self) -> None:
        writer, halo, stages = self.writer, self.halo, self.halo.schedule.pipeline
        writer.line(f"const int {GROUP} = warp_group();")
        writer.line(f"const index {THREAD} = threadIdx.x % 128;")
        writer.line("const unsigned shared = shared_start();")
        for name, count, units, barriers, start in (
            ("images", stages, halo.image_units, 0, halo.images_start),
            ("filters", halo.filter_stages, halo.piece_units, stages, halo.filters_start),
        ):
            places = f"shared + {barriers * UNIT_BYTES}, shared + {start * UNIT_BYTES}"
            writer.line(f"Ring<{count}, {units * UNIT_BYTES}> {name}{{{places}}};")
        start = (stages + halo.filter_stages) * UNIT_BYTES
        writer.line(f"Baton<{halo.groups}> baton{{shared + {start}, {GROUP}}};")
        if halo.planes == 1:
            writer.section("Each stage's second plane stays zero.")
            every = f"at < {stages * halo.image_units}; at += {128 * halo.groups + 128}"
            with writer.block(f"for (int at = threadIdx.x; {every})"):
                writer.line(f"store_shared(images.start + at * {UNIT_BYTES}, 0, 0, 0, 0);")
        with writer.block("if (threadIdx.x == 0)"):
            writer.line(f"images.init({halo.loaders}, {4 * halo.groups});")
            writer.line(f"filters.init(1, {4 * halo.groups});")
            writer.line("baton.init();")
        writer.line("publish_shared();")
        writer.line("__syncthreads();")
        if not halo.streams:
            size, source = halo.filter_units * UNIT_BYTES, writer.pointer(self.filters)
            with writer.block("if (threadIdx.x == 0)"):
                writer.line(f"barrier_expect(filters.full(), {size});")
                writer.line(f"bulk_copy(filters.here(), {source}, {size}, filters.full());")

    def _multiply_and_finish(self) -> None:
        writer, halo = self.writer, self.halo
        writer.section(
            "Each of these warp groups multiplies its share of a box, and runs the tail."
        )
        cuts = {axis: halo.box[axis] // size for axis, size in halo.share.items()}
        shares = {
            axis: writer.let(f"{self.axes[axis]}_share", times(number, halo.share[axis]))
            for axis, number in digits_by_axis(GROUP, cuts).items()
        }
        own = total(times(cells, halo.cell_pitch(a) * UNIT_BYTES) for a, cells in shares.items())
        scratch = f"({BARRIER_UNITS} + {GROUP} * {halo.group_units}) * {UNIT_BYTES}"
        writer.line(f"const unsigned {SCRATCH} = shared + {scratch};")
        if halo.buffer_units:
            start = f"{SCRATCH} + {SCRATCH_UNITS * UNIT_BYTES}"
            writer.line(f"Staging<{halo.buffer_units * UNIT_BYTES}> {STAGING}{{{start}}};")
        take_image = f"pixels = {total(['images.take()', expression_in_cpp(own)])};"
        writer.line("unsigned pixels, taps;")
        writer.line(f"float acc[{halo.blocks}][{1 << len(halo.placement.within)}] = {{}};")
        self._write_multiply()
        if not halo.streams:
            writer.line("const unsigned resident = filters.take();")
        with self.loops.each_box():
            if halo.keeps_image:
                writer.line(take_image)
            with writer.loop("turn", halo.turns, False):
                self._each_accumulator("{0} = 0.0f, pin({0});")
                writer.line("baton.take();")
                for products in self.loops.each_phase():
                    self._write_products(products, take_image)
                is_last = f"if (turn == {halo.turns - 1}) " * halo.keeps_image
                writer.line(f"{is_last}images.release();")
                self._each_accumulator("pin({0});")
                self._write_tail(shares)
        if halo.buffer_units:
            writer.line("await_bulk_stores();")

    def _lead(self, pieces: int) -> tuple[int, int]:
        """The chunk and the piece after which the next group may begin. Both rings must hold it."""
        halo = self.halo
        lead = pieces * min(halo.chunks, halo.schedule.pipeline - 1)
        if halo.streams:
            lead = min(lead, (halo.filter_stages - SPARE_PIECES) // (halo.groups - 1))
        return divmod(max(lead, 1) - 1, pieces)

    def _each_accumulator(self, statement: str) -> None:
        count = self.halo.right_rows // 2
        with self.writer.loop("each", self.halo.accumulators, True):
            self.writer.line(statement.format(f"acc[each / {count}][each % {count}]"))

    def _write_multiply(self) -> None:
        """Defines what adds one tap to one slot of each patch."""
        writer, halo = self.writer, self.halo
        gaps = f"int pixel_gap = {halo.plane}, int tap_gap = {halo.width}"
        header = f"auto multiply = [&](int slot, int pixel, int tap, {gaps}) INLINED"
        last, *slower = halo.patch
        step = halo.cell_pitch(slower[0]) if halo.patch[last] == 8 else 8
        counts = {axis: halo.share[axis] // size for axis, size in halo.patch.items()}
        with (
            writer.block(header, "};"),
            writer.loop("plane", halo.slice_planes, True, 2),
            writer.loop("patch", halo.patches, True),
            writer.loop("band", halo.bands, True) if halo.bands > 1 else nullcontext(),
        ):
            places = digits_by_axis("patch", counts).items()
            offsets = (times(n, halo.patch[axis] * halo.cell_pitch(axis)) for axis, n in places)
            pixel = total(["pixel", f"plane * {halo.plane}", *offsets])
            cells = writer.let("cells", f"matrix(pixels, {pixel}, pixel_gap, {step})")
            band = digit_of("band", 1, halo.bands)
            tap = f"(tap * {halo.slice_planes} + plane) * {halo.width}"
            tap = total([tap, times(band, LEFT_ROWS)])
            weights = writer.let("weights", f"matrix(taps, {tap}, tap_gap, 8)")
            left, right = (weights, cells) if halo.schedule.swap else (cells, weights)
            block = total([times(band, halo.patches * halo.slots), f"patch * {halo.slots} + slot"])
            writer.line(f"add_product<{halo.right_rows}>(acc[{block}], {left}, {right});")

    def _write_products(self, products: Sequence[Product], take_image: str) -> None:
        """A stage is given back once the products after its own are under way."""
        writer, halo, pieces = self.writer, self.halo, self.loops.pieces(products)
        lead_chunk, lead_piece = self._lead(len(pieces))
        with writer.loop("chunk", halo.chunks, False):
            if not halo.keeps_image:
                writer.line(take_image)
            for number, piece in enumerate(pieces):
                if halo.streams:
                    writer.line("taps = filters.take();")
                else:
                    size = halo.tap_units * UNIT_BYTES
                    writer.line(f"taps = resident + {self.loops.first_tap()} * {size};")
                writer.line("begin_products();")
                for arguments in self._arguments([p for p in products if p.tap in piece], piece):
                    writer.line(f"multiply({', '.join(map(str, arguments))});")
                writer.line("commit_products();")
                if number == lead_piece:
                    writer.line(f"if (chunk == {lead_chunk}) baton.hand_on();")
                writer.line("await_products<1>();")
                spent = ["filters"] * halo.streams + ["images"] * (not (number or halo.keeps_image))
                for ring in spent:
                    writer.line(f"{'if (chunk) ' * (not number)}{ring}.release();")
        writer.line("await_products<0>();")
        if halo.streams:
            writer.line("filters.release();")

    def _arguments(self, products: Sequence[Product], piece: list[int]) -> Iterator[Sequence[int]]:
        halo = self.halo
        if halo.planes > 1:
            for slot, tap, pixel in products:
                yield slot, pixel, piece.index(tap) if halo.streams else tap
            return
        for one, other in _paired(products):
            other = other or Product(one.slot, halo.taps - 1, one.pixel + halo.plane)
            gaps = other.pixel - one.pixel, (other.tap - one.tap) * halo.width
            yield one.slot, one.pixel, one.tap, *gaps

    @contextmanager
    def _placed(self, shares: dict[int, str]) -> Iterator[dict[Dim, str]]:
        """The numbers of a warp group's tile. What follows is skipped if it lies past the end."""
        writer, halo, corner = self.writer, self.halo, self.loops.corner()
        origins = {0: corner[0], CHANNELS: times(self.loops.column, halo.width)}
        for axis, phase in digits_by_axis("turn", halo.phases).items():
            cell = total([corner[axis], shares[axis]])
            origins[axis] = total([times(cell, halo.cells[axis].size), phase])
        origins = {a: writer.let(f"{self.axes[a]}_origin", origin) for a, origin in origins.items()}
        ends = {axis: self.step.tile.covered(axis) for axis in origins if axis}
        exists = all_of(f"{origins[a]} < {end}" for a, end in ends.items() if origins[a] != "0")
        numbers = {}
        for dim in self.step.tile.dims:
            [digit] = dim.digits
            number = digit_of(origins[digit.axis], digit.grain * dim.block, dim.tiles)
            numbers[dim] = writer.let(f"{self.axes[digit.axis]}_tile", number)
        with writer.block(writer.condition(exists)):
            yield numbers

    def _write_tail(self, shares: dict[int, str]) -> None:
        halo, bits = self.halo, dict[Dim, list[Bit]]()
        unused = {axis: iter(own) for axis, own in halo.placement.axes.items()}
        for dim in sorted(self.step.tile.dims, key=lambda dim: dim.digits[0].grain):
            count = dim.block.bit_length() - 1
            bits[dim] = [*itertools.islice(unused.get(dim.digits[0].axis, iter(())), count)]
        block, within = number_of(halo.placement.block), number_of(halo.placement.within)
        self.writer.section("The tail, on the tile in registers.")
        with self._placed(shares) as numbers:
            registers = Registers(self.writer, self.step.tile, self.axes, numbers, bits)
            stores = Stores(registers, halo.buffer_units * UNIT_CHANNELS)
            tail = CudaTail(stores, self.step, self.memory)
            tail.write(self.anchor, f"acc[{block}][{within}]")
