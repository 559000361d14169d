"""Model-written. A transposed convolution with stride 5, dilation 2 and three taps.

An output has at most one tap, and most have none. So a program writes a whole stretch of a row,
and each column fetches the one pixel that it needs. Phases apart would fill no sector of memory.
"""

import triton
import triton.language as tl

COLUMNS = 128
WARPS = 4
PARAMETERS = {"COLUMNS": [64, 128, 256], "WARPS": [4, 8]}


@triton.jit
def rounded(x):
    """Tensor cores would truncate to TF32."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def tap_and_source(at, size):
    """at + 1 = 5 * source + 2 * tap. Times 3 undoes times 2, modulo 5."""
    tap = 3 * (at + 1) % 5
    source = (at + 1 - 2 * tap) // 5
    return tap, source, (tap < 3) & (at + 1 >= 2 * tap) & (source < size)


@triton.jit
def rows(x, weight, out, H: tl.constexpr, W: tl.constexpr, COLUMNS: tl.constexpr):
    HEIGHT: tl.constexpr = 5 * H - 2
    WIDTH: tl.constexpr = 5 * W - 2
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row, image = tl.program_id(1), tl.program_id(2)
    channel, output = tl.arange(0, 32), tl.arange(0, 64)
    sums = tl.zeros((64, COLUMNS), tl.float32)
    row_tap, source_row, has_row = tap_and_source(row, H)
    if has_row:
        tap, source, has_column = tap_and_source(column, W)
        at = ((image * 32 + channel[:, None]) * H + source_row) * W + source[None, :]
        pixels = rounded(tl.load(x + at, has_column[None, :], 0.0))
        for each in tl.static_range(3):
            taps = tl.load(weight + ((row_tap * 3 + each) * 64 + output[:, None]) * 32 + channel)
            own = tl.where(tap[None, :] == each, pixels, 0.0)
            sums = tl.dot(rounded(taps), own, sums, input_precision="tf32")
    at = ((image * 64 + output[:, None]) * HEIGHT + row) * WIDTH + column[None, :]
    tl.store(out + at, sums, column[None, :] < WIDTH)


def run(x, weight):
    images, _, height, width = x.shape
    out = x.new_empty(images, 64, 5 * height - 2, 5 * width - 2)
    grid = triton.cdiv(out.shape[3], COLUMNS), out.shape[2], images
    by_tap = weight.permute(2, 3, 1, 0).contiguous()
    rows[grid](x, by_tap, out, height, width, COLUMNS, num_warps=WARPS)
    return (out,)
