"""ReSET for transformers' own `generate`."""

import math
from typing import Any

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.extras import require
from kernelwright.decode.sampling.reset import (
    boundaries,
    entropy,
    is_uncertain,
    new_history,
    note_entropy,
    note_token,
)
from kernelwright.decode.sampling.settings import COLDEST, ReSET

require("ReSETLogitsProcessor", "models", "transformers")

from transformers import LogitsProcessor  # noqa: E402


class ReSETLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Divides each row by its temperature. Use it with ``do_sample=True, temperature=1.0``.

    A row keeps its history while each call adds one token to it, and otherwise starts afresh.
    """

    supports_continuous_batching = False  # a history belongs to a row

    def __init__(self, tokenizer: Any, reset: ReSET) -> None:
        if not isinstance(reset, ReSET):
            raise BadInput(f"reset must be a ReSET, not {reset!r}")
        self.reset = reset
        # The last entry stands for all tokens that the model has beyond the tokenizer's.
        self._kinds = boundaries(tokenizer, len(tokenizer) + 1)
        self._previous: tuple[Tensor, Tensor] | None = None  # the last call's tokens and history

    def restart(self) -> None:
        """Only needed before a prompt that is the last output, which looks like a next token."""
        self._previous = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        input_ids = input_ids.to(scores.device, copy=True)
        history = self._history_before(input_ids)
        if input_ids.shape[1]:  # a prompt of embeddings has no tokens
            self._kinds = self._kinds.to(scores.device)
            note_token(history, self._kinds[input_ids[:, -1].clamp(max=len(self._kinds) - 1)])
        entropies = entropy(scores)
        is_high = is_uncertain(self.reset, history, entropies)
        note_entropy(self.reset, history, entropies)
        self._previous = input_ids, history
        low, high = (_tempered(scores, each) for each in (self.reset.low, self.reset.high))
        return torch.where(is_high[:, None], high, low)

    def _history_before(self, input_ids: Tensor) -> Tensor:
        if self._previous is not None:
            tokens, history = self._previous
            rows, length = tokens.shape
            if (input_ids.shape, input_ids.device) == ((rows, length + 1), tokens.device):
                continues = (input_ids[:, :-1] == tokens).all(1, keepdim=True)
                return torch.where(continues, history, 0)
        return new_history(self.reset, len(input_ids), input_ids.device)


def _tempered(scores: Tensor, temperature: float) -> Tensor:
    if temperature > COLDEST:
        return scores / temperature
    return torch.full_like(scores, -math.inf).scatter_(1, scores.argmax(1, keepdim=True), 0.0)
