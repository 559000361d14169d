"""MusaCoder: GRPO on the verifier's score, with PrimeEcho, Buffered Dynamic Retry and MirrorPop."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from kernelwright.agents.task import Task
from kernelwright.training.config import MusaCoder
from kernelwright.training.course import Course
from kernelwright.training.grading import Grade
from kernelwright.training.policy.model import Policy
from kernelwright.training.records import Exercise
from kernelwright.training.reinforce.loop import Recipe, Row
from kernelwright.training.reinforce.objective import Objective, mirror_pop
from kernelwright.training.reinforce.rewards import prime_echo, standardized, verifier_score
from kernelwright.training.reinforce.turns import Request, Turn, is_judged, last_kernel, written

CAPACITY, MOST_REPLAYS = 1024, 2  # ours
_NEARNESS = "cheating", "compile", "runtime", "mismatch"  # to passing, among equal scores


@dataclass(frozen=True)
class Start:
    """A fresh task, or a repair of an earlier failure."""

    task: Task
    failure: Grade | None = None
    replays: int = 0


class RetryBuffer:
    """Groups that all fail teach nothing, so they return as repairs. The oldest leaves first."""

    def __init__(self) -> None:
        self.waiting: deque[Start] = deque(maxlen=CAPACITY)

    def note(self, start: Start, grades: Sequence[Grade]) -> None:
        """``grades`` are of all turns of its group."""
        failures = [each for each in grades if each.state in _NEARNESS]
        if failures and start.replays < MOST_REPLAYS and not any(g.is_correct for g in grades):
            nearest = max(failures, key=lambda each: (each.passed, _NEARNESS.index(each.state)))
            self.waiting.append(Start(start.task, nearest, start.replays + 1))

    def instead_of(self, task: Task, chance: float, rng: random.Random) -> Start:
        return self.waiting.popleft() if rng.random() < chance and self.waiting else Start(task)


class Verified(Recipe[Exercise]):
    def __init__(self, config: MusaCoder, policy: Policy, course: Course) -> None:
        self.config, self.policy, self.course, self.buffer = config, policy, course, RetryBuffer()
        self.objective = Objective(config, partial(mirror_pop, most=config.most_drift))

    def _rollouts(self, starts: Sequence[Start], seed: str) -> list[list[Turn]]:
        """Each ends at a pass."""
        rollouts: list[list[Turn]] = [[] for _ in starts]
        busy = [*zip(starts, rollouts, strict=True)]
        for turn in range(self.config.turns):
            requests = [Request(s.task, (), last_kernel(turns, s.failure)) for s, turns in busy]
            found = written(requests, self.policy, self.course, f"{seed}/{turn}")
            for (_, turns), each in zip(busy, found, strict=True):
                turns.append(each)
            busy = [(s, t) for s, t in busy if is_judged(t) and not t[-1].grade.is_correct]
        return rollouts

    def rows(self, items: Sequence[Exercise], seed: str) -> list[Row]:
        config, rng, rows = self.config, random.Random(seed), []
        starts = [self.buffer.instead_of(each.task, config.retry, rng) for each in items]
        rollouts = self._rollouts([each for each in starts for _ in range(config.group)], seed)
        for number, start in enumerate(starts):
            group = [*filter(is_judged, rollouts[number * config.group :][: config.group])]
            self.buffer.note(start, [turn.grade for turns in group for turn in turns])
            scores = [[verifier_score(turn.grade) for turn in turns] for turns in group]
            rewards = [prime_echo(each) if config.turns > 1 else each[0] for each in scores]
            # Later turns only shape the first one's reward.
            for at, advantage in enumerate(standardized(rewards)):
                notes = {"task": start.task.id, "rollout": at, "replays": start.replays}
                notes |= {"scores": scores[at], **(first := group[at][0]).notes}
                rows.append(Row(first.sample, "writer", rewards[at], advantage, notes))
        return rows

    def rewards(self, items: Sequence[Exercise], seed: str) -> list[float]:
        turns = written([Request(each.task) for each in items], self.policy, self.course, seed)
        return [verifier_score(each.grade) for each in turns if is_judged([each])]

    def figures(self) -> dict[str, float]:
        return {"buffered": len(self.buffer.waiting)}

    def state(self) -> Any:
        return [*map(asdict, self.buffer.waiting)]

    def restore(self, state: Any) -> None:
        for each in state:
            start = Start(Task(**each["task"]), Grade(**each["failure"]), each["replays"])
            self.buffer.waiting.append(start)
