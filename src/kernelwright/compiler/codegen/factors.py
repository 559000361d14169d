"""Prepares the two factors of an anchor so that tensor cores can stream them.

Tensor cores want the summed dimension contiguous, and TF32 operands already rounded. Packing
kernels arrange that on every call, so weights stay live.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelwright.base.tensors import TensorSpec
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
from kernelwright.compiler.graph.ir import Computation, Convolution, Matmul, Term
from kernelwright.compiler.schedule.cells import Cells
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.tile import power_of_two

ELEMENTS_PER_PROGRAM = 2048
FEW_CHANNELS = 8  # up to here a warp covers whole sectors of a planar image without transposing
NewWriter = Callable[[str], Writer]


@dataclass(frozen=True)
class Factor:
    buffer: Buffer
    terms: tuple[Term, ...]  # where the run for an output position starts
    stride: int  # along the innermost run of the depth
    rounded: bool


@dataclass(frozen=True)
class Factors:
    rows: Factor
    columns: Factor
    run: int  # the depth's innermost digit: all of a matmul's, or a convolution's channels
    tap_strides: dict[int, int]  # per spatial axis, the stride in the packed image
    non_finite: Buffer | None  # set by packing if the image holds NaN or infinity
    weight_pack: Launch | None
    input_pack: Launch | None


@dataclass(frozen=True)
class _Extent:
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


def _vectorised(length: int, buffer: Buffer) -> int:
    return -(-length // buffer.widest_vector) * buffer.widest_vector


def _packed(role: str, source: Buffer, shape: Sequence[int]) -> Buffer:
    return Buffer(f"packed_{role}", TensorSpec.dense(tuple(shape), source.spec.dtype))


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


def _write_copy(
    writer: Writer,
    source: Buffer,
    packed: Buffer,
    extents: Sequence[_Extent],
    tf32: bool,
    non_finite: Buffer | None = None,
) -> Launch:
    """Copy into a dense buffer whose fastest dimension is the last extent."""
    *outer, inner = extents
    positions = math.prod(extent.length for extent in outer)
    live = writer.scaled(positions) if extents[0].is_first_axis else positions
    k, position, programs = _grid_2d(
        writer, (inner.name, "position"), (inner.length, positions), 64, live
    )
    stored = all_of([f"{position} < {live}", f"{k} < {inner.length}"])

    # Dimensions that nest without padding stay one, so that Triton sees a contiguous run.
    runs: list[_Extent] = []
    for e in (
        extent for extent in outer if (extent.start, extent.length, extent.size) != (0, 1, 1)
    ):
        plain = all((x.start, x.length) == (0, x.size) for x in (e, *runs[-1:]))
        if runs and plain and runs[-1].stride == e.size * e.stride:
            major = runs.pop()
            e = _Extent(major.name + e.name, major.size * e.size, e.stride, 0, major.size * e.size)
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
    if non_finite:
        finite = f'tl.abs({value}.to(tl.float32)) < float("inf")'
        with writer.block(f"if tl.sum(tl.where({finite}, 0, 1)) != 0:"):
            writer.line(f"tl.store({writer.pointer(non_finite)}, 1)")
    address = f"{writer.pointer(packed)} + {position} * {inner.length} + {k}"
    writer.line(f"tl.store({address}, {f'round_tf32({value})' if tf32 else value}{masked(stored)})")
    layout = ", ".join(extent.name for extent in extents)
    summary = f"Copies {source.name} to a zero-padded [{layout}]{', rounded to TF32' * tf32}."
    return writer.finish(summary, programs)


def _write_filter_pack(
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
    offsets = [f"{column} % {outputs} * {out_stride}", f"{c_in} * {in_stride}"]
    in_buffer = writer.let("in_buffer", f"({column} < {columns}) & ({k} < {depth})")
    real = [in_buffer, f"{c_in} < {anchor.image.shape[1]}"]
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


def _convolution_factors(
    computation: Computation,
    cells: dict[int, Cells],
    inputs: dict[str, Buffer],
    new: NewWriter,
    packed_once: bool,
) -> Factors:
    anchor = computation.anchor
    assert isinstance(anchor, Convolution)
    image, weight = inputs[anchor.rows], inputs[anchor.columns]
    (batch, channels_in, *_), strides = anchor.image.shape, anchor.image.strides
    channels = _vectorised(channels_in, image)
    has_gaps = any(cell.has_gaps for cell in cells.values())
    # Packing the filter clears the flag, which saves a launch, unless that happens only once.
    flag = Buffer("non_finite", TensorSpec.dense((1,), "int32"), zeroed=packed_once)
    non_finite = flag if has_gaps else None

    depth = channels * math.prod(max(cell.taps) for cell in cells.values())
    sizes = [cell.size for cell in cells.values()]
    filters = _packed("filter", weight, [*sizes, anchor.spans[1].count, depth])
    buffers = (weight, filters, non_finite)
    weight_pack = _write_filter_pack(new("pack_filter"), computation, cells, buffers, channels)
    column_terms = [Term(1, 1, anchor.spans[1].count, depth)]
    for (axis, cell), stride in zip(cells.items(), filters.spec.strides, strict=False):
        column_terms += [Term(axis, 1, cell.size, stride, wraps=True)] * (cell.size > 1)

    extents = [_Extent("n", batch, strides[0], 0, batch, is_first_axis=True)]
    for axis, cell in cells.items():
        size = anchor.image.shape[axis]
        # Covering the whole axis keeps an unpadded copy contiguous.
        length = max(cell.reach, size) if cell.lowest == 0 else cell.reach
        extents.append(_Extent(anchor.axes[axis], size, strides[axis], cell.lowest, length))
    extents.append(_Extent("c", channels_in, strides[1], 0, channels))
    packed = _packed("image", image, [extent.length for extent in extents])
    in_place = all(
        (e.start, e.length) == (0, e.size) and (e.size == 1 or e.stride == stride)
        for e, stride in zip(extents, packed.spec.strides, strict=True)
    )
    tap_strides = dict(zip(cells, packed.spec.strides[1:], strict=False))
    row_terms = [Term(0, 1, batch, packed.spec.strides[0])]
    row_terms += [Term(a, c.size, c.count, c.advance * tap_strides[a]) for a, c in cells.items()]
    if in_place and not computation.tf32 and not has_gaps:
        packed, input_pack = image, None
    else:
        writer = new("pack_image")
        input_pack = _write_copy(writer, image, packed, extents, computation.tf32, non_finite)
    rows = Factor(packed, tuple(row_terms), 1, rounded=True)
    columns = Factor(filters, tuple(column_terms), 1, rounded=True)
    return Factors(rows, columns, channels, tap_strides, non_finite, weight_pack, input_pack)


def _matmul_factors(
    computation: Computation, schedule: Schedule, inputs: dict[str, Buffer], new: NewWriter
) -> Factors:
    anchor = computation.anchor
    assert isinstance(anchor, Matmul)
    factors, packs = [], {}
    for role, source, strides, pack in (
        ("input", inputs[anchor.rows], anchor.row_strides, schedule.pack_input),
        ("weight", inputs[anchor.columns], anchor.column_strides, schedule.pack_weight),
    ):
        sizes = {axis: size for axis, size in enumerate(anchor.output.shape) if strides[axis]}
        steps = [strides[axis] for axis in sizes] + [strides[-1]]
        if pack:
            extents = [
                _Extent(anchor.axes[a], n, strides[a], 0, n, a == 0) for a, n in sizes.items()
            ]
            length = _vectorised(anchor.depth, source)
            extents.append(_Extent("k", anchor.depth, strides[-1], 0, length))
            packed = _packed(role, source, [*sizes.values(), length])
            writer = new(f"pack_{role}")
            packs[role] = _write_copy(writer, source, packed, extents, computation.tf32)
            source, steps = packed, list(packed.spec.strides)
        terms = [Term(a, 1, n, step) for (a, n), step in zip(sizes.items(), steps, strict=False)]
        factors.append(Factor(source, tuple(terms), steps[-1], rounded=pack))
    return Factors(
        factors[0], factors[1], anchor.depth, {}, None, packs.get("weight"), packs.get("input")
    )


def prepare_factors(
    computation: Computation,
    schedule: Schedule,
    cells: dict[int, Cells],
    inputs: dict[str, Buffer],
    new: NewWriter,
    packed_once: bool,
) -> Factors:
    if isinstance(computation.anchor, Convolution):
        return _convolution_factors(computation, cells, inputs, new, packed_once)
    return _matmul_factors(computation, schedule, inputs, new)
