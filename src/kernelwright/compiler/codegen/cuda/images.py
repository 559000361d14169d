"""Packs an image as a halo kernel's shared memory holds it, so that bulk copies can bring it."""

import math
from collections.abc import Mapping

from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen.cuda.loops import digits_by_axis
from kernelwright.compiler.codegen.prologue import Pixels, apply_prologue
from kernelwright.compiler.codegen.writer import (
    Buffer,
    Launch,
    Writer,
    all_of,
    digit_of,
    masked,
    times,
    total,
)
from kernelwright.compiler.schedule.halo import CHANNELS, UNIT_CHANNELS, Halo

PIXELS_PER_PROGRAM = 512


def write_halo_image(
    writer: Writer, halo: Halo, inputs: Mapping[str, Buffer]
) -> tuple[Buffer, Launch]:
    anchor, image = halo.anchor, halo.anchor.image
    packed = Buffer("packed_image", TensorSpec.dense(halo.packed_shape, "float32"))
    planes, area = halo.packed_shape[1], math.prod(halo.padded.values())
    parts, program = -(-area // PIXELS_PER_PROGRAM), writer.program_id()
    start = times(digit_of(program, 1, parts), PIXELS_PER_PROGRAM)
    at = writer.let("at", total([start, writer.arange(PIXELS_PER_PROGRAM)]))
    plane = writer.let("plane", digit_of(program, parts, None))
    positions, inside = {0: writer.let("n", digit_of(plane, planes, None))}, {}
    # From a small number, LLVM would find the digits in pairs of 16 bits, which the tuner prunes.
    unit = writer.let("unit", total([times(plane, area), at]))
    for axis, place in digits_by_axis(unit, halo.padded).items():
        index = writer.let(anchor.axes[axis], total([place, halo.cells[axis].lowest]))
        positions[axis] = index
        inside[axis] = all_of([f"{index} >= 0", f"{index} < {image.shape[axis]}"])
    present = writer.let("present", all_of([f"{at} < {area}", *inside.values()]))

    values = []
    for lane in range(UNIT_CHANNELS):
        first = times(digit_of(plane, 1, planes), UNIT_CHANNELS)
        channel = writer.variable("channel", total([first, lane]))
        exists = f"{channel} < {image.shape[1]}" * (planes * UNIT_CHANNELS > image.shape[1])
        mask = all_of([present, exists])
        pixels = Pixels(positions | {CHANNELS: channel}, inside | {CHANNELS: exists}, mask)
        offsets = [times(index, image.strides[axis]) for axis, index in pixels.positions.items()]
        spanning = [f"{at} * 0"] * (not any(image.strides[axis] for axis in inside))
        address = total([writer.pointer(inputs[anchor.rows]), *offsets, *spanning])
        value = writer.variable("value", f"tl.load({address}{masked(mask, '0.0')})")
        if anchor.prologue:
            value = apply_prologue(writer, anchor, inputs, value, pixels)
        values.append(value)
    # Joined, a pixel's channels stay in the thread that loaded them.
    joined = "tl.join(tl.join({0}, {2}), tl.join({1}, {3}))".format(*values)
    units = writer.let("units", f"tl.reshape({joined}, ({PIXELS_PER_PROGRAM}, {UNIT_CHANNELS}))")
    offset = f"{unit}[:, None] * {UNIT_CHANNELS}"
    address = f"{writer.pointer(packed)} + {offset} + {writer.arange(UNIT_CHANNELS)}[None, :]"
    writer.line(f"tl.store({address}, round_tf32({units}), {at}[:, None] < {area})")
    summary = "Lays the image out as padded planes of four channels."
    return packed, writer.finish(summary, image.shape[0] * planes * parts)
