"""The tuner's processes. They start when first needed, and serve any number of searches."""

import functools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

import torch

from kernelwright.judge.workers import START_SECONDS, Worker

MOST_COMPILERS, MOST_LIBRARIANS = 12, 6
REGIONS_PER_LIBRARIAN = 3  # for fewer, one more is hardly worth its start
CONTEXT_BYTES = 2**30  # set aside on the card for a process that has cuDNN and cuBLAS loaded
CONTEXTS_SHARE = 0.125  # of the card's free memory, which further librarians may take
TRIALS = "kernelwright.search.trials"
INDUCTOR = "torch._inductor.compile_fx"
Result = TypeVar("Result")
Errand = Generator[Future[Any], None, Result]  # it yields each task that it has to wait for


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
    def __init__(self, cores: int | None = None, module: str = TRIALS) -> None:
        """The compilers and the runner call the functions of ``module``."""
        self.cores = cores or usable_cores()
        count = min(max(self.cores - 1, 1), MOST_COMPILERS)
        self.compilers = [Lane({"CUDA_VISIBLE_DEVICES": ""}, module) for _ in range(count)]
        self.runner = Lane(module=module)
        # Inductor takes many seconds per candidate, so it has processes to itself.
        self._librarians = [
            Lane({"TORCHINDUCTOR_COMPILE_THREADS": "1"}) for _ in range(MOST_LIBRARIANS)
        ]

    def librarians(self, device: torch.device, regions: int) -> list[Lane]:
        """As many as pay. On the CPU, one's compilation would show in another's timing."""
        count = min(regions // REGIONS_PER_LIBRARIAN, 2 * self.cores // 5)
        if count <= 1 or device.type != "cuda":
            return self._librarians[:1]
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return self._librarians[: min(count, 1 + int(CONTEXTS_SHARE * free_bytes / CONTEXT_BYTES))]

    def dismiss_librarians(self) -> None:
        """Their contexts go back to the card. The first stays for the next search, if idle."""
        for index, lane in enumerate(self._librarians):
            if index or lane.pending:
                lane.abandon()

    def interleaved(self, errands: Iterable[Errand[Result]]) -> list[Result]:
        """Their results. Enough are under way to keep the compilers and the runner busy."""
        waiting, results = deque(enumerate(errands)), dict[int, Result]()
        running: dict[Future[Any], tuple[int, Errand[Result]]] = {}
        while waiting or running:
            if waiting and len(running) <= len(self.compilers):
                ready = [waiting.popleft()]
            else:
                ready = [running.pop(task) for task in wait(running, None, FIRST_COMPLETED).done]
            for at, errand in ready:
                try:
                    running[next(errand)] = at, errand
                except StopIteration as end:
                    results[at] = end.value
        return [results[at] for at in sorted(results)]

    def start(self, device: str) -> None:
        """Ahead of need, so that a search does not spend its budget on their imports."""
        for lane in self.compilers:
            lane.worker.start()
        for lane, module in ((self.runner, "triton"), (self._librarians[0], INDUCTOR)):
            lane.submit(functools.partial(_warm_up, device, module))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for lane in (*self.compilers, self.runner, *self._librarians):
            lane.abandon()
