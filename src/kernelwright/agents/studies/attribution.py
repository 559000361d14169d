"""Which feedback helps: one step from each frozen kernel, under each subset of the channels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from kernelwright.agents.evaluator import Evaluates
from kernelwright.agents.ledger import Attempt, Ledger
from kernelwright.agents.loop import Advice
from kernelwright.agents.parents import BROKEN
from kernelwright.agents.settings import CHANNELS, Switches
from kernelwright.agents.studies.running import Course, Finding, Subject, shown_interval, too_long
from kernelwright.agents.studies.shapley import SUBSETS, Subset, effects
from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest
from kernelwright.measure.timer import RESAMPLES
from kernelwright.optimizer.report import table

LABELS = "compiled", "correct", "fast"  # a child has every label up to its own
FAST = 1.12
LEAST_RESAMPLED = 3  # frozen kernels
Children = dict[Subset, list[Attempt]]
Rates = dict[str, dict[Subset, float]]  # by label


@dataclass(frozen=True)
class Design:
    summarized: tuple[str, ...] = ()
    planning: bool = True
    plans_from: str | None = None  # another attribution, whose plans stand in for the analyst's
    samples: int = 3  # children of one plan
    repeats: int = 1

    def __post_init__(self) -> None:
        if unknown := {*self.summarized} - {*CHANNELS}:
            raise BadInput(f"the channels are {', '.join(CHANNELS)}, and not {min(unknown)!r}")
        if self.plans_from and not self.planning:
            raise BadInput("plans cannot be replayed with planning off")


@dataclass(frozen=True)
class Frozen:
    kernel: Attempt
    ms: float  # that a fast child must beat

    def available(self, channels: Subset) -> Subset:
        return tuple(each for each in channels if self.kernel.feedback.get(each))


def frozen_kernels(task: Task, run: str | None, most: int) -> list[Frozen]:
    """Of the latest run by default. A broken kernel has the time of its nearest timed ancestor."""
    judged = [e for e in Ledger().attempts(task.id) if e.state in ("correct", *BROKEN)]
    runs = [*dict.fromkeys(each.run for each in judged if not each.is_study)]
    if not runs:
        raise BadInput(f"task {task.id} has no run to freeze; make one with optimize --llm")
    if run not in (None, *runs):
        raise BadInput(f"task {task.id} has no run {run!r}, but has {', '.join(runs)}")
    times: dict[str | None, float] = {}
    generations = defaultdict(list)
    for each in (each for each in judged if each.run == (run or runs[-1])):
        times[each.id] = each.ms or times.get(each.parent, task.best_ms)
        generations[each.round].append(Frozen(each, times[each.id]))
    return [each for number in sorted(generations) for each in generations[number][:most]]


def _label(design: Design, frozen: Frozen, channels: Subset, repeat: int) -> str:
    summarized = [each for each in channels if each in design.summarized]
    plans = design.plans_from or design.planning
    return digest(frozen.kernel.id, channels, summarized, plans, repeat)[:12]


def _replayed_plan(design: Design, frozen: Frozen, channels: Subset, repeat: int) -> str | None:
    if not design.plans_from:
        return None
    label = _label(replace(design, plans_from=None), frozen, channels, repeat)
    if child := Ledger().attempt(f"{design.plans_from}/{label}.0"):
        return child.plan
    raise BadInput(
        f"{design.plans_from} lacks some of these plans: it must be a finished attribution with "
        "planning, of the same run, kernels, summaries and repeats"
    )


def _subsets(frozen: Frozen) -> list[Subset]:
    """Those that differ only in a missing report would have one prompt, so they share children."""
    return [each for each in SUBSETS if frozen.available(each) == each]


def _calls(design: Design, frozen: Frozen) -> int:
    is_planned = design.planning and not design.plans_from and frozen.kernel.state not in BROKEN
    steps = design.repeats * len(_subsets(frozen))
    return steps * (design.samples + is_planned) + len(frozen.available(design.summarized))


def _rates(frozen: Frozen, children: Children) -> Rates:
    def reached(child: Attempt) -> tuple[bool, ...]:
        is_fast = child.ms is not None and frozen.ms > FAST * child.ms
        return child.state in ("runtime", "mismatch", "correct"), child.state == "correct", is_fast

    means = {s: np.mean([*map(reached, children[frozen.available(s)])], axis=0) for s in SUBSETS}
    return {label: {s: float(means[s][at]) for s in SUBSETS} for at, label in enumerate(LABELS)}


def _estimate(by_kernel: Sequence[float]) -> dict[str, Any]:
    """Children of one kernel are alike, so whole kernels are resampled."""
    interval = None
    if len(by_kernel) >= LEAST_RESAMPLED:
        drawn = np.random.default_rng(0).choice(by_kernel, (RESAMPLES, len(by_kernel)))
        interval = np.quantile(drawn.mean(axis=1), [0.025, 0.975]).tolist()
    return {"value": float(np.mean(by_kernel)), "interval": interval}


def _name(channels: Subset) -> str:
    return "+".join(channels) or "none"


def _summary(kernels: Sequence[tuple[Frozen, Rates]]) -> dict[str, Any]:
    """Effects are linear in the rates, so the mean of the kernels' effects is the whole one."""
    having = {name: sum(bool(f.available((name,))) for f, _ in kernels) for name in CHANNELS}
    found: dict[str, Any] = {"kernels": len(kernels), "kernels_with": having}
    for label in LABELS:
        rates = [each[label] for _, each in kernels]
        for kind, rows in (("rates", rates), ("effects", [*map(effects, rates)])):
            found.setdefault(kind, {})[label] = {
                _name(subset): _estimate([row[subset] for row in rows])
                if any(frozen.available(subset) == subset for frozen, _ in kernels)
                else None
                for subset in rows[0]
            }
    return found


def _cell(estimate: Mapping[str, Any] | None, form: str) -> str:
    if estimate is None:
        return "unavailable"
    # Adding zero drops the sign of a rounding error.
    return f"{round(estimate['value'], 9) + 0.0:{form}}{shown_interval(estimate['interval'], form)}"


def _lines(whole: Mapping[str, Any], generations: Mapping[str, Any]) -> list[str]:
    lines = []
    for kind, title, form in (("rates", "Rate with", ".2f"), ("effects", "Effect of", "+.2f")):
        rows = [
            [name, *(_cell(whole[kind][label][name], form) for label in LABELS)]
            for name in whole[kind][LABELS[0]]
        ]
        lines += ["", *table([[title, *LABELS], *rows])]
    rows = [["Generation", "kernels", "label", *CHANNELS]]
    for number, each in generations.items():
        for label, found in each["effects"].items():
            cells = (_cell(found[name], "+.2f") for name in CHANNELS)
            rows.append([number, str(each["kernels"]), label, *cells])
    lines += ["", *table(rows), ""]
    having = ", ".join(f"{count} {name}" for name, count in whole["kernels_with"].items())
    lines.append(f"Reports among the {whole['kernels']} frozen kernels: {having}.")
    if whole["kernels"] < LEAST_RESAMPLED:
        lines.append(f"Intervals need {LEAST_RESAMPLED} frozen kernels.")
    return lines


def attribution(
    subject: Subject, evaluator: Evaluates, task: Task, kernels: Sequence[Frozen], design: Design
) -> Finding:
    # One run serves every design, so a report is summarized once for all of them.
    source = kernels[0].kernel.run
    run = subject.run("attribution", task.id, source)
    blocks = [
        (frozen, repeat, {s: _replayed_plan(design, frozen, s, repeat) for s in _subsets(frozen)})
        for repeat in range(design.repeats)
        for frozen in kernels
    ]
    switches = Switches(summarized=design.summarized, analyst=design.planning)
    switches = replace(switches, children=design.samples, measured=design.samples)

    def steps() -> Iterator[tuple[Frozen, Children]]:
        for frozen, repeat, plans in blocks:
            parent, children = frozen.kernel, {}
            for channels, plan in plans.items():
                masked = replace(switches, channels=channels)
                loop = subject.loop(task, evaluator, masked, parent.language, run)
                label = _label(design, frozen, channels, repeat)
                children[channels] = loop.step(parent, label, parent.round + 1, Advice(plan=plan))
            yield frozen, children

    course = Course(subject, len(blocks), sum(_calls(design, frozen) for frozen in kernels))
    pooled = defaultdict[str, Children](lambda: defaultdict(list))
    for frozen, children in course.completed(steps()):
        for channels, each in children.items():
            pooled[frozen.kernel.id][channels] += each
    rated = [(f, _rates(f, pooled[f.kernel.id])) for f in kernels if f.kernel.id in pooled]
    generations = {
        str(number): _summary([each for each in rated if each[0].kernel.round == number])
        for number in sorted({frozen.kernel.round for frozen, _ in rated})
    }
    whole = _summary(rated) if rated else None
    unasked, warning = too_long(c for each in pooled.values() for s in each.values() for c in s)
    fields = {"task": task.id, "run": source, "study": run, "design": asdict(design)}
    lines = [f"This is {run}, on run {source}.", *(_lines(whole, generations) if whole else [])]
    found = {"overall": whole, "generations": generations, "too_long": unasked}
    return course.finding("sweeps of a frozen kernel", fields | found, lines + warning)
