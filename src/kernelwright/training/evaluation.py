"""Samples kernels for tasks and grades them, for pass@k and fast_p or for rejection fine-tuning."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kernelwright.base.errors import KernelwrightError
from kernelwright.base.progress import progress
from kernelwright.judge.formats.scores import fast_p, geometric_mean, pass_at_k
from kernelwright.training.course import Course
from kernelwright.training.folder import FORMAT, RunFolder, read_json, write_json
from kernelwright.training.grading import Grade
from kernelwright.training.policy.model import Policy
from kernelwright.training.records import Exercise

SAMPLES = "samples"
CHUNK = 256  # replies between two saves


@dataclass(frozen=True)
class Answer:
    reply: str
    grade: Grade


def read_answers(path: Path, tasks: Sequence[str]) -> list[Answer]:
    """One for each of these tasks' ids."""
    rows = (kept := read_json(path)).records(SAMPLES).values()
    if [row.get("task", str) for row in rows] != [*tasks]:
        raise kept.refuse(SAMPLES, "are not those of this run's tasks; delete the file")
    return [row.built(Answer) for row in rows]


def answers_to(
    exercises: Sequence[Exercise], count: int, policy: Policy, course: Course, folder: RunFolder
) -> list[list[Answer]]:
    """``count`` for each. They are kept in the run's folder, so a killed run goes on."""
    found: list[list[Answer]] = []
    step = max(CHUNK // count, 1)
    for start in range(0, len(exercises), step):
        path = folder.path / SAMPLES / f"{start:06}.json"
        tasks = [each.task for each in exercises[start : start + step] for _ in range(count)]
        if not folder.team.first(path.exists):
            samples = policy.sample([*map(course.writing, tasks)], f"{folder.config.seed}/{start}")
            replies = [(task, each.text) for task, each in zip(tasks, samples, strict=True)]
            rows = [
                {"task": task.id, "reply": text, "grade": asdict(grade)}
                for (task, text), grade in zip(replies, course.grades(replies), strict=True)
            ]
            folder.team.first(partial(write_json, path, {"format": FORMAT, SAMPLES: rows}))
        answers = folder.team.first(partial(read_answers, path, [task.id for task in tasks]))
        found += [answers[at : at + count] for at in range(0, len(answers), count)]
        right = sum(each.grade.is_correct for group in found for each in group)
        progress(f"{len(found)} of {len(exercises)} tasks: {right} of {len(found) * count} right")
    return found


def figures(groups: Sequence[Sequence[Grade]]) -> dict[str, Any]:
    """A group has one task's samples. Those that the judge failed on are left out."""
    states = Counter(grade.state for group in groups for grade in group)
    judged = [[grade for grade in group if grade.state != "unjudged"] for group in groups]
    if not (judged := [group for group in judged if group]):
        raise KernelwrightError("no kernel was judged")
    counts = [(len(group), sum(each.is_correct for each in group)) for group in judged]
    fewest = min(count for count, _ in counts)
    draws = sorted({fewest, *(2**power for power in range(fewest.bit_length()))})
    speedups = [each.speedup for group in judged for each in group if each.is_correct]
    shares = fast_p(speedups, sum(count for count, _ in counts))
    timed = [each for each in speedups if each]
    return {
        "tasks": len(judged),
        "pass_at": {str(k): statistics.mean(pass_at_k(*c, k) for c in counts) for k in draws},
        # Without times, nothing is known of speed.
        "fast_p": {
            p: s if p == "0" or len(timed) == len(speedups) else None for p, s in shares.items()
        },
        "speedup": geometric_mean(timed),
        "states": dict(states),
    }


def evaluation(
    exercises: Sequence[Exercise], answers: Sequence[Sequence[Answer]]
) -> dict[str, Any]:
    groups = [[each.grade for each in group] for group in answers]
    by_kind: dict[str, list[list[Grade]]] = {}
    for exercise, group in zip(exercises, groups, strict=True):
        if any(each.state != "unjudged" for each in group):
            by_kind.setdefault(exercise.kind, []).append(group)
    return figures(groups) | {"kinds": {kind: figures(each) for kind, each in by_kind.items()}}
