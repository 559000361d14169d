"""The process that decides. It holds the seeds and the reference, and never imports a candidate."""

import contextlib
import functools
import gc
import os
from typing import Any

from kernelwright.base.errors import BadInput, describe, is_out_of_memory
from kernelwright.base.memory import host_memory_capped, keep_freed_memory
from kernelwright.judge.job import Job, Limits
from kernelwright.judge.nursery import Child, Nursery

SPARES = 2  # a candidate and its reference


class _Runners:
    """Keeps runners ready between jobs, because a CUDA context takes a second to make."""

    def __init__(self, nursery: Nursery, device: str) -> None:
        self.nursery, self.device = nursery, device
        self.spares: list[Child] = []
        self.has_served = False

    def restock(self, count: int = SPARES) -> None:
        while len(self.spares) < count:
            self.spares.append(self.nursery.spawn(Limits()))
            self.spares[-1].prepare("prepare", device=self.device)

    def take(self) -> Child:
        if not self.spares:
            self.restock()
        return self.spares.pop(0)

    def await_spares(self) -> None:
        for spare in self.spares:
            spare.await_prepared()


@functools.cache
def _runners(device_name: str | None) -> _Runners:
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device_name == "cpu" else {}
    nursery = Nursery("kernelwright.judge.runner", hidden)  # first: both import torch at once
    # Threads that spin on after a comparison would take cores from the next timed calls.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    keep_freed_memory()
    import torch

    from kernelwright.base.target import resolve_device

    try:
        device = resolve_device(device_name)
    except BadInput:
        nursery.close()
        raise
    runners = _Runners(nursery, str(device))
    runners.restock()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    import kernelwright.judge.hearing  # noqa: F401

    gc.freeze()  # a collection after each job then takes no time
    return runners


def start(device: str | None) -> None:
    """Ahead of the first job, which then finds torch imported."""
    _runners(device)


def check(job: dict[str, Any], device: str | None) -> dict[str, Any]:
    try:
        return _check(Job.from_json(job), _runners(device))
    except BadInput as error:
        return {"bad_input": str(error)}
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return {"bad_input": f"{job['problem']} is too large to judge here: {describe(error)}"}
    finally:
        gc.collect()


def _check(job: Job, runners: _Runners) -> dict[str, Any]:
    import torch

    from kernelwright.judge.hearing import Hearing

    if runners.has_served:  # a single job should not pay for those that never come
        # The next job's runners start during this one's probes, since timing must wait for them.
        runners.restock(SPARES + (2 if job.timed else 1))
    try:
        hearing = Hearing(job, torch.device(runners.device), runners.take, runners.await_spares)
        with host_memory_capped() if runners.device == "cpu" else contextlib.nullcontext():
            return hearing.verdict().to_json()
    finally:
        runners.has_served = True
        runners.restock()
