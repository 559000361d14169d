"""Writes the part of a halo kernel that fills shared memory.

Each box of the image is copied once, from any layout, through the prologue and rounded. So no
packed image is needed, and no pixel is fetched again for another tap. Where that is too slow for
the products, the image is packed after all, and bulk copies bring its rows.
"""

from collections.abc import Mapping

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen.cuda.loops import Loops, digits_by_axis
from kernelwright.compiler.codegen.cuda.registers import THREAD
from kernelwright.compiler.codegen.prologue import Pixels, apply_prologue
from kernelwright.compiler.codegen.writer import Buffer, all_of, digit_of, times, total
from kernelwright.compiler.schedule.halo import CHANNELS, UNIT_BYTES, UNIT_CHANNELS


class Loaders:
    def __init__(
        self, loops: Loops, image: Buffer, filters: Buffer, inputs: Mapping[str, Buffer]
    ) -> None:
        self.loops, self.image, self.filters, self.inputs = loops, image, filters, inputs
        self.writer, self.halo, self.axes = loops.writer, loops.halo, loops.axes

    def write(self) -> None:
        with self.writer.block(f"if ({THREAD} < {self.halo.loaders})"):
            self._copy_images() if self.halo.schedule.pack_input else self._load_images()
        if self.halo.streams:
            with self.writer.block(f"else if ({THREAD} == {self.halo.loaders})"):
                self._stream_filters()

    def _copy_images(self) -> None:
        writer, halo, strides = self.writer, self.halo, self.image.spec.strides
        writer.section("These threads bring the packed image, a row at a time.")
        if any((self.loops.boxes[a] - 1) * n >= halo.cells[a].count for a, n in halo.box.items()):
            raise IllegalSchedule("a box would lie past the end of the packed image")
        (_, width), *slower = halo.extents.items()
        rows, size = halo.planes * halo.plane // width, width * UNIT_BYTES
        with self.loops.each_box(), writer.loop("chunk", halo.fills, False):
            corner = self.loops.corner()
            own = f"({rows + halo.loaders - 1} - {THREAD}) / {halo.loaders}"
            writer.line("images.await_empty();")
            writer.line(f"barrier_expect(images.full(), {own} * {size});")
            steps = f"index row = {THREAD}; row < {rows}; row += {halo.loaders}"
            with writer.block(f"ROLLED for ({steps})"):
                places = digits_by_axis("row", dict(slower) | {CHANNELS: halo.planes})
                offsets = [times(place, strides[axis]) for axis, place in places.items()]
                offsets += [times(corner[a], halo.cells[a].advance * strides[a]) for a in halo.box]
                offsets += [times(digit_of("chunk", 1, halo.chunks), halo.planes * strides[1])]
                first = [writer.pointer(self.image), times(corner[0], strides[0])]
                source = writer.let("source", total([*first, *offsets]))
                target = f"images.here() + row * {size}"
                writer.line(f"bulk_copy({target}, {source}, {size}, images.full());")
            writer.line("images.advance();")

    def _load_images(self) -> None:
        writer, halo = self.writer, self.halo
        writer.section("These threads bring the image.")
        pixels = -(-halo.plane // (halo.loaders * halo.rounds))
        depth = halo.planes * UNIT_CHANNELS
        with self.loops.each_box(), writer.loop("chunk", halo.fills, False):
            corner = self.loops.corner()
            with writer.loop("first", halo.plane, False, pixels * halo.loaders):
                place = f"first + each * {halo.loaders} + {THREAD}"
                writer.line(f"float held[{pixels}][{depth}];")
                with writer.loop("each", pixels, True):
                    self._load_pixel(self._located(corner, writer.let("place", place)), depth)
                if halo.anchor.prologue:  # once all loads are under way
                    with writer.loop("c", depth, True), writer.loop("each", pixels, True):
                        self._apply_prologue(self._located(corner, writer.let("place", place)))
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

    def _located(self, corner: dict[int, str], place: str) -> Pixels:
        """The pixel at this place in a plane, in the chunk's first channel."""
        writer, halo, image = self.writer, self.halo, self.halo.anchor.image
        depth = halo.planes * UNIT_CHANNELS
        channel = writer.let("channel", times(digit_of("chunk", 1, halo.chunks), depth))
        positions, inside = {0: corner[0], CHANNELS: channel}, {}
        for axis, offset in digits_by_axis(place, halo.extents).items():
            advance = halo.cells[axis].advance
            if axis == max(halo.cells):
                run = halo.extents[axis] // advance
                remainder = digit_of(offset, run, advance)
                offset = total([times(digit_of(offset, 1, run), advance), remainder])
            position = total([times(corner[axis], advance), offset, halo.cells[axis].lowest])
            position = positions[axis] = writer.let(self.axes[axis], position)
            starts = [f"{position} >= 0"] * (halo.cells[axis].lowest < 0)
            inside[axis] = all_of([*starts, f"{position} < {image.shape[axis]}"])
        present = writer.let("present", all_of([f"{place} < {halo.plane}", *inside.values()]))
        return Pixels(positions, inside, present)

    def _has_channel(self, pixel: Pixels) -> str:
        channels = self.halo.anchor.image.shape[CHANNELS]
        is_ragged = channels % (self.halo.planes * UNIT_CHANNELS) > 0
        return f"{pixel.positions[CHANNELS]} + c < {channels}" * is_ragged

    def _load_pixel(self, pixel: Pixels, depth: int) -> None:
        writer, anchor = self.writer, self.halo.anchor
        strides = anchor.image.strides
        offsets = (times(position, strides[axis]) for axis, position in pixel.positions.items())
        source = writer.let("source", total([writer.pointer(self.image), *offsets]))
        inside = " && ".join(filter(None, [pixel.present, self._has_channel(pixel)]))
        with writer.loop("c", depth, True):
            writer.line(f"held[each][c] = {inside} ? {source}[c * {strides[CHANNELS]}] : 0.0f;")

    def _apply_prologue(self, pixel: Pixels) -> None:
        channel = self.writer.let("own_channel", total([pixel.positions[CHANNELS], "c"]))
        exists = self._has_channel(pixel)
        element = Pixels(
            {**pixel.positions, CHANNELS: channel},
            {**pixel.inside, CHANNELS: exists},
            all_of([pixel.present, exists]),
        )
        value = apply_prologue(self.writer, self.halo.anchor, self.inputs, "held[each][c]", element)
        self.writer.assign("held[each][c]", value)

    def _stream_filters(self) -> None:
        writer, halo, size = self.writer, self.halo, self.halo.tap_units * UNIT_BYTES
        writer.section("This thread brings the weights, a few taps at a time.")
        with self.loops.each_box(), writer.loop("turn", halo.turns, False):
            for products in self.loops.each_phase():
                with writer.loop("chunk", halo.chunks, False):
                    first = self.loops.first_tap()
                    for piece in self.loops.pieces(products):
                        writer.line("filters.await_empty();")
                        writer.line(f"barrier_expect(filters.full(), {len(piece) * size});")
                        for at, tap in enumerate(piece):
                            source = (
                                f"{writer.pointer(self.filters)} + ({first} + {tap}) * {size // 4}"
                            )
                            target = f"filters.here() + {at * size}"
                            writer.line(f"bulk_copy({target}, {source}, {size}, filters.full());")
                        writer.line("filters.advance();")
