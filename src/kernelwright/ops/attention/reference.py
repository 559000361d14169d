"""What the kernels compute, in plain PyTorch, a few queries at a time so that memory is linear."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.rounding import ceil_div

MOST_SCORES = 2**26  # at a time
HIDDEN = float("-inf")


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, diagonal: int | None, scale: float
) -> Tensor:
    """With a ``diagonal``, query ``i`` sees the keys up to ``i + diagonal``."""
    queries, keys = q.shape[2], k.shape[2]

    def masked(scores: Tensor, tokens: slice) -> Tensor:
        if mask is not None:
            part = mask.expand(-1, -1, queries, -1)[:, :, tokens]
            scores = scores + (part if part.is_floating_point() else torch.where(part, 0.0, HIDDEN))
        if diagonal is not None:
            last_seen = torch.arange(queries, device=q.device)[tokens, None] + diagonal
            scores = scores.where(torch.arange(keys, device=q.device) <= last_seen, HIDDEN)
        return scores

    return _attend(q, k, v, scale, masked)


def select_blocks(
    q: Tensor,
    k: Tensor,
    key_mask: Tensor | None,
    query_start: Tensor | None,
    block_size: int,
    top_k: int,
    local_blocks: int,
) -> Tensor:
    picks = q.new_full((*q.shape[:3], top_k), -1, dtype=torch.int32)
    positions, k = _positions(q, k.shape[1], query_start), _widened(k)
    for tokens in _chunks(q, k.shape[1]):
        scores = block_scores(q[:, :, tokens], k, key_mask, positions[:, tokens], block_size)
        own_block = positions[:, None, tokens, None] // block_size
        is_local = own_block - torch.arange(scores.shape[3], device=q.device) < local_blocks
        scores = scores.masked_fill(is_local & (scores != HIDDEN), float("inf"))
        best, blocks = (each[..., :top_k] for each in scores.sort(descending=True, stable=True))
        picks[:, :, tokens, : blocks.shape[3]] = blocks.where(best != HIDDEN, -1)
    return picks


def block_scores(
    q: Tensor, k: Tensor, key_mask: Tensor | None, positions: Tensor, block_size: int
) -> Tensor:
    """The highest product with a visible key of each block."""
    keys = k.shape[1]
    scores = torch.einsum("bhqd,bkd->bhqk", _widened(q), _widened(k))
    scores = scores.where(_visible(positions, keys, key_mask), HIDDEN)
    return (
        F.pad(scores, (0, -keys % block_size), value=HIDDEN).unflatten(3, (-1, block_size)).amax(4)
    )


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    picks: Tensor,
    key_mask: Tensor | None,
    query_start: Tensor | None,
    block_size: int,
    scale: float,
) -> Tensor:
    keys, group = k.shape[2], q.shape[1] // k.shape[1]
    positions, blocks = _positions(q, keys, query_start), ceil_div(keys, block_size)

    def masked(scores: Tensor, tokens: slice) -> Tensor:
        chosen = picks[:, :, tokens, :, None] == torch.arange(blocks, device=q.device)
        seen = chosen.any(3).repeat_interleave(block_size, 3)[..., :keys]
        seen &= _visible(positions[:, tokens], keys, key_mask)
        return scores.where(seen.repeat_interleave(group, 1), HIDDEN)

    return _attend(q, k, v, scale, masked)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, masked: Callable[[Tensor, slice], Tensor]
) -> Tensor:
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    groups, k, v = (k.shape[1], -1), _widened(k), _widened(v)
    for tokens in _chunks(q, k.shape[2]):
        grouped = _widened(q[:, :, tokens]).unflatten(1, groups)
        scores = torch.einsum("bhgqd,bhkd->bhgqk", grouped, k).flatten(1, 2)
        scores = masked(scores * scale, tokens)
        weights = scores.softmax(3).masked_fill((scores == HIDDEN).all(3, keepdim=True), 0.0)
        means = torch.einsum("bhgqk,bhkd->bhgqd", weights.unflatten(1, groups), v)
        out[:, :, tokens] = means.flatten(1, 2)
    return out


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _chunks(q: Tensor, keys: int) -> Iterator[slice]:
    if per_query := q.shape[0] * q.shape[1] * keys:
        step = max(MOST_SCORES // per_query, 1)
        yield from (slice(first, first + step) for first in range(0, q.shape[2], step))


def _positions(q: Tensor, keys: int, query_start: Tensor | None) -> Tensor:
    first = keys - q.shape[2] if query_start is None else query_start[:, None]
    return (first + torch.arange(q.shape[2], device=q.device)).expand(len(q), -1)


def _visible(positions: Tensor, keys: int, key_mask: Tensor | None) -> Tensor:
    seen = torch.arange(keys, device=positions.device) <= positions[:, None, :, None]
    return seen if key_mask is None else seen & key_mask[:, None, None]
