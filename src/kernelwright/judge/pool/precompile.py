"""The pool's first stage: it fills a candidate's build folder while the device does other work."""

import contextlib
import threading
from pathlib import Path
from typing import NamedTuple

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.files import digest
from kernelwright.judge.client import JudgeFailure, build_folder, claimed
from kernelwright.judge.job import Job
from kernelwright.judge.nursery import Child, ChildFailed, Nursery
from kernelwright.judge.pool import builds

REHEARSAL_SHARE = 0.5  # of the time limit; what it has compiled by then is kept


class Build(NamedTuple):
    import_hangs: bool = False
    artefacts: builds.Artefacts | None = None  # for a judge on another machine


def content_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


class Toolchain:
    """What the compilers of one machine share: one import of torch."""

    def __init__(self) -> None:
        self._nursery: Nursery | None = None
        self._lock = threading.Lock()

    def start(self) -> Nursery:
        with self._lock:
            if self._nursery is None:
                hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
                self._nursery = Nursery("kernelwright.judge.pool.rehearsal", hidden)
            return self._nursery

    def close(self) -> None:
        """Children that have started go on."""
        with self._lock:
            if self._nursery:
                self._nursery.close()
            self._nursery = None


class Compiler:
    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain = toolchain
        self._child: Child | None = None

    def start(self) -> None:
        self._toolchain.start()

    def is_ready(self) -> bool:
        return True

    def build(self, job: Job, capability: int) -> Build:
        """For that card, or for the CPU if 0. The candidate's faults are the judge's to find."""
        problem, candidate = content_of(job.problem), content_of(job.candidate)
        folder = build_folder(candidate)
        done = folder / f"built-{digest(problem.hex(), job.shapes, job.backward, capability)}"
        try:
            builds.mark_used(folder)
            if not done.exists():
                builds.prune_at_times(folder.parent)
                with claimed(folder):
                    if self._import_hangs(job, folder, capability):
                        return Build(import_hangs=True)
                done.touch()
        except (OSError, KernelwrightError) as error:
            self._toolchain.close()
            raise JudgeFailure(f"the compile stage failed: {error}") from error
        return Build()

    def _import_hangs(self, job: Job, folder: Path, capability: int) -> bool:
        child = self._child = self._toolchain.start().spawn(job.limits)
        with contextlib.closing(child), contextlib.suppress(ChildFailed):
            child.call("load_problem", job=job.to_json(), folder=str(folder), capability=capability)
            child.restrict(job.limits)
            try:
                child.call("load_candidate")
            except ChildFailed as failure:
                return failure.fault == "timeout"
            child.seconds_left = job.limits.seconds * REHEARSAL_SHARE
            child.call("rehearse")
        return False

    def close(self) -> None:
        self._toolchain.close()
        if self._child:
            self._child.close()
