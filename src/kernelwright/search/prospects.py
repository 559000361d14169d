"""What a search knows of each region, and which has the most to gain from another trial."""

import heapq
import itertools
import math

from kernelwright.base.store import Trial
from kernelwright.compiler.graph.regions import Region
from kernelwright.measure.floor import Floor
from kernelwright.search.candidates import Candidate, Proposer, is_library
from kernelwright.search.guided import GuidedProposer
from kernelwright.search.lab import Lab
from kernelwright.search.work import region_size

AT_THE_FLOOR = 1.2  # a library within this factor of the floor is not worth a search
HOPELESS = 1.5  # nor is one that leads by this factor after a fair number of trials
FAIR_NUMBER = 8
FIRST_TRIES = 3  # to find a first kernel that runs
# These are assumptions that only order the work.
LAUNCH_MS, LAUNCH_BYTES = 0.002, 6e6  # what the least kernel takes, and a card moves meanwhile
UNTIMED_OVER_FLOOR = 3.0
LEAST_GAIN = 0.05  # of a region's time; with warm caches it may be under its floor


def converts_layout(region: Region, library: Candidate) -> bool:
    """Whether the candidate first copies the region's input to another layout."""
    inputs = region.inputs
    spec = inputs.get("x") or next(iter(inputs.values()))
    is_channels_last = len(spec.shape) > 2 and spec.shape[1] > 1 and spec.strides[1] == 1
    return ("channels_first" if is_channels_last else "channels_last") in library.name


def baseline_name(lab: Lab, region: Region) -> str | None:
    """The library candidate that is nearest to what the model does without us."""
    libraries = lab.libraries(region)
    return min(libraries, key=lambda c: converts_layout(region, c)).name if libraries else None


class Prospect:
    """A region under search. The store is read once, and each new trial is added in one step."""

    def __init__(self, lab: Lab, region: Region, uses: int) -> None:
        self.lab, self.region, self.uses = lab, region, uses
        self.weight = uses * (region_size(region) + LAUNCH_BYTES)
        self.floor: Floor | None = None
        self.trials: dict[str, Trial] = {}
        self.library_ms = self.generated_ms = math.inf
        self.leader: str | None = None  # among the generated kernels
        self.contenders = 0  # generated kernels that could win
        self.has_proposals = lab.on_card
        self._proposer: Proposer | GuidedProposer | None = None
        for trial in lab.store.trials(region.key).values():
            self.add(trial)
        self.attempts = sum(not is_library(name) for name in self.trials)
        self.under_way = 0  # generated kernels that are being compiled or timed
        self.steps = 0  # compilations and library trials that this search began
        self.is_heavy = self.is_admitted = self.is_closed = self.is_finished = False

        libraries = lab.libraries(region)
        if not lab.on_card and len(libraries) == 1:
            libraries = []  # there is no choice to make
        self.libraries = [each for each in libraries if each.name not in self.trials]
        self.libraries_left = len(self.libraries)
        self._baselines = [each.name for each in libraries if not converts_layout(region, each)]

    def add(self, trial: Trial) -> bool:
        """Whether it is the fastest so far."""
        self.trials[trial.candidate] = trial
        if trial.ms is None or not self.lab.could_win(trial):
            return False
        leads = trial.ms < min(self.library_ms, self.generated_ms)
        if is_library(trial.candidate):
            self.library_ms = min(self.library_ms, trial.ms)
            return leads
        self.contenders += 1
        if trial.ms < self.generated_ms:
            self.generated_ms, self.leader, self.has_proposals = trial.ms, trial.candidate, True
        return leads

    def propose(self) -> Candidate | None:
        # Ranking the starting points takes up to half a second, so it waits until it is needed.
        self._proposer = self._proposer or self.lab.proposer(self.region)
        candidate = self._proposer.propose(self.trials, self.leader)
        self.has_proposals = candidate is not None
        return candidate

    def close(self, finished: bool) -> None:
        self.is_closed, self.is_finished, self._proposer = True, finished, None

    @property
    def has_tried_baselines(self) -> bool:
        """These are the library candidates that keep the input's layout."""
        return all(name in self.trials for name in self._baselines)

    @property
    def is_settled(self) -> bool:
        """For the library."""
        if self.lab.force or self.floor is None or math.isinf(self.library_ms):
            return False
        hopeless = self.contenders >= FAIR_NUMBER and self.generated_ms > HOPELESS * self.library_ms
        return hopeless or self.library_ms < AT_THE_FLOOR * self.floor.ms

    @property
    def is_exhausted(self) -> bool:
        return not (self.has_proposals or self.under_way or self.libraries_left)

    @property
    def library_failed(self) -> bool:
        """Then no kernel can show that it is faster."""
        return not self.libraries_left and math.isinf(self.library_ms)

    @property
    def urgency(self) -> tuple[bool, float]:
        """The first kernel is nearly the best, so each further attempt promises much less."""
        least = (self.floor.ms if self.floor else 0.0) + LAUNCH_MS
        ms = self.generated_ms if self.lab.force else min(self.generated_ms, self.library_ms)
        ms = UNTIMED_OVER_FLOOR * least if math.isinf(ms) else ms
        gain = self.uses * max(ms - least, LEAST_GAIN * ms)
        awaits_first = not (self.leader or self.under_way) and self.attempts < FIRST_TRIES
        return self.is_heavy and awaits_first, gain / (1 + self.attempts) ** 2


class Agenda:
    """A heap of the prospects that could use a compiler."""

    def __init__(self) -> None:
        self._heap: list[tuple[bool, float, int, Prospect]] = []
        self._tickets = itertools.count()
        self._latest: dict[Prospect, int] = {}  # its other entries are out of date

    def update(self, prospect: Prospect) -> None:
        ticket = self._latest[prospect] = next(self._tickets)
        if prospect.is_admitted and prospect.has_proposals and not prospect.is_closed:
            is_first, gain = prospect.urgency
            heapq.heappush(self._heap, (not is_first, -gain, ticket, prospect))

    def pop(self) -> Prospect | None:
        while self._heap:
            *_, ticket, prospect = heapq.heappop(self._heap)
            if self._latest[prospect] == ticket:
                return prospect
        return None
