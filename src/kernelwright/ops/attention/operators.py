"""The registered operators. Each checks its call and takes its route when it runs."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.target import Target
from kernelwright.ops.attention import dense, reference, selection, sparse
from kernelwright.ops.attention.launching import new_output
from kernelwright.ops.attention.problems import (
    Dense,
    Selection,
    Sparse,
    checked_dense,
    checked_indexed,
    scale_for,
)
from kernelwright.ops.attention.routes import dense_route, kernel_route, sparse_route, target_of
from kernelwright.ops.registration import registered
from kernelwright.ops.settings import Choice, launched_on


@functools.lru_cache(maxsize=64)  # a model's layers repeat the same call
def _choice(
    choose: Callable[[Any, Target], Choice], problem: Hashable, device: torch.device
) -> Choice:
    return choose(problem, target_of(device))


def _at_given_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def _laid_out(result: Tensor, q: Tensor, v: Tensor) -> Tensor:
    """Every route must give the strides that a compiled graph was told."""
    out = new_output(q, v)
    return result if result.stride() == out.stride() else out.copy_(result)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    bottom_right: bool,
    scale: float | None,
    force: bool,
) -> Tensor:
    problem = Dense.of(q, k, v, mask, is_causal, bottom_right, scale)
    route, scale = dense_route(problem, q.device, force), scale_for(q, scale)
    if route.name == "kernel":
        with launched_on(q):
            choice = _choice(dense.choice_for, problem, q.device)
            return dense.launch(problem, choice, q, k, v, mask, scale)
    with _at_given_precision(q.device):
        if route.name == "library":
            result = F.scaled_dot_product_attention(
                q, k, v, is_causal=problem.diagonal == 0, scale=scale, enable_gqa=problem.group > 1
            )
        else:
            result = reference.attention(q, k, v, mask, problem.diagonal, scale)
    return _laid_out(result, q, v)


def _select_blocks(
    q: Tensor,
    k: Tensor,
    key_mask: Tensor | None,
    query_start: Tensor | None,
    block_size: int,
    top_k: int,
    local_blocks: int,
    force: bool,
) -> Tensor:
    tensors = q, k, key_mask, query_start
    problem = Selection.of(*tensors, block_size, top_k, local_blocks)
    if kernel_route(problem, q.device, force).name == "kernel":
        with launched_on(q):
            choice = _choice(selection.choice_for, problem, q.device)
            return selection.launch(problem, choice, *tensors)
    with _at_given_precision(q.device):
        return reference.select_blocks(*tensors, block_size, top_k, local_blocks)


def _block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    picks: Tensor,
    key_mask: Tensor | None,
    query_start: Tensor | None,
    block_size: int,
    scale: float | None,
    force: bool,
) -> Tensor:
    tensors = q, k, v, picks, key_mask, query_start
    problem, scale = Sparse.of(*tensors, block_size), scale_for(q, scale)
    if kernel_route(problem, q.device, force).name == "kernel":
        with launched_on(q):
            choice = _choice(sparse.choice_for, problem, q.device)
            return sparse.launch(problem, choice, *tensors, scale)
    with _at_given_precision(q.device):
        return _laid_out(reference.block_sparse_attention(*tensors, block_size, scale), q, v)


def _sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    key_mask: Tensor | None,
    query_start: Tensor | None,
    block_size: int,
    top_k: int,
    local_blocks: int,
    scale: float | None,
    force: bool,
) -> Tensor:
    indexing = index_q, index_k, key_mask, query_start, block_size, top_k, local_blocks
    is_plain = key_mask is None and query_start is None
    if (
        sparse_route(*checked_indexed(q, k, v, *indexing), is_plain, q.device, force).name
        == "dense"
    ):
        return _attention(q, k, v, None, True, True, scale, False)
    picks = _select_blocks(*indexing, force)
    return _block_sparse_attention(q, k, v, picks, key_mask, query_start, block_size, scale, force)


def _traced_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Any) -> Tensor:
    checked_dense(q, k, v, mask)
    return new_output(q, v)


def _traced_select_blocks(*arguments: Any) -> Tensor:
    problem, q = Selection.of(*arguments[:7]), arguments[0]
    return q.new_empty(*q.shape[:3], problem.top_k, dtype=torch.int32)


def _traced_block_sparse_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    Sparse.of(q, k, v, *rest[:4])
    return new_output(q, v)


def _traced_sparse_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    checked_indexed(q, k, v, *rest[:7])
    return new_output(q, v)


exact_attention = registered("exact_attention", _attention, _traced_attention)
select_blocks = registered("select_blocks", _select_blocks, _traced_select_blocks)
block_sparse_attention = registered(
    "block_sparse_attention", _block_sparse_attention, _traced_block_sparse_attention
)
sparse_attention = registered("sparse_attention", _sparse_attention, _traced_sparse_attention)
