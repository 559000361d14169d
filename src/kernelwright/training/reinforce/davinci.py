"""daVinci-kernel: one model selects skills, writes kernels, and summarizes what helped."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from kernelwright.agents.chat import Reply
from kernelwright.agents.settings import TRITON
from kernelwright.agents.skills import selection, summaries
from kernelwright.agents.skills.skill import Effect, Skill
from kernelwright.agents.skills.verification import CLEAR_GAIN
from kernelwright.agents.task import Task
from kernelwright.training.config import DaVinci
from kernelwright.training.course import Course
from kernelwright.training.grading import Grade
from kernelwright.training.policy.model import Policy, Sample
from kernelwright.training.records import Exercise, Messages
from kernelwright.training.reinforce import rewards
from kernelwright.training.reinforce.library import Skills
from kernelwright.training.reinforce.loop import Recipe, Row
from kernelwright.training.reinforce.objective import Objective, within_window
from kernelwright.training.reinforce.turns import Request, Turn, is_judged, last_kernel, written

SELECTOR_WEIGHT, SUMMARIZER_WEIGHT = 0.3, 0.5
LOSS_SCALE = 1000.0


@dataclass
class Arm:
    """A choice of skills for a task, and the rollouts that got them."""

    skills: Sequence[Skill] = ()
    selection: Sample | None = None
    rollouts: list[list[Turn]] = field(default_factory=list)


@dataclass(frozen=True)
class Advance:
    """A rollout that clearly improved on its first turn."""

    task: Task
    skills: Sequence[Skill]
    first: Grade
    best: Grade


def is_clear_gain(first: Grade, later: Grade) -> bool:
    """Without times the only gain is to become right. That case is ours."""
    if not later.speedup:
        return later.is_correct and not first.is_correct
    return first.is_correct and later.gain >= CLEAR_GAIN * max(first.gain, 1)


def _advance(task: Task, arms: Sequence[Arm]) -> Advance | None:
    found = [
        Advance(task, arm.skills, turns[0].grade, turn.grade)
        for arm in arms
        for turns in arm.rollouts
        for turn in turns[1:]
        if turns[0].grade.source and is_clear_gain(turns[0].grade, turn.grade)
    ]
    return max(found, key=lambda each: each.best.gain, default=None)


def _writer_rows(task: Task, arms: Sequence[Arm], rng: random.Random) -> list[Row]:
    """A group is a task's turn, across its arms."""
    places = [(a, r, turns) for a, arm in enumerate(arms) for r, turns in enumerate(arm.rollouts)]
    earned = [[rewards.turn_reward(turn.grade) for turn in turns] for *_, turns in places]
    advantages, rows = rewards.turn_advantages(earned), []
    for at, (arm, rollout, turns) in enumerate(places):
        for number, turn in enumerate(turns):
            notes = {"task": task.id, "arm": arm, "rollout": rollout, "turn": number, **turn.notes}
            counts = rng.random() < rewards.keeping_chance(turn.grade)
            given = earned[at][number], advantages[at][number], notes, counts
            rows.append(Row(turn.sample, "writer", *given))
    tokens = sum(len(row.sample.reply) for row in rows)
    size = sum(abs(row.advantage) * len(row.sample.reply) for row in rows) / max(tokens, 1)
    return [replace(row, advantage=row.advantage / (size + 1e-8)) for row in rows]


def _role_rows(
    role: str, weight: float, task: Task, rated: list[tuple[Sample, float]]
) -> list[Row]:
    """Each role has its own baseline."""
    advantages = rewards.leave_one_out([reward for _, reward in rated])
    return [
        Row(sample, role, reward, weight * advantages[at], {"task": task.id, "rollout": at})
        for at, (sample, reward) in enumerate(rated)
    ]


def _selector_rows(task: Task, arms: Sequence[Arm]) -> list[Row]:
    def best(turns: Sequence[Turn]) -> float:
        return max(rewards.turn_reward(each.grade) for each in turns)

    rated = [
        (arm.selection, statistics.mean(map(best, arm.rollouts)))
        for arm in arms
        if arm.selection and arm.rollouts
    ]
    return _role_rows("selector", SELECTOR_WEIGHT, task, rated)


class ThreeRoles(Recipe[Exercise]):
    def __init__(self, config: DaVinci, policy: Policy, course: Course, skills: Skills) -> None:
        self.config, self.policy, self.course, self.skills = config, policy, course, skills
        admits = partial(within_window, window=config.ratio_window)
        self.objective = Objective(config, admits, LOSS_SCALE)

    def _asked(self, chats: Sequence[Messages | None], count: int, seed: str) -> list[list[Sample]]:
        """``count`` replies to each chat. One that is missing or too long gets none."""
        fitting = [
            [each] * count if each and self.policy.tokens.fits(each) else [] for each in chats
        ]
        samples = iter(self.policy.sample([each for group in fitting for each in group], seed))
        return [[next(samples) for _ in group] for group in fitting]

    def _arms(self, tasks: Sequence[Task], rng: random.Random, seed: str) -> list[list[Arm]]:
        """By task. The last of each has no skills."""
        menus = [self.skills.shortlist(task, rng) for task in tasks]
        pairs = zip(tasks, menus, strict=True)
        chats = [self.course.selecting(task, menu) if menu else None for task, menu in pairs]
        asked = self._asked(chats, self.config.selections, f"{seed}/select")
        return [
            [*(Arm(selection.named_in(Reply(s.text, s.is_cut_off), menu), s) for s in each), Arm()]
            for menu, each in zip(menus, asked, strict=True)
        ]

    def _roll_out(self, tasks: Sequence[Task], arms: Sequence[Sequence[Arm]], seed: str) -> None:
        """Returns are summed, so each rollout takes all turns. One that the judge lost is out."""
        places = [
            (task, arm, list[Turn]())
            for task, own in zip(tasks, arms, strict=True)
            for arm in own
            for _ in range(self.config.rollouts)
        ]
        for number in range(self.config.turns):
            requests = [
                Request(task, arm.skills, last_kernel(turns)) for task, arm, turns in places
            ]
            found = written(requests, self.policy, self.course, f"{seed}/{number}")
            for (*_, turns), turn in zip(places, found, strict=True):
                turns.append(turn)
            places = [each for each in places if is_judged(each[2])]
        for _, arm, turns in places:
            arm.rollouts.append(turns)

    def _summarizer_rows(self, advances: Sequence[Advance], seed: str) -> list[Row]:
        """A new skill is tested by one fresh turn. A task's best that passes is kept."""
        chats = [self.course.summarizing(a.task, a.first, a.best, a.skills) for a in advances]
        asked = self._asked(chats, self.config.summaries, f"{seed}/summarize")
        proposals = [
            (number, at, skill)
            for number, samples in enumerate(asked)
            for at, sample in enumerate(samples)
            for skill in summaries.skills_in(sample.text, TRITON)
            if self.skills.is_new(skill)
        ]
        tests = [Request(advances[n].task, [*advances[n].skills, s]) for n, _, s in proposals]
        found = written(tests, self.policy, self.course, f"{seed}/verify")
        earned: list[list[float | None]] = [[0.0] * len(samples) for samples in asked]
        best: dict[int, tuple[Grade, Skill]] = {}
        for (number, at, skill), (_, grade) in zip(proposals, found, strict=True):
            if is_clear_gain(advances[number].first, grade):
                earned[number][at] = max(earned[number][at] or 0.0, grade.gain)
                if number not in best or grade.gain > best[number][0].gain:
                    best[number] = grade, skill
            elif grade.state == "unjudged":
                earned[number][at] = earned[number][at] or None
        for number, (grade, skill) in best.items():
            self.skills.add(_confirmed(skill, advances[number], grade))
        rows = []
        for advance, samples, own in zip(advances, asked, earned, strict=True):
            rated = [
                (s, reward) for s, reward in zip(samples, own, strict=True) if reward is not None
            ]
            rows += _role_rows("summarizer", SUMMARIZER_WEIGHT, advance.task, rated)
        return rows

    def rows(self, items: Sequence[Exercise], seed: str) -> list[Row]:
        tasks, rng, version = [e.task for e in items], random.Random(seed), len(self.skills.all)
        arms, rows = self._arms(tasks, rng, seed), []
        self._roll_out(tasks, arms, seed)
        for task, own in zip(tasks, arms, strict=True):
            rows += _writer_rows(task, own, rng) + _selector_rows(task, own)
        rows += self._summarizer_rows([*filter(None, map(_advance, tasks, arms))], seed)
        return [replace(row, notes=row.notes | {"library": version}) for row in rows]

    def rewards(self, items: Sequence[Exercise], seed: str) -> list[float]:
        turns = written([Request(each.task) for each in items], self.policy, self.course, seed)
        return [rewards.turn_reward(each.grade) for each in turns if is_judged([each])]

    def figures(self) -> dict[str, float]:
        return {"skills": len(self.skills.all)}

    def state(self) -> Any:
        return [*map(asdict, self.skills.all)]

    def restore(self, state: Any) -> None:
        self.skills = Skills([*map(Skill.from_json, state)])

    def save(self, folder: Path) -> None:
        self.skills.save(folder)


def _confirmed(skill: Skill, advance: Advance, grade: Grade) -> Skill:
    effect = Effect(grade.gain / advance.first.gain, advance.task.card) if grade.speedup else None
    origin = f"Model-written, in training on {' and '.join(advance.task.operations)}"
    evidence: dict[str, Any] = {"effect": effect, "confirmed_on": (advance.task.id,)}
    return replace(skill, status="verified", provenance=origin, **evidence)
