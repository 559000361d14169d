"""One turn of the writer, for many rollouts at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.task import Task
from kernelwright.training.course import Course
from kernelwright.training.grading import Grade
from kernelwright.training.policy.model import Policy, Sample
from kernelwright.training.records import Messages


class Request(NamedTuple):
    task: Task
    skills: Sequence[Skill] = ()
    earlier: Grade | None = None


class Turn(NamedTuple):
    sample: Sample
    grade: Grade

    @property
    def notes(self) -> dict[str, Any]:
        return {key: getattr(self.grade, key) for key in ("state", "passed", "speedup", "coverage")}


def last_kernel(turns: Sequence[Turn], otherwise: Grade | None = None) -> Grade | None:
    """A reply without code leaves the next turn nothing to start from."""
    return next((each.grade for each in reversed(turns) if each.grade.source), otherwise)


def is_judged(turns: Sequence[Turn]) -> bool:
    return all(each.grade.state != "unjudged" for each in turns)


def written(requests: Sequence[Request], policy: Policy, course: Course, seed: str) -> list[Turn]:
    def prompt(request: Request) -> Messages:
        """As in the agents' loop, a short context gets the task alone."""
        whole = course.writing(*request)
        return whole if policy.tokens.fits(whole) else course.writing(request.task)

    samples = policy.sample([*map(prompt, requests)], seed)
    grades = course.grades([(r.task, s.text) for r, s in zip(requests, samples, strict=True)])
    return [*map(Turn, samples, grades)]
