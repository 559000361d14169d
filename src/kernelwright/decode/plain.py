"""The model in plain PyTorch, over many tokens at once. It is both prefill and the reference."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.decode.model import Layer, Model

TOKENS_AT_ONCE = 4096  # through an MLP or a mask, which bounds their memory
ROWS_AT_ONCE = 2**14  # of the head, where it has to be widened


def normed(x: Tensor, gain: Tensor | None, epsilon: float) -> Tensor:
    if gain is None:
        return x
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.rms_norm(x.to(wide), gain.shape, gain.to(wide), epsilon).to(x.dtype)


def rotated(x: Tensor, turns: Tensor) -> Tensor:
    """A channel of a head's first half is paired with the same one of its second."""
    (first, second), (cos, sin) = x.chunk(2, -1), turns.unbind(-2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _attended(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float) -> Tensor:
    """Each is [head, token, channel]. Only flash attention takes grouped heads without a copy."""
    k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    q, k, v, length = q[None], k[None], v[None], q.shape[1]
    if window is None or length <= window:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)[0]
    positions, parts = torch.arange(length, device=q.device), []
    for first in range(0, length, TOKENS_AT_ONCE):
        own = slice(first, first + TOKENS_AT_ONCE)
        seen = slice(max(first - window + 1, 0), own.stop)
        ages = positions[own, None] - positions[seen]
        given = q[:, :, own], k[:, :, seen], v[:, :, seen], (ages >= 0) & (ages < window)
        parts.append(F.scaled_dot_product_attention(*given, scale=scale)[0])
    return torch.cat(parts, 1)


def _mlp(layer: Layer, x: Tensor) -> Tensor:
    return layer.down(F.silu(layer.gate(x)) * layer.up(x))


def stream_of(
    model: Model,
    tokens: Tensor,
    dtype: torch.dtype,
    keep: Callable[[int, Tensor, Tensor], None] = lambda *_: None,
) -> Tensor:
    """After the last layer. ``keep`` gets each one's keys and values as [head, token, channel]."""
    x, turns, epsilon = model.embedding[tokens].to(dtype), model.turns(len(tokens)), model.epsilon
    for at, layer in enumerate(model.layers):
        given = normed(x, layer.attention_gain, epsilon)
        q, k, v = (
            linear(given).unflatten(1, (-1, model.shape.head_dim)).transpose(0, 1)
            for linear in (layer.q, layer.k, layer.v)
        )
        q = rotated(normed(q, layer.q_gain, epsilon), turns)
        k = rotated(normed(k, layer.k_gain, epsilon), turns)
        keep(at, k, v)
        attended = _attended(q, k, v, layer.window, model.score_scale)
        x = x + layer.output(attended.transpose(0, 1).flatten(1))
        for part in x.split(TOKENS_AT_ONCE):
            part += _mlp(layer, normed(part, layer.mlp_gain, epsilon))
    return x


@torch.no_grad()
def logits_of(model: Model, tokens: Tensor, dtype: torch.dtype, last: int) -> Tensor:
    """After each of the ``last`` tokens."""
    with torch.autocast(model.device.type, enabled=False):
        x, head = (
            normed(stream_of(model, tokens, dtype)[-last:], model.gain, model.epsilon),
            model.head,
        )
        if not isinstance(head.weight, Tensor):
            return head(x)
        parts = (
            replace(head, weight=rows, bias=None)(x) for rows in head.weight.split(ROWS_AT_ONCE)
        )
        return torch.cat([*parts], 1) + (0 if head.bias is None else head.bias.to(dtype))
