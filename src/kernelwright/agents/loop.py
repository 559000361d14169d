"""The one loop. Each published method is a setting of its switches."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from kernelwright.agents import form, prompts
from kernelwright.agents.chat import Chat, PromptTooLong, Reply, after_reasoning
from kernelwright.agents.directions import DIRECTIONS, next_direction
from kernelwright.agents.evaluator import Evaluates
from kernelwright.agents.ledger import GENERATOR, Attempt, Evaluation, Ledger
from kernelwright.agents.parents import BROKEN, next_parent
from kernelwright.agents.settings import Switches
from kernelwright.agents.task import Task
from kernelwright.base.progress import progress

TOO_LONG = "the task is too long for the model's context"


@dataclass(frozen=True)
class Advice:
    """What the writer gets beside the task and its parent."""

    direction: str | None = None
    skills: Sequence[tuple[str, str]] = ()  # names and texts
    plan: str | None = None  # None leaves it to the analyst, if there is one
    goal: str | None = None  # in place of a repair or more speed


def start_of(task: Task, run: str, language: str, is_study: bool = False) -> Attempt:
    found = Evaluation("correct", "", task.start, task.start_ms, {}, task.feedback, task.bottleneck)
    whose = {"run": run, "origin": GENERATOR, "language": language, "is_study": is_study}
    return Attempt(**asdict(found), id=f"{run}/start", task=task.id, **whose)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Loop:
    """All its state is in the ledger, so a loop with the same ``run`` goes on where one ended."""

    task: Task
    chat: Chat
    evaluator: Evaluates
    ledger: Ledger
    switches: Switches
    language: str
    run: str  # without a slash
    is_study: bool = False
    temperature: float | None = None
    model: str = ""  # its name, by which forecasts are scored

    def start(self) -> Attempt:
        fresh = start_of(self.task, self.run, self.language, self.is_study)
        return self.ledger.attempt(fresh.id) or self.ledger.add(fresh)

    def rounds(self, count: int) -> list[Attempt]:
        """The start, and then all that these rounds gave."""
        attempts = [self.start()]
        for number in range(1, count + 1):
            attempts += self.step(next_parent(attempts, self.switches), str(number), number)
        return attempts

    def ask(self, role: str, system: str, prompt: str, label: str) -> Reply:
        return self.chat.ask(role, system, prompt, f"{self.run}/{label}", self.temperature)

    def aside(self, role: str, system: str, prompt: str, label: str) -> Reply:
        """The conclusion alone. A round can do without, so too long a prompt gets none."""
        try:
            reply = self.ask(role, system, prompt, label)
        except PromptTooLong:
            return Reply("")
        return reply._replace(text=after_reasoning(reply.text).strip())

    def advice(self, parent: Attempt, label: str) -> Advice:
        if parent.state in BROKEN:
            return Advice(parent.direction)
        direction, skills = None, []
        if self.switches.directions:
            direction = next_direction(self.ledger, self.task, self.language, parent)
        if self.switches.skills != "off":
            from kernelwright.agents.skills.selection import selected  # which needs the extra

            skills = [(each.name, each.text) for each in selected(self, parent, direction, label)]
        return Advice(direction, skills)

    def _feedback(self, parent: Attempt) -> dict[str, str]:
        """A summary's label is its parent's, so every child of that parent sees the same one."""
        shown = {
            name: parent.feedback[name]
            for name in self.switches.channels
            if name in parent.feedback
        }
        for name in shown.keys() & {*self.switches.summarized}:
            given = "summarizer", prompts.SUMMARIZER, shown[name][: prompts.MOST_QUOTED]
            shown[name] = self.aside(*given, f"{parent.id}/{name}").text or shown[name]
        return shown

    def _before(self, number: int) -> list[Attempt]:
        attempts = self.ledger.attempts(self.task.id, self.run)
        return [each for each in attempts if each.round < number]

    def _prompt(
        self, parent: Attempt, label: str, number: int, advice: Advice
    ) -> tuple[str, Reply]:
        """With the analyst's plan that it holds."""
        kernel = prompts.kernel_text(parent, self._feedback(parent))
        known, plan = prompts.joined(prompts.task_text(self.task), kernel), Reply(advice.plan or "")
        if self.switches.channels and not self.is_study:
            earlier = (e for e in self._before(number) if e.state != "unmeasured")
            siblings = [each for each in earlier if each.parent == parent.id]
            known = prompts.joined(known, prompts.siblings_text(siblings))
        if parent.state in BROKEN:
            return prompts.joined(known, advice.goal or prompts.REPAIR), plan
        meaning = DIRECTIONS[advice.direction].meaning if advice.direction else ""
        texts = [text for _, text in advice.skills]
        if self.switches.analyst and advice.plan is None:
            question = prompts.joined(known, prompts.advice_text(meaning, texts))
            plan = self.aside("analyst", prompts.ANALYST, question, f"{label}/analyst")
        hints = prompts.advice_text(meaning, texts, plan.text)
        return prompts.joined(known, hints, advice.goal or prompts.IMPROVE), plan

    def _written(self, draft: Attempt, prompt: str, label: str) -> Attempt:
        system = prompts.rules(self.language, self.task.capability)
        try:
            reply = self.ask("writer", system, prompt, label)
        except PromptTooLong:
            return replace(draft, detail=TOO_LONG)
        draft = replace(draft, tokens=draft.tokens + reply.tokens)
        if source := form.code_in(reply.text):
            return replace(draft, state="unmeasured", detail="", source=source)
        why = "was cut off" if reply.is_cut_off else "has no block that defines run"
        return replace(draft, detail=f"the reply {why if reply.text.strip() else 'was empty'}")

    def _drafts(self, parent: Attempt, label: str, number: int, advice: Advice) -> list[Attempt]:
        (prompt, plan), drafts = self._prompt(parent, label, number, advice), []
        for child in range(self.switches.children):
            blank = Attempt(
                "no_code",
                id=f"{self.run}/{label}.{child}",
                task=self.task.id,
                run=self.run,
                language=self.language,
                parent=parent.id,
                round=number,
                tokens=plan.tokens * (child == 0),
                is_study=self.is_study,
            )
            skills = [name for name, _ in advice.skills]
            advised = replace(blank, direction=advice.direction, skills=skills, plan=plan.text)
            draft = self._written(advised, prompt, f"{label}.{child}")
            # A short context gets the task alone. In a study that would be another question.
            if draft.detail == TOO_LONG and not self.is_study:
                brief = prompts.joined(prompts.task_text(self.task), prompts.IMPROVE)
                draft = self._written(blank, brief, f"{label}.{child}/brief")
            drafts.append(draft)
        return drafts

    def _screened(self, drafts: list[Attempt], parent: Attempt) -> list[Attempt]:
        """A study counts each sample, so there an equal kernel is evaluated again."""
        if self.is_study:
            return drafts
        earlier = self._before(drafts[0].round)
        seen = {
            form.fingerprint(each.source)
            for each in (parent, *earlier)
            if each.state != "unmeasured"
        }
        screened = []
        for draft in drafts:
            if draft.state == "unmeasured":
                if (mark := form.fingerprint(draft.source)) in seen:
                    draft = replace(draft, state="duplicate", detail="an equal kernel was tried")
                seen.add(mark)
            screened.append(draft)
        return screened

    def step(
        self, parent: Attempt, label: str, number: int = 1, advice: Advice | None = None
    ) -> list[Attempt]:
        """The children of one round. ``label`` is unique within the run."""
        ids = [f"{self.run}/{label}.{child}" for child in range(self.switches.children)]
        if len(done := [*filter(None, map(self.ledger.attempt, ids))]) == len(ids):
            return done
        drafts = self._screened(
            self._drafts(parent, label, number, advice or self.advice(parent, label)), parent
        )
        chosen = [each for each in drafts if each.state == "unmeasured"]
        if len(chosen) > self.switches.measured:
            from kernelwright.agents.forecasts import shortlist

            chosen = shortlist(self, parent, chosen, self.switches.measured)
        return [self.ledger.attempt(each.id) or self._kept(each, each in chosen) for each in drafts]

    def _kept(self, draft: Attempt, is_measured: bool) -> Attempt:
        if is_measured:
            found = self.evaluator.evaluate(self.task, draft.source, self.switches.trials)
            draft = replace(draft, **asdict(found))
        detail = " ".join(draft.detail.split())[:100]
        result = f"{draft.ms:.4g} ms" if draft.ms else f"{draft.state} ({detail})"
        progress(f"{self.task.name}, round {draft.round}: {result}")
        return self.ledger.add(draft)
