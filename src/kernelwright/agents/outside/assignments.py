"""The steps that hand out text. They use no device."""

from kernelwright.agents import prompts
from kernelwright.agents.directions import DIRECTIONS, next_direction
from kernelwright.agents.ledger import Attempt, Ledger
from kernelwright.agents.outside.records import Handout, keep, profiled
from kernelwright.agents.outside.results import Assignment, Skills, SkillText
from kernelwright.agents.outside.standings import best_kernel, last_round, promise, standing
from kernelwright.agents.settings import CHANNELS
from kernelwright.agents.skills.library import Library
from kernelwright.agents.skills.selection import OFFERED, query_for
from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput

MOST_FOUND = 5  # skills, each with its whole text


def _most_promising(ledger: Ledger, problem: str | None) -> Task:
    found = profiled(ledger, problem)
    if not found.tasks:
        raise BadInput(f"{found.name} has no task, so there is only export left to run")
    return max(map(ledger.task, found.tasks), key=lambda task: promise(standing(ledger, task)))


def _skills_for(
    ledger: Ledger, task: Task, language: str, parent: Attempt, direction: str
) -> list[Skill]:
    library, query = Library(ledger), query_for(task, parent)
    aligned = library.search(f"{query} {direction}", task, language, direction)
    return [*dict.fromkeys([*aligned, *library.search(query, task, language)])][:OFFERED]


def next_task(problem: str | None, task_id: str | None, language: str | None) -> Assignment:
    ledger = Ledger()
    task = ledger.task(task_id) if task_id else _most_promising(ledger, problem)
    language = task.language(language)
    parent = best_kernel(ledger, task, language)
    direction = next_direction(ledger, task, language, parent)
    offered = _skills_for(ledger, task, language, parent, direction)
    prompt = prompts.joined(
        prompts.rules(language, task.capability),
        prompts.task_text(task),
        prompts.kernel_text(
            parent, {c: parent.feedback[c] for c in CHANNELS if c in parent.feedback}
        ),
        prompts.advice_text(DIRECTIONS[direction].meaning, [skill.text for skill in offered]),
        prompts.IMPROVE,
    )
    names = [skill.name for skill in offered]
    keep(ledger, task.id, Handout(parent.id, language, names, last_round(ledger, task)))
    return Assignment(standing(ledger, task), language, direction, names, prompt, parent.source)


def skills(query: str, task_id: str | None) -> Skills:
    library = Library(ledger := Ledger())
    task = ledger.task(task_id) if task_id else None
    found = [each for each in library.all() if each.name == query.strip()]
    found = found or library.search(query, task, most=MOST_FOUND)
    return Skills([SkillText(each.name, each.text) for each in found])
