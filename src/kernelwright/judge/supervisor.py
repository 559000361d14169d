"""The process that decides. It holds the seeds and the reference, and never imports a candidate."""

import contextlib
import functools
import gc
import os
from typing import Any

from kernelwright.base.errors import BadInput, describe, is_out_of_memory, tells_of_no_memory
from kernelwright.base.memory import host_memory_capped, keep_freed_memory, release_unused_memory
from kernelwright.judge.job import Job, Limits
from kernelwright.judge.nursery import Child, Nursery
from kernelwright.judge.space import Space
from kernelwright.judge.verdict import Verdict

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
        release_unused_memory()


def _check(job: Job, runners: _Runners) -> dict[str, Any]:
    if runners.has_served:  # a single job should not pay for those that never come
        # The next job's runners start during this one's probes, since timing must wait for them.
        runners.restock(SPARES + (2 if job.timed else 1))
    try:
        with host_memory_capped() if runners.device == "cpu" else contextlib.nullcontext():
            return _verdict(job, runners).to_json()
    finally:
        runners.has_served = True
        runners.restock()


def _verdict(job: Job, runners: _Runners) -> Verdict:
    """A lack of memory is nobody's fault until the judge's own copies have left the card."""
    import torch

    from kernelwright.judge.hearing import Hearing

    given = job, torch.device(runners.device), runners.take, runners.await_spares
    hearing = Hearing(*given, Space.AMPLE)
    try:
        verdict = hearing.verdict()
        if not (hearing.could_make_room and tells_of_no_memory(verdict.reason)):
            return verdict
    except Exception as error:
        if not (hearing.could_make_room and is_out_of_memory(error)):
            raise
    release_unused_memory()
    return Hearing(*given, Space.SHORT).verdict()
