"""One search over all regions at once. A turn of its loop does not depend on their number."""

import functools
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from kernelwright.base.store import Trial
from kernelwright.compiler.graph.regions import Region
from kernelwright.judge.workers import Worker
from kernelwright.search.candidates import ESTIMATE, Candidate, is_library
from kernelwright.search.lab import Lab, announce
from kernelwright.search.prospects import Agenda, Prospect, converts_layout
from kernelwright.search.work import region_work
from kernelwright.search.workshop import Lane

MOST_QUEUED_TRIALS = 4
HEAVY_SHARE = 0.9  # of a model's estimated time, which its heavy regions make up
OTHER_LAYOUT_WORTH = 0.25  # of a baseline, without which no kernel can win
MOST_WAITING = 2.0  # in budgets; time for which another job holds the device is made up for
LOOK_SECONDS = 0.05  # between two looks at whether it does

Step = Callable[[Region, Candidate, Worker], Trial | None]


class Campaign:
    """``alone`` says that the model has one region, whose kernels need no baseline to win."""

    def __init__(self, lab: Lab, regions: Mapping[Region, int], alone: bool) -> None:
        self.lab, self.shop, self.alone = lab, lab.workshop, alone
        self.needs_baselines = lab.on_card and not (alone or lab.force)
        prospects = (Prospect(lab, region, uses) for region, uses in regions.items())
        self.prospects = sorted(prospects, key=lambda prospect: -prospect.weight)
        self._mark_heavy()
        self._open = len(self.prospects)
        self._agenda = Agenda()
        self._unadmitted = deque(self.prospects)
        self._libraries = deque(self._library_order())
        compiled = {prospect for prospect, library in self._libraries if library.name != ESTIMATE}
        self._librarians = self.shop.librarians(lab.device, len(compiled))
        self._tasks: dict[Future[Trial | None], tuple[Prospect, Candidate]] = {}
        self.waited = 0.0  # seconds that do not count

    def _mark_heavy(self) -> None:
        left = HEAVY_SHARE * sum(prospect.weight for prospect in self.prospects)
        for prospect in self.prospects:
            prospect.is_heavy = left > 0 or self.lab.force
            left -= prospect.weight

    def _library_order(self) -> list[tuple[Prospect, Candidate]]:
        def rank(pair: tuple[Prospect, Candidate]) -> tuple[bool, float, bool]:
            prospect, converts = pair[0], converts_layout(pair[0].region, pair[1])
            # Without a card, the choice of layouts is all there is to gain.
            later = converts and self.lab.on_card
            worth = prospect.weight * (OTHER_LAYOUT_WORTH if later else 1)
            return later or not prospect.is_heavy, -worth, converts

        pairs = [(each, library) for each in self.prospects for library in each.libraries]
        return pairs if self.alone else sorted(pairs, key=rank)

    def run(self, deadline: float) -> None:
        most_waited = MOST_WAITING * (deadline - time.monotonic())
        try:
            self._begin(deadline)
            while self._open and (began := time.monotonic()) < deadline + self.waited:
                is_shut_out = self._is_shut_out()
                self._turn(min(deadline + self.waited, began + LOOK_SECONDS))
                if is_shut_out:
                    self.waited = min(self.waited + time.monotonic() - began, most_waited)
        finally:
            for task, (prospect, _) in self._tasks.items():
                if not prospect.is_closed:
                    task.cancel()
            self.shop.dismiss_librarians()

    def _is_shut_out(self) -> bool:
        """If all of ours that have work for the device wait for it, its holder is not ours."""
        busy = [lane for lane in (self.shop.runner, *self._librarians) if lane.pending]
        return bool(busy) and all(lane.worker.is_waiting for lane in busy)

    def _begin(self, deadline: float) -> None:
        if not self.lab.device_time:  # an estimate has to wait for the ceilings
            self._ask_librarians()
        if self.lab.on_card:
            # They take as long to start as the first kernel to compile.
            for lane in (self.shop.runner, *(() if self.alone else self.shop.compilers)):
                lane.worker.start()
            for prospect in self.prospects:
                prospect.floor = self.lab.floor(region_work(prospect.region))
        self._ask_librarians()
        for prospect in self.prospects:
            if not self.needs_baselines or prospect.has_tried_baselines:
                prospect.is_admitted = True
            self._review(prospect)
        # Seldom does anything beat cuBLAS on a large product, so it is heard first.
        first = self.prospects[0]
        is_large = first.floor and first.floor.bound == "compute"
        if self.alone and is_large and not (first.region.convolves or self.lab.force):
            wait(self._tasks, timeout=max(deadline - time.monotonic(), 0) / 2)

    def _turn(self, deadline: float) -> None:
        # A lane may be busy with work from before this search.
        lanes = *self.shop.compilers, self.shop.runner, *self._librarians
        busy: set[Future[Any]] = {task for lane in lanes for task in lane.pending}
        for task in [task for task in self._tasks if task.done()]:
            self._take(*self._tasks.pop(task), task.result())
        self._ask_librarians()
        if self._open and not self._ask_a_compiler():
            wait(busy.union(self._tasks), max(deadline - time.monotonic(), 0), FIRST_COMPLETED)

    def _submit(self, lane: Lane, step: Step, prospect: Prospect, candidate: Candidate) -> None:
        task = lane.submit(functools.partial(step, prospect.region, candidate))
        self._tasks[task] = prospect, candidate

    def _ask_librarians(self) -> None:
        """A region is admitted to the compilers when its baseline is under way."""
        for lane in self._librarians:
            while self._libraries and (self.alone or not lane.pending):
                prospect, library = self._libraries.popleft()
                if not prospect.is_closed:
                    self._submit(lane, self.lab.time, prospect, library)
                    prospect.steps += 1
                    prospect.is_admitted = True
                    self._agenda.update(prospect)

    def _ask_a_compiler(self) -> bool:
        """One at a time, since a proposal may take long. False if there is nothing to do."""
        idle = next((lane for lane in self.shop.compilers if not lane.pending), None)
        if idle is None or len(self.shop.runner.pending) >= MOST_QUEUED_TRIALS:
            return False
        if prospect := self._agenda.pop():
            if candidate := prospect.propose():
                self._submit(idle, self.lab.compile, prospect, candidate)
                prospect.steps += 1
                prospect.attempts += 1
                prospect.under_way += 1
        elif self._unadmitted:  # ahead of its baseline, rather than leave a compiler idle
            prospect = self._unadmitted.popleft()
            prospect.is_admitted = True
        else:
            return False
        self._review(prospect)
        return True

    def _take(self, prospect: Prospect, candidate: Candidate, trial: Trial | None) -> None:
        if trial is None:  # it is compiled, and fit to run
            if not prospect.is_closed:
                self._submit(self.shop.runner, self.lab.time, prospect, candidate)
            return
        if is_library(candidate.name):
            prospect.libraries_left -= 1
        else:
            prospect.under_way -= 1
        if prospect.add(trial) or trial.outcome not in ("timed", "pruned"):
            announce(candidate, trial)
        self._review(prospect)

    def _review(self, prospect: Prospect) -> None:
        """After any change to a prospect."""
        # A lone convolution needs no baseline, so either layout may settle it.
        is_heard = prospect.has_tried_baselines or (self.alone and prospect.region.convolves)
        finished = (is_heard and prospect.is_settled) or prospect.is_exhausted
        is_futile = self.needs_baselines and prospect.library_failed
        if not prospect.is_closed and (finished or is_futile):
            prospect.close(finished)
            self._open -= 1
        self._agenda.update(prospect)
