"""Whether rounds of feedback beat independent samples, in each language."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from kernelwright.agents import form
from kernelwright.agents.evaluator import Evaluates
from kernelwright.agents.ledger import Attempt
from kernelwright.agents.settings import PRESETS
from kernelwright.agents.studies.running import (
    Course,
    Finding,
    Subject,
    shown,
    shown_interval,
    too_long,
)
from kernelwright.agents.task import Task
from kernelwright.measure.timer import Estimate, difference
from kernelwright.optimizer.report import table

ARMS = {"feedback": PRESETS["kforge"], "independent": PRESETS["best-of-n"]}
LEAST_REPEATS = 5
Runs = Sequence[Sequence[Attempt]]  # by repeat, and then by round


def _from_scratch(task: Task) -> Task:
    """Our kernel would favour its own language, and stay the parent for as long as it led."""
    start = form.in_pytorch(f"{task.reference}\n\nrun = reference\n")
    return replace(task, start=start, start_ms=None, feedback={}, bottleneck=None)


def _is_in_language(attempt: Attempt) -> bool:
    return form.language_of(attempt.source) == attempt.language


def _speedups(task: Task, attempts: Sequence[Attempt]) -> list[float]:
    """Of the correct kernels. Handing the reference back is no success in any language."""
    return [task.best_ms / each.ms for each in attempts if each.ms and _is_in_language(each)]


def _bests(task: Task, runs: Runs) -> list[float]:
    return [max(_speedups(task, run), default=0.0) for run in runs]


def _arm(task: Task, runs: Runs) -> dict[str, Any]:
    attempts, rounds = [each for run in runs for each in run], []
    for candidates in zip(*runs, strict=True):
        found = _speedups(task, candidates)
        speedup = asdict(Estimate.of(found)) if found else None
        rounds.append({"correct": len(found) / len(runs), "speedup": speedup})
    return {
        "rounds": rounds,
        "best": asdict(Estimate.of(_bests(task, runs))),
        "measurements": sum(each.state != "no_code" for each in attempts),
        "tokens": sum(each.tokens for each in attempts),
        "other_language": sum(bool(e.ms) and not _is_in_language(e) for e in attempts),
    }


def _compared(task: Task, repeats: Sequence[Mapping[str, list[Attempt]]]) -> dict[str, Any]:
    runs = {arm: [repeat[arm] for repeat in repeats] for arm in ARMS}
    gain = difference(_bests(task, runs["feedback"]), _bests(task, runs["independent"]))
    if len(repeats) < LEAST_REPEATS:
        verdict = f"too little data (under {LEAST_REPEATS} repeats)"
    elif gain.low <= 0 <= gain.high:
        verdict = "no difference shown"
    else:
        verdict = "feedback helps" if gain.low > 0 else "feedback hurts"
    arms = {arm: _arm(task, each) for arm, each in runs.items()}
    return {"repeats": len(repeats), "arms": arms, "gain": asdict(gain), "verdict": verdict}


def _cell(estimate: Mapping[str, float] | None) -> str:
    if estimate is None:
        return "-"
    return shown(estimate["median"]) + shown_interval((estimate["low"], estimate["high"]))


def _lines(language: str, found: Mapping[str, Any]) -> list[str]:
    arms = found["arms"].values()
    rows = [[language, *(title for arm in ARMS for title in (f"{arm}: correct", "speedup"))]]
    for number, rounds in enumerate(zip(*(arm["rounds"] for arm in arms), strict=True), 1):
        cells = (c for r in rounds for c in (f"{r['correct']:.0%}", _cell(r["speedup"])))
        rows.append([f"round {number}", *cells])
    rows.append(["best of a repeat", *(c for arm in arms for c in ("", _cell(arm["best"])))])
    for name in ("measurements", "tokens", "other_language"):
        rows.append([name.replace("_", " "), *(c for a in arms for c in ("", f"{a[name]:,}"))])
    gain = f"Feedback's best less sampling's: {_cell(found['gain'])}; {found['verdict']}."
    return ["", *table(rows), gain]


def feedback_value(
    subject: Subject,
    evaluator: Evaluates,
    task: Task,
    languages: Sequence[str],
    rounds: int,
    repeats: int,
) -> Finding:
    def children(language: str, arm: str, repeat: int) -> list[Attempt]:
        run = subject.run("feedback", task.id, language, arm, repeat)
        loop = subject.loop(_from_scratch(task), evaluator, ARMS[arm], language, run)
        return loop.rounds(rounds)[1:]

    cases = [(language, repeat) for repeat in range(repeats) for language in languages]
    calls = rounds * sum(1 + switches.analyst for switches in ARMS.values())
    course = Course(subject, len(cases), len(cases) * calls)
    done = course.completed(
        (language, {arm: children(language, arm, repeat) for arm in ARMS})
        for language, repeat in cases
    )
    found = {
        language: _compared(task, [runs for name, runs in done if name == language])
        for language in dict(done)
    }
    unasked, warning = too_long(each for _, runs in done for run in runs.values() for each in run)
    lines = [line for language, each in found.items() for line in _lines(language, each)]
    fields = {"task": task.id, "rival": task.best_name, "languages": found, "too_long": unasked}
    head = f"Speedups are over {task.best_name}, at {task.best_ms:.4g} ms."
    return course.finding("pairs of runs", fields, [head, *lines, *warning])
