"""Model-written. A transposed 3D convolution in groups of 8 channels, with stride 2.

Eight outputs are too few for tensor cores, so all eight phases of a cell are one product, over
every pixel that any of them sees. A tile that is not finite is done again, a phase at a time.
"""

import triton
import triton.language as tl

CELLS = 64
WARPS = 4
STAGES = 2
PARAMETERS = {"CELLS": [32, 64, 128], "WARPS": [4, 8], "STAGES": [1, 2, 3]}


@triton.jit
def rounded(x):
    """Tensor cores would truncate to TF32."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def taps_of(step, k, phase):
    """A step is a shift in depth and height; k is one in width, and a channel."""
    d = phase // 4 + 1 - 2 * (step // 3)
    h = phase // 2 % 2 + 2 - 2 * (step % 3 - 1)
    w = phase % 2 + 3 - 2 * (k // 8 - 1)
    return (d * 5 + h) * 7 + w, (d >= 0) & (h >= 0) & (h < 5) & (w >= 0) & (w < 7)


@triton.jit
def pack(weight, packed):
    group, step = tl.program_id(0), tl.program_id(1)
    k, n = tl.arange(0, 32)[:, None], tl.arange(0, 64)[None, :]
    tap, exists = taps_of(step, k, n % 8)
    values = tl.load(weight + ((group * 8 + k % 8) * 8 + n // 8) * 105 + tap, exists, 0.0)
    tl.store(packed + (group * 6 + step) * 2048 + n * 32 + k, rounded(values))


@triton.jit
def product(
    x, packed, cell, phase, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, ALL: tl.constexpr
):
    k, n = tl.arange(0, 32), tl.arange(0, 64)[:, None]
    shift = k[:, None] // 8 - 1
    pixels = x + k[:, None] % 8 * (D * H * W) + cell + shift
    in_row = (cell % W + shift >= 0) & (cell % W + shift < W)
    sums = tl.zeros((64, cell.shape[1]), tl.float32)
    for step in range(6):
        depth, row = cell // (H * W) + step // 3, cell // W % H + step % 3 - 1
        is_seen = in_row & (depth < D) & (row >= 0) & (row < H)
        if not ALL:
            is_seen &= taps_of(step, k[:, None], phase)[1]
        seen = tl.load(pixels + (step // 3 * H + step % 3 - 1) * W, is_seen, 0.0)
        taps = tl.load(packed + step * 2048 + n * 32 + k[None, :])
        sums = tl.dot(taps, rounded(seen), sums, input_precision="tf32")
    return sums


@triton.jit
def cells(x, packed, out, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, CELLS: tl.constexpr):
    first, plane = tl.program_id(0) * CELLS, tl.program_id(1)
    x, packed = x + plane * (8 * D * H * W), packed + plane % 4 * (6 * 2048)
    cell = first + tl.arange(0, CELLS)[None, :]
    sums = product(x, packed, cell, 0, D, H, W, True)
    if tl.sum(tl.sum(sums * 0.0, 1)) != 0.0:
        for phase in range(8):
            own = product(x, packed, cell, phase, D, H, W, False)
            sums = tl.where(tl.arange(0, 64)[:, None] % 8 == phase, own, sums)
    # A row of the output has the two phases of each cell side by side.
    line, slot = tl.arange(0, 32)[:, None], 2 * first + tl.arange(0, 2 * CELLS)[None, :]
    lines = tl.reshape(tl.permute(tl.reshape(sums, (32, 2, CELLS)), (0, 2, 1)), (32, 2 * CELLS))
    row = slot // (2 * W)
    depth = (plane * 8 + line // 4) * (2 * D) + row // H * 2 + line // 2 % 2
    at = (depth * (2 * H) + row % H * 2 + line % 2) * (2 * W) + slot % (2 * W)
    tl.store(out + at, lines, slot < 2 * D * H * W)


def run(x, weight):
    images, _, *sizes = x.shape
    out, packed = x.new_empty(images, 32, *(2 * size for size in sizes)), x.new_empty(24, 2048)
    pack[4, 6](weight, packed)
    grid = triton.cdiv(x[0, 0].numel(), CELLS), 4 * images
    cells[grid](x, packed, out, *sizes, CELLS, num_warps=WARPS, num_stages=STAGES)
    return (out,)
