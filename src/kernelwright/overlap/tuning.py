"""Finds the fastest setting. Every decision rests on figures that all ranks have exchanged.

The trials run in the ranks' own processes, since a worker of ``search`` is in no process group.
"""

import itertools
import socket
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from kernelwright.base.errors import (
    BadInput,
    KernelwrightError,
    tells_of_no_memory,
    tells_of_no_room,
)
from kernelwright.base.files import digest, package_digest
from kernelwright.base.progress import progress
from kernelwright.base.store import Store, Trial
from kernelwright.base.target import Target, software
from kernelwright.measure.compare import compare
from kernelwright.measure.timer import Call, speedup, time_calls
from kernelwright.ops.settings import current
from kernelwright.overlap.job import Job
from kernelwright.overlap.ranks import Ranks, Value
from kernelwright.overlap.setting import SERIAL, Setting, is_two_plain_streams

SCREENING_ROUNDS, FINAL_ROUNDS, FINALISTS = 2, 12, 5
LEAST_GAIN = 1.02  # as for a plan
# The timer fits as many calls into a sample as its own clock suggests, but ranks must make the
# same number. A sample this short has one.
ONE_CALL_MS = 1e-9
_seeds = itertools.count(1)  # none twice, or a freed buffer could hold the right answer


@dataclass(frozen=True)
class Tuning:
    """The same on all ranks."""

    setting: Setting
    reason: str
    ms: dict[Setting, float]  # of the slowest rank
    dropped: dict[Setting, str]  # with the cause


def timed_together(
    calls: Mapping[str, Call], ranks: Ranks, device: torch.device, rounds: int
) -> dict[str, list[float]]:
    """Each sample is the slowest rank's. The timer's untimed call brings the ranks into step."""
    heard = ranks.exchanged(time_calls(calls, device, rounds, ONE_CALL_MS), device)
    return {name: [*map(max, zip(*(own[name] for own in heard), strict=True))] for name in calls}


@dataclass
class Search:
    job: Job
    ranks: Ranks
    ms: dict[Setting, float] = field(default_factory=dict)
    dropped: dict[Setting, str] = field(default_factory=dict)

    def _together(self, step: Callable[[], Value]) -> Value:
        return self.ranks.together(step, self.job.x.device)

    def _exchanged(self, value: Value) -> list[Value]:
        return self.ranks.exchanged(value, self.job.x.device)

    def _rehearsed(self, job: Job, setting: Setting) -> Tensor:
        """Stage by stage, so that no rank enters a collective for which another has no data."""
        spans, first, second, joined = self._together(partial(job.stages, setting))
        halfway = self._together(lambda: [*map(first, spans)])
        results = self._together(lambda: [*map(second, spans, halfway)])
        return self._together(partial(joined, results))

    def _timed(self, job: Job, settings: Sequence[Setting], rounds: int) -> dict[str, list[float]]:
        calls = {str(setting): partial(job.run, setting) for setting in settings}
        samples = timed_together(calls, self.ranks, job.x.device, rounds)
        self.ms |= {setting: statistics.median(samples[str(setting)]) for setting in settings}
        return samples

    def _passes(self, setting: Setting, step: Callable[[], object]) -> bool:
        try:
            step()
        except KernelwrightError as error:
            if setting == SERIAL:
                raise
            self.ms.pop(setting, None)
            self.dropped[setting] = str(error)
            progress(f"overlap: dropped {setting}: {error}")
        return setting not in self.dropped

    def _verify(self, setting: Setting) -> None:
        """The setting runs before serial order does, which would leave its result in memory."""
        self._rehearsed(self._together(partial(self.job.specimen, 0)), setting)
        drawn = partial(self._together, partial(self.job.specimen, next(_seeds)))
        got = drawn().run(setting)
        reference = self._rehearsed(drawn(), SERIAL)
        wide = self._together(drawn().in_float64)
        exact = reference if wide is None else self._rehearsed(wide, SERIAL)
        failures = self._exchanged(self._together(lambda: compare(got, reference, exact).failure))
        for rank, failure in enumerate(failures):
            if failure:
                raise KernelwrightError(f"on rank {rank}: it differs from serial order: {failure}")

    def is_right(self, setting: Setting) -> bool:
        return setting == SERIAL or self._passes(setting, partial(self._verify, setting))

    def leaders(self, settings: Sequence[Setting], budget: float) -> dict[Setting, float]:
        """Those that clearly beat serial order, with their gains.

        The fastest come first, but only one that clearly beats two plain streams precedes those.
        """
        deadline, job = time.monotonic() + budget, self._together(partial(self.job.specimen, 0))
        for setting in settings:
            if self._passes(setting, partial(self._rehearsed, job, setting)):
                self._timed(job, [setting], SCREENING_ROUNDS)
            if any(self._exchanged(time.monotonic() >= deadline)):
                break
        ranked = sorted(self.ms, key=self.ms.__getitem__)
        # The best of each kind stays in, so that one lucky sample cannot beat a simpler setting.
        simpler = {setting.streams: setting for setting in reversed(ranked)}.values()
        plain = [each for each in ranked if is_two_plain_streams(each)]
        finalists = [*dict.fromkeys([SERIAL, *simpler, *plain[:2], *ranked[:FINALISTS]])]
        samples = self._timed(job, finalists, FINAL_ROUNDS)

        def beats(setting: Setting, other: Setting) -> bool:
            gain = speedup(samples[str(other)], samples[str(setting)])
            return gain.low > 1 and gain.median >= LEAST_GAIN

        ahead = [each for each in sorted(finalists, key=self.ms.__getitem__) if beats(each, SERIAL)]
        if usual := next((each for each in ahead if is_two_plain_streams(each)), None):
            ahead.sort(key=lambda each: each != usual and not beats(each, usual))
        return {each: speedup(samples[str(SERIAL)], samples[str(each)]).median for each in ahead}

    def _key(self, settings: Sequence[Setting], name: str | None) -> str | None:
        """It covers all ranks and their hosts, so a choice that any rank has stored is valid."""
        x, identity = self.job.x, self.job.identity()
        own = name, identity, x.shape, str(x.dtype), Target.of(x.device).name, socket.gethostname()
        heard = self._exchanged(digest(own) if name or identity else None)
        job = self.job.common(), self.ranks.backend, [*map(str, settings)]
        return digest("overlap", job, heard) if all(heard) else None

    def _recalled(self, key: str, settings: Sequence[Setting]) -> Tuning | None:
        named = {str(setting): setting for setting in settings}
        for rank, trials in enumerate(
            self._exchanged(self._together(lambda: _store().trials(key)))
        ):
            chosen = next((named[n] for n, t in trials.items() if t.outcome == "verified"), None)
            if chosen:
                ms = {named[name]: trial.ms for name, trial in trials.items() if trial.ms}
                dropped = {named[name]: t.detail for name, t in trials.items() if not t.ms}
                found = Tuning(chosen, f"the stored choice of rank {rank}", ms, dropped)
                return found if self.is_right(chosen) else None
        return None

    def _searched(self, settings: Sequence[Setting], budget: float) -> Tuning:
        chosen, reason = SERIAL, "no other setting was both right and clearly faster"
        untried = [setting for setting in settings if setting not in self.dropped]
        for setting, gain in self.leaders(untried, budget).items():
            if self.is_right(setting):
                chosen, reason = setting, f"{gain:.2f}x the speed of serial order"
                break
        if left := len(settings) - len(self.ms) - len(self.dropped):
            reason += f"; the budget left {left} of {len(settings)} settings untried"
        return Tuning(chosen, reason, self.ms, self.dropped)

    def tuned(
        self, settings: Sequence[Setting], budget: float, name: str | None, fresh: bool
    ) -> Tuning:
        with current(self.job.x.device):
            heard = self._exchanged((self.job.common(), settings, fresh))
            for rank, (common, _, _) in enumerate(heard):
                if common != heard[0][0]:
                    raise BadInput(f"rank 0 has {heard[0][0]}, but rank {rank} has {common}")
            settings = [*dict.fromkeys([SERIAL, *heard[0][1]])]
            key, fresh = self._key(settings, name), any(each[2] for each in heard)
            recalled = self._recalled(key, settings) if key and not fresh else None
            tuning = recalled or self._searched(settings, budget)
            # A search that was cut short, by time or by a lack of memory or room, settles nothing.
            is_whole = len(tuning.ms) + len(tuning.dropped) == len(settings)
            causes = " ".join(tuning.dropped.values())
            if key and is_whole and not (tells_of_no_memory(causes) or tells_of_no_room(causes)):
                self._together(partial(_remember, key, tuning))
        progress(f"overlap: {tuning.setting}: {tuning.reason}")
        return tuning


def _store() -> Store:
    return Store(digest(software(), package_digest("overlap/*.py")))


def _remember(key: str, tuning: Tuning) -> None:
    """The choice comes last, so that an interruption leaves none or a whole record."""
    trials = [Trial(str(each), "failed", detail=cause) for each, cause in tuning.dropped.items()]
    trials += [Trial(str(s), "timed", ms) for s, ms in tuning.ms.items() if s != tuning.setting]
    trials.append(Trial(str(tuning.setting), "verified", tuning.ms[tuning.setting]))
    known = (store := _store()).trials(key)
    for trial in trials:
        if known.get(trial.candidate) != trial:
            store.add_trial(key, trial)
