"""Samples replies to a batch of prompts. A reply depends on its own prompt and seed alone."""

import random
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelwright.base.cache_keyword import cache_keyword
from kernelwright.base.errors import KernelwrightError
from kernelwright.training.policy.sharing import Tree, common_length

LEAST_BUSY_SHARE = 0.8  # of a batch's rows; dropping the others copies their cache
_CACHE = cache_keyword()


class Drawn(NamedTuple):
    tokens: list[int]  # with the one that ended it, if any did
    log_probs: list[float]


def _aligned(rows: Sequence[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Padded on the left, so that all grow in one column. Then which of them are no padding."""
    width = max(map(len, rows))
    padded = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=device)
    return padded.long().clamp(min=0), padded >= 0


class SharingDecoder:
    """Keeps one copy of the keys and values that all prompts start with."""

    def __init__(
        self, model: Any, prompts: Sequence[list[int]], most: int, device: torch.device
    ) -> None:
        self._model, tree, shared = model, Tree(prompts, device), common_length(*prompts)
        first = torch.tensor(tree.places[0][:shared], dtype=torch.long, device=device)
        rest, is_real = _aligned([path[shared:] for path in tree.places], device)
        self._is_padding, self._filled = ~is_real[:, None, None], rest.shape[1]
        self._positions = torch.tensor([*map(len, prompts)], device=device)[:, None]
        self._shared: list[Tensor] = []  # by layer: keys and values, head, token, channel
        self._own: list[Tensor] = []  # and with the row after the first of those

        def keeping(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            both = torch.cat([k, v])
            own = both.new_empty(2, len(prompts), k.shape[1], self._filled + most, k.shape[3])
            own[:, :, :, : self._filled] = both[:, :, rest].transpose(1, 2)
            self._shared.append(both[:, :, first])
            self._own.append(own)
            return tree.attend(layer, q, k, v, scale)

        logits, which = tree.logits(model, [path[-1] for path in tree.places], keeping)
        self.logits = logits[which]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        shared, own = self._shared[layer], self._own[layer][:, :, :, : self._filled]
        own[0, :, :, -1:], own[1, :, :, -1:] = k, v
        queries = (q * scale).reshape(*k.shape[:2], -1, k.shape[3])
        late = queries @ own[0].mT
        late[..., : self._is_padding.shape[3]].masked_fill_(self._is_padding, -torch.inf)
        early = torch.einsum("bhgd,htd->bhgt", queries, shared[0])
        weights = torch.cat([early, late], 3).softmax(3, torch.float32).to(v)
        early, late = weights.split([shared.shape[2], self._filled], 3)
        result = torch.einsum("bhgt,htd->bhgd", early, shared[1]) + late @ own[1]
        return result.reshape(len(q), 1, *q.shape[1::2])

    def advance(self, tokens: Tensor) -> None:
        self._filled += 1
        given = {"input_ids": tokens[:, None], "position_ids": self._positions, "use_cache": False}
        self.logits = self._model(**given, attend=self._attend).logits[:, 0]
        self._positions = self._positions + 1

    def keep(self, rows: Tensor) -> None:
        self._positions, self._is_padding = self._positions[rows], self._is_padding[rows]
        for layer, own in enumerate(self._own):
            self._own[layer] = own.new_empty(2, len(rows), *own.shape[2:])
            self._own[layer][:, :, :, : self._filled] = own[:, rows, :, : self._filled]


class PlainDecoder:
    """For any other architecture, on the model's own cache. Rows that have ended run on."""

    def __init__(
        self, model: Any, prompts: Sequence[list[int]], most: int, device: torch.device
    ) -> None:
        tokens, is_real = _aligned(prompts, device)
        self._model, self._mask, self._cache = model, is_real.long(), None
        self._rows = torch.arange(len(prompts), device=device)
        self._run(tokens)

    def _run(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        given = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions}
        result = self._model(**given, **{_CACHE: self._cache}, use_cache=True, logits_to_keep=1)
        self.logits, self._cache = result.logits[self._rows, -1], result[_CACHE]

    def advance(self, tokens: Tensor) -> None:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._run(tokens.new_zeros(len(self._mask)).index_copy(0, self._rows, tokens)[:, None])

    def keep(self, rows: Tensor) -> None:
        self._rows = self._rows[rows]


def _chosen(logits: Tensor, draws: Sequence[float], temperature: float) -> tuple[Tensor, Tensor]:
    """The tokens and their log-probabilities. A temperature of 0 takes the likeliest."""
    log_probs = (logits.float() / (temperature or 1)).log_softmax(1)
    if temperature:
        sums = log_probs.exp().cumsum(1, dtype=torch.float64)
        tokens = torch.searchsorted(
            sums, sums.new_tensor(draws)[:, None] * sums[:, -1:], right=True
        )
    else:
        tokens = log_probs.argmax(1, keepdim=True)
    return tokens[:, 0], log_probs.gather(1, tokens.clamp(max=logits.shape[1] - 1))[:, 0]


def decoded(
    decoder: SharingDecoder | PlainDecoder,
    seeds: Sequence[str],
    most: int,
    temperature: float,
    ends: Collection[int],
) -> list[Drawn]:
    replies = [Drawn([], []) for _ in seeds]
    rows = [(reply, random.Random(seed)) for reply, seed in zip(replies, seeds, strict=True)]
    for left in reversed(range(most)):
        tokens, log_probs = _chosen(decoder.logits, [rng.random() for _, rng in rows], temperature)
        if not log_probs.isfinite().all():
            raise KernelwrightError("the model's probabilities are not finite")
        busy = []
        for row, (token, log_prob) in enumerate(torch.stack([tokens, log_probs], 1).tolist()):
            reply = rows[row][0]
            if not (reply.tokens and reply.tokens[-1] in ends):
                reply.tokens.append(int(token))
                reply.log_probs.append(log_prob)
                busy += [row] * (token not in ends)
        if not (busy and left):
            break
        if len(busy) < LEAST_BUSY_SHARE * len(rows):
            decoder.keep(kept := tokens.new_tensor(busy))
            rows, tokens = [rows[row] for row in busy], tokens[kept]
        decoder.advance(tokens)
    return replies
