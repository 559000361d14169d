"""Block-sparse attention's launch settings and launcher."""

import torch
from torch import Tensor

from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.target import Target
from kernelwright.ops.attention.kernels.key_outer import attend_by_block, count_picks, fill_lists
from kernelwright.ops.attention.kernels.query_outer import attend_by_query
from kernelwright.ops.attention.launching import (
    fitted,
    head_sizes,
    merge_parts,
    new_output,
    new_parts,
    packed,
    row_bytes,
)
from kernelwright.ops.attention.problems import Sparse
from kernelwright.ops.settings import Choice

SCRATCH_BYTES = 2**30  # of partial results
LEAST_SHARING = 4  # picks per block, below which holding a block saves less than its parts cost
PICKS_PER_PROGRAM = 256
HELD_ROWS, TILES_PER_JOB = 64, 32  # two such programs fit a multiprocessor, and fill their waits
SPLIT_WAVES = 2  # programs for each multiprocessor, that splitting aims at
WARPS = 4


def choice_for(problem: Sparse, target: Target) -> Choice:
    """With ``key_outer``, a program holds a block for up to ``span`` picks, ``rows`` heads at a
    time, and ``chunk`` rows are merged together. Otherwise a program holds ``rows`` heads of one
    token, whose blocks are shared among ``splits`` programs.
    """
    is_shared = problem.queries * problem.slots >= LEAST_SHARING * problem.blocks
    pays = is_shared and problem.rows >= 4 * target.multiprocessors
    return (pays and _key_outer_choice(problem, target)) or query_outer_choice(problem, target)


def _key_outer_choice(problem: Sparse, target: Target) -> Choice | None:
    size, keys = problem.dtype.itemsize, padded(problem.block_size)
    depth, width = padded(problem.depth), padded(problem.width)
    if size > 2 or keys > 128:  # the scores, or float32's halves, would not fit in registers
        return None
    most_rows = SCRATCH_BYTES // (problem.slots * problem.group * (problem.width * size + 8))
    span, chunk = ceil_div(TILES_PER_JOB * HELD_ROWS, problem.group), padded(most_rows + 1, 2) // 2
    for stages in (3, 2):
        held = keys * (depth + width) + HELD_ROWS * (stages * depth + width)
        if held * size < target.shared_bytes:
            tile = {"rows": HELD_ROWS, "warps": WARPS, "stages": stages}
            return {"key_outer": 1, **tile, "span": span, "chunk": chunk}
    return None


def query_outer_choice(problem: Sparse, target: Target) -> Choice:
    size, depth, width = problem.dtype.itemsize, padded(problem.depth), padded(problem.width)
    rows = min(padded(problem.group), 32)
    keys = min(128 if size == 2 else 32, padded(problem.block_size))
    sizes = row_bytes(depth, keys, size), (depth + width) * size
    tile = fitted(rows, keys, WARPS, 2, *sizes, target)
    share = ceil_div(problem.slots, max(SPLIT_WAVES * target.multiprocessors // problem.rows, 1))
    return {"key_outer": 0, **tile, "splits": ceil_div(problem.slots, share)}


def launch(
    problem: Sparse,
    choice: Choice,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    picks: Tensor,
    key_mask: Tensor | None,
    query_start: Tensor | None,
    scale: float,
) -> Tensor:
    if picks.dtype != torch.int32:  # narrowing alone could wrap a wild index into range
        picks = picks.clamp(-1, problem.blocks).int()
    out = new_output(q, v)
    run = _launch_key_outer if choice["key_outer"] else _launch_query_outer
    positions = packed(key_mask), packed(query_start)
    run(problem, choice, (q, k, v), picks.contiguous(), positions, out, scale)
    return out


def _launch_query_outer(
    problem: Sparse,
    choice: Choice,
    qkv: tuple[Tensor, ...],
    picks: Tensor,
    positions: tuple[Tensor | None, ...],
    out: Tensor,
    scale: float,
) -> None:
    splits = choice["splits"]
    parts, stats = new_parts(problem, problem.rows, splits, out) if splits > 1 else (out, None)
    attend_by_query[(problem.rows * splits * ceil_div(problem.group, choice["rows"]),)](
        *(*qkv, picks, *positions, parts, stats, *(each.stride() for each in (*qkv, out)), scale),
        *(problem.key_heads, problem.group, problem.queries, problem.keys, problem.slots, splits),
        **head_sizes(problem),
        PADDED_SLOTS=padded(problem.slots),
        BLOCK=problem.block_size,
        HEADS=choice["rows"],
        KEYS=choice["keys"],
        num_warps=choice["warps"],
        num_stages=choice["stages"],
    )
    if stats is not None:
        merge_parts(problem, parts, stats, out)


def _launch_key_outer(
    problem: Sparse,
    choice: Choice,
    qkv: tuple[Tensor, ...],
    picks: Tensor,
    positions: tuple[Tensor | None, ...],
    out: Tensor,
    scale: float,
) -> None:
    queries, blocks, slots, span = problem.queries, problem.blocks, problem.slots, choice["span"]
    step = min(choice["chunk"], problem.rows)
    parts, stats = new_parts(problem, step, slots, out, is_narrow=True)
    ranks, lists, jobs = (picks.new_empty(step * slots * size) for size in (1, 1, 2))
    for first in range(0, problem.rows, step):
        rows = min(step, problem.rows - first)
        list_count = ((first + rows - 1) // queries - first // queries + 1) * blocks
        counters = picks.new_zeros(4 + list_count)  # four keep the counts aligned
        job_count, counts = counters[:1], counters[4:]
        grid = (ceil_div(rows * slots, PICKS_PER_PROGRAM),)
        sizes = first, queries, blocks, slots, rows * slots
        count_picks[grid](picks, counts, ranks, stats, *sizes, problem.group, PICKS_PER_PROGRAM)
        ends = counts.cumsum(0, dtype=torch.int32)
        fill_lists[grid](
            picks, ranks, ends, lists, job_count, jobs, *sizes, span, PICKS_PER_PROGRAM
        )
        attend_by_block[(min(list_count + rows * slots // span, rows * slots),)](
            *(*qkv, *positions, ends, lists, job_count, jobs, parts, stats),
            *(each.stride() for each in qkv),
            *(scale, first, problem.key_heads, queries, problem.keys, span),
            **head_sizes(problem),
            GROUP=problem.group,
            SLOTS=slots,
            BLOCK=problem.block_size,
            ROWS=choice["rows"],
            KEYS=padded(problem.block_size),
            num_warps=choice["warps"],
            num_stages=choice["stages"],
        )
        merge_parts(problem, parts[:rows], stats[:rows], out, first)
