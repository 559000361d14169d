"""A call's sizes as a value. Making one checks the call."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.rounding import ceil_div
from kernelwright.base.tensors import dtype_name

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)
TMA_BYTES = 16  # that every address and stride of a descriptor is a multiple of


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    depth: int  # of queries and keys
    width: int  # of values
    dtype: torch.dtype

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def rows(self) -> int:
        return self.batch * self.key_heads * self.queries

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.queries, self.keys)


@dataclass(frozen=True)
class Dense(Shape):
    diagonal: int | None = None  # if causal, query i sees the keys up to i + diagonal
    mask_bytes: int = 0  # per element
    is_ordinary: bool = True  # channels are adjacent, and the scale is positive
    is_aligned: bool = True  # every vector of the inputs and the result starts where TMA can read

    @classmethod
    def of(
        cls,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        is_causal: bool = False,
        bottom_right: bool = False,
        scale: float | None = None,
    ) -> "Dense":
        shape, scale = checked_dense(q, k, v, mask), scale_for(q, scale)
        if bottom_right and not is_causal:
            raise BadInput("bottom_right aligns a causal mask, so it needs is_causal=True")
        offset = shape.keys - shape.queries if bottom_right else 0
        diagonal = offset if is_causal and offset < shape.keys - 1 else None
        return cls(
            **vars(shape),
            diagonal=diagonal,
            mask_bytes=0 if mask is None else mask.itemsize,
            # Fast kernels scale each row's maximum, which a negative scale would make the minimum.
            is_ordinary=q.stride(3) == k.stride(3) == v.stride(3) == 1 and scale > 1e-30,
            is_aligned=all(map(_is_aligned, (q, k, v))) and shape.depth % 8 == shape.width % 8 == 0,
        )

    @property
    def reach(self) -> int:
        return self.keys if self.diagonal is None else self.diagonal


@dataclass(frozen=True)
class Sparse(Shape):
    block_size: int = 128
    slots: int = 16

    @classmethod
    def of(
        cls,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        picks: Tensor,
        key_mask: Tensor | None,
        query_start: Tensor | None,
        block_size: int,
    ) -> "Sparse":
        shape = checked_dense(q, k, v, None)
        _require_tensor("block_indices", picks, 4, INTEGERS, q)
        rows = (shape.batch, shape.key_heads, shape.queries)
        if picks.shape[:3] != rows or picks.shape[3] == 0:
            raise BadInput(
                f"block_indices must be [batch, key heads, queries, slots], starting {list(rows)} "
                f"and with at least one slot, not {list(picks.shape)}"
            )
        _require_positions(q, shape.keys, key_mask, query_start, block_size)
        return cls(**vars(shape), block_size=block_size, slots=picks.shape[3])

    @property
    def blocks(self) -> int:
        return ceil_div(self.keys, self.block_size)


@dataclass(frozen=True)
class Selection:
    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    dtype: torch.dtype
    block_size: int = 128
    top_k: int = 16
    local_blocks: int = 1

    @classmethod
    def of(
        cls,
        q: Tensor,
        k: Tensor,
        key_mask: Tensor | None,
        query_start: Tensor | None,
        block_size: int,
        top_k: int,
        local_blocks: int,
    ) -> "Selection":
        _require_tensor("index_query", q, 4, DTYPES, q)
        _require_tensor("index_key", k, 3, (q.dtype,), q)
        batch, heads, queries, depth = q.shape
        if (k.shape[0], k.shape[2]) != (batch, depth) or heads == 0 or depth == 0:
            raise BadInput(
                "index_query must be [batch, key heads, queries, depth] and index_key "
                f"[batch, keys, depth], not {list(q.shape)} and {list(k.shape)}"
            )
        _require_positions(q, k.shape[1], key_mask, query_start, block_size)
        if top_k < 1 or local_blocks < 0:
            raise BadInput(
                f"top_k must be at least 1 and local_blocks 0, not {top_k} and {local_blocks}"
            )
        sizes = batch, heads, queries, k.shape[1], depth
        return cls(*sizes, q.dtype, block_size, top_k, local_blocks)

    @property
    def blocks(self) -> int:
        return ceil_div(self.keys, self.block_size)

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.queries, self.keys)


def scale_for(q: Tensor, scale: float | None) -> float:
    if scale is not None and not math.isfinite(scale):
        raise BadInput(f"scale must be finite, not {scale}")
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def checked_dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Shape:
    _require_tensor("query", q, 4, DTYPES, q)
    _require_tensor("key", k, 4, (q.dtype,), q)
    _require_tensor("value", v, 4, (q.dtype,), q)
    (batch, heads, queries, depth), (_, key_heads, keys, width) = q.shape, v.shape
    if k.shape != (batch, key_heads, keys, depth) or v.shape[0] != batch:
        raise BadInput(
            "query, key and value must agree in batch, key and value in heads and length, and "
            f"query and key in head size: got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if 0 in (heads, key_heads, depth, width):
        raise BadInput(f"heads must exist and have channels: got {list(q.shape)}, {list(v.shape)}")
    if heads % key_heads:
        raise BadInput(f"{heads} query heads are not a multiple of {key_heads} key heads")
    if mask is not None:
        _require_tensor("attn_mask", mask, 4, (torch.bool, q.dtype, torch.float32), q)
        scores = batch, heads, queries, keys
        if any(size != 1 and size != full for size, full in zip(mask.shape, scores, strict=True)):
            raise BadInput(f"attn_mask {list(mask.shape)} does not broadcast to {list(scores)}")
    return Shape(batch, heads, key_heads, queries, keys, depth, width, q.dtype)


def checked_indexed(
    q: Tensor, k: Tensor, v: Tensor, index_q: Tensor, *indexing: Any
) -> tuple[Sparse, Selection]:
    """``indexing`` is the other arguments of ``Selection.of``."""
    shape, selection = checked_dense(q, k, v, None), Selection.of(index_q, *indexing)
    _require_tensor("index_query", index_q, 4, DTYPES, q)
    needed = shape.batch, shape.key_heads, shape.queries, shape.keys
    given = selection.batch, selection.heads, selection.queries, selection.keys
    if given != needed:
        raise BadInput(
            f"the index branch's batch, heads, queries and keys must be {needed}, not {given}"
        )
    return Sparse(**vars(shape), block_size=selection.block_size, slots=selection.top_k), selection


def _require_tensor(
    name: str, tensor: Tensor, dims: int, dtypes: Collection[torch.dtype], first: Tensor
) -> None:
    if tensor.dim() != dims:
        raise BadInput(f"{name} must have {dims} dimensions, not shape {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        names = " or ".join(dict.fromkeys(dtype_name(dtype) for dtype in dtypes))
        raise BadInput(f"{name} must be {names}, not {dtype_name(tensor.dtype)}")
    if tensor.device != first.device:
        raise BadInput(f"{name} is on {tensor.device}, but the queries are on {first.device}")
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise BadInput(f"{name} must be on a CPU or a CUDA device, not {tensor.device}")


def _require_positions(
    q: Tensor, keys: int, key_mask: Tensor | None, query_start: Tensor | None, block_size: int
) -> None:
    batch, _, queries, _ = q.shape
    if block_size < 1:
        raise BadInput(f"block_size must be at least 1, not {block_size}")
    if key_mask is not None:
        _require_tensor("key_mask", key_mask, 2, (torch.bool,), q)
        if key_mask.shape != (batch, keys):
            raise BadInput(f"key_mask must be {[batch, keys]}, not {list(key_mask.shape)}")
    if query_start is not None:
        _require_tensor("query_start", query_start, 1, INTEGERS, q)
        if query_start.shape[0] != batch:
            raise BadInput(f"query_start must be {[batch]}, not {list(query_start.shape)}")
    elif queries > keys:
        raise BadInput(f"{queries} queries cannot be the last of {keys} keys")


def _is_aligned(tensor: Tensor) -> bool:
    steps = [step * tensor.itemsize for step in tensor.stride()[:3]]
    return all(steps) and math.gcd(tensor.data_ptr(), *steps) % TMA_BYTES == 0
