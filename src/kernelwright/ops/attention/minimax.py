"""Sparse attention inside transformers' ``minimax_m3_vl``. Importing this needs transformers."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import (
    MiniMaxM3VLAttention,
    MiniMaxM3VLIndexer,
    apply_rotary_pos_emb,
    create_compression_mask,  # noqa: F401 (without it, the model's masks are not `Context.counts`)
)

from kernelwright.base.errors import BadInput
from kernelwright.ops.attention.functional import block_sparse_attention, select_blocks

IMPLEMENTATION = "kernelwright"
KEYWORD = "kernelwright_context"


class Context(NamedTuple):
    """What the model does not tell an attention function: it drops the mask of a sparse layer."""

    counts: Tensor  # of real tokens before each position, after a negative run of unused cache
    force: bool

    def keywords(self, queries: int, keys: int) -> dict[str, Any]:
        unused, length = -self.counts[:, :1], self.counts.shape[1] - 1
        places = (torch.arange(keys, device=unused.device) + unused).clamp_max(length - 1)
        key_mask = self.counts.diff(dim=1).gather(1, places) > 0
        return {
            "key_mask": key_mask,
            "query_start": length - queries - unused[:, 0],
            "force": self.force,
        }


class Indexer(MiniMaxM3VLIndexer):  # type: ignore[misc]
    """The model's own weights, cache and choice of blocks, without its array of token scores."""

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if KEYWORD not in kwargs:  # the model was switched to another implementation
            given = hidden_states, position_embeddings, attention_mask, cache
            return super().forward(*given, **kwargs)
        queries, heads = hidden_states.shape[1], (-1, self.head_dim)
        q = self.q_norm(self.q_proj(hidden_states).unflatten(2, heads)).transpose(1, 2)
        k = self.k_norm(self.k_proj(hidden_states))[:, None]
        q, k = apply_rotary_pos_emb(q, k, *(x[..., : self.head_dim] for x in position_embeddings))
        k = k[:, 0]
        if cache is not None:  # padding takes its place in the cache too
            slots = attention_mask[:, :1] + torch.arange(attention_mask.shape[1], device=k.device)
            k = cache.update_compressed_states(k, self.layer_idx, slots, queries)
        picks = select_blocks(
            q,
            k,
            block_size=self.block_size,
            top_k=self.topk_blocks,
            local_blocks=self.local_blocks,
            **kwargs[KEYWORD].keywords(queries, k.shape[1]),
        )
        return picks, None


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    block_indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if block_indices is None:  # a dense layer, or the vision tower
        given = module, query, key, value, attention_mask
        return sdpa_attention_forward(*given, dropout=dropout, scaling=scaling, **kwargs)
    if KEYWORD not in kwargs:
        raise BadInput("call use_sparse_attention(model) first, or padding would be attended to")
    if dropout:
        raise BadInput("sparse attention is for inference and has no dropout; call model.eval()")
    out = block_sparse_attention(
        *(query, key, value, block_indices),
        block_size=module.indexer.block_size,
        scale=scaling,
        **kwargs[KEYWORD].keywords(query.shape[2], key.shape[2]),
    )
    return out.transpose(1, 2), None


def _add_context(
    layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], force: bool
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if layer.config._attn_implementation != IMPLEMENTATION:
        return args, kwargs
    counts = args[2] if len(args) > 2 else kwargs["attention_mask"]
    return args, kwargs | {KEYWORD: Context(counts, force)}


def install(model: nn.Module, indexer: bool, force: bool) -> None:
    modules: list[Any] = list(model.modules())
    layers = [x for x in modules if isinstance(x, MiniMaxM3VLAttention) and x.indexer is not None]
    if not layers or not hasattr(model, "set_attn_implementation"):
        raise BadInput(f"{type(model).__name__} is not a minimax_m3_vl model with indexed layers")
    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
    for layer in layers:
        layer.indexer.__class__ = Indexer if indexer else MiniMaxM3VLIndexer
        hook = functools.partial(_add_context, force=force)
        layer.register_forward_pre_hook(hook, with_kwargs=True)  # the latest has the last word
    modules[0].set_attn_implementation(IMPLEMENTATION)
