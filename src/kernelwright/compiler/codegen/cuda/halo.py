"""Writes a convolution whose warps have roles: some load, and the others multiply and finish.

Loaders copy each box of the image once, from any layout, and round it on the way. No packed image
is needed, and no pixel is fetched again for another tap.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from kernelwright.compiler.codegen.cuda.tail import (
    GROUP,
    REGISTER,
    SCRATCH,
    THREAD,
    CudaTail,
    number_of,
)
from kernelwright.compiler.codegen.cuda.translation import expression_in_cpp
from kernelwright.compiler.codegen.cuda.writer import CudaWriter
from kernelwright.compiler.codegen.tail import Memory
from kernelwright.compiler.codegen.writer import Buffer, Launch, all_of, digit_of, times, total
from kernelwright.compiler.schedule.halo import (
    BARRIER_UNITS,
    CHANNELS,
    SCRATCH_UNITS,
    UNIT_BYTES,
    UNIT_CHANNELS,
    Bit,
    Halo,
    Product,
)
from kernelwright.compiler.schedule.passes import Pass
from kernelwright.compiler.schedule.tile import Dim, Side

# Three warp groups start with 168 registers a thread. The loaders hand some over.
LOADER_REGISTERS, MULTIPLIER_REGISTERS = 104, 200
NANOSECONDS_PER_COLUMN = 0.3  # that tensor cores take for a product
LONGEST_STAGGER = 2000  # nanoseconds
_OWN_NAMES = (THREAD, GROUP, SCRATCH, REGISTER, "shared", "images", "filters", "pixels", "taps")
_OWN_NAMES += ("acc", "box", "multiply", "held", "first", "each", "turn", "chunk", "resident")


def _digits(number: str, counts: dict[int, int]) -> dict[int, str]:
    """The first is the fastest."""
    belows = itertools.accumulate(counts.values(), int.__mul__, initial=1)
    pairs = zip(counts.items(), belows, strict=False)
    return {axis: digit_of(number, below, count) for (axis, count), below in pairs}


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
        self, writer: CudaWriter, halo: Halo, filters: Buffer, step: Pass, memory: Memory
    ) -> None:
        self.writer, self.halo, self.step, self.memory = writer, halo, step, memory
        self.anchor, self.axes, self.filters = halo.anchor, halo.anchor.axes, filters
        writer.names.taken.update(_OWN_NAMES)
        self.boxes = halo.boxes(step.tile)
        # If one chunk holds all channels, it serves every turn.
        self.keeps_image = halo.chunks == 1

    def write(self, summary: str) -> Launch:
        writer, halo = self.writer, self.halo
        self._write_setup()
        with writer.block(f"if ({GROUP} == {halo.groups})"):
            if halo.groups == 2:
                writer.line(f"lower_registers<{LOADER_REGISTERS}>();")
            with writer.block(f"if ({THREAD} < {halo.loaders})"):
                self._load_images()
            if halo.streams:
                with writer.block(f"else if ({THREAD} == {halo.loaders})"):
                    self._stream_filters()
        with writer.block("else"):
            if halo.groups == 2:
                writer.line(f"raise_registers<{MULTIPLIER_REGISTERS}>();")
            self._multiply_and_finish()
        boxes = math.prod(self.boxes.values())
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
        if halo.planes == 1:
            writer.section("Each stage's second plane stays zero.")
            every = f"at < {stages * halo.image_units}; at += {128 * halo.groups + 128}"
            with writer.block(f"for (int at = threadIdx.x; {every})"):
                writer.line(f"store_shared(images.start + at * {UNIT_BYTES}, 0, 0, 0, 0);")
        with writer.block("if (threadIdx.x == 0)"):
            writer.line(f"images.init({halo.loaders}, {4 * halo.groups});")
            writer.line(f"filters.init(1, {4 * halo.groups});")
        writer.line("publish_shared();")
        writer.line("__syncthreads();")
        if not halo.streams:
            size, source = halo.filter_units * UNIT_BYTES, writer.pointer(self.filters)
            with writer.block("if (threadIdx.x == 0)"):
                writer.line(f"barrier_expect(filters.full(), {size});")
                writer.line(f"bulk_copy(filters.here(), {source}, {size}, filters.full());")

    def _each_box(self) -> AbstractContextManager[None]:
        steps = f"box < {math.prod(self.boxes.values())}; box += gridDim.x"
        return self.writer.block(f"ROLLED for (index box = blockIdx.x; {steps})")

    def _corner(self) -> dict[int, str]:
        """The box's first cell, and its place in the batch."""
        return {
            axis: self.writer.let(f"{self.axes[axis]}_box", times(n, self.halo.box.get(axis, 1)))
            for axis, n in _digits("box", self.boxes).items()
        }

    def _each_phase(self) -> Iterator[list[Product]]:
        """Yields within the branch of a turn that has this phase."""
        count = len(self.halo.products)
        for phase, products in enumerate(self.halo.products):
            test = f"if (turn % {count} == {phase})" * (phase < count - 1)
            with self.writer.block("else " * (phase > 0) + test) if count > 1 else nullcontext():
                yield products

    @property
    def _column(self) -> str:
        return digit_of("turn", len(self.halo.products), self.halo.columns)

    def _load_images(self) -> None:
        writer, halo = self.writer, self.halo
        writer.section("These threads bring the image.")
        pixels = -(-halo.plane // (halo.loaders * halo.rounds))
        loads = 1 if self.keeps_image else halo.turns * halo.chunks
        depth = halo.planes * UNIT_CHANNELS
        with self._each_box(), writer.loop("chunk", loads, False):
            corner = self._corner()
            with writer.loop("first", halo.plane, False, pixels * halo.loaders):
                place = f"first + each * {halo.loaders} + {THREAD}"
                writer.line(f"float held[{pixels}][{depth}];")
                with writer.loop("each", pixels, True):
                    self._load_pixel(corner, writer.let("place", place), depth)
                writer.line("if (first == 0) images.await_empty();")
                with writer.loop("each", pixels, True), writer.loop("plane", halo.planes, True):
                    at = writer.let("place", place)
                    values = (f"round_tf32(held[each][plane * 4 + {c}])" for c in range(4))
                    address = f"images.here() + (plane * {halo.plane} + {at}) * {UNIT_BYTES}"
                    store = f"store_shared({address}, {', '.join(values)});"
                    writer.line(f"if ({at} < {halo.plane}) {store}")
            writer.line("publish_shared();")
            writer.line("barrier_arrive(images.full());")
            writer.line("images.advance();")

    def _load_pixel(self, corner: dict[int, str], place: str, depth: int) -> None:
        writer, halo, image = self.writer, self.halo, self.anchor.image
        channel = writer.let("channel", times(digit_of("chunk", 1, halo.chunks), depth))
        offsets = [times(corner[0], image.strides[0]), times(channel, image.strides[1])]
        present = [f"{place} < {halo.plane}"]
        for axis, offset in _digits(place, halo.extents).items():
            advance = halo.cells[axis].advance
            if axis == max(halo.cells):
                run = halo.extents[axis] // advance
                remainder = digit_of(offset, run, advance)
                offset = total([times(digit_of(offset, 1, run), advance), remainder])
            position = total([times(corner[axis], advance), offset, halo.cells[axis].lowest])
            position = writer.let(self.axes[axis], position)
            present += [f"{position} >= 0"] * (halo.cells[axis].lowest < 0)
            present.append(f"{position} < {image.shape[axis]}")
            offsets.append(times(position, image.strides[axis]))
        inside = writer.let("present", all_of(present))
        source = total([writer.pointer(self.memory.inputs[self.anchor.rows]), *offsets])
        source = writer.let("source", source)
        if image.shape[1] % depth:
            inside += f" && {channel} + c < {image.shape[1]}"
        with writer.loop("c", depth, True):
            writer.line(f"held[each][c] = {inside} ? {source}[c * {image.strides[1]}] : 0.0f;")

    def _pieces(self, products: Sequence[Product]) -> list[list[int]]:
        """The taps that share a stage of the weights."""
        taps = sorted({each.tap for each in products})
        size = self.halo.piece_taps if self.halo.streams else len(taps)
        return [taps[first : first + size] for first in range(0, len(taps), size)]

    def _first_tap(self) -> str:
        """Of the turn's chunk, among all of the packed filter's."""
        chunk = total([times(self._column, self.halo.chunks), "chunk"])
        return self.writer.let("first_tap", times(chunk, self.halo.taps))

    def _stream_filters(self) -> None:
        writer, halo, size = self.writer, self.halo, self.halo.tap_units * UNIT_BYTES
        writer.section("This thread brings the weights, a few taps at a time.")
        with self._each_box(), writer.loop("turn", halo.turns, False):
            for products in self._each_phase():
                with writer.loop("chunk", halo.chunks, False):
                    first = self._first_tap()
                    for piece in self._pieces(products):
                        writer.line("filters.await_empty();")
                        writer.line(f"barrier_expect(filters.full(), {len(piece) * size});")
                        for at, tap in enumerate(piece):
                            source = f"{writer.pointer(self.filters)} + ({first} + {tap}) * {size // 4}"
                            target = f"filters.here() + {at * size}"
                            writer.line(f"bulk_copy({target}, {source}, {size}, filters.full());")
                        writer.line("filters.advance();")

    def _multiply_and_finish(self) -> None:
        writer, halo = self.writer, self.halo
        writer.section("Each of these warp groups multiplies its share of a box, and runs the tail.")
        cuts = {axis: halo.box[axis] // size for axis, size in halo.share.items()}
        shares = {
            axis: writer.let(f"{self.axes[axis]}_share", times(number, halo.share[axis]))
            for axis, number in _digits(GROUP, cuts).items()
        }
        own = total(times(cells, halo.cell_pitch(a) * UNIT_BYTES) for a, cells in shares.items())
        scratch = f"({BARRIER_UNITS} + {GROUP} * {SCRATCH_UNITS}) * {UNIT_BYTES}"
        writer.line(f"const unsigned {SCRATCH} = shared + {scratch};")
        take_image = f"pixels = {total(['images.take()', expression_in_cpp(own)])};"
        writer.line("unsigned pixels, taps;")
        writer.line(f"float acc[{halo.patches * halo.slots}][{halo.width // 2}];")
        self._write_multiply()
        if not halo.streams:
            writer.line("const unsigned resident = filters.take();")
        self._stagger()
        with self._each_box():
            if self.keeps_image:
                writer.line(take_image)
            with writer.loop("turn", halo.turns, False):
                self._each_accumulator("{0} = 0.0f, pin({0});")
                for products in self._each_phase():
                    self._write_products(products, take_image)
                is_last = f"if (turn == {halo.turns - 1}) " * self.keeps_image
                writer.line(f"{is_last}images.release();")
                self._each_accumulator("pin({0});")
                self._write_tail(shares)

    def _stagger(self) -> None:
        halo = self.halo
        products = len(halo.products[0]) * halo.chunks * halo.planes / 2 * halo.patches
        delay = min(round(products * halo.width * NANOSECONDS_PER_COLUMN), LONGEST_STAGGER)
        if halo.groups > 1:
            self.writer.section("Out of step, one group's tail runs under another's products.")
            self.writer.line("barrier_wait(images.full(), 0);")
            self.writer.line(f"if ({GROUP}) sleep_for({GROUP} * {delay});")

    def _each_accumulator(self, statement: str) -> None:
        count = self.halo.width // 2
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
            writer.loop("plane", halo.planes, True, 2),
            writer.loop("patch", halo.patches, True),
        ):
            places = _digits("patch", counts).items()
            offsets = (times(n, halo.patch[axis] * halo.cell_pitch(axis)) for axis, n in places)
            pixel = total(["pixel", f"plane * {halo.plane}", *offsets])
            left = writer.let("left", f"matrix(pixels, {pixel}, pixel_gap, {step})")
            tap = f"(tap * {halo.planes} + plane) * {halo.width}"
            right = writer.let("right", f"matrix(taps, {tap}, tap_gap, 8)")
            sums = f"acc[patch * {halo.slots} + slot]"
            writer.line(f"add_product<{halo.width}>({sums}, {left}, {right});")

    def _write_products(self, products: Sequence[Product], take_image: str) -> None:
        """A stage is given back once the products after its own are under way."""
        writer, halo = self.writer, self.halo
        with writer.loop("chunk", halo.chunks, False):
            if not self.keeps_image:
                writer.line(take_image)
            for number, piece in enumerate(self._pieces(products)):
                if halo.streams:
                    writer.line("taps = filters.take();")
                else:
                    size = halo.tap_units * UNIT_BYTES
                    writer.line(f"taps = resident + {self._first_tap()} * {size};")
                writer.line("begin_products();")
                for arguments in self._arguments([p for p in products if p.tap in piece], piece):
                    writer.line(f"multiply({', '.join(map(str, arguments))});")
                writer.line("commit_products();")
                writer.line("await_products<1>();")
                spent = ["filters"] * halo.streams + ["images"] * (not number and halo.chunks > 1)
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
        writer, halo, corner = self.writer, self.halo, self._corner()
        origins = {0: corner[0], CHANNELS: times(self._column, halo.width)}
        for axis, phase in _digits("turn", halo.phases).items():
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
        unused = {axis: iter(own) for axis, own in halo.bits.items()}
        for dim in sorted(self.step.tile.dims, key=lambda dim: dim.digits[0].grain):
            count = dim.block.bit_length() - 1
            bits[dim] = [*itertools.islice(unused.get(dim.digits[0].axis, iter(())), count)]
        pair, _, _, *eights = halo.bits[CHANNELS]
        tile = digit_of(REGISTER, 2, halo.patches * halo.slots)
        within = number_of([pair, Bit(False, 1), *eights])
        self.writer.section("The tail, on the tile in registers.")
        with self._placed(shares) as numbers:
            tail = CudaTail(self.writer, self.step, self.memory, self.axes, numbers, bits)
            tail.write(self.anchor, f"acc[{tile}][{within}]")
