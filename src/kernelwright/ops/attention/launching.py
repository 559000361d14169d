"""What the launchers share: tile sizes, the result's layout and the merge of parts."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kernelwright.base.rounding import SMALLEST_SIDE, ceil_div, padded
from kernelwright.base.target import Target
from kernelwright.ops.attention.kernels.general import merge
from kernelwright.ops.attention.problems import Shape
from kernelwright.ops.settings import Choice

SPARE_BYTES = 2048  # of shared memory, for barriers and reductions
PARTS_AT_ONCE = 8
MERGED_BYTES = 2048  # of each part, by one program: one 16-byte load for each of its threads


def distinct(choices: Iterable[Choice]) -> list[Choice]:
    return list({tuple(choice.items()): choice for choice in choices}.values())


def head_sizes(shape: Shape) -> dict[str, int]:
    depth, width = shape.depth, shape.width
    return {
        "DEPTH": depth,
        "WIDTH": width,
        "PADDED_DEPTH": padded(depth),
        "PADDED_WIDTH": padded(width),
    }


def row_bytes(depth: int, keys: int, itemsize: int) -> int:
    """Of shared memory, for a query and its weights. Float32 is held as two TF32 parts."""
    return depth * (8 if itemsize == 4 else itemsize) + keys * itemsize


def fitted(
    rows: int, keys: int, warps: int, stages: int, per_row: int, per_key: int, target: Target
) -> Choice:
    """With a smaller tile and fewer stages, as far as the bytes of shared memory demand."""
    while rows * per_row + stages * keys * per_key > target.shared_bytes - SPARE_BYTES:
        if rows > SMALLEST_SIDE and 2 * rows * per_row > target.shared_bytes:
            rows //= 2
        elif stages > 2 or (keys == SMALLEST_SIDE and stages > 1):
            stages -= 1
        elif keys > SMALLEST_SIDE:
            keys //= 2
        else:
            break
    warps = min(warps, max(rows // SMALLEST_SIDE, 4))
    return {"rows": rows, "keys": keys, "warps": warps, "stages": stages}


def new_output(q: Tensor, v: Tensor) -> Tensor:
    """Tokens are outside heads if the queries' are, which spares a model the copy that follows."""
    batch, heads, queries, _ = q.shape
    if q.stride(1) < q.stride(2):
        return q.new_empty(batch, queries, heads, v.shape[3]).transpose(1, 2)
    return q.new_empty(batch, heads, queries, v.shape[3])


def new_parts(
    shape: Shape, rows: int, count: int, like: Tensor, is_narrow: bool = False
) -> tuple[Tensor, Tensor]:
    """Room for ``count`` partial results of each row, and for the peak and total of each."""
    wide = torch.promote_types(shape.dtype, torch.float32)
    sizes = rows, count, shape.group
    parts = like.new_empty(*sizes, shape.width, dtype=shape.dtype if is_narrow else wide)
    return parts, like.new_empty(*sizes, 2, dtype=wide)


def merge_parts(
    shape: Shape, parts: Tensor, stats: Tensor, out: Tensor, first_row: int = 0
) -> None:
    rows, count, group, width = parts.shape
    heads = min(padded(group, 1), max(MERGED_BYTES // (padded(width) * parts.itemsize), 1))
    merge[(rows * ceil_div(group, heads),)](
        *(parts, stats, out, out.stride(), first_row, shape.key_heads, group, shape.queries, count),
        WIDTH=width,
        PADDED_WIDTH=padded(width),
        HEADS=heads,
        AT_ONCE=min(padded(count, 1), PARTS_AT_ONCE),
        num_stages=1,
    )


def as_bytes(mask: Tensor | None) -> Tensor | None:
    return mask.view(torch.uint8) if mask is not None and mask.dtype == torch.bool else mask


def packed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_bytes(tensor.contiguous())
