"""What the kernels share: loading tiles, their products and the running softmax."""

import triton
import triton.language as tl

HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def indices(COUNT: tl.constexpr):
    return tl.arange(0, COUNT).to(tl.int64)


@triton.jit
def load_vectors(starts, wanted, stride, SIZE: tl.constexpr, PADDED: tl.constexpr):
    channels = indices(PADDED)[None, :]
    mask = wanted[:, None]
    if SIZE < PADDED:
        mask &= channels < SIZE
    return tl.load(starts[:, None] + channels * stride, mask, 0.0)


@triton.jit
def store_vectors(starts, wanted, vectors, SIZE: tl.constexpr):
    channels = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(starts[:, None] + channels, vectors, wanted[:, None] & (channels < SIZE))


@triton.jit
def product(a, b):
    # Three passes of TF32 are as accurate as float32, and are what PyTorch's own kernel uses.
    if a.dtype == tl.float32:
        result = tl.dot(a, b, input_precision="tf32x3")
    elif a.dtype == tl.float64:
        result = tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64)
    else:
        result = tl.dot(a, b)
    return result


@triton.jit
def hide_beyond(scores, last_columns):
    # In a product's result, two bits of the column come from the thread's number. With those on
    # the right, the left side is a constant, which otherwise takes a register for each column.
    columns = tl.arange(0, scores.shape[1])[None, :]
    return tl.where((columns & ~6) <= last_columns[:, None] - (columns & 6), scores, HIDDEN)


@triton.jit
def exp(x):
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def shift_for(peak):
    # While a query has seen no key, subtracting its peak would give NaN.
    return tl.where(peak == HIDDEN, 0.0, peak)


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr, STORED: tl.constexpr):
    dtype: tl.constexpr = tl.float64 if STORED == tl.float64 else tl.float32  # noqa: SIM300
    return tl.full([ROWS], HIDDEN, dtype), tl.zeros([ROWS], dtype), tl.zeros([ROWS, WIDTH], dtype)


@triton.jit
def absorb(scores, v, peak, total, acc):
    # The maximum drops NaN, but the total keeps it.
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shift = shift_for(new_peak)
    # A mask's huge values would overflow if they were scaled to base two before the subtraction.
    weights = exp(scores - shift[:, None])
    decay = exp(peak - shift)
    if v.dtype.primitive_bitwidth == 16:
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
    else:  # tensor cores truncate as they accumulate, which float32 would show
        acc = tl.fma(acc, decay[:, None], product(weights, v))
    return new_peak, total * decay + tl.sum(weights, 1), acc


@triton.jit
def normalized(peak, total, acc):
    sees_nothing = (peak == HIDDEN) & (total == 0.0)
    return acc * (1.0 / tl.where(sees_nothing, 1.0, total))[:, None]


@triton.jit
def store_part(parts_ptr, stats_ptr, places, wanted, peak, total, acc, WIDTH: tl.constexpr):
    # Their logarithmic sum would lose the total beside a mask's huge peak, so both are kept.
    tl.store(stats_ptr + places * 2, peak, wanted)
    tl.store(stats_ptr + places * 2 + 1, total, wanted)
    store_vectors(parts_ptr + places * WIDTH, wanted, normalized(peak, total, acc), WIDTH)


@triton.jit
def first_position(start_ptr, sample, queries, keys):
    """Among the keys, of a sample's first query. Beyond either end, it is held within 32 bits."""
    if start_ptr is None:
        position = keys - queries
    else:
        position = tl.minimum(tl.maximum(tl.load(start_ptr + sample), -queries), 1 << 30)
    return position.to(tl.int32)
