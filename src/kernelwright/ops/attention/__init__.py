"""Exact and block-sparse attention."""

from kernelwright.ops.attention.functional import (
    attention_route,
    attention_traffic,
    block_sparse_attention,
    exact_attention,
    select_blocks,
    sparse_attention,
    sparse_attention_route,
)
from kernelwright.ops.attention.integration import use_sparse_attention
from kernelwright.ops.attention.modules import Attention, SparseAttention

__all__ = [
    "Attention",
    "SparseAttention",
    "attention_route",
    "attention_traffic",
    "block_sparse_attention",
    "exact_attention",
    "select_blocks",
    "sparse_attention",
    "sparse_attention_route",
    "use_sparse_attention",
]
