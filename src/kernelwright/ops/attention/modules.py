"""The functions as modules. They hold settings, and no parameters."""

from typing import Any

from torch import Tensor, nn

from kernelwright.ops.attention.functional import exact_attention, sparse_attention


class _Configured(nn.Module):
    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())


class Attention(_Configured):
    """``exact_attention`` with its keywords fixed."""

    def __init__(
        self,
        *,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        bottom_right: bool = False,
        force: bool = False,
    ) -> None:
        super().__init__(
            is_causal=is_causal,
            scale=scale,
            enable_gqa=enable_gqa,
            bottom_right=bottom_right,
            force=force,
        )

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
    ) -> Tensor:
        return exact_attention(query, key, value, attn_mask, **self.settings)


class SparseAttention(_Configured):
    """``sparse_attention`` with its keywords fixed."""

    def __init__(
        self,
        *,
        block_size: int = 128,
        top_k: int = 16,
        local_blocks: int = 1,
        scale: float | None = None,
        force: bool = False,
    ) -> None:
        super().__init__(
            block_size=block_size, top_k=top_k, local_blocks=local_blocks, scale=scale, force=force
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        index_query: Tensor,
        index_key: Tensor,
        key_mask: Tensor | None = None,
        query_start: Tensor | None = None,
    ) -> Tensor:
        tensors = query, key, value, index_query, index_key
        return sparse_attention(
            *tensors, key_mask=key_mask, query_start=query_start, **self.settings
        )
