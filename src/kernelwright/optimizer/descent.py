"""Runs Inductor's coordinate descent for all of a model's kernels side by side.

By itself it tunes one kernel at a time, and compiles a dozen forms of each on one core. Here a
kernel that needs a new binary waits for the next call, and Inductor's workers compile in between.
Its tuner remembers its timings, so it takes the same path.
"""

import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any
from unittest import mock

from kernelwright.measure.lock import this_call

_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class _Postponed(BaseException):
    """The tuner would take an Exception for a configuration that fails."""


def _compile_into_cache(path: str, name: str, config: Any, caches: dict[str, str]) -> None:
    from torch._inductor.runtime.compile_tasks import _reload_python_module, _set_triton_ptxas_path

    _set_triton_ptxas_path()
    os.environ.update(caches)
    getattr(_reload_python_module(name, path, False), name)._precompile_config(config)


def _started(kernel: Any, config: Any) -> list[Future[None]]:
    from torch._inductor.async_compile import AsyncCompile

    if not AsyncCompile.use_process_pool():
        return []
    caches = {name: os.environ[name] for name in _CACHES if name in os.environ}
    given = kernel.fn.fn.__code__.co_filename, kernel.fn.__name__, config, caches
    return [AsyncCompile.process_pool().submit(_compile_into_cache, *given)]


class _Descents:
    def __init__(self) -> None:
        # Both by kernel and configuration. A failure is kept as its exception.
        self.binaries: dict[Hashable, Any] = {}
        self.wanted: dict[Hashable, tuple[Any, Any, list[Future[None]]]] = {}

    def _binary(self, kernel: Any, config: Any) -> Any:
        from torch._inductor.runtime.runtime_utils import triton_config_to_hashable

        key = kernel, triton_config_to_hashable(config)
        if key not in self.binaries:
            if key not in self.wanted:
                self.wanted[key] = kernel, config, _started(kernel, config)
            raise _Postponed
        if isinstance(binary := self.binaries[key], Exception):
            raise binary
        del self.binaries[key]  # Inductor loads each binary once, and may unload a loser's
        binary.config = config  # the tuner marks its winner on this very object
        return binary

    @contextmanager
    def postponing(self) -> Iterator[None]:
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner
        from torch._inductor.virtualized import NullHandler, V

        descend, is_our_call = CachingAutotuner.coordinate_descent_tuning, this_call()

        def as_far_as_compiled(kernel: Any, launcher: Any, *args: Any, **keywords: Any) -> Any:
            # While Inductor compiles, it times a kernel to decide on a fusion, and only once.
            if not (is_our_call() and isinstance(V.graph, NullHandler)):
                return descend(kernel, launcher, *args, **keywords)
            try:
                with mock.patch.object(
                    kernel, "_precompile_config", lambda config: self._binary(kernel, config)
                ):
                    return descend(kernel, launcher, *args, **keywords)
            except _Postponed:
                return launcher

        with mock.patch.object(CachingAutotuner, "coordinate_descent_tuning", as_far_as_compiled):
            yield

    def compile_wanted(self) -> None:
        while self.wanted:
            key = next(iter(self.wanted))
            kernel, config, tasks = self.wanted.pop(key)
            wait(tasks)  # they only fill the cache, and any error comes again below
            try:
                self.binaries[key] = kernel._precompile_config(config)
            except Exception as error:
                self.binaries[key] = error
            kernel._cached_launcher = None  # a later torch would go past the tuner with it


def call_until_tuned(call: Callable[[], object]) -> None:
    """Once, if Inductor has nothing to tune. ``call`` must record no CUDA graph."""
    descents = _Descents()
    with descents.postponing():
        call()
        while descents.wanted:
            descents.compile_wanted()
            call()
