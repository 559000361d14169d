"""Model-written. A 3D convolution of three channels, an instance norm, and a maximum of channels.

A program slides along depth, and gathers each plane once. The convolution runs twice, for its
statistics and for its result, and is never stored. The norm cancels the bias.
"""

import triton
import triton.language as tl

POSITIONS = 64
WARPS = 4
STAGES = 2
PARAMETERS = {"POSITIONS": [32, 64, 128], "WARPS": [2, 4], "STAGES": [1, 2, 3]}


@triton.jit
def rounded(x):
    """Tensor cores would truncate to TF32."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def patches(x, position, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr):
    """Pointers to the 27 values of a plane that each position sees, padded to 32."""
    k, known = tl.arange(0, 32)[None, :], tl.minimum(position, (H - 2) * (W - 2) - 1)[:, None]
    corner = known // (W - 2) * W + known % (W - 2)
    return x + corner + k // 9 * (D * H * W) + k // 3 % 3 * W + k % 3, k < 27


@triton.jit
def taps_at(weight, depth, OUTPUTS: tl.constexpr, PADDED: tl.constexpr):
    k, n = tl.arange(0, 32)[:, None], tl.arange(0, PADDED)[None, :]
    at = n * 81 + k // 9 * 27 + depth * 9 + k % 9
    return rounded(tl.load(weight + at, (k < 27) & (n < OUTPUTS), 0.0))


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def joined(moments, image, AREA: tl.constexpr, POSITIONS: tl.constexpr):
    """The mean and the variance, from each tile's own."""
    TILES: tl.constexpr = (AREA + POSITIONS - 1) // POSITIONS
    tile, channel = tl.arange(0, triton.next_power_of_2(TILES))[:, None], tl.arange(0, 16)[None, :]
    share = tl.maximum(tl.minimum(AREA - tile * POSITIONS, POSITIONS), 0) / AREA
    at = moments + (image * TILES + tile) * 32 + channel
    means, variances = tl.load(at, tile < TILES, 0.0), tl.load(at + 16, tile < TILES, 0.0)
    mean = tl.sum(share * means, 0, keep_dims=True)
    return mean, tl.sum(share * (variances + (means - mean) * (means - mean)), 0, keep_dims=True)


@triton.jit
def slide(
    x,
    weight,
    bias,
    factor,
    moments,
    out,
    D: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    POSITIONS: tl.constexpr,
    NORMS: tl.constexpr,
):
    AREA: tl.constexpr = (H - 2) * (W - 2)
    tile, image, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, 16)[None, :]
    position = tile * POSITIONS + tl.arange(0, POSITIONS)
    pixels, is_real = patches(x + image * (3 * D * H * W), position, D, H, W)
    first, middle, last = (
        taps_at(weight, 0, 16, 16),
        taps_at(weight, 1, 16, 16),
        taps_at(weight, 2, 16, 16),
    )
    begun = tl.zeros((POSITIONS, 16), tl.float32)
    nearly, means, squares = begun, begun, begun
    if NORMS:
        mean, variance = joined(moments, image, AREA, POSITIONS)
        gain = tl.load(factor + channel)
        scale = gain / tl.sqrt(gain * gain * variance + 1e-5) + 0.0 * tl.load(bias + channel)
    for depth in range(D):
        plane = rounded(tl.load(pixels + depth * (H * W), is_real, 0.0))
        done = tl.dot(plane, last, nearly, input_precision="tf32")
        nearly = tl.dot(plane, middle, begun, input_precision="tf32")
        begun = tl.dot(plane, first, input_precision="tf32")
        if NORMS:
            normed = tl.clamp((done - mean) * scale, -1.0, 1.0, tl.PropagateNan.ALL)
            at = (image * (D - 2) + depth - 2) * AREA + position
            tl.store(
                out + at, tl.reduce(normed * gain, 1, larger), (position < AREA) & (depth >= 2)
            )
        else:
            step = tl.where(depth < 2, 0.0, done - means)
            means += step * (1.0 / tl.maximum(depth - 1, 1))
            squares += step * tl.where(depth < 2, 0.0, done - means)
    if not NORMS:
        count, is_own = tl.minimum(AREA - tile * POSITIONS, POSITIONS), position[:, None] < AREA
        mean = tl.sum(tl.where(is_own, means, 0.0), 0, keep_dims=True) / count
        spread = tl.where(is_own, squares / (D - 2) + (means - mean) * (means - mean), 0.0)
        at = moments + (image * tl.num_programs(0) + tile) * 32 + channel
        tl.store(at, mean)
        tl.store(at + 16, tl.sum(spread, 0, keep_dims=True) / count)


def run(x, weight, bias, operand):
    images, _, *sizes = x.shape
    out = x.new_empty(images, *(size - 2 for size in sizes))
    grid = triton.cdiv(out[0, 0].numel(), POSITIONS), images
    given = x, weight, bias, operand, x.new_empty(*grid, 32), out, *sizes, POSITIONS
    for norms in (False, True):
        slide[grid](*given, norms, num_warps=WARPS, num_stages=STAGES)
    return (out,)
