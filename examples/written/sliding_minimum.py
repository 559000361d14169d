"""Model-written. A 3D convolution of three channels, its minimum over depth, and a softmax.

A program slides along depth. It gathers each plane once, for the three outputs that see it.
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
def slide(
    x, weight, bias, out, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr, POSITIONS: tl.constexpr
):
    AREA: tl.constexpr = (H - 2) * (W - 2)
    position, image = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS), tl.program_id(1)
    pixels, is_real = patches(x + image * (3 * D * H * W), position, D, H, W)
    first, middle, last = (
        taps_at(weight, 0, 24, 32),
        taps_at(weight, 1, 24, 32),
        taps_at(weight, 2, 24, 32),
    )
    begun = tl.zeros((POSITIONS, 32), tl.float32)
    nearly, least = begun, begun + float("inf")
    for depth in range(D):
        plane = rounded(tl.load(pixels + depth * (H * W), is_real, 0.0))
        done = tl.dot(plane, last, nearly, input_precision="tf32")
        nearly = tl.dot(plane, middle, begun, input_precision="tf32")
        begun = tl.dot(plane, first, input_precision="tf32")
        least = tl.where(depth < 2, least, tl.minimum(least, done, tl.PropagateNan.ALL))
    output = tl.arange(0, 32)[None, :]
    scores = tl.where(output < 24, least + tl.load(bias + output, output < 24), -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    at = (image * 24 + output) * AREA + position[:, None]
    is_stored = (output < 24) & (position[:, None] < AREA)
    tl.store(out + at, weights / tl.sum(weights, 1, keep_dims=True), is_stored)


def run(x, weight, bias):
    images, _, depth, height, width = x.shape
    out = x.new_empty(images, 24, height - 2, width - 2)
    grid, launch = (triton.cdiv(out[0, 0].numel(), POSITIONS), images), {"num_warps": WARPS}
    slide[grid](x, weight, bias, out, depth, height, width, POSITIONS, num_stages=STAGES, **launch)
    return (out,)
