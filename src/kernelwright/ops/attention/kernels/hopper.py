"""Exact attention for long 16-bit queries, fed by the tensor memory accelerator (TMA)."""

import triton
import triton.language as tl

from kernelwright.ops.attention.kernels.tiles import HIDDEN, hide_beyond, normalized, shift_for
from kernelwright.runtime.hazards import refused_if_miscompiled


@triton.jit
def _tile(descriptor, sample, head, first):
    # TMA fills with zeros whatever lies outside the tensor, such as the rest of an odd head size.
    tile = descriptor.load([sample, head, first, 0])
    return tile.reshape(descriptor.block_shape[2], descriptor.block_shape[3])


@triton.jit
def _weights(scores, peak, total, log2_scale):
    # Peaks are kept scaled, so that a weight takes one FMA and one exp2.
    new_peak = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
    shift = shift_for(new_peak)
    weights = tl.exp2(scores * log2_scale - shift[:, None])
    decay = tl.exp2(peak - shift)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@refused_if_miscompiled
@triton.jit(do_not_specialize=["all_heads", "heads", "group", "section", "tiles", "keys", "reach"])
def attend_with_tma(
    q_desc,
    k_desc,
    v_desc,
    out_desc,
    log2_scale,
    all_heads,
    heads,
    group,
    section,
    tiles,
    keys,
    reach,
    SKEW: tl.constexpr,
):
    """Query ``i`` sees the keys up to ``i + reach``."""
    ROWS: tl.constexpr = q_desc.block_shape[2]
    KEYS: tl.constexpr = k_desc.block_shape[2]
    WIDTH: tl.constexpr = v_desc.block_shape[3]
    # A section is as many heads as keep their keys in L2. Within it, the longest tiles go first.
    first_head = tl.program_id(0) // (section * tiles) * section
    place = tl.program_id(0) - first_head * tiles
    members = tl.minimum(section, all_heads - first_head)
    sample, head = (first_head + place % members) // heads, (first_head + place % members) % heads
    first_query = (tiles - 1 - place // members) * ROWS
    key_head = head // group

    last_seen = tl.minimum(first_query + tl.arange(0, ROWS) + reach, keys - 1)
    seen_by_all = tl.minimum(first_query + reach + 1, keys)
    end = tl.maximum(tl.minimum(first_query + ROWS + reach, keys), 0)

    q = _tile(q_desc, sample, head, first_query)
    peak, total = tl.full([ROWS], HIDDEN, tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    weights, decay = tl.zeros([ROWS, KEYS], tl.float32), tl.zeros([ROWS], tl.float32)
    # One loop with a branch fills the pipeline once, where a second for the diagonal would again.
    for start in range(0, end, KEYS):
        scores = tl.dot(q, _tile(k_desc, sample, key_head, start).T)
        if start + KEYS > seen_by_all:
            scores = hide_beyond(scores, last_seen - start)
        if SKEW:
            # The last tile's values are multiplied while this tile's softmax is computed. Weights
            # are narrowed only here, once the tensor cores have let go of the previous ones.
            v = _tile(v_desc, sample, key_head, start - KEYS)
            acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
            weights, decay, peak, total = _weights(scores, peak, total, log2_scale)
        else:
            weights, decay, peak, total = _weights(scores, peak, total, log2_scale)
            v = _tile(v_desc, sample, key_head, start)
            acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
    if SKEW:
        v = _tile(v_desc, sample, key_head, (tl.cdiv(end, KEYS) - 1) * KEYS)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
    out = normalized(peak, total, acc).to(q.dtype)
    out_desc.store([sample, head, first_query, 0], out.reshape(out_desc.block_shape))
