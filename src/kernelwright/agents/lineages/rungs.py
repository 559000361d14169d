"""Settles one kernel of a chain: timed and verified on a card, or else checked without one."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol

from kernelwright.agents.lineages.record import Rung
from kernelwright.base.errors import IllegalSchedule, Unsupported
from kernelwright.base.progress import progress
from kernelwright.base.settings import Settings
from kernelwright.base.store import Trial
from kernelwright.base.target import Target
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.judge.workers import Worker
from kernelwright.search.candidates import Candidate, candidate_named
from kernelwright.search.lab import Lab, compile_trial
from kernelwright.search.unmeasured import AbsentCard
from kernelwright.search.workshop import Errand, Workshop

AT_ONCE, MOST_TRIED = 3, 9  # sets of numbers; further ones are tried only if none was right
SMALL_PERSISTENT = 2  # programs; a shrunk region has fewer tiles than a card has multiprocessors


class Settles(Protocol):
    target: Target

    def settle(self, region: Region, candidates: Iterator[Candidate]) -> Errand[Rung | None]:
        """The best of the first few that is right."""


def _together(errands: Iterable[Errand[Trial]]) -> Errand[list[Trial]]:
    """Each hands in its next task before any is waited for, so they compile side by side."""
    running, trials = list(errands), []
    while running:
        tasks = {}
        for errand in running:
            try:
                tasks[errand] = next(errand)
            except StopIteration as end:
                trials.append(end.value)
        yield from tasks.values()
        running = [*tasks]
    return trials


class Measuring:
    """The tuner's trials. One that the store has is not made again."""

    def __init__(self, lab: Lab) -> None:
        self.lab, self.target = lab, lab.target

    def _trial(self, region: Region, candidate: Candidate) -> Errand[Trial]:
        known = self.lab.store.trials(region.key).get(candidate.name)
        return known or (yield from self.lab.tried(region, candidate))

    def settle(self, region: Region, candidates: Iterator[Candidate]) -> Errand[Rung | None]:
        lab = self.lab
        for _ in range(MOST_TRIED // AT_ONCE):
            batch = {each.name: each for each in itertools.islice(candidates, AT_ONCE)}
            trials = yield from _together(self._trial(region, each) for each in batch.values())
            for trial in sorted(filter(lab.could_win, trials), key=lambda trial: trial.ms or 0.0):
                if trial.outcome != "verified":
                    verifying = functools.partial(lab.verify, region, batch[trial.candidate], trial)
                    yield (verified := lab.workshop.runner.submit(verifying))
                    if not verified.result():
                        continue
                return Rung(trial.candidate, "measured", trial.ms)
        return None


class Compiling:
    """For an absent card. What the interpreter can take also runs there, at smaller sizes."""

    def __init__(self, target: Target, settings: Settings, workshop: Workshop) -> None:
        self.target, self._settings, self._workshop = target, settings, workshop
        self._cards: dict[Region, AbsentCard | None] = {}

    def _card(self, region: Region) -> AbsentCard | None:
        if region not in self._cards:
            self._cards[region] = None
            with contextlib.suppress(Unsupported):
                self._cards[region] = AbsentCard(
                    region, self.target, self._settings, self._workshop
                )
        return self._cards[region]

    def _checked(
        self, card: AbsentCard | None, candidate: Candidate, worker: Worker
    ) -> Rung | None:
        schedule, small = Schedule.parse(candidate.name), None
        if card and not schedule.halo:  # which is in CUDA C++
            fewer = replace(schedule, persistent=min(schedule.persistent, SMALL_PERSISTENT))
            with contextlib.suppress(IllegalSchedule):
                small = candidate_named(card.small, str(fewer))
        if card and small:
            flaw = card.flaw(replace(candidate, name=small.name))
        else:
            trial = compile_trial(candidate, self.target, worker)
            flaw = trial.detail if trial else None
        if flaw is not None:
            progress(f"{candidate.program.name}: dropped {candidate.name}: {flaw}")
            return None
        return Rung(candidate.name, "interpreted" if small else "compiled")

    def settle(self, region: Region, candidates: Iterator[Candidate]) -> Errand[Rung | None]:
        for candidate in itertools.islice(candidates, MOST_TRIED):
            checking = functools.partial(self._checked, self._card(region), candidate)
            yield (checked := self._workshop.runner.submit(checking))
            if checked.result():
                return checked.result()
        return None
