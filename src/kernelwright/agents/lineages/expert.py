"""The walk with a model: the one loop takes a written kernel apart, with no gate on speed."""

import ast
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from kernelwright.agents import form, prompts
from kernelwright.agents.chat import CapReached, Chat, PromptTooLong
from kernelwright.agents.evaluator import Evaluates
from kernelwright.agents.ledger import OUTSIDE, Attempt, Ledger
from kernelwright.agents.lineages.fragments import fragment
from kernelwright.agents.lineages.record import Evidence, Lineage, Rung, effect_between, is_gain
from kernelwright.agents.loop import Advice, Loop, start_of
from kernelwright.agents.settings import Switches
from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.skills.summaries import TEACHER, skills_in
from kernelwright.agents.skills.verification import verify
from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest

MOST_STEPS, RETRIES = 12, 2
REMOVE = (
    "Do not make it faster. Remove exactly one optimization, and remove all of it. Take one that "
    "no other depends on. Other values for its parameters are no removal. Keep its language, "
    "precision and rounding, and leave no comment on what you removed. It may get slower. "
    "If no optimization is left, reply with the kernel unchanged."
)
DESCRIBE = (
    "They differ by one optimization. Write one skill for the change from the simpler kernel to "
    "the optimized one. Its reader sees only the simpler kernel, so say where the change goes, its "
    "steps, what changes in synchronization and launches, and what to check. Tile sizes belong in "
    "the body, and never in a precondition."
)


@dataclass
class _Step:
    optimized: Attempt
    simpler: Attempt
    card: Skill | None = None


def _structure(source: str) -> str:
    """What is left of a right kernel without its comments and its parameters' values."""
    tree, numbers = form.parsed(source), {*form.declared(source)[0], form.RANGES}
    return "".join(
        ast.dump(node)
        for node in tree.body
        if not isinstance(node, ast.Assign | ast.AnnAssign)
        or ast.unparse(node).split()[0].rstrip(":") not in numbers
    )


def _rung(attempt: Attempt, card: Skill | None = None) -> Rung:
    evidence: Evidence = "measured" if attempt.ms else "interpreted"
    return Rung(attempt.id, evidence, attempt.ms, card.name if card else None)


class ExpertWalk:
    """Its calls and attempts are recorded, so the same walk again goes on where one ended."""

    def __init__(
        self, task: Task, source: str, origin: str, chat: Chat, evaluator: Evaluates, model: str
    ) -> None:
        """``origin`` names where the source is from: the cards' fragments keep its licence."""
        self._source = source
        self._provenance = f"Model-written by {model}, with code from {origin}"
        run = f"lineage-{digest(task.id, source, model)[:8]}"
        language = task.language(form.language_of(source))
        self._loop = Loop(task, chat, evaluator, Ledger(), Switches(), language, run, is_study=True)
        self._steps: list[_Step] = []

    def _expert(self) -> Attempt:
        loop, id = self._loop, f"{self._loop.run}/expert"
        if known := loop.ledger.attempt(id):
            return known
        found = loop.evaluator.evaluate(loop.task, self._source, loop.switches.trials)
        if found.state != "correct":
            raise BadInput(f"the kernel is not right for this task ({found.state}): {found.detail}")
        start = start_of(loop.task, loop.run, loop.language, is_study=True)
        return loop.ledger.add(replace(start, **asdict(found), id=id, origin=OUTSIDE))

    def _tries(self, parent: Attempt, number: int) -> Iterator[Attempt]:
        """Each starts from the right kernel, and hears why the one before it failed."""
        goal = REMOVE
        for retry in range(1 + RETRIES):
            [child] = self._loop.step(parent, f"{number}-{retry}", number, Advice(goal=goal))
            yield child
            failure = prompts.fenced(child.detail[: prompts.MOST_QUOTED])
            goal = prompts.joined(REMOVE, f"An earlier try failed:\n{failure}")

    def _card(self, step: _Step, number: int) -> Skill | None:
        loop, simpler, optimized = self._loop, step.simpler, step.optimized
        question = prompts.joined(
            prompts.task_text(loop.task),
            f"The simpler kernel:\n{prompts.fenced(simpler.source, 'python')}",
            f"The optimized kernel:\n{prompts.fenced(optimized.source, 'python')}",
            DESCRIBE,
        )
        taken = {each.card.name for each in self._steps if each.card}
        for retry in range(1 + RETRIES):
            try:
                reply = loop.ask("teacher", TEACHER, question, f"{number}-{retry}/card")
            except PromptTooLong:
                break
            for card in skills_in(reply.text, loop.language):
                example = prompts.fenced(fragment(simpler.source, optimized.source), "diff")
                return replace(
                    card,
                    name=f"{card.name}-{number}" if card.name in taken else card.name,
                    body=f"{card.body}\n\n{example}",
                    provenance=self._provenance,
                    effect=effect_between(_rung(simpler), _rung(optimized), loop.task.card),
                    attempts=(simpler.id, optimized.id),
                )
        return None

    def _descend(self, kernel: Attempt) -> str:
        """Returns why it ended."""
        seen = {_structure(kernel.source)}
        for number in range(1, MOST_STEPS + 1):
            simpler = next((t for t in self._tries(kernel, number) if t.state == "correct"), None)
            if simpler is None:
                return f"{1 + RETRIES} tries gave no simpler kernel that is right"
            if (structure := _structure(simpler.source)) in seen:
                return "the model found nothing more to remove"
            seen.add(structure)
            self._steps.append(step := _Step(kernel, simpler))
            step.card, kernel = self._card(step, number), simpler
        return f"it has at most {MOST_STEPS} steps"

    def _replay(self) -> None:
        """Forwards. The order of removal is all that is known of what a card builds on."""
        before: tuple[str, ...] = ()
        for step in reversed(self._steps):
            if step.card and is_gain(step.card.effect):
                card = replace(step.card, prerequisites=before)
                kept = verify(self._loop, card, step.simpler, expert_ms=step.optimized.ms)
                step.card = replace(kept, effect=card.effect)  # a twin's is from elsewhere
                before = (kept.name,) if kept.is_usable else before

    def lineage(self) -> Lineage:
        expert, task, steps = self._expert(), self._loop.task, self._steps
        try:
            ended = self._descend(expert)
            self._replay()
        except CapReached as cap:
            ended = f"a cap was reached: {cap}"
        plainest = steps[-1].simpler if steps else expert
        return Lineage(
            name=f"{task.name}-{self._loop.run.rpartition('-')[2]}",
            region=f"{', '.join(task.operations)} of {', '.join(map(str, task.inputs.values()))}",
            card=task.card,
            chain=(*(_rung(each.optimized, each.card) for each in steps), _rung(plainest)),
            skills=tuple(each.card for each in reversed(steps) if each.card),
            ended=ended,
        )
