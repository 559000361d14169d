"""Where a task stands, from its attempts."""

from kernelwright.agents.ledger import OUTSIDE, Attempt, Ledger
from kernelwright.agents.loop import start_of
from kernelwright.agents.outside.results import Standing
from kernelwright.agents.parents import fastest
from kernelwright.agents.task import Task
from kernelwright.base.files import digest
from kernelwright.optimizer.criteria import LEAST_GAIN

FADING = 0.7  # of a task's promise with each miss, so that two of them halve it


def run_of(task: Task, language: str) -> str:
    """A longer search may give the task another start, which must not replace the old one."""
    return f"{OUTSIDE}-{digest(task.id, language, task.start)[:10]}"


def submitted(ledger: Ledger, task: Task) -> list[Attempt]:
    return [each for each in ledger.attempts(task.id) if each.origin == OUTSIDE]


def last_round(ledger: Ledger, task: Task) -> int:
    return max((each.round for each in submitted(ledger, task)), default=0)


def best_kernel(ledger: Ledger, task: Task, language: str) -> Attempt:
    """The start is recorded, so that its children have a parent."""
    start = ledger.add(start_of(task, run_of(task, language), language))
    return fastest([start, *ledger.ranked(task.id)])


def standing(ledger: Ledger, task: Task) -> Standing:
    misses, to_beat = 0, task.best_ms
    for each in submitted(ledger, task):
        if each.ms and each.ms * LEAST_GAIN < to_beat:
            misses, to_beat = 0, each.ms
        else:
            misses += 1
    ms = min([task.best_ms, *(each.ms for each in ledger.ranked(task.id) if each.ms)])
    return Standing(
        task=task.id,
        region=task.name,
        operations=task.operations,
        uses=task.uses,
        rival=task.best_name,
        rival_ms=task.best_ms,
        ms=ms,
        floor_ms=task.floor_ms,
        spare_ms=task.uses * max(ms - task.floor_ms, 0),
        misses=misses,
    )


def promise(task: Standing) -> float:
    return task.spare_ms * FADING**task.misses
