"""What a sampler keeps between tokens. It stays at one address, since a graph may hold it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.decode.sampling.reset import new_history, note_token
from kernelwright.decode.sampling.settings import Sampling, check_integer


class Memory:
    def __init__(
        self, sampling: Sampling, vocabulary: int, device: torch.device, boundaries: Tensor | None
    ) -> None:
        self.vocabulary = vocabulary
        self.seed = torch.zeros(1, dtype=torch.int64, device=device)
        self.seen = torch.zeros(vocabulary, dtype=torch.uint8, device=device)
        self.kinds = torch.zeros_like(self.seen)
        self.history: Tensor | None = None
        if sampling.reset:
            if boundaries is None or boundaries.shape != (vocabulary,):
                raise BadInput(f"ReSET needs the table boundaries(tokenizer, {vocabulary})")
            self.kinds.copy_(boundaries)
            self.history = new_history(sampling.reset, 1, device)

    def start(self, prompt: Sequence[int], seed: int) -> None:
        check_integer("seed", seed, 0, 2**64 - 1)
        if len(prompt) and not 0 <= min(prompt) <= max(prompt) < self.vocabulary:
            raise BadInput(f"the prompt has a token outside the vocabulary of {self.vocabulary}")
        tokens = torch.as_tensor(prompt, dtype=torch.int64, device=self.seed.device)
        self.seed.fill_(seed if seed < 2**63 else seed - 2**64)
        self.seen.zero_().index_fill_(0, tokens, 1)
        if self.history is not None:
            self.history.zero_()
            if len(prompt):
                note_token(self.history, self.kinds[tokens[-1:]])
