"""The index branch: a score for each block of keys, and the best blocks of each query."""

import triton
import triton.language as tl

from kernelwright.ops.attention.kernels.tiles import (
    HIDDEN,
    first_position,
    hide_beyond,
    indices,
    load_vectors,
    product,
)
from kernelwright.runtime.device_functions import max_nan
from kernelwright.runtime.hazards import refused_if_miscompiled

# Float32's bit patterns, in the order of `_ranks`.
UNAVAILABLE, INFINITY, NOT_A_NUMBER = (
    tl.constexpr(bits) for bits in (-0x7F800000, 0x7F800000, 0x7FFFFFFF)
)
SIZES = ["samples", "heads", "queries", "keys", "first_token", "tokens", "blocks"]


@refused_if_miscompiled
@triton.jit(do_not_specialize=[*SIZES, "span"])
def score_blocks(
    q_ptr,
    k_ptr,
    mask_ptr,
    start_ptr,
    scores_ptr,
    q_strides,
    k_strides,
    samples,
    heads,
    queries,
    keys,
    first_token,
    tokens,
    blocks,
    span,
    DEPTH: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Writes ``[sample, token, head, block]``, as far as each query's own block at least.

    A program takes ``span`` blocks. Neighbours take the same ones, so their keys are in L2.
    """
    STEPS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    program, tiles = tl.program_id(0), tl.cdiv(tokens * heads, ROWS)
    first, sample = program % tiles * ROWS, (program // tiles % samples).to(tl.int64)
    first_block = program // tiles // samples * span
    packed = first + tl.arange(0, ROWS)
    is_query = packed < tokens * heads
    token, head = first_token + packed // heads, (packed % heads).to(tl.int64)

    offset = first_position(start_ptr, sample, queries, keys)
    last_seen = tl.minimum(offset + token, keys - 1)
    seen_by_all = tl.minimum(offset + first_token + first // heads + 1, keys)
    last_token = first_token + tl.minimum((first + ROWS - 1) // heads, tokens - 1)
    seen_by_any = tl.maximum(tl.minimum(offset + last_token + 1, keys), 0)
    end_block = tl.minimum(first_block + span, tl.cdiv(seen_by_any, BLOCK))
    if first_block >= end_block:
        return

    q_ptr += sample * q_strides[0] + head * q_strides[1] + token.to(tl.int64) * q_strides[2]
    q = load_vectors(q_ptr, is_query, q_strides[3], DEPTH, PADDED_DEPTH)
    k_ptr += sample * k_strides[0] + indices(KEYS) * k_strides[1]
    scores_ptr += (sample * tokens * heads + packed) * blocks
    best = tl.full([ROWS], HIDDEN, tl.float32)
    for step in range(first_block * STEPS, end_block * STEPS):
        block = step // STEPS
        start = block * BLOCK + step % STEPS * KEYS
        count = tl.minimum((block + 1) * BLOCK, keys) - start
        is_key = tl.arange(0, KEYS) < count
        starts = k_ptr + tl.cast(start, tl.int64) * k_strides[1]
        scores = product(q, load_vectors(starts, is_key, k_strides[2], DEPTH, PADDED_DEPTH).T)
        if mask_ptr is not None:
            is_real = tl.load(mask_ptr + sample * keys + start + tl.arange(0, KEYS), is_key, 0)
            scores = tl.where(is_real[None, :] != 0, scores, HIDDEN)
        if (start + KEYS > seen_by_all) | (count < KEYS):
            scores = hide_beyond(scores, tl.minimum(last_seen - start, count - 1))
        pooled = tl.reduce(scores, 1, max_nan)
        if STEPS > 1:
            best = max_nan(tl.where(step % STEPS == 0, HIDDEN, best), pooled)
            pooled = best
        tl.store(scores_ptr + block, pooled, is_query & (step % STEPS == STEPS - 1))


@triton.jit
def _ranks(scores):
    # A warp finds the largest of its integers in one instruction. NaN wins, as in torch.topk.
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores == scores, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), NOT_A_NUMBER)


@triton.jit(do_not_specialize=[*SIZES[1:], "local_blocks", "top_k"])
def pick_blocks(
    scores_ptr,
    start_ptr,
    picks_ptr,
    heads,
    queries,
    keys,
    first_token,
    tokens,
    blocks,
    local_blocks,
    top_k,
    BLOCK: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
):
    """Best first, and the earlier of equals. Softmax would keep the order, so there is none."""
    program = tl.program_id(0)
    sample, head = (program // (heads * tokens)).to(tl.int64), program % heads
    token = first_token + program // heads % tokens
    position = first_position(start_ptr, sample, queries, keys) + token
    own_block = tl.where(position < 0, -1, position // BLOCK)
    block = tl.arange(0, PADDED_BLOCKS)
    is_scored = block < tl.minimum(own_block + 1, blocks)
    ranks = _ranks(tl.load(scores_ptr + program.to(tl.int64) * blocks + block, is_scored, HIDDEN))
    ranks = tl.where((own_block - block < local_blocks) & (ranks > UNAVAILABLE), INFINITY, ranks)
    picks_ptr += ((sample * heads + head) * queries + token) * top_k
    for slot in range(top_k):
        best = tl.max(ranks)
        winner = tl.min(tl.where(ranks == best, block, PADDED_BLOCKS))
        tl.store(picks_ptr + slot, tl.where(best > UNAVAILABLE, winner, -1))
        ranks = tl.where(block == winner, UNAVAILABLE, ranks)
