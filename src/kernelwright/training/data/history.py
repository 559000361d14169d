"""Chats and forecasts from what the agents have left in the store, as they would be asked today."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kernelwright.agents import forecasts, form, prompts
from kernelwright.agents.ledger import Attempt, Ledger
from kernelwright.agents.parents import BROKEN
from kernelwright.agents.skills import selection, summaries
from kernelwright.agents.skills.library import Library
from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.task import Task
from kernelwright.optimizer.criteria import LEAST_GAIN
from kernelwright.training.course import writing
from kernelwright.training.data.programs import program_in
from kernelwright.training.records import Chat, Entry, Exercise, Messages, Question


class History:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._skills = {each.name: each for each in Library(ledger).usable()}

    def entries(self) -> Iterator[tuple[Task, list[Entry]]]:
        for task in self._ledger.tasks():
            attempts = {each.id: each for each in self._ledger.attempts(task.id)}
            found: list[Entry] = [*self._summaries(task, attempts)]
            if task.capability:
                found.append(Exercise(program="", kind="store", task=task))
            for attempt in (each for each in attempts.values() if each.state == "correct"):
                if parent := attempts.get(attempt.parent or ""):
                    found += self._turn(task, parent, attempt)
            yield task, [replace(each, program=program_in(task.reference)) for each in found]

    def _turn(self, task: Task, parent: Attempt, attempt: Attempt) -> Iterator[Entry]:
        asked: Messages
        speedup = parent.ms / attempt.ms if parent.ms and attempt.ms else None
        if speedup:
            asked = (
                ("system", forecasts.FORECASTER),
                ("user", forecasts.question(task, parent, attempt)),
            )
            yield Question(program="", kind="store", messages=asked, speedup=speedup)
        # A study may have asked for a slower kernel, and plain PyTorch teaches no kernel.
        if attempt.is_study or form.language_of(attempt.source) != attempt.language:
            return
        is_repair = parent.state in BROKEN
        if not (is_repair or (speedup and speedup > LEAST_GAIN)):
            return
        skills = [self._skills[name] for name in attempt.skills if name in self._skills]
        asked = writing(task, skills, parent, attempt.language)
        reply = prompts.fenced(attempt.source, "python")
        yield _chat("repair" if is_repair else "optimize", asked, reply, skills, attempt.language)
        if skills and not is_repair:
            yield self._selection(task, parent, skills, attempt.language)

    def _selection(self, task: Task, parent: Attempt, chosen: list[Skill], language: str) -> Chat:
        """The chosen ones stand where BM25 puts them, and not at the top."""
        ranked = selection.by_relevance([*self._skills.values()], task, parent)
        others = [each for each in ranked if each.applies_to(task, language) and each not in chosen]
        shown = {*chosen, *others[: selection.SHORTLIST - len(chosen)]}
        question = selection.question(task, parent.bottleneck, [e for e in ranked if e in shown])
        asked = ("system", selection.SELECTOR), ("user", question)
        return _chat("select", asked, "\n".join(each.name for each in chosen), chosen, language)

    def _summaries(self, task: Task, attempts: Mapping[str, Attempt]) -> Iterator[Chat]:
        """A learned skill's first two attempts are those that it was summarized from."""
        for skill in (each for each in self._skills.values() if task.id in each.confirmed_on):
            pair = [attempts[each] for each in skill.attempts[:2] if each in attempts]
            if len(pair) == 2 and not any(each.is_study for each in pair):
                given = [self._skills[name] for name in pair[1].skills if name in self._skills]
                question = summaries.question(task, pair[0], pair[1], given)
                asked = ("system", summaries.TEACHER), ("user", question)
                yield _chat(
                    "summarize", asked, summaries.answer_of(skill), [skill], pair[1].language
                )


def _chat(kind: str, asked: Messages, reply: str, skills: Sequence[Skill], language: str) -> Chat:
    names, messages = [each.name for each in skills], [*asked, ("assistant", reply)]
    return Chat(program="", kind=kind, messages=messages, language=language, skills=names)
