"""transformers with a static cache, and nothing left for the host that PyTorch can take from it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernelwright.base.cache_keyword import cache_keyword
from kernelwright.base.rounding import rounded_up
from kernelwright.decode.loading import transformers
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import captured
from kernelwright.runtime.tracing import function_apart

EAGER, GRAPHED, COMPILED, TUNED = PEERS = "eager", "graphed", "compiled", "tuned"
# Under coordinate descent, Inductor writes its own matrix-vector products, with their neighbours.
INDUCTOR_OPTIONS: dict[str, Any] = {COMPILED: {}, TUNED: {"coordinate_descent_tuning": True}}
MASK_ALIGNMENT = 8  # attention would pad any other mask, in every layer
LOGITS_PER_ROW = 256


def peers_on(device: torch.device, tuned: bool) -> list[str]:
    if device.type != "cuda":
        return [EAGER, COMPILED]
    return [EAGER, GRAPHED, COMPILED] + [TUNED] * tuned


def _greedy(logits: Tensor) -> Tensor:
    """In two stages, since Inductor gives the whole of a flat argmax to one multiprocessor."""
    width = math.gcd(len(logits), LOGITS_PER_ROW)
    peaks, columns = logits.view(-1, width).max(1)
    row = peaks.argmax(0, keepdim=True)
    return row * width + columns.gather(0, row)


def _advance(source: nn.Module, token: Tensor, keywords: dict[str, Any]) -> Tensor:
    logits = source(token, **keywords).logits[0, -1]
    token.copy_(_greedy(logits))
    return logits


def _static_cache(config: Any, length: int) -> Any:
    """Windows are left to the mask. A sliding layer counts on the host, which no graph replays."""
    library, length = transformers(), rounded_up(length, MASK_ALIGNMENT)
    cache = library.StaticCache(config=config, max_cache_len=length)
    cache.layers = [library.StaticLayer(max_cache_len=length) for _ in cache.layers]
    return cache


class Peer:
    """One of ``PEERS``, over ``length`` positions. On a card, all but eager are one CUDA graph.

    We capture the compiled step ourselves: ``mode="reduce-overhead"`` would check its guards and
    inputs on the host for every token.
    """

    def __init__(self, kind: str, source: nn.Module, length: int, lock: DeviceLock) -> None:
        self._source, self._cache = source, _static_cache(source.config, length)
        self._token = torch.zeros(1, 1, dtype=torch.long, device=lock.device)
        self._keywords = {cache_keyword(): self._cache, "use_cache": True, "logits_to_keep": 1}
        self._advance: Callable[..., Tensor] = _advance
        self.step: Callable[[], None] = self._step
        self.step()  # the cache allocates itself, which must be neither traced nor captured
        if kind in INDUCTOR_OPTIONS:
            own, options = function_apart(_advance, _advance), INDUCTOR_OPTIONS[kind]
            self._advance = torch.compile(own, fullgraph=True, dynamic=False, options=options)
            with lock.held_except_while_compiling():
                self.step()
        if kind != EAGER and lock.device.type == "cuda":
            self.step = captured([self._step], lock.device).replay

    @torch.no_grad()
    def _step(self) -> None:
        """Once captured, ``logits`` stays the tensor that each replay writes."""
        self.logits = self._advance(self._source, self._token, self._keywords)

    @torch.no_grad()
    def prefill(self, tokens: Sequence[int]) -> None:
        *earlier, last = tokens
        self.seek(last, 0)
        self._source(self._token.new_tensor([earlier]), **self._keywords)

    def seek(self, token: int, position: int) -> None:
        self._token.fill_(token)
        for layer in self._cache.layers:
            layer.cumulative_length.fill_(position)

    def place(self) -> tuple[int, int]:
        return int(self._token), int(self._cache.get_seq_length())
