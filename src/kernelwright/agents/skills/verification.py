"""The one verifier: a skill is confirmed by what fresh writers do with it and without it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelwright.agents.ledger import Attempt
from kernelwright.agents.loop import Advice, Loop
from kernelwright.agents.skills.library import Library, united
from kernelwright.agents.skills.skill import Effect, Skill, Status
from kernelwright.base.files import digest
from kernelwright.base.progress import progress
from kernelwright.optimizer.criteria import LEAST_GAIN

SAMPLES = 3
CLEAR_GAIN = 1.2
RECOVERED = 0.9  # of an expert kernel's speed
MOST_FAILURES = 3  # tasks, before a skill that fails more often than not is retired


@dataclass(frozen=True)
class Comparison:
    with_ms: float  # medians; infinite if most of the kernels were not right
    without_ms: float
    is_confirmed: bool
    attempts: tuple[str, ...]

    @property
    def gain(self) -> float:
        return self.without_ms / self.with_ms


def _sampled(loop: Loop, parent: Attempt, skills: Sequence[Skill]) -> list[Attempt]:
    """Labels follow from the question, so rival skills share the attempts without them.

    A run of its own keeps these kernels from making a later round's look like duplicates.
    """
    single_turn = replace(loop.switches, analyst=False, children=1, measured=1)
    study = replace(loop, run=f"{loop.run}-skills", switches=single_turn, is_study=True)
    advice = Advice(skills=[(each.name, each.text) for each in skills])
    question = digest(parent.id, advice.skills)[:12]
    return [study.step(parent, f"{question}/{at}", advice=advice)[0] for at in range(SAMPLES)]


def compared(
    loop: Loop,
    skill: Skill,
    parent: Attempt,
    beside: Sequence[Skill] = (),
    expert_ms: float | None = None,
) -> Comparison:
    """Both arms get the skills ``beside`` it. The library does not change.

    A lineage's card names the time of the kernel that it leads to. That kernel is seldom faster
    than the task's best, so the card has to recover its speed instead.
    """
    without, advised = _sampled(loop, parent, beside), _sampled(loop, parent, [*beside, skill])
    # Whoever fails without the skill still has the parent, so failures there are no gain.
    kept_ms = parent.ms or loop.task.best_ms
    without_ms = statistics.median(min(each.ms or kept_ms, kept_ms) for each in without)
    with_ms = statistics.median(each.ms or math.inf for each in advised)
    if expert_ms is None:
        most_ms = min(without_ms, loop.task.best_ms) / CLEAR_GAIN
    else:
        most_ms = min(without_ms / LEAST_GAIN, expert_ms / RECOVERED)
    ids = tuple(each.id for each in (*without, *advised))
    return Comparison(with_ms, without_ms, with_ms <= most_ms, ids)


def _status(skill: Skill) -> Status:
    passes, failures = len(skill.confirmed_on), len(skill.failed_on)
    if skill.status == "retired" or (failures >= MOST_FAILURES and failures > passes):
        return "retired"
    return "transferable" if passes > 1 else "verified" if passes else skill.status


def verify(
    loop: Loop,
    skill: Skill,
    parent: Attempt,
    beside: Sequence[Skill] = (),
    expert_ms: float | None = None,
) -> Skill:
    """The skill with its new evidence. One that the library lacks enters only if confirmed."""
    library, task = Library(loop.ledger), loop.task
    known = library.twin(skill)
    found = compared(loop, known or skill, parent, beside, expert_ms)
    is_kept = known is not None or found.is_confirmed
    if is_kept:
        skill = library.add(replace(skill, status="proposed"))
    skill = replace(skill, attempts=united(skill.attempts, found.attempts))
    if found.is_confirmed:
        skill = replace(
            skill,
            effect=skill.effect or Effect(found.gain, task.card),
            confirmed_on=united(skill.confirmed_on, (task.id,)),
            failed_on=tuple(each for each in skill.failed_on if each != task.id),
        )
    elif task.id not in skill.confirmed_on:
        skill = replace(skill, failed_on=united(skill.failed_on, (task.id,)))
    skill = replace(skill, status=_status(skill))
    outcome = f"gains {found.gain:.2f}x" if found.is_confirmed else "shows no clear gain"
    progress(f"{task.name}: the skill {skill.name} {outcome}, and is {skill.status}")
    return library.update(skill) if is_kept else skill
