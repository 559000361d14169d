"""Runs the tokens that several sequences begin with only once.

Every prompt starts with the writer's rules, and a group's replies share all of theirs. Only
attention lets tokens meet, so it alone has to know which ones belong together.
"""

from collections.abc import Sequence
from itertools import chain, takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

ATTENTION = "kernelwright"
# Their layers have plain causal attention, and pass keywords on to it. Each has a test.
ARCHITECTURES = "llama", "mistral", "qwen2", "qwen3"
# Not cuDNN, which builds a plan for each new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def can_share(config: Any) -> bool:
    return config.model_type in ARCHITECTURES and not getattr(config, "sliding_window", None)


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, **given: Any) -> Any:
    """``attend`` gives its result with the tokens before the heads."""
    # Under autocast, the rotation leaves queries and keys wider than the values.
    return given["attend"](module.layer_idx, q.to(v), k.to(v), v, given["scaling"]), None


AttentionInterface.register(ATTENTION, _attention)


def common_length(*sequences: Sequence[int]) -> int:
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len({*column}) == 1, columns))


class Tree:
    """Sequences as one row of tokens. In sorted order, each adds what the one before lacks."""

    def __init__(self, sequences: Sequence[list[int]], device: torch.device) -> None:
        self.places: list[list[int]] = [[] for _ in sequences]  # of each one's tokens in the row
        self._added: list[int] = []  # by branch
        tokens, positions, paths = list[int](), list[int](), list[list[int]]()
        before, path = list[int](), list[int]()
        for number in sorted(range(len(sequences)), key=sequences.__getitem__):
            known = common_length(before, sequence := sequences[number])
            path = [*path[:known], *range(len(tokens), len(tokens) + len(sequence) - known)]
            before, self.places[number] = sequence, path
            if known < len(sequence):
                tokens += sequence[known:]
                positions += range(known, len(sequence))
                self._added.append(len(sequence) - known)
                paths.append(path)
        self._tokens, self._positions = torch.tensor([[tokens], [positions]], device=device)
        self._paths = torch.tensor([*chain(*paths)], device=device)
        self._lengths = [*map(len, paths)]

    def attend(self, _: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        # One gather for all branches: the gradient of each would be as large as the row.
        keys, values = (e.index_select(2, self._paths).split(self._lengths, 2) for e in (k, v))
        repeats, results = q.shape[1] // k.shape[1], []
        for queries, *seen in zip(q.split(self._added, 2), keys, values, strict=True):
            key, value = (each.repeat_interleave(repeats, 1) for each in seen)
            mask = causal_lower_right(queries.shape[2], key.shape[2])
            with sdpa_kernel(_BACKENDS):
                result = F.scaled_dot_product_attention(queries, key, value, mask, scale=scale)
            results.append(result.transpose(1, 2))
        return torch.cat(results, 1)

    def logits(
        self, model: Any, places: Sequence[int], attend: Any = None
    ) -> tuple[Tensor, Tensor]:
        """Those after each distinct place, and which of them belongs to each of the places."""
        distinct, which = torch.tensor(places).to(self._tokens).unique(return_inverse=True)
        given = {"input_ids": self._tokens, "position_ids": self._positions, "use_cache": False}
        result = model(**given, logits_to_keep=distinct, attend=attend or self.attend)
        return result.logits[0], which
