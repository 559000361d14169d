"""Proposes what a cost model expects most of, once this region's own trials have corrected it."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.store import Example, Trial
from kernelwright.base.target import OVERLAPS_FROM, Target
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.schedule import STEP_NAMES, Schedule, validate
from kernelwright.compiler.schedule.space import later_passes, neighbours, starting_points
from kernelwright.search.candidates import Candidate, Novelties, is_library
from kernelwright.search.cost import CostModel
from kernelwright.search.models import Model
from kernelwright.search.models.features import (
    FAILED,
    Array,
    features_of,
    numbers_by_step,
    schedule_numbers,
)

LEADERS = 5  # whose neighbours are considered
MOST_STARTS = 128  # with a halo, and as many without, since the generator may refuse all of those
# The model's error as a Gaussian process, in log2 of time. These are near the likeliest values
# for the forest's errors on held-out regions of the prior.
SPREAD, NOISE = 0.24, 0.015
DECAYS = {  # of two errors' likeness, for each number of a step that is doubled or switched
    **dict.fromkeys(STEP_NAMES, 0.2),
    **{"tile": 0.3, "resident": 1.0, "persistent": 0.7},
    **{"sweep": 0.02, "split": 0.07, "unpacked": 0.06, "parts": 0.1, "recompute": 0.12},
}
_DECAYS = np.array([DECAYS[name] for name, own in numbers_by_step(Schedule()).items() for _ in own])
# In standard deviations: how well a schedule is hoped to do, and how well it could.
OPTIMISM, UTMOST = 1.0, 2.0


def _alike(some: Array, others: Array) -> Array:
    return SPREAD**2 * np.exp(-np.minimum(np.abs(some[:, None] - others), 1.5) @ _DECAYS)


class GuidedProposer:
    """It proposes nothing that is known to allocate over ``most_bytes``, unless all would."""

    def __init__(
        self,
        region: Region,
        target: Target,
        model: Model,
        replayed: bool,
        most_bytes: float = math.inf,
    ) -> None:
        self.region, self.model, self.replayed = region, model, replayed
        self._most_bytes = most_bytes
        self._costs = CostModel(region.computation, target)
        self._overlap = target.capability >= OVERLAPS_FROM
        self._expected: dict[Schedule, float] = {}  # by the model alone
        self._points: dict[Schedule, list[float]] = {}
        self._asked: dict[Schedule, bool] = {}  # whether it gave a candidate
        self._expanded: set[Schedule] = set()
        self._novelties = Novelties(region)
        starts = [*starting_points(region.computation, target, halos=not region.varies)]
        self._consider(self._useful(starts))
        if not self._expected:  # so that the report can say what more memory would buy
            self._most_bytes = math.inf
            self._consider(starts)
        ranked = sorted(self._expected, key=self._expected.__getitem__)
        kinds = [s for s in ranked if s.halo], [s for s in ranked if not s.halo]
        self._expected = {s: self._expected[s] for kind in kinds for s in kind[:MOST_STARTS]}
        best = (schedule for kind in kinds for schedule in kind[:16])
        self._consider(self._useful(later for each in best for later in later_passes(each)))

    def _useful(self, schedules: Iterable[Schedule]) -> Iterator[Schedule]:
        """Where there is no room for a copy of the image, it is read in place."""
        for schedule in schedules:
            with contextlib.suppress(IllegalSchedule):
                validate(schedule, self.region.computation)
                if all(step.has_anchor for step in self._costs.planned(schedule)[1]):
                    schedule = replace(schedule, sweep=Schedule.sweep)
                if self._costs.least_bytes(schedule) > self._most_bytes and self.region.convolves:
                    schedule = replace(schedule, unpacked=True, pack_weight=True)
                if self._costs.least_bytes(schedule) <= self._most_bytes:
                    yield schedule

    def _consider(self, schedules: Iterable[Schedule]) -> None:
        examples = {}
        for schedule in (replace(each, overlap=self._overlap) for each in schedules):
            if schedule not in self._expected:
                with contextlib.suppress(IllegalSchedule):
                    features = features_of(self._costs, schedule, self.replayed)
                    examples[schedule] = Example("", str(schedule), features)
        corrections = self.model.corrections([*examples.values()]) if examples else ()
        for (schedule, example), correction in zip(examples.items(), corrections, strict=True):
            self._expected[schedule] = example.features["estimate"] + correction
            self._points[schedule] = schedule_numbers(schedule)

    def _promising(self, times: Mapping[Schedule, float | None]) -> list[Schedule]:
        """The most promising first. One that is under way counts as running as expected."""
        waiting = [s for s in self._expected if s not in times and s not in self._asked]
        timed = {s: np.log2(ms) for s, ms in times.items() if ms and s in self._expected}
        errors = {s: time - self._expected[s] for s, time in timed.items()}
        offset = float(np.mean([*errors.values()])) if errors else 0.0
        failed = [s for s in times if s not in timed and s in self._expected]
        known = {s: 0.0 for s, is_real in self._asked.items() if is_real and s not in times}
        known |= dict.fromkeys(failed, FAILED / 4) | {s: e - offset for s, e in errors.items()}
        means, doubts = np.array([self._expected[s] + offset for s in waiting]), np.zeros(1)
        if known and waiting:
            old, new = (np.array([self._points[s] for s in each]) for each in (known, waiting))
            across = _alike(new, old)
            weights = np.linalg.solve(_alike(old, old) + NOISE**2 * np.eye(len(old)), across.T).T
            doubts = np.sqrt(np.maximum(SPREAD**2 - (weights * across).sum(1), 0))
            means += weights @ np.array([*known.values()])
        could_win = means - UTMOST * doubts < min(timed.values(), default=np.inf)
        order = np.argsort(means - OPTIMISM * doubts, kind="stable")
        return [waiting[at] for at in order if could_win[at]]

    def propose(self, trials: Mapping[str, Trial], leader: str | None) -> Candidate | None:
        """None if nothing is left that could beat the ``leader``."""
        times = {Schedule.parse(name): t.ms for name, t in trials.items() if not is_library(name)}
        self._consider(times)
        ranked = sorted((s for s in times if times[s]), key=lambda s: times[s] or 0.0)
        # Faster ones need too much memory, so they set no bar.
        ranked = ranked[ranked.index(Schedule.parse(leader)) :] if leader else []
        times = {s: ms if s in ranked else None for s, ms in times.items()}
        for schedule in (s for s in ranked[:LEADERS] if s not in self._expanded):
            self._expanded.add(schedule)
            around = neighbours(self.region.computation, schedule, self._costs.target)
            self._consider(self._useful(around))
        for schedule in self._promising(times):
            candidate = self._novelties.candidate(schedule)
            self._asked[schedule] = candidate is not None
            if candidate:
                return candidate
        return None
