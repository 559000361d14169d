"""Block-sparse attention in which a program holds one token's heads and fetches its blocks."""

import triton
import triton.language as tl

from kernelwright.ops.attention.kernels.tiles import (
    HIDDEN,
    absorb,
    empty_softmax,
    first_position,
    indices,
    load_vectors,
    normalized,
    product,
    store_part,
    store_vectors,
)
from kernelwright.runtime.hazards import refused_if_miscompiled


@refused_if_miscompiled
@triton.jit(do_not_specialize=["key_heads", "group", "queries", "keys", "slots", "splits"])
def attend_by_query(
    q_ptr,
    k_ptr,
    v_ptr,
    picks_ptr,
    mask_ptr,
    start_ptr,
    out_ptr,
    stats_ptr,
    q_strides,
    k_strides,
    v_strides,
    out_strides,
    scale,
    key_heads,
    group,
    queries,
    keys,
    slots,
    splits,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """With ``stats_ptr``, a row's slots are split between programs, which write parts to merge."""
    STEPS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    program, tiles = tl.program_id(0), tl.cdiv(group, HEADS)
    member = program % tiles * HEADS + tl.arange(0, HEADS)
    split, row = program // tiles % splits, (program // tiles // splits).to(tl.int64)
    stream, token = row // queries, row % queries
    sample, key_head = stream // key_heads, stream % key_heads
    head = key_head * group + member
    seen = tl.minimum(first_position(start_ptr, sample, queries, keys) + token + 1, keys)

    q_ptr += sample * q_strides[0] + head * q_strides[1] + token * q_strides[2]
    q = load_vectors(q_ptr, member < group, q_strides[3], DEPTH, PADDED_DEPTH)
    k_ptr += sample * k_strides[0] + key_head * k_strides[1]
    v_ptr += sample * v_strides[0] + key_head * v_strides[1]
    every_slot = tl.arange(0, PADDED_SLOTS)
    picks = tl.load(picks_ptr + row * slots + every_slot, every_slot < slots, -1)
    peak, total, acc = empty_softmax(HEADS, PADDED_WIDTH, q.dtype)
    share = tl.cdiv(slots, splits)
    for step in range(split * share * STEPS, tl.minimum((split + 1) * share, slots) * STEPS):
        slot = step // STEPS
        block = tl.load(picks_ptr + row * slots + slot)
        is_block = (block >= 0) & (block < tl.cdiv(keys, BLOCK))
        within = step % STEPS * KEYS + indices(KEYS)
        key = block.to(tl.int64) * BLOCK + within
        is_key = is_block & (within < BLOCK) & (key < seen)
        k = load_vectors(k_ptr + key * k_strides[2], is_key, k_strides[3], DEPTH, PADDED_DEPTH)
        v = load_vectors(v_ptr + key * v_strides[2], is_key, v_strides[3], WIDTH, PADDED_WIDTH)
        counts = is_key & (tl.min(tl.where(picks == block, every_slot, slots)) == slot)
        if mask_ptr is not None:
            counts &= tl.load(mask_ptr + sample * keys + key, is_key, 0) != 0
        scores = tl.where(counts[None, :], product(q, k.T) * scale, HIDDEN)
        peak, total, acc = absorb(scores, v, peak, total, acc)

    if stats_ptr is None:
        out_ptr += sample * out_strides[0] + head * out_strides[1] + token * out_strides[2]
        store_vectors(out_ptr, member < group, normalized(peak, total, acc), WIDTH)
    else:
        part = (row * splits + split) * group + member
        store_part(out_ptr, stats_ptr, part, member < group, peak, total, acc, WIDTH)
