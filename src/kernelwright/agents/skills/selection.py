"""Which skills a round's writer gets."""

import re
from collections import Counter
from collections.abc import Sequence

from kernelwright.agents import prompts
from kernelwright.agents.chat import Reply, after_reasoning
from kernelwright.agents.ledger import Attempt, Evaluation
from kernelwright.agents.loop import Loop
from kernelwright.agents.skills.library import Library
from kernelwright.agents.skills.retrieval import matching
from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.task import Task
from kernelwright.base.progress import progress
from kernelwright.optimizer.criteria import LEAST_GAIN

OFFERED, SHORTLIST = 3, 20
PATIENCE = 2  # rounds without a gain, after which a skill yields even to other directions
SELECTOR = (
    f"You choose advice for a kernel's writer. Pick up to {OFFERED} skills that suit the task and "
    "complement each other. Reply with their names alone, the most useful first."
)


def query_for(task: Task, parent: Evaluation) -> str:
    """Not the parent's code, which would find the skills that it has used already."""
    functions = re.findall(r"^def (\w+)", parent.source, re.MULTILINE)
    words = [*task.operations, parent.bottleneck or task.bound, *functions]
    convolves = any(name.startswith("conv") for name in task.operations)
    has_tf32 = task.region["settings"]["conv_tf32" if convolves else "matmul_tf32"]
    words += ["strict"] * (task.bound == "compute" and not has_tf32)
    return " ".join(dict.fromkeys(words))


def by_relevance(skills: Sequence[Skill], task: Task, parent: Evaluation) -> list[Skill]:
    """All of them. Those that match no word come last."""
    return [*dict.fromkeys([*matching(query_for(task, parent), skills), *skills])]


def _fruitless_rounds(attempts: Sequence[Attempt]) -> Counter[str]:
    """By skill. A kernel that gains once it is repaired counts for the round that began it."""
    known, fruitful = {each.id: each for each in attempts}, set[int]()
    for attempt in attempts:
        first = attempt
        while (origin := known.get(first.parent or "")) and origin.state != "correct":
            first = origin
        if attempt.ms and origin and origin.ms and origin.ms > LEAST_GAIN * attempt.ms:
            fruitful.add(first.round)
    offers = {(each.round, name) for each in attempts for name in each.skills}
    return Counter(name for number, name in offers if number not in fruitful)


def question(task: Task, bottleneck: str | None, skills: Sequence[Skill]) -> str:
    """The selector sees no bodies."""
    menu = "\n".join(
        f"- {each.name}: {each.description} (scope: {each.scope}; tags: {', '.join(each.tags)})"
        for each in skills
    )
    limit = f"The kernel so far is limited by {bottleneck or task.bound}."
    return prompts.joined(prompts.task_text(task), limit, f"The skills:\n{menu}")


def named_in(reply: Reply, skills: Sequence[Skill]) -> list[Skill]:
    """Empty if the model's answer cannot be used."""
    answer, places = after_reasoning(reply.text), {}
    for skill in skills:
        if named := re.search(rf"(?<![\w-]){re.escape(skill.name)}(?![\w-])", answer):
            places[skill] = named.start()
    # One that repeats the list, or was cut off while it weighed the skills, has not chosen.
    is_choice = len(places) <= OFFERED and not reply.is_cut_off
    return sorted(places, key=lambda skill: places[skill]) if is_choice else []


def selected(loop: Loop, parent: Attempt, direction: str | None, label: str) -> list[Skill]:
    ranked = by_relevance(Library(loop.ledger).usable(), loop.task, parent)
    misses = _fruitless_rounds(loop.ledger.attempts(loop.task.id, loop.run))

    def rank(skill: Skill) -> tuple[bool, bool, int]:
        return misses[skill.name] >= PATIENCE, skill.direction != direction, misses[skill.name]

    in_scope = (each for each in ranked if each.applies_to(loop.task, loop.language))
    shortlist = sorted(in_scope, key=rank)[:SHORTLIST]
    if loop.switches.skills == "reranked" and len(shortlist) > OFFERED:
        prompt = question(loop.task, parent.bottleneck, shortlist)
        reply = loop.aside("selector", SELECTOR, prompt, f"{label}/selector")
        if picked := named_in(reply, shortlist):
            return picked
        progress(f"{loop.task.name}: the model made no choice of skills, so BM25's order is used")
    return shortlist[:OFFERED]
