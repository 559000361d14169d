"""Packs a filter in the order in which a halo kernel's tensor cores read it."""

import math

from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen.writer import (
    Buffer,
    Launch,
    Writer,
    all_of,
    blocks,
    digit_of,
    times,
    total,
)
from kernelwright.compiler.schedule.halo import UNIT_CHANNELS, Halo

ELEMENTS_PER_PROGRAM = 256  # few, since each is a load of its own


def write_halo_filter(writer: Writer, halo: Halo, weight: Buffer) -> tuple[Buffer, Launch]:
    anchor = halo.anchor
    shape = halo.columns, halo.chunks, halo.taps, halo.planes, halo.width, UNIT_CHANNELS
    packed = Buffer("packed_filter", TensorSpec.dense(shape, "float32"))
    start = times(writer.program_id(), ELEMENTS_PER_PROGRAM)
    at = writer.let("at", f"{start} + {writer.arange(ELEMENTS_PER_PROGRAM)}")
    column, chunk, tap, plane, lane, channel = (
        digit_of(at, math.prod(shape[dim + 1 :]), size) for dim, size in enumerate(shape)
    )
    c_out = writer.let("c_out", total([times(column, halo.width), lane]))
    planes = total([times(chunk, halo.planes), plane])
    c_in = writer.let("c_in", total([times(planes, UNIT_CHANNELS), channel]))
    tap, sizes = writer.let("tap", tap), anchor.weight.shape[2:]
    across, along = anchor.weight.strides[:2][:: -1 if anchor.transposed else 1]
    offsets = [f"{c_out} * {across}", times(c_in, along)]
    strides = anchor.weight.strides[2:]
    grains = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    # LLVM finds a tap's digits in pairs of 16 bits, for which the tuner prunes a kernel.
    if list(strides) == [grain * strides[-1] for grain in grains]:
        offsets.append(times(tap, strides[-1]))
    else:
        places = zip(grains, sizes, strides, strict=True)
        offsets += [times(digit_of(tap, grain, size), stride) for grain, size, stride in places]
    limits = {c_out: anchor.output.shape[1], c_in: anchor.image.shape[1], tap: math.prod(sizes)}
    real = all_of(f"{index} < {limit}" for index, limit in limits.items() if index != "0")
    value = writer.let(
        "value", f"tl.load({total([writer.pointer(weight), *offsets])}, {real}, 0.0)"
    )
    address, inside = f"{writer.pointer(packed)} + {at}", f"{at} < {packed.spec.numel}"
    writer.line(f"tl.store({address}, round_tf32({value}), {inside})")
    summary = "Lays the filter out as [tile, chunk, tap, plane, output channel, input channel]."
    return packed, writer.finish(summary, blocks(packed.spec.numel, ELEMENTS_PER_PROGRAM))
