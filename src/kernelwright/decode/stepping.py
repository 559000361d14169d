"""Keeps the device a few steps ahead of the host, which reads each token from a copy."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from kernelwright.base.errors import KernelwrightError
from kernelwright.decode.state import FAULT, TOKEN, raise_on

AHEAD = 2  # steps that the device still has to do while the host deals with a token
SLOTS = AHEAD + 1


class Steps:
    """Runs up to ``most`` steps on the stream that is current now, whichever is current later.

    On the CPU a step is done when it returns, and PyTorch's streams and events do nothing.
    """

    def __init__(self, step: Callable[[], None], state: Tensor, most: int) -> None:
        self._step, self._state, self._most = step, state, most
        self._backend = torch.get_device_module(state.device)
        self._stream = self._backend.current_stream(state.device)
        size = SLOTS, len(state)
        copies = torch.zeros(size, dtype=state.dtype, device="cpu", pin_memory=state.is_cuda)
        self._slots = [(copy, self._backend.Event()) for copy in copies]
        self._queued = self._taken = 0
        self._is_closed = False
        self._wait_for_stream()  # so that the clock starts after the prefill
        self.began = self._ended = time.perf_counter()

    def _wait_for_stream(self) -> None:
        event = self._backend.Event()
        event.record(self._stream)
        event.synchronize()

    def next_token(self) -> int:
        if self._is_closed:
            raise KernelwrightError("this stream has ended: a later call took over its Generator")
        with self._backend.stream(self._stream):
            while self._queued < min(self._taken + SLOTS, self._most):
                copy, event = self._slots[self._queued % SLOTS]
                self._step()
                copy.copy_(self._state, non_blocking=True)
                event.record(self._stream)
                self._queued += 1
        copy, event = self._slots[self._taken % SLOTS]
        event.synchronize()
        self._taken += 1
        state = copy.tolist()
        raise_on(state[FAULT])
        return state[TOKEN]

    def close(self) -> None:
        """Waits for the steps that ran ahead, after which any stream may use the engine."""
        if not self._is_closed:
            self._wait_for_stream()
            self._is_closed, self._ended = True, time.perf_counter()
            del self._step  # which would keep an outgrown cache alive

    @property
    def seconds_each(self) -> float:
        """Once closed."""
        return (self._ended - self.began) / self._queued
