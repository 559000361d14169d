"""Exact attention for any strides, mask and dtype, and the merge of partial results."""

import triton
import triton.language as tl

from kernelwright.ops.attention.kernels.tiles import (
    HIDDEN,
    absorb,
    empty_softmax,
    exp,
    hide_beyond,
    indices,
    load_vectors,
    normalized,
    product,
    shift_for,
    store_part,
    store_vectors,
)
from kernelwright.runtime.hazards import refused_if_miscompiled


@refused_if_miscompiled
@triton.jit(do_not_specialize=["key_heads", "group", "queries", "reach", "splits"])
def attend(
    q_ptr,
    k_ptr,
    v_ptr,
    mask_ptr,
    out_ptr,
    stats_ptr,
    q_strides,
    k_strides,
    v_strides,
    mask_strides,
    out_strides,
    scale: tl.float64,
    key_heads,
    group,
    queries,
    keys,
    reach,
    splits,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Query ``i`` sees the keys up to ``i + reach``. With ``stats_ptr``, it writes parts to merge.

    A tile holds all the heads of a group for its tokens, so decoding reads each key only once.
    """
    program, tiles = tl.program_id(0), tl.cdiv(queries * group, ROWS)
    split, first = program % splits, (tiles - 1 - program // splits % tiles) * ROWS
    stream = (program // splits // tiles).to(tl.int64)
    sample, key_head = stream // key_heads, stream % key_heads
    packed = first + tl.arange(0, ROWS)
    token, member, is_query = packed // group, packed % group, packed < queries * group
    head = key_head * group + member

    last_seen = tl.minimum(token + reach, keys - 1)
    seen_by_all = tl.minimum(first // group + reach + 1, keys)
    seen_by_any = tl.maximum(tl.minimum((first + ROWS - 1) // group + reach + 1, keys), 0)
    share = tl.cdiv(seen_by_any, splits * KEYS) * KEYS

    token = token.to(tl.int64)
    q_ptr += sample * q_strides[0] + head * q_strides[1] + token * q_strides[2]
    q = load_vectors(q_ptr, is_query, q_strides[3], DEPTH, PADDED_DEPTH)
    k_ptr += sample * k_strides[0] + key_head * k_strides[1]
    v_ptr += sample * v_strides[0] + key_head * v_strides[1]
    if mask_ptr is not None:
        mask_ptr += sample * mask_strides[0] + head * mask_strides[1] + token * mask_strides[2]
    peak, total, acc = empty_softmax(ROWS, PADDED_WIDTH, q.dtype)
    factor = tl.full([], scale, acc.dtype)
    for start in range(split * share, tl.minimum((split + 1) * share, seen_by_any), KEYS):
        key, is_key = start + indices(KEYS), start + tl.arange(0, KEYS) < keys
        k = load_vectors(k_ptr + key * k_strides[2], is_key, k_strides[3], DEPTH, PADDED_DEPTH)
        scores = product(q, k.T) * factor
        if mask_ptr is not None:
            places = mask_ptr[:, None] + key[None, :] * mask_strides[3]
            mask = tl.load(places, is_query[:, None] & is_key[None, :], 0)
            if mask.dtype.is_floating():
                scores += mask.to(scores.dtype)
            else:
                scores += tl.where(mask != 0, 0.0, HIDDEN)  # as PyTorch does, which keeps a NaN
        if start + KEYS > seen_by_all:
            scores = hide_beyond(scores, last_seen - start)
        v = load_vectors(v_ptr + key * v_strides[2], is_key, v_strides[3], WIDTH, PADDED_WIDTH)
        peak, total, acc = absorb(scores, v, peak, total, acc)

    if stats_ptr is None:
        out_ptr += sample * out_strides[0] + head * out_strides[1] + token * out_strides[2]
        store_vectors(out_ptr, is_query, normalized(peak, total, acc), WIDTH)
    else:
        part = ((stream * queries + token) * splits + split) * group + member
        store_part(out_ptr, stats_ptr, part, is_query, peak, total, acc, WIDTH)


@triton.jit(do_not_specialize=["first_row", "key_heads", "group", "queries", "count"])
def merge(
    parts_ptr,
    stats_ptr,
    out_ptr,
    out_strides,
    first_row,
    key_heads,
    group,
    queries,
    count,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    """Parts are ``[row, count, group, WIDTH]``. One whose total is zero may hold anything."""
    tiles = tl.cdiv(group, HEADS)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    member = tl.program_id(0) % tiles * HEADS + tl.arange(0, HEADS)
    peak, total, acc = empty_softmax(HEADS, PADDED_WIDTH, stats_ptr.dtype.element_ty)
    for first in range(0, count, AT_ONCE):
        for index in tl.static_range(AT_ONCE):  # so that their loads are in flight together
            part = (row * count + first + index) * group + member
            exists = (member < group) & (first + index < count)
            its_peak = tl.load(stats_ptr + part * 2, exists, HIDDEN)
            its_total = tl.load(stats_ptr + part * 2 + 1, exists, 0.0)
            mean = load_vectors(parts_ptr + part * WIDTH, exists, 1, WIDTH, PADDED_WIDTH)
            mean = tl.where(its_total[:, None] == 0.0, 0.0, mean).to(acc.dtype)
            new_peak = tl.maximum(peak, its_peak)
            decay = exp(peak - shift_for(new_peak))
            weight = exp(its_peak - shift_for(new_peak)) * its_total
            acc = acc * decay[:, None] + mean * weight[:, None]
            peak, total = new_peak, total * decay + weight
    row += first_row
    stream, token = row // queries, row % queries
    head = stream % key_heads * group + member
    out_ptr += stream // key_heads * out_strides[0] + head * out_strides[1] + token * out_strides[2]
    store_vectors(out_ptr, member < group, normalized(peak, total, acc), WIDTH)
