"""Writes a kernel that computes a depthwise convolution tap by tap, then its tail.

No channel is summed, so tensor cores have nothing to do. Merged neighbours along one axis have an
accumulator each, and share the pixels that they load.
"""

import math
from collections.abc import Sequence

from kernelwright.compiler.codegen.factors import Factors
from kernelwright.compiler.codegen.indexing import Indexer, tile_count, tile_numbers
from kernelwright.compiler.codegen.product import as_tile, side_lanes, tile_lanes
from kernelwright.compiler.codegen.prologue import Pixels, apply_prologue
from kernelwright.compiler.codegen.tail import Memory, Tail
from kernelwright.compiler.codegen.writer import (
    Launch,
    Writer,
    all_of,
    digit_of,
    masked,
    times,
    total,
)
from kernelwright.compiler.graph.ir import Convolution, Term
from kernelwright.compiler.schedule.cells import Cells
from kernelwright.compiler.schedule.passes import Pass
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.tile import Side


def _joined(accumulators: Sequence[str]) -> str:
    """One tensor whose last dimensions count through them in binary."""
    if len(accumulators) == 1:
        return accumulators[0]
    return f"tl.join({_joined(accumulators[::2])}, {_joined(accumulators[1::2])})"


class DirectKernel:
    def __init__(
        self,
        writer: Writer,
        anchor: Convolution,
        cells: dict[int, Cells],
        factors: Factors,
        step: Pass,
        memory: Memory,
    ) -> None:
        self.writer, self.anchor, self.step, self.memory = writer, anchor, step, memory
        [(self.along, self.cell)] = cells.items()
        self.image, self.filter = factors.rows.buffer, factors.columns
        self.filter_strides = factors.tap_strides
        self.positions: dict[int, str] = {}  # in the image, of the pixels being loaded
        self.inside: dict[int, str] = {}

    def write(self, summary: str, schedule: Schedule) -> Launch:
        writer, tile, axes = self.writer, self.step.tile, self.anchor.axes
        vectors = [dim for dim in tile.dims if dim.block > 1]
        merged = [
            dim
            for dim in vectors
            if any(d.axis == self.along and d.grain < self.cell.size for d in dim.digits)
        ]
        merged.sort(key=lambda dim: -dim.digits[0].grain)
        rows = [dim for dim in vectors if dim.side == Side.ROW and dim not in merged]
        columns = [dim for dim in vectors if dim.side == Side.COLUMN]
        numbers = tile_numbers(writer, tile, axes, writer.program_id(), tile.dims)

        # Channels are masked and not clamped, so that Triton sees them as contiguous.
        lane, lanes = side_lanes(writer, "column", columns)
        channel = Indexer(writer, tile, axes, numbers, lanes, "column_").position(1, 1)
        channel = writer.let("channel", f"({total([channel, f'{lane} * 0'])})[None, :]")
        self.positions[1], self.inside[1] = channel, f"{channel} < {self.anchor.groups}"
        lane, lanes = side_lanes(writer, "row", rows)
        indexer = Indexer(writer, tile, axes, numbers, lanes, "row_", clamp=True)
        for axis in (0, *self.anchor.slides):
            term = Term(axis, 1, self.anchor.output.shape[axis], 1)
            if axis == self.along:
                term = Term(axis, self.cell.size, self.cell.count, self.cell.advance)
            position = total([indexer.offset([term]), f"{lane} * 0"])
            self.positions[axis] = writer.let(f"{axes[axis]}_first", f"({position})[:, None]")

        shape = tuple(math.prod(dim.block for dim in dims) for dims in (rows, columns))
        count = math.prod(dim.block for dim in merged)
        sums = [writer.variable("acc", f"tl.zeros({shape}, tl.float32)") for _ in range(count)]
        # Triton would load a row of weights as wide as the program once, and pass it around slowly.
        is_wide = shape[1] >= 32 * schedule.warps
        self._write_taps(sums, schedule.pipeline, f"{lane}[:, None] * 0" if is_wide else "0")

        writer.section("The tail, on the tile in registers.")
        acc = as_tile(writer, _joined(sums), [*rows, *columns, *merged], tile, reshape=True)
        indexer = Indexer(writer, tile, axes, numbers, tile_lanes(writer, tile.dims))
        order = [*merged, *columns, *rows]
        Tail(self.step, self.memory, indexer, order).write({self.anchor: acc})
        return writer.finish(summary, tile_count(writer, tile, tile.dims), schedule.warps)

    def _write_taps(self, sums: list[str], rows_in_flight: int, first_weight: str) -> None:
        writer, anchor = self.writer, self.anchor
        others = {axis: slide for axis, slide in anchor.slides.items() if axis != self.along}
        below = math.prod(slide.size for slide in others.values())
        loop = "tl.static_range" if below <= rows_in_flight else "range"
        row = writer.names.fresh("filter_row")
        with writer.block(f"for {row} in {loop}({below}):"):
            weights = [f"{self.positions[1]} * {self.filter.stride}", first_weight]
            for axis, slide in others.items():
                below //= slide.size
                tap, name = digit_of(row, below, slide.size), f"{anchor.axes[axis]}_tap"
                weights.append(times(tap, self.filter_strides[axis]))
                output, whole = self.positions[axis], ""
                if anchor.transposed:
                    spread = total([output, slide.padding, times(tap, -slide.dilation)])
                    spread = writer.let(name, spread)
                    whole = f"{spread} % {slide.stride} == 0" * (slide.stride > 1)
                    position = digit_of(spread, slide.stride, None)
                else:
                    reach = times(tap, slide.dilation)
                    position = total([times(output, slide.stride), reach, -slide.padding])
                position = self.positions[axis] = writer.let(name, position)
                bounds = [f"{position} >= 0", f"{position} < {anchor.image.shape[axis]}"]
                self.inside[axis] = writer.let("inside", all_of([*bounds, whole]))
            pointer = total([writer.pointer(self.filter.buffer), *weights])
            self._write_row(sums, writer.let("weight_ptrs", pointer))

    def _write_row(self, sums: list[str], weights: str) -> None:
        """The taps along the merged axis. Each pixel is loaded once, for all that read it."""
        writer, slide = self.writer, self.cell.slide
        readers: dict[int, list[tuple[str, int]]] = {}
        for place, acc in enumerate(sums):
            for tap in range(slide.size):
                reach = tap * slide.dilation - slide.padding
                offset, apart = place * slide.stride + reach, 0
                if self.anchor.transposed:
                    offset, apart = divmod(place - self.cell.shift - reach, slide.stride)
                if not apart:
                    readers.setdefault(offset, []).append((acc, tap))
        strides = self.anchor.image.strides
        steps = [
            f"{self.positions[axis]} * {strides[axis]}" for axis in (0, *self.anchor.slides, 1)
        ]
        pointers = writer.let("pixel_ptrs", f"{writer.pointer(self.image)} + ({total(steps)})")
        for offset in sorted(readers):
            pixels = self._load_pixels(pointers, offset)
            for acc, tap in readers[offset]:
                address = total([weights, tap * self.filter_strides[self.along]])
                load = f"tl.load({address}{masked(self.inside[1], '0.0')}).to(tl.float32)"
                writer.line(f"{acc} += {pixels} * {writer.let('weights', load)}")

    def _bounds(self, offset: int) -> dict[int, str]:
        first, size = self.positions[self.along], self.anchor.image.shape[self.along]
        overhangs = (self.cell.count - 1) * self.cell.advance + offset >= size
        bounds = [f"{first} >= {-offset}" * (offset < 0), f"{first} < {size - offset}" * overhangs]
        return {**self.inside, self.along: all_of(bounds)}

    def _load_pixels(self, pointers: str, offset: int) -> str:
        writer, anchor, inside = self.writer, self.anchor, self._bounds(offset)
        present = writer.let("present", all_of(inside.values()))
        address = total([pointers, offset * anchor.image.strides[self.along]])
        loaded = writer.let("loaded", f"tl.load({address}{masked(present, '0.0')})")
        if anchor.prologue:
            positions = {**self.positions, self.along: total([self.positions[self.along], offset])}
            pixels = Pixels(positions, inside, present)
            loaded = apply_prologue(writer, anchor, self.memory.inputs, loaded, pixels)
        return writer.let("pixels", f"{loaded}.to(tl.float32)")
