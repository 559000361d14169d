"""A judge for one device, kept warm between jobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self, TypeVar

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.files import digest, flocked, home
from kernelwright.base.progress import progress
from kernelwright.judge.checksums import checked
from kernelwright.judge.job import Job
from kernelwright.judge.shapes import Shape
from kernelwright.judge.source import BadSyntax, SourceTooLarge, read_source
from kernelwright.judge.verdict import Fault, Verdict
from kernelwright.judge.workers import Worker, WorkerError

PROBLEM_SECONDS = 900.0  # for the reference's runs, beyond what the candidate may take
ATTEMPTS = 3
Result = TypeVar("Result")


class JudgeFailure(KernelwrightError):
    """The judge itself broke. That says nothing of the candidate, and is worth another try."""


def retried(
    attempt: Callable[[], Result], before_retry: Callable[[], None] | None = None
) -> Result:
    for _ in range(ATTEMPTS - 1):
        try:
            return attempt()
        except JudgeFailure as error:
            if before_retry:
                before_retry()
            progress(f"{error}; trying again")
    return attempt()


def build_folder(candidate: bytes) -> Path:
    """For what this source compiles. Candidates often give their extensions the same name."""
    return home() / "builds" / digest(candidate.hex())


def build_environment(folder: Path) -> dict[str, str]:
    return {
        "TORCH_EXTENSIONS_DIR": str(folder / "extensions"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """One process builds in a folder at a time, so torch's lock files there are a killed one's."""
    with flocked(folder / "claim"), checked(folder):
        for stale in folder.glob("extensions/*/lock"):
            stale.unlink()
        yield


def refusal(job: Job) -> Verdict | None:
    """What can be said from the files alone, without starting a process."""
    source = read_source(job.problem)
    for shape in job.shapes:
        Shape.parse(shape).applied_to(source)
    try:
        read_source(job.candidate)
    except (BadSyntax, SourceTooLarge) as error:
        fault: Fault = "compile" if isinstance(error, BadSyntax) else "limit"
        return Verdict("rejected", f"compile: {error}", stage="compile", fault=fault)
    return None


class Judge:
    def __init__(self, device: str | None = None) -> None:
        self.device = device
        self.worker = Worker("kernelwright.judge.supervisor")

    def check(self, job: Job) -> Verdict:
        """Raises BadInput if the problem is at fault, and JudgeFailure if the judge is."""
        if refused := refusal(job):
            return refused
        timeout = job.limits.seconds + PROBLEM_SECONDS * max(len(job.shapes), 1)
        try:
            reply = self.worker.call("check", timeout, job=job.to_json(), device=self.device)
        except WorkerError as error:
            self.close()
            raise JudgeFailure(f"the judge failed on {job.problem}: {error}") from error
        if "bad_input" in reply:
            raise BadInput(reply["bad_input"])
        return Verdict.from_json(reply)

    def close(self) -> None:
        """Any thread may call this. The next job starts new processes."""
        self.worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
