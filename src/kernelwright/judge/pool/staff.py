"""Who works for a pool: what it asks of its two stages, and the workers on this machine."""

import os
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from kernelwright.base.errors import NoRoom
from kernelwright.judge.client import Judge
from kernelwright.judge.job import Job
from kernelwright.judge.pool.crew import POLL_SECONDS, Crew, Station, Turns
from kernelwright.judge.pool.precompile import Build, Compiler, Toolchain
from kernelwright.judge.verdict import Verdict
from kernelwright.judge.workers import START_SECONDS, WorkerError, WorkerStopped

MOST_COMPILERS = 16  # per machine; one that includes torch's headers takes over 2 GB
SECOND_CHANCE_SHARE = 0.25  # of the time limit, for an import that has already used all of it


class CompileStation(Station, Protocol):
    def build(self, job: Job, capability: int) -> Build: ...


class JudgeStation(Station, Protocol):
    def check(self, job: Job, build: Build) -> Verdict: ...


@dataclass
class Staff:
    compilers: Crew[CompileStation]
    judges: Crew[JudgeStation]
    capability: int  # of the card to compile for; 0 is the CPU
    turns: Turns = field(default_factory=Turns)
    connections: ExitStack = field(default_factory=ExitStack)

    def close(self) -> None:
        self.compilers.close()
        self.judges.close()
        self.connections.close()


class LocalJudge:
    def __init__(self, device: str) -> None:
        self._judge = Judge(device)
        self._starting: threading.Thread | None = None
        self._lock = threading.Lock()

    def is_ready(self) -> bool:
        return True

    def start(self) -> None:
        with self._lock:
            if self._starting is None:
                self._starting = threading.Thread(target=self._import_torch, daemon=True)
                self._starting.start()

    def _import_torch(self) -> None:
        # The first job will meet the same failure, and report it.
        with suppress(WorkerError, WorkerStopped, NoRoom):
            self._judge.worker.call("start", START_SECONDS, device=self._judge.device)

    def check(self, job: Job, build: Build) -> Verdict:
        self.start()
        assert self._starting
        self._starting.join()
        if build.import_hangs:
            # It may hang only for lack of a card, so the judge must see it hang too.
            brief = replace(job.limits, seconds=job.limits.seconds * SECOND_CHANCE_SHARE)
            verdict = self._judge.check(replace(job, limits=brief))
            if verdict.fault != "timeout":
                return verdict
            if verdict.stage == "compile":
                reason = f"importing the candidate timed out after {job.limits.seconds:g} s"
                return replace(verdict, reason=reason)
        return self._judge.check(job)

    def close(self) -> None:
        while self._starting and self._starting.is_alive():
            self._judge.close()
            self._starting.join(POLL_SECONDS)
        self._judge.close()


def local_devices(name: str | None) -> tuple[list[str], int]:
    """The devices that the name stands for, and the first one's compute capability."""
    if name == "cpu":
        return ["cpu"], 0
    import torch

    from kernelwright.base.target import Target, resolve_device

    first = resolve_device(name)
    devices = [str(first)]
    if first.type == "cuda" and name in (None, "cuda"):
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return devices, Target.of(first).capability


def local_staff(device: str | None, judges_per_device: int) -> Staff:
    devices, capability = local_devices(device)
    spare = len(os.sched_getaffinity(0)) - (len(devices) if capability else 0)
    toolchain = Toolchain()
    return Staff(
        Crew(Compiler(toolchain) for _ in range(min(max(spare, 1), MOST_COMPILERS))),
        Crew(map(LocalJudge, devices * judges_per_device)),
        capability,
    )
