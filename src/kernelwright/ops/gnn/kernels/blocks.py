"""Dot-product attention on tensor cores. A program owns one head of a piece of a window.

A product with a zero weight would carry a NaN or an infinity to rows that are not its neighbours.
So a result that is not finite sets ``spoilt``, and the other kernels then do the work again.
"""

import triton
import triton.language as tl

from kernelwright.ops.gnn.kernels.attention import LOG2_E
from kernelwright.ops.gnn.kernels.pieces import INFINITY, LOWEST, store_piece
from kernelwright.runtime.hazards import refused_if_miscompiled


@triton.jit
def _window(pieces, members, HEADS: tl.constexpr, WINDOW: tl.constexpr):
    # Heads vary fastest, so that they meet their neighbours' rows in the cache.
    fields, bit = pieces + (tl.program_id(0) // HEADS).to(tl.int64) * 5, tl.arange(0, WINDOW)
    i = tl.load(members + tl.load(fields) * WINDOW + bit).to(tl.int64)[:, None]
    first = tl.load(fields + 3).to(tl.int64)
    slot = tl.where((first >= 0) & (i >= 0), first + bit[:, None] * tl.load(fields + 4), -1)
    return i, tl.load(fields + 1), tl.load(fields + 2), slot, tl.program_id(0) % HEADS


@triton.jit
def _block(neighbours, masks, start, done, length, WINDOW: tl.constexpr, STEP: tl.constexpr):
    at = done + tl.arange(0, STEP)
    j = tl.load(neighbours + start + at, at < length, other=0).to(tl.int64)
    bits = tl.load(masks + start + at, at < length, other=0)
    return j, at < length, (bits[None, :] >> tl.arange(0, WINDOW)[:, None] & 1) != 0


@triton.jit
def _product(a, b):
    return tl.dot(a.to(b.dtype), b, input_precision="tf32x3")


@triton.jit
def _report(spoilt, values):
    if tl.max(tl.where(tl.abs(values) < INFINITY, 0, 1)) > 0:
        tl.store(spoilt, 1)


@refused_if_miscompiled
@triton.jit
def attend(
    q,
    k,
    v,
    out,
    partial,
    logarithms,
    partial_logarithms,
    pieces,
    neighbours,
    members,
    masks,
    spoilt,
    scale,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
):
    WIDTH: tl.constexpr = HEADS * DEPTH
    i, start, length, slot, head = _window(pieces, members, HEADS, WINDOW)
    column = tl.arange(0, COLUMNS)[None, :]
    within, inside = head * DEPTH + column, column < DEPTH
    query = tl.load(q + i * WIDTH + within, (i >= 0) & inside, other=0.0)
    sums, total = tl.zeros((WINDOW, COLUMNS), tl.float32), tl.zeros((WINDOW,), tl.float32)
    peak = tl.full((WINDOW,), LOWEST, tl.float32)
    for done in range(0, length, STEP):
        j, live, linked = _block(neighbours, masks, start, done, length, WINDOW, STEP)
        key = tl.load(k + j[:, None] * WIDTH + within, live[:, None] & inside, other=0.0)
        value = tl.load(v + j[:, None] * WIDTH + within, live[:, None] & inside, other=0.0)
        scores = _product(query, tl.trans(key)) * (scale * LOG2_E)
        # An edge's own -inf becomes NaN, or a row with only those would pass for an empty one.
        scores = tl.where(linked, scores * 0.0 + scores, -INFINITY)
        highest = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp2(peak - highest), tl.exp2(scores - highest[:, None])
        total, peak = total * fade + tl.sum(weights, 1), highest
        sums = sums * fade[:, None] + _product(weights, value)
    _report(spoilt, sums)
    result = sums / tl.where(total == 0, 1.0, total)[:, None]
    store_piece(out, partial, i, slot, within, inside, result, WIDTH)
    logarithm = (peak + tl.log2(total))[:, None]
    store_piece(logarithms, partial_logarithms, i, slot, head, head < HEADS, logarithm, HEADS)


@refused_if_miscompiled
@triton.jit
def targets_gradient(
    q,
    k,
    v,
    results,
    logarithms,
    gradient,
    stats,
    out,
    partial,
    pieces,
    neighbours,
    members,
    masks,
    spoilt,
    scale,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
):
    WIDTH: tl.constexpr = HEADS * DEPTH
    i, start, length, slot, head = _window(pieces, members, HEADS, WINDOW)
    column = tl.arange(0, COLUMNS)[None, :]
    within, inside = head * DEPTH + column, column < DEPTH
    own, is_own = i * WIDTH + within, (i >= 0) & inside
    query, incoming = (
        tl.load(q + own, is_own, other=0.0),
        tl.load(gradient + own, is_own, other=0.0),
    )
    result = tl.load(results + own, is_own, other=0.0).to(tl.float32)
    mean = tl.sum(incoming.to(tl.float32) * result, 1, keep_dims=True)
    logarithm = tl.load(logarithms + i * HEADS + head, i >= 0, other=0.0)
    tl.store(stats + (i * HEADS + head) * 2, logarithm, i >= 0)
    tl.store(stats + (i * HEADS + head) * 2 + 1, mean, i >= 0)
    sums = tl.zeros((WINDOW, COLUMNS), tl.float32)
    for done in range(0, length, STEP):
        j, live, linked = _block(neighbours, masks, start, done, length, WINDOW, STEP)
        key = tl.load(k + j[:, None] * WIDTH + within, live[:, None] & inside, other=0.0)
        value = tl.load(v + j[:, None] * WIDTH + within, live[:, None] & inside, other=0.0)
        weights = tl.exp2(_product(query, tl.trans(key)) * (scale * LOG2_E) - logarithm)
        changes = weights * (_product(incoming, tl.trans(value)) - mean)
        sums += _product(tl.where(linked, changes, 0.0), key)
    _report(spoilt, sums)
    store_piece(out, partial, i, slot, within, inside, sums * scale, WIDTH)


@refused_if_miscompiled
@triton.jit
def sources_gradient(
    q,
    k,
    v,
    stats,
    gradient,
    of_k,
    partial_of_k,
    of_v,
    partial_of_v,
    pieces,
    neighbours,
    members,
    masks,
    spoilt,
    scale,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
):
    WIDTH: tl.constexpr = HEADS * DEPTH
    i, start, length, slot, head = _window(pieces, members, HEADS, WINDOW)
    column = tl.arange(0, COLUMNS)[None, :]
    within, inside = head * DEPTH + column, column < DEPTH
    own, is_own = i * WIDTH + within, (i >= 0) & inside
    key, value = tl.load(k + own, is_own, other=0.0), tl.load(v + own, is_own, other=0.0)
    key_sums = tl.zeros((WINDOW, COLUMNS), tl.float32)
    value_sums = tl.zeros((WINDOW, COLUMNS), tl.float32)
    for done in range(0, length, STEP):
        j, live, linked = _block(neighbours, masks, start, done, length, WINDOW, STEP)
        theirs, is_theirs = j[:, None] * WIDTH + within, live[:, None] & inside
        query = tl.load(q + theirs, is_theirs, other=0.0)
        incoming = tl.load(gradient + theirs, is_theirs, other=0.0)
        logarithm = tl.load(stats + (j * HEADS + head) * 2, live, other=0.0)[None, :]
        mean = tl.load(stats + (j * HEADS + head) * 2 + 1, live, other=0.0)[None, :]
        weights = tl.exp2(_product(key, tl.trans(query)) * (scale * LOG2_E) - logarithm)
        changes = weights * (_product(value, tl.trans(incoming)) - mean)
        value_sums += _product(tl.where(linked, weights, 0.0), incoming)
        key_sums += _product(tl.where(linked, changes, 0.0), query)
    _report(spoilt, key_sums + value_sums)
    store_piece(of_k, partial_of_k, i, slot, within, inside, key_sums * scale, WIDTH)
    store_piece(of_v, partial_of_v, i, slot, within, inside, value_sums, WIDTH)
