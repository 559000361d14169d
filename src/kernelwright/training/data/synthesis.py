"""Has workers solve the drawn tasks, the simplest level first."""

import queue
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import torch

from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress
from kernelwright.base.target import card_for
from kernelwright.judge.workers import Worker, WorkerError
from kernelwright.search.workshop import usable_cores
from kernelwright.training.config import Data
from kernelwright.training.data import solving

INTERPRETED_ELEMENTS, CARD_ELEMENTS = 2**11, 2**22
SECONDS, MOST_WORKERS, TASKS_PER_WORKER = 300.0, 16, 16
REPORT_EVERY = 100


def synthesized(
    config: Data, device: torch.device, dropped: Counter[str]
) -> Iterator[tuple[str, Task, str]]:
    """Levels, tasks and verified solutions. A task depends on its level, number and seed alone."""
    counts = {"single": config.single, "chain": config.chains, "graph": config.graphs}
    draws = [(level, number) for level, count in counts.items() for number in range(count)]
    if draws and not config.families:
        raise BadInput("families is empty, so no task can be drawn")
    elements = config.elements or (INTERPRETED_ELEMENTS if device.type == "cpu" else CARD_ELEMENTS)
    card = asdict(card_for(device, config.target))
    common = {"elements": elements, "target": card, "device": str(device)}
    count = min(usable_cores(), MOST_WORKERS, 1 + len(draws) // TASKS_PER_WORKER)
    workers, idle = [Worker(solving.__name__) for _ in range(count)], queue.SimpleQueue[Worker]()
    for worker in workers:
        idle.put(worker)

    def solve(draw: tuple[str, int]) -> dict[str, Any]:
        (level, number), worker = draw, idle.get()
        family = config.families[number % len(config.families)]
        seed = f"{config.seed}/{level}/{number}"
        try:
            return worker.call("solved", SECONDS, seed=seed, family=family, level=level, **common)
        except WorkerError as error:
            progress(f"the task {seed} failed: {error}")
            return {"dropped": "failed"}
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(count)
    try:
        for done, (draw, found) in enumerate(zip(draws, threads.map(solve, draws), strict=True), 1):
            if done % REPORT_EVERY == 0:
                progress(f"{done} of {len(draws)} tasks are drawn and solved")
            if "dropped" in found:
                dropped[found["dropped"]] += 1
            else:
                yield draw[0], Task(**found["task"]), found["source"]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()
