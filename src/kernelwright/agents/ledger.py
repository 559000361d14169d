"""The agents' records in the one store."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest
from kernelwright.base.store import Store

State = Literal["no_code", "compile", "runtime", "mismatch", "correct", "duplicate", "unmeasured"]
GENERATOR, MODEL, OUTSIDE = "generator", "model", "outside"  # origins


@dataclass(frozen=True)
class Evaluation:
    state: State
    detail: str = ""
    source: str = ""  # with the numbers that the tuner chose
    ms: float | None = None  # only if it is correct, and its language runs on this device
    parameters: dict[str, int] = field(default_factory=dict)
    feedback: dict[str, str] = field(default_factory=dict)  # by channel; one may be unavailable
    bottleneck: str | None = None  # "memory", "compute", "launches" or "registers"


@dataclass(frozen=True, kw_only=True)
class Attempt(Evaluation):
    id: str  # its run's name, and its label there
    task: str
    run: str
    language: str  # that was asked for
    origin: str = MODEL
    parent: str | None = None
    round: int = 0
    direction: str | None = None
    skills: list[str] = field(default_factory=list)
    plan: str = ""  # the analyst's recommendation
    tokens: int = 0
    is_study: bool = False  # then it teaches neither skills nor directions, and cannot win


class Ledger:
    """Records do not depend on the machine: a task names its card."""

    def __init__(self) -> None:
        self.store = Store("")

    def add_task(self, task: Task) -> None:
        self.store.put("tasks", task.id, task.key, asdict(task))

    def task(self, id: str) -> Task:
        if (found := self.store.get("tasks", id)) is None:
            raise BadInput(f"there is no task {id!r}")
        return Task(**found)

    def tasks(self) -> list[Task]:
        return [Task(**each) for each in self.store.records("tasks")]

    def add(self, attempt: Attempt) -> Attempt:
        """Equal sources are kept once."""
        self.store.put("sources", key := digest(attempt.source), "", {"text": attempt.source})
        self.store.put("attempts", attempt.id, attempt.task, asdict(replace(attempt, source=key)))
        return attempt

    def _attempt(self, record: dict[str, Any]) -> Attempt:
        source = self.store.get("sources", record["source"]) or {"text": ""}
        return Attempt(**record | {"source": source["text"]})

    def attempt(self, id: str) -> Attempt | None:
        found = self.store.get("attempts", id)
        return found and self._attempt(found)  # type: ignore[return-value]

    def attempts(self, task: str | None = None, run: str | None = None) -> list[Attempt]:
        """The oldest first."""
        records = self.store.records("attempts", task)
        return [self._attempt(each) for each in records if run in (None, each["run"])]

    def outlines(self) -> list[Attempt]:
        """All attempts without their sources, each of which would cost a query."""
        return [replace(Attempt(**each), source="") for each in self.store.records("attempts")]

    def ranked(self, task: str) -> list[Attempt]:
        """The written kernels that could win, from all runs, the fastest first."""
        able = (each for each in self.attempts(task) if each.state == "correct" and each.ms)
        written = (each for each in able if each.origin != GENERATOR and not each.is_study)
        kept = (each for each in written if each.source)  # a damaged one may have been deleted
        return sorted(kept, key=lambda attempt: attempt.ms or 0.0)
