"""One process at a time uses a device, so that nobody's work shows up in another's timings."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any
from unittest import mock

import torch

from kernelwright.base.files import flocked, home

# Names a core that only the lock's holder runs on. Processes that are started inherit it.
RESERVED_CORE = "KERNELWRIGHT_RESERVED_CORE"


def leave_reserved_core() -> None:
    """For the calling thread, and for the threads and processes that it starts later."""
    if RESERVED_CORE in os.environ:
        os.sched_setaffinity(0, os.sched_getaffinity(0) - {int(os.environ[RESERVED_CORE])})


@functools.cache
def load_libraries(device: torch.device) -> None:
    """Loading cuDNN and cuBLAS takes seconds, for which nobody else should have to wait."""
    ones = torch.ones(1, 1, 2, 2).to(device)
    torch.conv2d(ones, ones)
    torch.addmm(ones[0, 0, 0], ones[0, 0], ones[0, 0])
    torch.cuda.synchronize(device)


def this_call() -> Callable[[], bool]:
    """The function that it returns tells whether the calling thread works for the present one.

    A card's backward pass runs in autograd's thread, while this one waits.
    """
    thread = threading.current_thread()
    return lambda: threading.current_thread() is thread or torch._C._current_graph_task_id() >= 0


class DeviceLock:
    """Re-entrant. The system releases it if its holder dies.

    ``on_wait`` hears True when a wait begins, and False when it ends.
    """

    def __init__(
        self, device: torch.device, on_wait: Callable[[bool], None] = lambda _: None
    ) -> None:
        self.device, self.on_wait = device, on_wait
        self._hold: ExitStack | None = None

    def _take(self, brief: bool, shared: bool = False) -> None:
        if self._hold is not None:
            return
        card = self.device.type == "cuda" and torch.cuda.get_device_properties(self.device).uuid
        if card:
            load_libraries(self.device)
        path = home() / "locks" / f"{card or 'cpu'}.lock"
        self.on_wait(True)
        with ExitStack() as hold:
            if not brief:  # these queue among themselves first, so a brief turn overtakes them
                hold.enter_context(flocked(path.with_suffix(".queue"), shared))
            hold.enter_context(flocked(path, shared))
            if RESERVED_CORE in os.environ:  # sharing a core with a compiler distorts host time
                thread = threading.get_native_id()  # autograd's may be the one that lets go
                hold.callback(os.sched_setaffinity, thread, os.sched_getaffinity(0))
                os.sched_setaffinity(0, {int(os.environ[RESERVED_CORE])})
            if card:
                hold.callback(torch.cuda.empty_cache)  # the next holder may need all the memory
                hold.callback(torch.cuda.synchronize, self.device)
            self._hold = hold.pop_all()
        self.on_wait(False)

    def _give(self) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            hold.close()

    @contextmanager
    def held(self, brief: bool = False, shared: bool = False) -> Iterator[None]:
        """``brief`` is for a fraction of a second, and ``shared`` for work that times nothing."""
        if self._hold is not None:
            yield
            return
        self._take(brief, shared)
        try:
            yield
        finally:
            self._give()

    @contextmanager
    def _released(self) -> Iterator[None]:
        if self._hold is None:
            yield
            return
        self._give()
        try:
            yield
        finally:
            self._take(brief=True)

    @contextmanager
    def held_except_while_compiling(self) -> Iterator[None]:
        """For the first call of a ``torch.compile`` function, which mostly needs the CPU.

        Inductor's own benchmarks take the lock back, so that it tunes on a quiet device.
        """
        from torch._dynamo import callback_handler
        from torch._inductor.runtime.benchmarking import benchmarker
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner
        from torch._inductor.select_algorithm import AlgorithmSelectorCache

        is_our_call = this_call()

        def within(context: Callable[[], AbstractContextManager[None]], function: Any) -> Any:
            def wrapper(*args: Any, **keywords: Any) -> Any:
                with context() if is_our_call() else nullcontext():
                    return function(*args, **keywords)

            return wrapper

        def give(_: object) -> None:
            self._give()

        def take(_: object) -> None:
            self._take(brief=False)  # cuDNN may have engines to try

        time_choices = within(self.held, AlgorithmSelectorCache.benchmark_in_current_process)

        def load_and_time(choices: Any, *args: Any, **keywords: Any) -> Any:
            for choice in choices:  # or the lock would change hands for each
                with suppress(Exception):  # its benchmark will say what is wrong with it
                    choice.precompile()
            return time_choices(choices, *args, **keywords)

        briefly = functools.partial(self.held, brief=True)
        # Coordinate descent compiles while the function runs, long after Dynamo has finished.
        descent = within(self._released, CachingAutotuner._precompile_config)
        patches = [
            (AlgorithmSelectorCache, "benchmark_in_current_process", staticmethod(load_and_time)),
            (benchmarker, "benchmark_gpu", within(briefly, benchmarker.benchmark_gpu)),
            (CachingAutotuner, "_precompile_config", descent),
        ]
        with briefly(), ExitStack() as undo:
            callback_handler.register_start_callback(give)
            undo.callback(callback_handler.remove_start_callback, give)
            callback_handler.register_end_callback(take)
            undo.callback(callback_handler.remove_end_callback, take)
            for owner, name, replacement in patches:
                undo.enter_context(mock.patch.object(owner, name, replacement))
            yield
