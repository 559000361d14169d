"""One process at a time uses a device, so that nobody's work shows up in another's timings."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any
from unittest import mock

import torch

from kernelwright.base.files import home


class DeviceLock:
    """Re-entrant. The system releases it if its holder dies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.waited = 0.0  # seconds, in all
        self.used = 0.0
        self._file: IO[bytes] | None = None
        self._taken_at = 0.0

    def _take(self) -> None:
        card = self.device.type == "cuda" and torch.cuda.get_device_properties(self.device).uuid
        path = home() / "locks" / f"{card or 'cpu'}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        file, began = path.open("ab"), time.monotonic()
        fcntl.flock(file, fcntl.LOCK_EX)
        self._file, self._taken_at = file, time.monotonic()
        self.waited += self._taken_at - began

    def _give(self) -> None:
        if self._file is None:
            return
        try:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
                torch.cuda.empty_cache()  # the next holder may need all of the card's memory
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # a forked child may hold the file open
            self._file.close()
            self._file = None
            self.used += time.monotonic() - self._taken_at

    @contextmanager
    def held(self) -> Iterator[None]:
        if self._file is not None:
            yield
            return
        self._take()
        try:
            yield
        finally:
            self._give()

    @contextmanager
    def held_except_while_compiling(self) -> Iterator[None]:
        """For the first call of a ``torch.compile`` function, which mostly needs the CPU.

        Inductor's own benchmarks take the lock back, so that it tunes on a quiet device.
        """
        from torch._dynamo import callback_handler
        from torch._inductor.runtime.benchmarking import benchmarker
        from torch._inductor.select_algorithm import AlgorithmSelectorCache

        def locked(function: Any) -> Any:
            def wrapper(*args: Any, **keywords: Any) -> Any:
                with self.held():
                    return function(*args, **keywords)

            return wrapper

        def give(_: object) -> None:
            self._give()

        def take(_: object) -> None:
            if self._file is None:
                self._take()

        selector = AlgorithmSelectorCache
        with self.held(), ExitStack() as undo:
            undo.callback(callback_handler.remove_start_callback, give)
            callback_handler.register_start_callback(give)
            undo.callback(callback_handler.remove_end_callback, take)
            callback_handler.register_end_callback(take)
            choices = staticmethod(locked(selector.benchmark_in_current_process))
            undo.enter_context(mock.patch.object(selector, "benchmark_in_current_process", choices))
            single = locked(benchmarker.benchmark_gpu)
            undo.enter_context(mock.patch.object(benchmarker, "benchmark_gpu", single))
            yield
