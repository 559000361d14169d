"""Triton functions that generated kernels call. Those in use are copied into each export.

The arithmetic works on float32 and keeps float32 accuracy.
"""

import triton
import triton.language as tl


@triton.jit
def await_previous_kernel():
    # Launched with launch_pdl, a kernel starts early. It may touch memory only after this.
    # It does not release the next one in turn, whose programs would crowd the idle multiprocessors.
    tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(pointer, BYTES: tl.constexpr):
    # Each program asks the L2 cache for a share. That changes no value, so it need not wait.
    share = tl.cdiv(BYTES, 1024 * tl.num_programs(0)) * 1024
    first = tl.program_id(0).to(tl.int64) * share
    size = tl.minimum(share, BYTES // 16 * 16 - first).to(tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r",
        [(pointer.to(tl.int64) & -16) + first, size],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def awaited(acc):
    # On sm_90, Triton writes a loop's next left factor to registers that tensor cores may still be
    # reading (its issue 9433). Any use of the sums makes it wait for them.
    if tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(10):
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, True, 1)
    return acc


@triton.jit
def max_nan(a, b):
    # tl.maximum drops NaN by default, where PyTorch keeps it.
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def min_nan(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def round_tf32(x):
    # Tensor cores truncate to TF32, while cuBLAS and cuDNN round. NaN must not carry into the sign.
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, float("nan"))


@triton.jit
def roundable_bits(x):
    # Held to the largest TF32 value, which no rounding carries further. Splitting a factor can set
    # a loop's pace, and this is one instruction where a comparison and a choice are two.
    return tl.clamp(x, -3.4011621342146535e38, 3.4011621342146535e38).to(tl.int32, bitcast=True)


@triton.jit
def high_part(x):
    # The nearest TF32 value. Infinity gets about one with its sign, and so stays in the low part.
    # That only meets a high part, which has its factor's sign where a low one may not.
    unless_finite = (x - x).to(tl.int32, bitcast=True) & 0x40000000  # the exponent's top bit
    return ((roundable_bits(x) + 0x1000) & ~(unless_finite | 0x1FFF)).to(tl.float32, bitcast=True)


@triton.jit
def low_part(x, high):
    # Two parts hold 23 bits. Rounding the 24th away from zero offsets the tensor cores' truncation,
    # which would otherwise shrink every result alike, and so survive in sums of them.
    bits = x.to(tl.int32, bitcast=True) + (roundable_bits(x) & 1)
    return bits.to(tl.float32, bitcast=True) - high


@triton.jit
def triple_dot(a_high, a_low, b_high, b_low):
    # A float32 product, less the two low parts' share of under 2**-22. Tensor cores truncate as
    # they accumulate, so the caller adds up these short sums itself.
    small = tl.dot(a_low, b_high, input_precision="tf32")
    small = tl.dot(a_high, b_low, small, input_precision="tf32")
    return tl.dot(a_high, b_high, small, input_precision="tf32")


@triton.jit
def finite_or_zero(x):
    return tl.where(tl.abs(x) == float("inf"), 0.0, x)


@triton.jit
def nan_to_num(x, for_nan, for_high, for_low):
    bounded = tl.where(tl.abs(x) == float("inf"), tl.where(x > 0, for_high, for_low), x)
    return tl.where(x == x, bounded, for_nan)


@triton.jit
def exp(x):
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def expm1(x):
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
    return tl.where(tl.abs(x) < 0.25, series, exp(x) - 1.0)


@triton.jit
def log1p(x):
    # The quotient cancels the error made in rounding 1 + x.
    rounded = 1.0 + x
    exact = (rounded == 1.0) | (x == float("inf"))
    return tl.where(exact, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def is_odd(x):
    return x - 2.0 * tl.floor(x * 0.5) == 1.0


@triton.jit
def round_even(x):
    below = tl.floor(x)
    above = (x - below > 0.5) | ((x - below == 0.5) & is_odd(below))
    return tl.where(above, tl.ceil(x), below)


@triton.jit
def power(base, exponent):
    # Either may be a literal. The error grows with the result's logarithm, by an ulp per unit.
    x, y = tl.broadcast(tl.cast(base, tl.float32), tl.cast(exponent, tl.float32))
    size = tl.where((y == 0.0) | (tl.abs(x) == 1.0), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    signed = tl.where((x.to(tl.int32, bitcast=True) < 0) & is_odd(y), size * -1.0, size)
    return tl.where((x < 0.0) & (x > float("-inf")) & (tl.floor(y) != y), float("nan"), signed)


@triton.jit
def softplus(x):
    # log(1 + e) is 2 atanh(e / (2 + e)). For e up to 1 its series is far shorter than tl.log.
    e = exp(-tl.abs(x))
    s = e / (2.0 + e)
    q = s * s
    series = 2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13)))))
    return max_nan(x, 0.0) + s * (2.0 + q * series)


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + exp(-x))


@triton.jit
def tanh(x):
    # Near zero the exponential form cancels, so a fitted odd polynomial takes over.
    s = x * x
    near_zero = -0.33333183 + s * (0.13327005 + s * (-0.05313374 + s * 0.017446044))
    return tl.where(s < 0.25, x + x * s * near_zero, 1.0 - 2.0 / (1.0 + exp(2.0 * x)))


@triton.jit
def gelu(x):
    # A fit of log2 of the normal tail beyond |x|: within 3e-8, at half the cost of erf.
    a = tl.abs(x)
    p = -2.7556680e-4 + a * (-1.2369743e-4 + a * (2.5291698e-5 - a * 1.5898688e-6))
    p = -1.1511074 + a * (-0.45918187 + a * (-0.052593604 + a * (0.0072259158 + a * p)))
    tail = tl.exp2(a * p - 1.0)
    return x * tl.where(x > 0, 1.0 - tail, tail)


@triton.jit
def gelu_tanh(x):
    return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def mish(x):
    # tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2), and rounds to 1 beyond x = 20.
    e = exp(tl.minimum(x, 20.0))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


@triton.jit
def hardsigmoid(x):
    return min_nan(max_nan(x + 3.0, 0.0), 6.0) * (1 / 6)


# Where Triton cannot prove a tile contiguous it may run threads along any dimension. In a flat
# tile they run along the last. VECTOR is how many neighbours are known to be aligned and adjacent.


@triton.jit
def flat_offsets(offsets, VECTOR: tl.constexpr):
    return tl.max_contiguous(tl.multiple_of(tl.reshape(offsets, [offsets.numel]), VECTOR), VECTOR)


@triton.jit
def flat_mask(mask, offsets, VECTOR: tl.constexpr):
    return tl.max_constancy(
        tl.reshape(tl.broadcast_to(mask, offsets.shape), [offsets.numel]), VECTOR
    )


@triton.jit
def load_flat(pointer, offsets, VECTOR: tl.constexpr, mask=None):
    if mask is None:
        values = tl.load(pointer + flat_offsets(offsets, VECTOR))
    else:
        values = tl.load(
            pointer + flat_offsets(offsets, VECTOR), flat_mask(mask, offsets, VECTOR), 0
        )
    return values


@triton.jit
def store_flat(pointer, offsets, values, VECTOR: tl.constexpr, mask=None):
    values = tl.reshape(tl.broadcast_to(values, offsets.shape), [offsets.numel])
    if mask is None:
        tl.store(pointer + flat_offsets(offsets, VECTOR), values)
    else:
        tl.store(pointer + flat_offsets(offsets, VECTOR), values, flat_mask(mask, offsets, VECTOR))
