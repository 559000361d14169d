"""The tuner's processes. They start when first needed, and serve any number of searches."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Self, TypeVar

from kernelwright.judge.workers import START_SECONDS, Worker

MOST_COMPILERS = 8
TRIALS = "kernelwright.search.trials"
INDUCTOR = "torch._inductor.compile_fx"
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Lane:
    """A worker, and the thread that waits for it."""

    def __init__(self, environment: dict[str, str] | None = None, module: str = TRIALS) -> None:
        self.worker = Worker(module, environment)
        self._thread = ThreadPoolExecutor(1)
        self._tasks: list[Future[object]] = []

    def submit(self, task: Callable[[Worker], Result]) -> Future[Result]:
        future = self._thread.submit(task, self.worker)
        self._tasks = [*self.pending, future]  # type: ignore[list-item]
        return future

    @property
    def pending(self) -> list[Future[object]]:
        return [task for task in self._tasks if not task.done()]

    def abandon(self) -> None:
        """Give up on the work under way, and end the process."""
        while pending := self.pending:
            for task in pending:
                task.cancel()
            self.worker.stop()
            wait(pending, timeout=0.1)
        self.worker.stop()


def _warm_up(device: str, module: str, worker: Worker) -> None:
    worker.call("warm_up", START_SECONDS, device=device, imported=module)


class Workshop:
    def __init__(self, cores: int | None = None) -> None:
        count = min(max((cores or usable_cores()) - 1, 1), MOST_COMPILERS)
        self.compilers = [Lane({"CUDA_VISIBLE_DEVICES": ""}) for _ in range(count)]
        self.runner = Lane()
        # Inductor takes many seconds per candidate, so it has a process to itself.
        self.librarian = Lane({"TORCHINDUCTOR_COMPILE_THREADS": "1"})

    def start(self, device: str) -> None:
        """Ahead of need, so that a search does not spend its budget on their imports."""
        for lane in self.compilers:
            lane.worker.start()
        for lane, module in ((self.runner, "triton"), (self.librarian, INDUCTOR)):
            lane.submit(functools.partial(_warm_up, device, module))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for lane in (*self.compilers, self.runner, self.librarian):
            lane.abandon()
