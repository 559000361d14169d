"""Writes the kernels that pack a factor: a padded copy, and a convolution's filter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelwright.compiler.codegen.prologue import Pixels
from kernelwright.compiler.codegen.writer import (
    Buffer,
    Count,
    Launch,
    Writer,
    all_of,
    blocks,
    digit_of,
    grouped,
    masked,
    multiple,
    times,
    total,
)
from kernelwright.compiler.graph.ir import Computation, Convolution
from kernelwright.compiler.schedule.cells import Cells
from kernelwright.compiler.schedule.tile import power_of_two

ELEMENTS_PER_PROGRAM = 2048
FEW_CHANNELS = 8  # up to here a warp covers whole sectors of a planar image without transposing


@dataclass(frozen=True)
class Extent:
    """One dimension of a copy: ``length`` positions from ``start``, zero outside the source."""

    name: str
    size: int
    stride: int
    start: int
    length: int
    is_first_axis: bool = False


def by_phase(phase: str, numbers: Sequence[int]) -> str:
    """An expression that picks ``numbers[phase]``."""
    expression = str(numbers[-1])
    for index in reversed(range(len(numbers) - 1)):
        if len(set(numbers[index:])) > 1:
            expression = f"tl.where({phase} == {index}, {numbers[index]}, {expression})"
    return expression


def _grid_2d(
    writer: Writer, names: tuple[str, str], sizes: tuple[int, int], widest: int, live: Count = 0
) -> tuple[str, str, Count]:
    """Index vectors for a tile of a matrix, and the tile count. The first index is fastest.

    ``live`` is the second size at run time, if it may be smaller.
    """
    fast_block = min(power_of_two(sizes[0]), widest)
    slow_block = min(power_of_two(sizes[1]), ELEMENTS_PER_PROGRAM // fast_block)
    fast_tiles, slow_tiles = -(-sizes[0] // fast_block), blocks(live or sizes[1], slow_block)
    fast_start = times(digit_of(writer.program_id(), 1, fast_tiles), fast_block)
    slow_start = times(digit_of(writer.program_id(), fast_tiles, None), slow_block)
    fast = writer.let(names[0], total([fast_start, f"{writer.arange(fast_block)}[:, None]"]))
    slow = writer.let(names[1], total([slow_start, f"{writer.arange(slow_block)}[None, :]"]))
    return fast, slow, multiple(slow_tiles, fast_tiles)


def _pixels(
    writer: Writer, extents: Sequence[Extent], k: str, position: str, live: Count, present: str
) -> Pixels:
    """Where a copy's elements lie in an image whose extents are batch, space, group, channel."""
    batch, *spatial, group, channel = extents
    first = times(digit_of(position, 1, group.length), channel.size)
    positions = {1: writer.let("channel", total([first, k]))}
    inside, below = {0: f"{position} < {live}", 1: f"{k} < {channel.size}"}, group.length
    for axis, e in reversed(list(enumerate(spatial, start=2))):
        index = total([f"{position} // {below} % {e.length}", e.start])
        positions[axis] = index = f"({index})"
        inside[axis] = all_of([f"{index} >= 0", f"{index} < {e.size}"])
        below *= e.length
    positions[0] = writer.let(batch.name, digit_of(position, below, None))
    return Pixels(positions, inside, present)


def write_copy(
    writer: Writer,
    source: Buffer,
    packed: Buffer,
    extents: Sequence[Extent],
    tf32: bool,
    non_finite: Buffer | None = None,
    prologue: Callable[[str, Pixels], str] | None = None,
    in_parts: bool = False,
) -> Launch:
    """Copy into a dense buffer whose fastest dimension is the last extent.

    ``in_parts``, the buffer holds all high parts in TF32, and then what they leave.
    """
    *outer, inner = extents
    positions = math.prod(extent.length for extent in outer)
    live = writer.scaled(positions) if extents[0].is_first_axis else positions
    k, position, programs = _grid_2d(
        writer, (inner.name, "position"), (inner.length, positions), 64, live
    )
    stored = all_of([f"{position} < {live}", f"{k} < {inner.length}"])

    # Dimensions that nest without padding stay one, so that Triton sees a contiguous run.
    runs: list[Extent] = []
    for e in (
        extent for extent in outer if (extent.start, extent.length, extent.size) != (0, 1, 1)
    ):
        plain = all((x.start, x.length) == (0, x.size) for x in (e, *runs[-1:]))
        if runs and plain and runs[-1].stride == e.size * e.stride:
            major = runs.pop()
            e = Extent(major.name + e.name, major.size * e.size, e.stride, 0, major.size * e.size)
        runs.append(e)
    offsets = [times(k, inner.stride) if inner.stride else f"{k} * 0"]
    present, below = [f"{position} < {live}", f"{k} < {inner.size}"], positions
    for run in runs:
        below //= run.length
        index = digit_of(position, below, None if run is runs[0] else run.length)
        index = writer.let(run.name, total([index, run.start]))
        offsets.append(times(index, run.stride))
        present += [f"{index} >= 0"] * (run.start < 0)
        present += [f"{index} < {run.size}"] * (run.start + run.length > run.size)
    if not any(run.stride and run.length > 1 for run in runs):
        offsets.append(f"{position} * 0")  # the address must span the mask's lanes
    mask = writer.let("present", all_of(present))
    offset = writer.let("offsets", total(offsets))
    if inner.stride == 1 or inner.length <= FEW_CHANNELS:
        load = f"tl.load({writer.pointer(source)} + {offset}{masked(mask, '0.0')})"
    else:
        width = 1
        ends_anywhere = len(runs) == 1 and isinstance(live, str)
        if runs and (runs[-1].stride, runs[-1].start) == (1, 0) and not ends_anywhere:
            strides = [inner.stride, *(run.stride for run in runs[:-1])]
            block = min(power_of_two(positions), source.widest_vector)
            width = math.gcd(block, runs[-1].size, runs[-1].length, *strides)
        load = f"load_flat({writer.pointer(source)}, {offset}, {width}{masked(mask)})"
        load = f"tl.reshape({load}, {offset}.shape)"
    value = writer.let("value", load)
    if prologue:
        value = prologue(value, _pixels(writer, extents, k, position, live, mask))
    if non_finite:
        finite = f'tl.abs({value}.to(tl.float32)) < float("inf")'
        with writer.block(f"if tl.sum(tl.where({finite}, 0, 1)) != 0:"):
            writer.line(f"tl.store({writer.pointer(non_finite)}, 1)")
    address = f"{writer.pointer(packed)} + {position} * {inner.length} + {k}"
    if in_parts:
        whole, value = value, writer.let("high", f"high_part({value})")
        low = f"{address} + {positions * inner.length}"
        writer.line(f"tl.store({low}, low_part({whole}, {value}){masked(stored)})")
    writer.line(f"tl.store({address}, {f'round_tf32({value})' if tf32 else value}{masked(stored)})")
    layout = ", ".join(extent.name for extent in extents)
    form = ", rounded to TF32" * tf32 + ", in a high and a low part" * in_parts
    summary = f"Copies {source.name} to a zero-padded [{layout}]{form}."
    return writer.finish(summary, programs)


def write_filter_pack(
    writer: Writer,
    computation: Computation,
    cells: dict[int, Cells],
    buffers: tuple[Buffer, Buffer, Buffer | None],
    channels: int,
) -> Launch:
    anchor, (weight, packed, non_finite) = computation.anchor, buffers
    assert isinstance(anchor, Convolution)
    *_, outputs, depth = packed.spec.shape
    columns = packed.spec.numel // depth
    k, column, programs = _grid_2d(writer, ("k", "column"), (depth, columns), 128)
    out_stride, in_stride = anchor.weight.strides[:2][:: -1 if anchor.transposed else 1]
    c_in = writer.let("c_in", f"{k} % {channels}")
    inputs = anchor.image.shape[1] // anchor.groups
    own = outputs // anchor.groups if anchor.transposed else outputs
    offsets = [f"{column} % {own} * {out_stride}", f"{c_in} * {in_stride}"]
    if own < outputs:  # a transposed filter has its groups along the input channels
        offsets.append(f"{column} % {outputs} // {own} * {inputs * in_stride}")
    in_buffer = writer.let("in_buffer", f"({column} < {columns}) & ({k} < {depth})")
    real = [in_buffer, f"{c_in} < {inputs}"]
    rest, below = writer.let("taps", f"{k} // {channels}"), outputs
    for axis, cell in reversed(cells.items()):
        name, slide = anchor.axes[axis], cell.slide
        r = writer.let(f"{name}_inner", digit_of(column, below, cell.size))
        below *= cell.size
        taps = writer.let(f"{name}_taps", by_phase(r, [max(taps, 1) for taps in cell.taps]))
        offset = total([by_phase(r, cell.starts), times(f"{rest} % {taps}", cell.step)])
        rest = writer.let("taps", f"{rest} // {taps}")
        if anchor.transposed:
            distance = (
                f"{total([r, slide.padding - cell.shift])} - {grouped(offset)} * {slide.stride}"
            )
        else:
            distance = total([offset, slide.padding, times(r, -slide.stride)])
        distance = writer.let(f"{name}_tap", distance)
        real += [f"{distance} >= 0", f"{distance} < {slide.size * slide.dilation}"]
        real += [f"{distance} % {slide.dilation} == 0"] * (slide.dilation > 1)
        offsets.append(times(digit_of(distance, slide.dilation, None), anchor.weight.strides[axis]))
    mask = writer.let("real", all_of([*real, f"{rest} == 0"]))
    address = total([writer.pointer(weight), *offsets])
    value = writer.let("value", f"tl.load({address}{masked(mask, '0.0')}).to(tl.float32)")
    if computation.tf32:
        value = writer.let("rounded", f"round_tf32({value})")
    if non_finite:
        writer.section("-0.0 marks a gap, so that the product can tell it from a weight of zero.")
        bits = f"tl.where({value} == 0, 0, {value}.to(tl.int32, bitcast=True))"
        marked = f"tl.where({mask}, {bits}, tl.full((), -(2**31), tl.int32))"
        value = writer.let("marked", f"{marked}.to(tl.float32, bitcast=True)")
        if not non_finite.zeroed:
            first = f"{writer.program_id()} == 0"
            writer.line(f"tl.store({writer.pointer(non_finite)}, 0, mask={first})")
    address = f"{writer.pointer(packed)} + {column} * {depth} + {k}"
    writer.line(f"tl.store({address}, {value}{masked(in_buffer)})")
    summary = "Lays the filter out as [place in cell, output channel, tap, input channel]."
    return writer.finish(summary, programs)
