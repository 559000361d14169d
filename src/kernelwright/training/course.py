"""What a model is asked in training. These are the agents' own prompts, so it can serve them."""

from collections.abc import Sequence

from kernelwright.agents import form, prompts
from kernelwright.agents.ledger import Evaluation
from kernelwright.agents.settings import DEBUG, TRITON
from kernelwright.agents.skills import selection, summaries
from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.task import Task
from kernelwright.training.grading import Grade, Grader
from kernelwright.training.records import Messages


def writing(
    task: Task,
    skills: Sequence[Skill] = (),
    parent: Evaluation | None = None,
    language: str = TRITON,
) -> Messages:
    kernel = prompts.kernel_text(parent, parent.feedback) if parent else ""
    goal = prompts.REPAIR if parent and parent.state != "correct" else prompts.IMPROVE
    advice = prompts.advice_text("", [each.text for each in skills])
    question = prompts.joined(prompts.task_text(task), kernel, advice, goal)
    return ("system", prompts.rules(language, task.capability)), ("user", question)


class Course:
    def __init__(self, grader: Grader) -> None:
        self.grader = grader

    def writing(
        self, task: Task, skills: Sequence[Skill] = (), earlier: Grade | None = None
    ) -> Messages:
        if not (earlier and earlier.source):
            return writing(task, skills)
        speed = f" It has {earlier.gain:.2f}x the speed of PyTorch." * bool(earlier.speedup)
        parent = Evaluation(
            "correct" if earlier.is_correct else "mismatch",
            source=earlier.source,
            feedback={DEBUG: earlier.detail + speed},
        )
        return writing(task, skills, parent)

    def selecting(self, task: Task, skills: Sequence[Skill]) -> Messages:
        return ("system", selection.SELECTOR), ("user", selection.question(task, None, skills))

    def summarizing(
        self, task: Task, first: Grade, best: Grade, given: Sequence[Skill]
    ) -> Messages:
        rated = [(each.source, each.gain) for each in (first, best)]
        return ("system", summaries.TEACHER), ("user", summaries.question_on(task, rated, given))

    def source_in(self, task: Task, reply: str) -> str | None:
        return form.code_in(reply)

    def grades(self, replies: Sequence[tuple[Task, str]]) -> list[Grade]:
        return self.grader.grades([(task, self.source_in(task, text)) for task, text in replies])
