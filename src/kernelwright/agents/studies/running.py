"""What the studies share: the model under study, the cap, and the form of a finding."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from kernelwright.agents.chat import CapReached, Chat, PromptTooLong, Reply
from kernelwright.agents.evaluator import Evaluates
from kernelwright.agents.ledger import Attempt, Ledger
from kernelwright.agents.loop import TOO_LONG, Loop
from kernelwright.agents.settings import Switches
from kernelwright.agents.task import Task
from kernelwright.base.files import digest
from kernelwright.base.progress import progress

Unit = TypeVar("Unit")


class Finding(NamedTuple):
    fields: dict[str, Any]
    lines: list[str]


@dataclass(frozen=True)
class Subject:
    """The model under study."""

    chat: Chat
    model: str
    url: str | None = None
    temperature: float | None = None

    def run(self, study: str, *what: object) -> str:
        """The same question to the same model has the same name, which is how a study resumes."""
        return f"{study}-{digest(self.model, self.url, self.temperature, *what)[:10]}"

    def loop(
        self, task: Task, evaluator: Evaluates, switches: Switches, language: str, run: str
    ) -> Loop:
        given = self.chat, evaluator, Ledger(), switches, language, run
        return Loop(task, *given, is_study=True, temperature=self.temperature, model=self.model)

    def ask(self, role: str, system: str, prompt: str, label: str) -> Reply:
        """A prompt that does not fit gets no answer, which the study counts as an unusable one."""
        try:
            return self.chat.ask(role, system, prompt, label, self.temperature)
        except PromptTooLong:
            return Reply("")


@dataclass
class Course:
    """A study goes in units that compare fairly in themselves. One that is cut short is dropped."""

    subject: Subject
    units: int
    calls: int
    done: int = 0
    stopped: str | None = None

    def completed(self, results: Iterator[Unit]) -> list[Unit]:
        progress(f"up to {self.calls:,} calls of {self.subject.model}, less those on record")
        found = []
        try:
            for result in results:
                found.append(result)
                self.done += 1
        except CapReached as cap:
            self.stopped = str(cap)
        return found

    def finding(self, unit: str, fields: dict[str, Any], lines: list[str]) -> Finding:
        status = {"model": self.subject.model, "temperature": self.subject.temperature}
        counts = {"most_calls": self.calls, "done": self.done, "planned": self.units}
        head = f"{self.subject.model}: {self.done} of {self.units} {unit}"
        if self.stopped:
            head = f"PARTIAL. {head}; {self.stopped}. Run it again with a higher cap to go on."
        ending = {"partial": self.stopped is not None, "stopped": self.stopped}
        return Finding(status | counts | ending | fields, [head, *lines])


def too_long(attempts: Iterable[Attempt]) -> tuple[int, list[str]]:
    """With its warning. Feedback lengthens a prompt, so these failures count against feedback."""
    count = sum(each.detail == TOO_LONG for each in attempts)
    warning = f"{count} prompts were too long for the model's context, and count as failures."
    return count, [warning] * bool(count)


def shown(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def shown_interval(interval: Sequence[float] | None, form: str = ".2f") -> str:
    return f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
