"""Model-written. A grouped transposed convolution with stride (2, 3) and dilation (2, 1).

Even rows have no tap. For an odd one, the three phases of a column are more output channels of one
product, and are interleaved in registers so that a warp stores one run.
"""

import triton
import triton.language as tl

CELLS = 64
WARPS = 4
PARAMETERS = {"CELLS": [32, 64, 128], "WARPS": [2, 4, 8]}


@triton.jit
def rounded(x):
    """Tensor cores would truncate to TF32."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def pack(weight, packed):
    """By group and shift: (row tap, channel) by (output, phase), padded to 32 by 64."""
    group, shift = tl.program_id(0), tl.program_id(1)
    k, n = tl.arange(0, 32)[:, None], tl.arange(0, 64)[None, :]
    tap = n % 4 + 2 - 3 * shift
    at = (((group * 8 + k % 8) * 16 + n // 4) * 3 + k // 8) * 5 + tap
    values = tl.load(weight + at, (k < 24) & (n % 4 < 3) & (tap >= 0), 0.0)
    tl.store(packed + (group * 2 + shift) * 2048 + n * 32 + k, rounded(values))


@triton.jit
def rows(x, packed, out, H: tl.constexpr, W: tl.constexpr, CELLS: tl.constexpr):
    HEIGHT: tl.constexpr = 2 * H + 1
    WIDTH: tl.constexpr = 3 * W - 2
    first, pair, plane = tl.program_id(0) * CELLS, tl.program_id(1), tl.program_id(2)
    planes = out + (plane * 16 + tl.arange(0, 16)[:, None]) * (HEIGHT * WIDTH)
    slot = tl.arange(0, 4 * CELLS)[None, :]
    column = 3 * first + slot
    tl.store(planes + 2 * pair * WIDTH + column, 0.0, (slot < 3 * CELLS) & (column < WIDTH))
    if pair < H:
        cell = first + tl.arange(0, CELLS)[:, None]
        k, n = tl.arange(0, 32), tl.arange(0, 64)[None, :]
        source = pair + 1 - k[None, :] // 8
        is_read = (k[None, :] < 24) & (source >= 0) & (source < H)
        pixels = x + ((plane * 8 + k[None, :] % 8) * H + source) * W + cell
        taps = packed + plane % 4 * 4096 + n * 32 + k[:, None]
        own = rounded(tl.load(pixels, is_read & (cell < W), 0.0))
        later = rounded(tl.load(pixels + 1, is_read & (cell + 1 < W), 0.0))
        # The first phase does not see the later pixel, whose NaN a zero weight would let through.
        sums = tl.dot(later, tl.load(taps + 2048), input_precision="tf32")
        sums = tl.dot(own, tl.load(taps), tl.where(n % 4 > 0, sums, 0.0), input_precision="tf32")
        by_output = tl.permute(tl.reshape(sums, (CELLS, 16, 4)), (1, 0, 2))
        column = 3 * (first + slot // 4) + slot % 4
        is_stored = (slot % 4 < 3) & (column < WIDTH)
        at = (2 * pair + 1) * WIDTH + column
        tl.store(planes + at, tl.reshape(by_output, (16, 4 * CELLS)), is_stored)


def run(x, weight):
    images, _, height, width = x.shape
    out, packed = x.new_empty(images, 64, 2 * height + 1, 3 * width - 2), x.new_empty(8, 2048)
    pack[4, 2](weight, packed)
    grid = triton.cdiv(width, CELLS), height + 1, 4 * images
    rows[grid](x, packed, out, height, width, CELLS, num_warps=WARPS)
    return (out,)
