"""The sampler in plain PyTorch: the kernels' specification, and what runs on the CPU."""

import math

import torch
from torch import Tensor

from kernelwright.decode.sampling import reset
from kernelwright.decode.sampling.memory import Memory
from kernelwright.decode.sampling.settings import COLDEST, Sampling
from kernelwright.decode.state import FAULT, NOT_FINITE, POSITION, TOKEN

WORD = 2**32 - 1
LARGEST = torch.finfo(torch.float32).max


class Reference:
    def __init__(self, sampling: Sampling, memory: Memory) -> None:
        self.sampling, self.memory = sampling, memory

    def __call__(self, logits: Tensor, state: Tensor) -> None:
        sampling, memory = self.sampling, self.memory
        if not logits.max().isfinite():
            state[FAULT] |= NOT_FINITE
        logits = logits.where(logits < math.inf, -math.inf)
        temperature = self._next_temperature(logits)
        scores = penalised(logits, memory.seen, sampling.repetition_penalty)
        if temperature > COLDEST and scores.max() > -math.inf:
            noise = gumbel_noise(int(memory.seed), int(state[POSITION]), len(scores))
            scores = filtered(scores, temperature, sampling) + noise
        token = int(scores.argmax())
        memory.seen[token] = 1
        if memory.history is not None:
            reset.note_token(memory.history, memory.kinds[token, None])
        state[TOKEN] = token
        state[POSITION] += 1

    def _next_temperature(self, logits: Tensor) -> float:
        rule, history = self.sampling.reset, self.memory.history
        if rule is None or history is None:
            return self.sampling.temperature
        entropies = reset.entropy(logits[None])
        is_uncertain = reset.is_uncertain(rule, history, entropies)
        reset.note_entropy(rule, history, entropies)
        return rule.high if is_uncertain else rule.low


def penalised(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    changed = torch.where(logits < 0, logits * penalty, logits / penalty).clamp(-LARGEST, LARGEST)
    return torch.where(seen.bool() & logits.isfinite(), changed, logits)


def filtered(scores: Tensor, temperature: float, sampling: Sampling) -> Tensor:
    """Logarithms of weights, 0 for the best token and -inf for those dropped. Ties stay whole."""
    logs = (scores.double() - scores.max()) / temperature
    if 0 < sampling.top_k < len(scores):
        logs[scores < scores.topk(sampling.top_k).values[-1]] = -math.inf
    if sampling.top_p < 1:
        order = scores.argsort(descending=True)
        reached = logs[order].softmax(0).cumsum(0)
        last = order[(reached[:-1] < sampling.top_p).sum()]
        logs[scores < scores[last]] = -math.inf
    if sampling.min_p > 0:
        logs[logs < math.log(sampling.min_p)] = -math.inf
    return logs


def gumbel_noise(seed: int, position: int, vocabulary: int) -> Tensor:
    """The largest sum of this and a logit is a draw from the softmax."""
    bits = _philox(seed, torch.arange((vocabulary + 3) // 4), position).flatten()[:vocabulary]
    uniform = ((bits.double() + 0.5) / 2**32).float().clamp(max=1 - 2**-24)
    return -(-(-uniform).log1p()).log()


def _philox(seed: int, counters: Tensor, position: int) -> Tensor:
    """Philox 4x32-10: four words for each counter. Products wrap, which keeps their 64 bits."""
    zeros = torch.zeros_like(counters)
    a, b, c, d = counters, zeros + position, zeros, zeros
    low_key, high_key = seed, seed >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = ((second >> 32) ^ b ^ (low_key & WORD)) & WORD
        c = ((first >> 32) ^ d ^ (high_key & WORD)) & WORD
        b, d = second & WORD, first & WORD
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return torch.stack([a, b, c, d], 1)
