"""Judges many jobs: CPU workers compile them, and one judge per device checks and times them."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Self

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.judge.client import JudgeFailure, refusal, retried
from kernelwright.judge.job import Job
from kernelwright.judge.pool.crew import POLL_SECONDS, Batch
from kernelwright.judge.pool.precompile import Build
from kernelwright.judge.pool.staff import local_staff
from kernelwright.judge.verdict import Verdict

# An error is never a score: it is BadInput for a broken problem, or JudgeFailure.
Outcome = Verdict | KernelwrightError


class Pool:
    """``device`` is "cpu", "cuda:N", or "cuda" for every GPU. None is every GPU, or else the CPU.

    ``ray`` is the address of a cluster to use in place of this machine. More than one judge per
    device is only for jobs that are not timed. Any thread may call ``run`` and ``close``.
    """

    def __init__(
        self, device: str | None = None, ray: str | None = None, *, judges_per_device: int = 1
    ) -> None:
        if judges_per_device < 1 or (judges_per_device > 1 and ray is not None):
            raise BadInput("a device needs a judge, and on a cluster it has exactly one")
        self._shares_devices = judges_per_device > 1
        self._closed = False
        self._batches: dict[Batch, dict[Future[Outcome], int]] = {}
        if ray is None:
            self._staff = local_staff(device, judges_per_device)
        else:
            from kernelwright.judge.pool.cluster import cluster_staff

            self._staff = cluster_staff(ray, device)

    def start(self, jobs: int) -> None:
        """Optional: starts the workers for that many jobs, ahead of need and without waiting."""
        if self._closed:
            raise KernelwrightError("the pool is closed")
        staff = self._staff
        for station in (*staff.judges.members[:jobs], *staff.compilers.members[: min(jobs, 1)]):
            station.start()

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Outcome]]:
        """Each job's position and outcome, exactly once, in the order in which they end."""
        if self._shares_devices and any(job.timed for job in jobs):
            raise BadInput("judges that share a device cannot time anything")
        compilers, judges = self._staff.compilers.members, self._staff.judges.members
        # Enough for every worker to be busy, with a compiled job waiting for each judge.
        window = len(compilers) + 2 * len(judges) + 1
        batch, waiting, threads = Batch(), enumerate(jobs), ThreadPoolExecutor(window)
        running = self._batches[batch] = {}
        try:
            self.start(len(jobs))
            ended: list[tuple[int, Outcome]] = []
            while True:
                for position, job in itertools.islice(waiting, window - len(running)):
                    running[threads.submit(self._outcome, job, batch)] = position
                yield from ended
                batch.raise_if_abandoned()
                if not running:
                    return
                done = wait(running, return_when=FIRST_COMPLETED).done
                ended = [(running.pop(future), future.result()) for future in done]
        finally:
            self._abandon(batch)
            threads.shutdown()

    def _outcome(self, job: Job, batch: Batch) -> Outcome:
        build = Build()
        try:
            if refused := refusal(job):
                return refused
            with contextlib.suppress(JudgeFailure):  # the judge can compile too
                build = retried(lambda: self._build(job, batch), batch.raise_if_abandoned)
            return retried(lambda: self._check(job, build, batch), batch.raise_if_abandoned)
        except (BadInput, JudgeFailure) as error:
            return error

    def _build(self, job: Job, batch: Batch) -> Build:
        staff = self._staff
        with staff.turns.compiling(batch), staff.compilers.borrowed(batch) as compiler:
            return compiler.build(job, staff.capability)

    def _check(self, job: Job, build: Build, batch: Batch) -> Verdict:
        staff = self._staff
        on_host = job.timed and not staff.capability
        turn = staff.turns.timing(batch) if on_host else contextlib.nullcontext()
        with turn, staff.judges.borrowed(batch) as judge:
            return judge.check(job, build)

    def _abandon(self, batch: Batch) -> None:
        batch.abandoned = True
        running = self._batches.get(batch, {})
        while pending := [future for future in list(running) if not future.done()]:
            for station in list(batch.stations):
                station.close()
            wait(pending, POLL_SECONDS)
        self._batches.pop(batch, None)

    def close(self) -> None:
        """Ends every worker. A ``run`` under way raises."""
        self._closed = True
        for batch in list(self._batches):
            self._abandon(batch)
        self._staff.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
