"""The one tuner. It spends a budget on regions, and settles which candidate wins each."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, field

from kernelwright.base.progress import progress
from kernelwright.base.store import Trial
from kernelwright.compiler.graph.regions import Region
from kernelwright.judge.workers import Worker
from kernelwright.search.campaign import Campaign
from kernelwright.search.candidates import Candidate, candidate_named, is_library
from kernelwright.search.lab import Lab, announce
from kernelwright.search.prospects import baseline_name
from kernelwright.search.workshop import Errand

MOST_VERIFICATIONS = 3  # per region
VERIFICATION_SECONDS = 60.0  # for all regions that can do without a new kernel


@dataclass
class Tuner(Lab):
    interrupted: bool = False
    # The region's key and the candidate's name of this run's timings, in their order. The store
    # keeps none: it moves a trial to the end once that is verified.
    timings: list[tuple[str, str]] = field(default_factory=list, init=False)
    # Both by region's key.
    _uses: Counter[str] = field(default_factory=Counter, init=False)
    _winners: dict[str, Candidate | None] = field(default_factory=dict, init=False)

    def search(self, regions: Mapping[Region, int], budget: float) -> None:
        """``regions`` counts the uses of each. Seconds spent on them in earlier runs count too.

        Ctrl-C ends the search, and keeps what was measured.
        """
        began = time.monotonic()
        self._winners.clear()
        for region in regions:
            self._uses[region.key] = 0
        for region, uses in regions.items():
            self._uses[region.key] += uses
        distinct = {region.key: region for region in regions}
        past = {key: self.store.search(key) for key in distinct}
        left = budget - sum(seconds for seconds, _ in past.values())
        waiting = {region: self._uses[key] for key, region in distinct.items() if not past[key][1]}
        if left <= 0 or not waiting:
            return
        try:
            campaign = Campaign(self, waiting, alone=len(distinct) == 1)
            try:
                campaign.run(began + left)
            finally:
                self._charge(campaign, time.monotonic() - began - campaign.waited, past)
        except KeyboardInterrupt:
            self.interrupted = True
            progress("interrupted: going on with the best so far (Ctrl-C again to quit)")

    def _charge(
        self, campaign: Campaign, seconds: float, past: Mapping[str, tuple[float, bool]]
    ) -> None:
        """The regions share the seconds by the steps that were taken for each."""
        steps = sum(prospect.steps for prospect in campaign.prospects)
        for prospect in campaign.prospects:
            share = prospect.steps / steps if steps else 1 / len(campaign.prospects)
            key, lost = prospect.region.key, self.lost_share(prospect.region)
            spent = past[key][0] + seconds * share * (1 - lost)  # the next run makes up for a loss
            self.store.set_search(key, spent, prospect.is_finished and not lost)

    def time(self, region: Region, candidate: Candidate, worker: Worker) -> Trial:
        trial = super().time(region, candidate, worker)
        self.timings.append((region.key, candidate.name))
        return trial

    def gain_ms(self, region: Region) -> float | None:
        """The winner's lead over the fastest library trial, per use. None if either is missing.

        Until the region is settled, the fastest candidate stands in for its winner.
        """
        library, leaders = self.ranked(region, library=True), self._contenders(region)
        if region.key in self._winners:
            winner = self._winners[region.key]
            leaders = [trial for trial in leaders if winner and trial.candidate == winner.name]
        return (library[0].ms or 0.0) - (leaders[0].ms or 0.0) if library and leaders else None

    def winner(self, region: Region, guess: bool) -> Candidate | None:
        return self.winners([region], lambda _: guess).get(region)

    def winners(
        self, regions: Iterable[Region], guess: Callable[[Region], bool]
    ) -> dict[Region, Candidate]:
        """The fastest candidate of each region. Generated kernels count once they are verified.

        A region whose baseline was not timed has no winner, unless by ``force`` or ``guess``.
        With ``guess``, the cost model's favourite gets a turn whenever no timed kernel is left,
        unless the search had settled for the library.
        """
        wait(self.workshop.runner.pending)  # a trial may outlast its search
        given = list(regions)
        distinct = {region.key: region for region in given}
        guessed = {region.key for region in given if guess(region)}
        for key in distinct:
            self._winners.pop(key, None)
        gains = {
            key: self._uses.get(key, 1) * (self.gain_ms(r) or 0) for key, r in distinct.items()
        }
        deadline = time.monotonic() + VERIFICATION_SECONDS
        order = sorted(distinct, key=lambda key: -gains[key])
        errands = (self._settle(distinct[key], key in guessed, deadline) for key in order)
        self._winners.update(zip(order, self.workshop.interleaved(errands), strict=True))
        return {region: winner for region in given if (winner := self._winners[region.key])}

    def _contenders(self, region: Region) -> list[Trial]:
        return self.ranked(region, library=False if self.force else None)

    def _has_baseline(self, region: Region) -> bool:
        """Where the nearest library candidate failed, another may stand in."""
        was_tried = baseline_name(self, region) in self.store.trials(region.key)
        return was_tried and bool(self.ranked(region, library=True))

    def _settle(self, region: Region, guess: bool, deadline: float) -> Errand[Candidate | None]:
        if self.force or guess:
            deadline = math.inf
        elif not self._has_baseline(region):
            return None
        is_settled = self.store.search(region.key)[1] and not self.force
        for _ in range(MOST_VERIFICATIONS):
            if guess and self.on_card and not (is_settled and self.ranked(region)):
                yield from self._time_favourite(region)
            is_late = time.monotonic() >= deadline
            trial = next((t for t in self._contenders(region) if _trusted(t) or not is_late), None)
            if trial is None:
                break
            candidate = candidate_named(region, trial.candidate)
            if _trusted(trial):
                return candidate
            verifying = functools.partial(self.verify, region, candidate, trial)
            yield (verified := self.workshop.runner.submit(verifying))
            if verified.result():
                return candidate
        return None

    def _time_favourite(self, region: Region) -> Errand[None]:
        proposer = None
        for _ in range(MOST_VERIFICATIONS):
            if self.ranked(region, library=False):
                return
            proposer = proposer or self.proposer(region)
            if (candidate := proposer.propose(self.store.trials(region.key), None)) is None:
                return
            if (trial := (yield from self.tried(region, candidate))).outcome != "pruned":
                announce(candidate, trial)


def _trusted(trial: Trial) -> bool:
    return trial.outcome == "verified" or is_library(trial.candidate)
