"""ReSET's rule in PyTorch, for any batch and with no read by the host."""

from typing import Any

import torch
from torch import Tensor

from kernelwright.decode.sampling.settings import ReSET

PLAIN, NEWLINE, BLANK_LINE = range(3)  # what a token's text is, or in the last case contains

# A sequence's history is a row of float64: these five, then a ring of the latest entropies.
TOTAL, COUNT, STEP_TOTAL, STEP_COUNT, LAST_KIND, RING = range(6)


def boundaries(tokenizer: Any, vocabulary: int) -> Tensor:
    """The kind of each token, as uint8. Those that the tokenizer lacks are plain."""
    # SentencePiece drops the space that begins a text, so each token is decoded after a letter.
    letter = tokenizer.encode("a", add_special_tokens=False)
    known = min(len(tokenizer), vocabulary)
    alone, *texts = tokenizer.batch_decode(
        [letter, *([*letter, token] for token in range(known))], clean_up_tokenization_spaces=False
    )
    kinds = [_kind(text.removeprefix(alone)) for text in texts]
    return torch.tensor(kinds + [PLAIN] * (vocabulary - known), dtype=torch.uint8)


def _kind(text: str) -> int:
    return BLANK_LINE if "\n\n" in text else NEWLINE if text == "\n" else PLAIN


def entropy(logits: Tensor) -> Tensor:
    """Of the softmax over the last axis, in nats, as float32. Logits may be -inf."""
    return torch.special.entr(logits.float().softmax(-1)).sum(-1)


def new_history(reset: ReSET, sequences: int, device: torch.device) -> Tensor:
    return torch.zeros(sequences, RING + reset.window, dtype=torch.float64, device=device)


def note_token(history: Tensor, kinds: Tensor) -> None:
    """Begins a new step in each sequence whose latest token completes a blank line."""
    is_second_newline = (kinds == NEWLINE) & (history[:, LAST_KIND] == NEWLINE)
    ends_step = (kinds == BLANK_LINE) | is_second_newline
    history[:, STEP_TOTAL : STEP_COUNT + 1].masked_fill_(ends_step[:, None], 0)
    history[:, LAST_KIND] = kinds


def is_uncertain(reset: ReSET, history: Tensor, entropies: Tensor) -> Tensor:
    """Whether each sequence's next token gets the high temperature."""
    total, count, step_total, step_count = history[:, :LAST_KIND].unbind(1)
    is_young = step_count < reset.window
    recent_count = torch.where(is_young, count.clamp(max=reset.window), step_count)
    recent = torch.where(is_young, history[:, RING:].sum(1), step_total) / recent_count
    # Two means of the same entropies are equal, however their sums were rounded.
    is_hard_step = (recent_count < count) & (recent > total / count)
    return entropies.double() >= torch.where(is_hard_step, recent, reset.threshold)


def note_entropy(reset: ReSET, history: Tensor, entropies: Tensor) -> None:
    column = entropies.double()[:, None]
    history.scatter_(1, RING + history[:, COUNT, None].long() % reset.window, column)
    for total, count in (TOTAL, COUNT), (STEP_TOTAL, STEP_COUNT):
        history[:, total, None] += column
        history[:, count] += 1
