"""The index branch's launch settings and launcher."""

import torch
from torch import Tensor

from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.target import Target
from kernelwright.ops.attention.kernels.index import pick_blocks, score_blocks
from kernelwright.ops.attention.launching import fitted, packed, row_bytes
from kernelwright.ops.attention.problems import Selection
from kernelwright.ops.settings import Choice

SCRATCH_BYTES = 2**28  # of block scores
LEAST_PADDED_BLOCKS = 256  # each size is compiled apart


def choice_for(problem: Selection, target: Target) -> Choice:
    """``rows`` by ``keys`` is a tile of token scores. Scoring is cut into about ``programs``, and
    takes ``tokens`` queries at a time. In the top-k, a warp holds ``per_warp`` block scores.
    """
    size, vectors = problem.dtype.itemsize, problem.queries * problem.heads
    if size > 2:
        rows, keys, warps, stages, waves, per_warp = 16, 64, 4, 2, 8, 1024
    elif vectors <= 32:  # one wave of programs streams the keys, and the top-k is all latency
        rows, keys, warps, stages, waves, per_warp = 32, 128, 4, 3, 2, 256
    else:  # with 128 rows, a tile of keys takes longer to come from L2 than to multiply
        rows, keys, warps, stages, waves, per_warp = 256, 128, 8, 3, 16, 1024
    rows, keys = min(rows, padded(vectors)), min(keys, padded(problem.block_size))
    depth, programs = padded(problem.depth), waves * target.multiprocessors
    tile = fitted(rows, keys, warps, stages, row_bytes(depth, 0, size), depth * size, target)
    tokens = max(SCRATCH_BYTES // (4 * problem.batch * problem.heads * problem.blocks), 1)
    return tile | {"programs": programs, "tokens": tokens, "per_warp": per_warp}


def launch(
    problem: Selection,
    choice: Choice,
    q: Tensor,
    k: Tensor,
    key_mask: Tensor | None,
    query_start: Tensor | None,
) -> Tensor:
    batch, heads, queries, keys = problem.batch, problem.heads, problem.queries, problem.keys
    key_mask, query_start = packed(key_mask), packed(query_start)
    picks = q.new_empty(batch, heads, queries, problem.top_k, dtype=torch.int32)
    step = min(choice["tokens"], queries)
    scores = q.new_empty(batch * step * heads * problem.blocks, dtype=torch.float32)
    for first in range(0, queries, step):
        tokens = min(step, queries - first)
        seen = keys - (queries - first - tokens) if query_start is None else keys
        blocks = ceil_div(seen, problem.block_size)
        sizes = heads, queries, keys, first, tokens, blocks
        tiles = batch * ceil_div(tokens * heads, choice["rows"])
        span = ceil_div(blocks, max(choice["programs"] // tiles, 1))
        score_blocks[(tiles * ceil_div(blocks, span),)](
            *(q, k, key_mask, query_start, scores, q.stride(), k.stride(), batch, *sizes, span),
            DEPTH=problem.depth,
            PADDED_DEPTH=padded(problem.depth),
            BLOCK=problem.block_size,
            ROWS=choice["rows"],
            KEYS=choice["keys"],
            num_warps=choice["warps"],
            num_stages=choice["stages"],
        )
        padded_blocks = padded(blocks, LEAST_PADDED_BLOCKS)
        pick_blocks[(batch * tokens * heads,)](
            *(scores, query_start, picks, *sizes, problem.local_blocks, problem.top_k),
            BLOCK=problem.block_size,
            PADDED_BLOCKS=padded_blocks,
            num_warps=min(ceil_div(padded_blocks, choice["per_warp"]), 16),
        )
    return picks
