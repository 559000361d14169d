"""Block-sparse attention in which a program holds one block and gathers the queries that chose it.

The kernels work on a chunk of rows. A *pick* is one slot of one of them, numbered ``row * slots +
slot``, and that is also where its part goes. A *list* holds the picks of one block of one key head.
Lists are filled in no fixed order, but no pick's result depends on its neighbours.
"""

import triton
import triton.language as tl

from kernelwright.ops.attention.kernels.tiles import (
    HIDDEN,
    exp,
    first_position,
    hide_beyond,
    indices,
    load_vectors,
    product,
    shift_for,
    store_part,
)
from kernelwright.runtime.hazards import refused_if_miscompiled

SIZES = ["first_row", "queries", "blocks", "slots"]


@triton.jit
def _list_of(row, block, first_row, queries, blocks):
    return ((first_row + row) // queries - first_row // queries) * blocks + block


@triton.jit(do_not_specialize=[*SIZES, "picks", "group"])
def count_picks(
    picks_ptr,
    counts_ptr,
    ranks_ptr,
    stats_ptr,
    first_row,
    queries,
    blocks,
    slots,
    picks,
    group,
    PICKS: tl.constexpr,
):
    """Gives each pick its rank in its list. One that is absent or repeated gets an empty part."""
    pick = tl.program_id(0) * PICKS + tl.arange(0, PICKS)
    picks_ptr += first_row.to(tl.int64) * slots
    block = tl.load(picks_ptr + pick, pick < picks, -1)
    counts = (block >= 0) & (block < blocks)
    for back in range(1, slots):
        counts &= tl.load(picks_ptr + pick - back, counts & (back <= pick % slots), -1) != block
    its_list = _list_of(pick // slots, block, first_row, queries, blocks)
    rank = tl.atomic_add(counts_ptr + its_list, 1, counts, sem="relaxed")
    tl.store(ranks_ptr + pick, tl.where(counts, rank, -1), pick < picks)
    is_empty = ~counts & (pick < picks)
    for member in range(group):
        tl.store(stats_ptr + (pick.to(tl.int64) * group + member) * 2, HIDDEN, is_empty)
        tl.store(stats_ptr + (pick.to(tl.int64) * group + member) * 2 + 1, 0.0, is_empty)


@triton.jit(do_not_specialize=[*SIZES, "picks", "span"])
def fill_lists(
    picks_ptr,
    ranks_ptr,
    ends_ptr,
    lists_ptr,
    job_count_ptr,
    jobs_ptr,
    first_row,
    queries,
    blocks,
    slots,
    picks,
    span,
    PICKS: tl.constexpr,
):
    """Also cuts the lists into jobs of up to ``span`` picks, so that popular blocks are shared."""
    pick = tl.program_id(0) * PICKS + tl.arange(0, PICKS)
    rank = tl.load(ranks_ptr + pick, pick < picks, -1)
    block = tl.load(picks_ptr + first_row.to(tl.int64) * slots + pick, rank >= 0, 0)
    its_list = _list_of(pick // slots, block, first_row, queries, blocks)
    place = tl.load(ends_ptr + its_list - 1, (rank >= 0) & (its_list > 0), 0) + rank
    tl.store(lists_ptr + place, pick, rank >= 0)
    leads = (rank >= 0) & (rank % span == 0)
    job = tl.atomic_add(job_count_ptr + tl.zeros_like(pick), 1, leads, sem="relaxed")
    tl.store(jobs_ptr + job * 2, its_list, leads)
    tl.store(jobs_ptr + job * 2 + 1, place, leads)


@refused_if_miscompiled
@triton.jit(do_not_specialize=["first_row", "key_heads", "queries", "keys", "span"])
def attend_by_block(
    q_ptr,
    k_ptr,
    v_ptr,
    mask_ptr,
    start_ptr,
    ends_ptr,
    lists_ptr,
    job_count_ptr,
    jobs_ptr,
    parts_ptr,
    stats_ptr,
    q_strides,
    k_strides,
    v_strides,
    scale,
    first_row,
    key_heads,
    queries,
    keys,
    span,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The host does not know how many jobs there are, and launches as many as there can be."""
    job = tl.program_id(0)
    if job >= tl.load(job_count_ptr):
        return
    its_list, first = tl.load(jobs_ptr + job * 2), tl.load(jobs_ptr + job * 2 + 1)
    vectors = tl.minimum(tl.load(ends_ptr + its_list) - first, span) * GROUP
    blocks = tl.cdiv(keys, BLOCK)
    stream, start = first_row // queries + its_list // blocks, its_list % blocks * BLOCK
    first_token = first_row - stream * queries
    sample, key_head = (stream // key_heads).to(tl.int64), (stream % key_heads).to(tl.int64)

    offset = first_position(start_ptr, sample, queries, keys)
    # A static cache may hold anything past the last query.
    count = tl.minimum(tl.minimum(offset + queries, keys) - start, BLOCK)
    key, is_key = start + indices(KEYS), tl.arange(0, KEYS) < count
    k_ptr += sample * k_strides[0] + key_head * k_strides[1] + key * k_strides[2]
    v_ptr += sample * v_strides[0] + key_head * v_strides[1] + key * v_strides[2]
    k = load_vectors(k_ptr, is_key, k_strides[3], DEPTH, PADDED_DEPTH)
    v = load_vectors(v_ptr, is_key, v_strides[3], WIDTH, PADDED_WIDTH)
    if mask_ptr is not None:
        is_real = tl.load(mask_ptr + sample * keys + key, is_key, 0) != 0
    q_ptr += sample * q_strides[0] + key_head * GROUP * q_strides[1]
    for done in range(0, vectors, ROWS):
        vector = done + tl.arange(0, ROWS)
        is_query, member = vector < vectors, (vector % GROUP).to(tl.int64)
        pick = tl.load(lists_ptr + first + vector // GROUP, is_query, 0)
        token = first_token + pick // SLOTS
        starts = q_ptr + member * q_strides[1] + token.to(tl.int64) * q_strides[2]
        q = load_vectors(starts, is_query, q_strides[3], DEPTH, PADDED_DEPTH)
        scores = product(q, k.T) * scale
        if mask_ptr is not None:
            scores = tl.where(is_real[None, :], scores, HIDDEN)
        scores = hide_beyond(scores, tl.minimum(offset + token - start, count - 1))
        peak = tl.max(scores, 1)
        weights = exp(scores - shift_for(peak)[:, None])
        acc = product(weights.to(v.dtype), v)
        part = pick.to(tl.int64) * GROUP + member
        store_part(parts_ptr, stats_ptr, part, is_query, peak, tl.sum(weights, 1), acc, WIDTH)
