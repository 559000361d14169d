"""Exact attention's launch settings and launcher."""

import math

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.target import Target
from kernelwright.ops.attention.kernels.general import attend
from kernelwright.ops.attention.kernels.hopper import attend_with_tma
from kernelwright.ops.attention.launching import (
    as_bytes,
    distinct,
    fitted,
    head_sizes,
    merge_parts,
    new_output,
    new_parts,
    row_bytes,
)
from kernelwright.ops.attention.problems import Dense
from kernelwright.ops.settings import Choice

SECTION_BYTES = 2**24  # of keys and values in use at a time. Each half of an H100's L2 holds 25 MB.
LEAST_TMA_QUERIES = 128
MOST_SPLITS, LEAST_SPLIT_KEYS = 64, 256
# Rows, keys, warps, stages and skew, by the padded head size. None spills a register.
TMA_TILES = {
    64: [(128, 128, 8, 3, 1), (64, 128, 4, 3, 1), (128, 64, 4, 3, 0), (64, 128, 4, 3, 0)],
    128: [
        (128, 128, 8, 3, 1),
        (128, 128, 8, 3, 0),
        (128, 128, 8, 2, 1),
        (128, 64, 4, 2, 0),
        (64, 64, 4, 3, 1),
    ],
    256: [(128, 64, 8, 2, 0), (128, 32, 8, 3, 1)],
}


def choices(problem: Dense, target: Target) -> list[Choice]:
    """``rows`` by ``keys`` is a tile of scores. ``tma`` picks the kernel for Hopper, where ``skew``
    overlaps softmax with products. The other kernel can share the keys among ``splits`` programs.
    """
    general = _general_choices(problem, target)
    is_long = problem.queries >= LEAST_TMA_QUERIES and general[0]["splits"] == 1
    suits_tma = problem.dtype.itemsize == 2 and problem.is_aligned and not problem.mask_bytes
    if not (target.capability == 90 and is_long and problem.is_ordinary and suits_tma):
        return general
    tiles = TMA_TILES[padded(max(problem.depth, problem.width), 64)]
    names = "rows", "keys", "warps", "stages", "skew"
    return [*({"tma": 1, **dict(zip(names, tile, strict=True))} for tile in tiles), general[0]]


def choice_for(problem: Dense, target: Target) -> Choice:
    """Outside of a search."""
    return choices(problem, target)[0]


def _general_tiles(problem: Dense, target: Target) -> list[tuple[int, ...]]:
    """Rows, keys, warps, stages, and the programs per multiprocessor that splitting aims at."""
    vectors, head = problem.queries * problem.group, max(problem.depth, problem.width)
    if problem.dtype.itemsize > 2:
        # Only Hopper's products read float32 queries from shared memory. Elsewhere they spill.
        is_roomy = problem.dtype.itemsize == 4 and target.capability == 90 and head <= 128
        return [(64 if is_roomy and vectors >= 64 else 16, 32, 4, 2, 2), (32, 32, 4, 2, 2)]
    if vectors <= 32:
        return [(32, 64, 4, 3, 2), (32, 128, 4, 3, 1), (32, 64, 4, 2, 4)]
    # What Triton cannot prove aligned is loaded through registers, which leaves fewer for scores.
    is_ragged = (problem.depth | problem.width | problem.keys * bool(problem.mask_bytes)) % 16
    return [(128, 32 if is_ragged else 64, 8, 3, 1), (64, 64, 4, 2, 2), (128, 32, 8, 3, 1)]


def _general_choices(problem: Dense, target: Target) -> list[Choice]:
    size, vectors = problem.dtype.itemsize, problem.queries * problem.group
    depth, width = padded(problem.depth), padded(problem.width)
    most_splits = min(problem.queries + problem.reach, problem.keys) // LEAST_SPLIT_KEYS
    found = []
    for rows, keys, warps, stages, resident in _general_tiles(problem, target):
        rows = min(rows, padded(vectors))
        key_bytes = (depth + width) * size + rows * problem.mask_bytes
        tile = fitted(rows, keys, warps, stages, row_bytes(depth, keys, size), key_bytes, target)
        programs = problem.batch * problem.key_heads * ceil_div(vectors, tile["rows"])
        splits = min(resident * target.multiprocessors // programs, most_splits, MOST_SPLITS)
        found.append({"tma": 0, **tile, "splits": max(splits, 1)})
    return distinct(found)


def launch(
    problem: Dense,
    choice: Choice,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    out = new_output(q, v)
    if choice["tma"]:
        _launch_with_tma(problem, choice, q, k, v, out, scale)
        return out
    if mask is not None:
        mask = mask.expand(*q.shape[:3], problem.keys)
    splits = choice["splits"]
    parts, stats = new_parts(problem, problem.rows, splits, q) if splits > 1 else (out, None)
    tiles = ceil_div(problem.queries * problem.group, choice["rows"])
    attend[(problem.batch * problem.key_heads * tiles * splits,)](
        *(q, k, v, as_bytes(mask), parts, stats),
        *(
            q.stride(),
            k.stride(),
            v.stride(),
            None if mask is None else mask.stride(),
            out.stride(),
        ),
        *(scale, problem.key_heads, problem.group, problem.queries, problem.keys),
        *(problem.reach, splits),
        **head_sizes(problem),
        ROWS=choice["rows"],
        KEYS=choice["keys"],
        num_warps=choice["warps"],
        num_stages=choice["stages"],
    )
    if stats is not None:
        merge_parts(problem, parts, stats, out)
    return out


def _launch_with_tma(
    problem: Dense, choice: Choice, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float
) -> None:
    def described(tensor: Tensor, tokens: int) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(tensor, [1, 1, tokens, padded(tensor.shape[3])])

    rows, keys, all_heads = choice["rows"], choice["keys"], problem.batch * problem.heads
    head_bytes = problem.keys * (problem.depth + problem.width) * problem.dtype.itemsize
    section = min(max(SECTION_BYTES // head_bytes, 1) * problem.group, all_heads)
    tiles = ceil_div(problem.queries, rows)
    attend_with_tma[(all_heads * tiles,)](
        *(described(q, rows), described(k, keys), described(v, keys), described(out, rows)),
        scale * math.log2(math.e),
        *(all_heads, problem.heads, problem.group, section, tiles, problem.keys, problem.reach),
        SKEW=choice["skew"],
        num_warps=choice["warps"],
        num_stages=choice["stages"],
    )
