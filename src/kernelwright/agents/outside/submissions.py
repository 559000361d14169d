"""The step that judges, tunes and records what an outside agent has written."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from kernelwright.agents import form
from kernelwright.agents.directions import check_direction
from kernelwright.agents.evaluator import Evaluator, leads
from kernelwright.agents.ledger import OUTSIDE, Attempt, Evaluation, Ledger
from kernelwright.agents.outside.records import Handout, keep, kept
from kernelwright.agents.outside.results import Judgement, Rematch, Submission
from kernelwright.agents.outside.standings import (
    best_kernel,
    last_round,
    run_of,
    standing,
    submitted,
)
from kernelwright.agents.parents import BROKEN
from kernelwright.agents.task import Task
from kernelwright.base.progress import progress
from kernelwright.base.reading import read_text
from kernelwright.judge.source import LARGEST_FILE
from kernelwright.judge.workers import WorkerError


def read_kernel(path: Path) -> str:
    """One that is no valid Python is read too, since that is for the evaluator to say."""
    return read_text(path, LARGEST_FILE)


def as_module(text: str) -> str:
    """The writer's rules ask for a fenced block, so a module may arrive within one."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip() + "\n"
    return (text.lstrip().startswith("```") and form.code_in(text)) or text


def _blank(ledger: Ledger, task: Task, direction: str | None) -> Attempt:
    """What the kernels of one submission share."""
    handout, number = kept(ledger, task.id, Handout), last_round(ledger, task)
    if handout is None:
        language = task.language()
        handout = Handout(best_kernel(ledger, task, language).id, language, [], 0)
    parent, skills = handout.parent, handout.skills
    latest = [each for each in submitted(ledger, task) if each.round == number > handout.round]
    only_broken = latest and all(each.state in BROKEN for each in latest)
    if only_broken and direction in (None, latest[-1].direction):  # then this is its repair
        parent, direction, skills = latest[-1].id, latest[-1].direction, []
    return Attempt(
        "unmeasured",
        id="",
        task=task.id,
        run=run_of(task, handout.language),
        language=handout.language,
        origin=OUTSIDE,
        parent=parent,
        round=number + 1,
        direction=direction,
        skills=skills,
    )


def _recorded(ledger: Ledger, task: Task, mark: str) -> Attempt | None:
    """As it was submitted, or as the tuner left it."""
    for each in ledger.attempts(task.id):
        is_judged = each.state in ("correct", *BROKEN) and not each.is_study
        if is_judged and (each.id.endswith(mark) or form.fingerprint(each.source) == mark):
            return each
    return None


def _kept(ledger: Ledger, blank: Attempt, mark: str, found: Evaluation) -> Attempt:
    language = form.language_of(found.source) or blank.language
    return ledger.add(replace(blank, **asdict(found), id=f"{blank.run}/{mark}", language=language))


def _rematch(ledger: Ledger, task: Task, best: Attempt, evaluator: Evaluator) -> None:
    """It costs a new process, so it is only for a kernel that seems to lead, and only once."""
    if best.ms and best.ms < task.best_ms and not kept(ledger, _match(task, best), Rematch):
        progress("timing the new best afresh, beside its rival")
        ms, gain = evaluator.afresh(task, best.source)
        is_gain = leads(gain)
        keep(ledger, _match(task, best), Rematch(ms, gain.median, [gain.low, gain.high], is_gain))


def _match(task: Task, attempt: Attempt) -> str:
    return f"{attempt.id} against {task.best_name}"


def submit(
    evaluator: Evaluator,
    task_id: str,
    sources: Mapping[str, str],  # by the name that the answer gives each
    direction: str | None,
    trials: int,
) -> Submission:
    check_direction(direction)
    task = (ledger := Ledger()).task(task_id)
    task.check_card()
    blank, attempts, known = _blank(ledger, task, direction), {}, set()
    for name, text in sources.items():
        mark = form.fingerprint(source := as_module(text))
        if attempt := _recorded(ledger, task, mark):
            known.add(name)
        else:
            progress(f"judging {name}")
            attempt = _kept(ledger, blank, mark, evaluator.evaluate(task, source, trials))
        attempts[name] = attempt
    best, failure = next(iter(ledger.ranked(task.id)), None), ""
    try:
        if best and best in attempts.values():
            _rematch(ledger, task, best, evaluator)
    except WorkerError as error:
        failure = f"it could not be timed afresh, so no gain is claimed: {error}"
    kernels = [
        Judgement(
            name=name,
            attempt=each.id,
            state=each.state,
            reason=failure * (each == best) or each.detail,
            feedback=each.feedback,
            parameters=each.parameters,
            ms=each.ms,
            speedup=each.ms and task.best_ms / each.ms,
            afresh=kept(ledger, _match(task, each), Rematch),
            is_best=each == best,
            is_from_record=name in known,
        )
        for name, each in attempts.items()
    ]
    return Submission(standing(ledger, task), kernels)
