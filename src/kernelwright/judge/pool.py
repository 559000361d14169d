"""Judges many jobs."""

from collections.abc import Iterator, Sequence
from typing import Self

from kernelwright.base.errors import KernelwrightError
from kernelwright.judge.client import Judge
from kernelwright.judge.job import Job
from kernelwright.judge.verdict import Verdict

# An error is never a score: it is BadInput for a broken problem, or JudgeFailure.
Outcome = Verdict | KernelwrightError


class Pool:
    def __init__(self, device: str | None = None, ray: str | None = None) -> None:
        self._judge = Judge(device)

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Outcome]]:
        """Each job's position and outcome, exactly once, in the order in which they end."""
        for position, job in enumerate(jobs):
            try:
                yield position, self._judge.check(job)
            except KernelwrightError as error:
                yield position, error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._judge.close()
