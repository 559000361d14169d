"""The public functions: arguments as users write them, brought to the operators' form."""

import math
from typing import Any

from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.target import Target
from kernelwright.base.tensors import is_strided
from kernelwright.ops.attention import operators
from kernelwright.ops.attention.problems import Dense, checked_indexed
from kernelwright.ops.attention.routes import Route, dense_route, sparse_route, target_of
from kernelwright.ops.attention.traffic import Traffic, traffic_of
from kernelwright.ops.settings import as_autocast_would


def exact_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    bottom_right: bool = False,
    force: bool = False,
) -> Tensor:
    """``F.scaled_dot_product_attention`` for inference, with no array of scores.

    ``bottom_right`` makes the queries the last of the keys, as with a cache. A query that sees no
    key gets zeros. ``force`` runs our kernel even where PyTorch's is faster.
    """
    tensors, outer = _four_dimensional(query, key, value, attn_mask, dropout_p, enable_gqa)
    out = operators.exact_attention(*tensors, is_causal, bottom_right, scale, force)
    return out if len(outer) == 2 else out.reshape(*outer, *out.shape[2:])


def attention_route(*arguments: Any, force: bool = False, **keywords: Any) -> Route:
    """What ``exact_attention`` would run for the same arguments, and why."""
    problem, (q, *_) = _dense_problem(*arguments, **keywords)
    return dense_route(problem, q.device, force)


def attention_traffic(*arguments: Any, target: Target | None = None, **keywords: Any) -> Traffic:
    """The bytes that ``exact_attention`` moves for these arguments. Meta tensors will do."""
    problem, (q, _, _, mask) = _dense_problem(*arguments, **keywords)
    return traffic_of(problem, mask, target or target_of(q.device))


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    index_query: Tensor,
    index_key: Tensor,
    *,
    key_mask: Tensor | None = None,
    query_start: Tensor | None = None,
    block_size: int = 128,
    top_k: int = 16,
    local_blocks: int = 1,
    scale: float | None = None,
    force: bool = False,
) -> Tensor:
    """MiniMax Sparse Attention: ``select_blocks``, and then ``block_sparse_attention``."""
    tensors = _given(query, key, value, index_query, index_key, optional=(key_mask, query_start))
    return operators.sparse_attention(*tensors, block_size, top_k, local_blocks, scale, force)


def sparse_attention_route(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    index_query: Tensor,
    index_key: Tensor,
    *,
    key_mask: Tensor | None = None,
    query_start: Tensor | None = None,
    block_size: int = 128,
    top_k: int = 16,
    local_blocks: int = 1,
    scale: float | None = None,
    force: bool = False,
) -> Route:
    """What ``sparse_attention`` would run for the same arguments, and why."""
    q, k, v, index_q, *rest = _given(
        query, key, value, index_query, index_key, optional=(key_mask, query_start)
    )
    problems = checked_indexed(q, k, v, index_q, *rest, block_size, top_k, local_blocks)
    return sparse_route(*problems, key_mask is None and query_start is None, query.device, force)


def select_blocks(
    index_query: Tensor,
    index_key: Tensor,
    *,
    key_mask: Tensor | None = None,
    query_start: Tensor | None = None,
    block_size: int = 128,
    top_k: int = 16,
    local_blocks: int = 1,
    force: bool = False,
) -> Tensor:
    """Each query's best blocks of keys: int32 ``[batch, key heads, queries, top_k]``, then -1.

    ``index_query`` is ``[batch, key heads, queries, depth]`` and ``index_key`` is
    ``[batch, keys, depth]``. A block's score is its highest product with a key that the query sees,
    and the ``local_blocks`` up to the query's own come first. ``key_mask``, ``[batch, keys]``, is
    False at padding. The queries are the last keys, unless ``query_start`` says for each sample
    where among the keys they begin.
    """
    tensors = _given(index_query, index_key, optional=(key_mask, query_start))
    return operators.select_blocks(*tensors, block_size, top_k, local_blocks, force)


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_indices: Tensor,
    *,
    key_mask: Tensor | None = None,
    query_start: Tensor | None = None,
    block_size: int = 128,
    scale: float | None = None,
    force: bool = False,
) -> Tensor:
    """Exact causal attention over the blocks that ``select_blocks`` gave, or any others.

    An index that names no block is ignored, and a repeated one counts once.
    """
    tensors = _given(query, key, value, block_indices, optional=(key_mask, query_start))
    return operators.block_sparse_attention(*tensors, block_size, scale, force)


def _given(*required: Tensor, optional: tuple[Tensor | None, ...]) -> list[Any]:
    return [*map(_autocast, required), *(x if x is None else _autocast(x) for x in optional)]


def _autocast(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise BadInput(f"attention takes tensors, not {type(tensor).__name__}")
    if not is_strided(tensor):
        raise BadInput("attention takes neither sparse nor nested tensors")
    return as_autocast_would(tensor)


def _dense_problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    bottom_right: bool = False,
) -> tuple[Dense, list[Any]]:
    tensors, _ = _four_dimensional(query, key, value, attn_mask, dropout_p, enable_gqa)
    q, k, v, mask = tensors
    return Dense.of(q, k, v, mask, is_causal, bottom_right, scale), tensors


def _four_dimensional(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, enable_gqa: bool
) -> tuple[list[Any], tuple[int, ...]]:
    """With the result's sizes before its queries. Only a fifth dimension can cause a copy."""
    if dropout_p != 0:
        raise BadInput(f"attention is for inference, so dropout_p must be 0, not {dropout_p}")
    q, k, v, mask = _given(q, k, v, optional=(mask,))
    dims = q.dim()
    if dims < 2 or k.dim() != dims or v.dim() != dims or (mask is not None and mask.dim() > dims):
        raise BadInput(
            "query, key and value must have equally many dimensions, at least 2, and attn_mask no "
            f"more: got {[list(x.shape) for x in (q, k, v, mask) if x is not None]}"
        )
    if dims > 2 and not enable_gqa and k.shape[-3] != 1 and k.shape[-3] != q.shape[-3]:
        raise BadInput(
            f"{q.shape[-3]} query heads and {k.shape[-3]} key heads need enable_gqa=True"
        )
    batch = tuple(q.shape[:-3]) or (1,)

    def folded(tensor: Tensor) -> Tensor:
        if tensor.dim() < len(batch) + 3:
            tensor = tensor[(None,) * (len(batch) + 3 - tensor.dim())]
        outer, inner = tensor.shape[:-3], tensor.shape[-3:]
        if len(batch) == 1 and outer == batch:
            return tensor
        if any(size != 1 and size != full for size, full in zip(outer, batch, strict=True)):
            raise BadInput(f"a batch of {list(outer)} does not broadcast to {list(batch)}")
        return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)

    return [x if x is None else folded(x) for x in (q, k, v, mask)], tuple(q.shape[:-2])
