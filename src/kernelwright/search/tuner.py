"""The one tuner. It spends a budget on regions, and keeps every measurement in the store."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from typing import Any

import torch

from kernelwright.base.errors import tells_of_no_memory
from kernelwright.base.files import digest, package_digest
from kernelwright.base.progress import progress
from kernelwright.base.settings import Settings
from kernelwright.base.store import Outcome, Store, Trial
from kernelwright.base.target import Target
from kernelwright.base.version import VERSION
from kernelwright.compiler.graph.regions import Region
from kernelwright.judge.workers import (
    Worker,
    WorkerCrashed,
    WorkerError,
    WorkerStopped,
    WorkerTimeout,
)
from kernelwright.measure.floor import Floor, floor
from kernelwright.search.candidates import (
    Candidate,
    Proposer,
    candidate_named,
    is_library,
    library_candidates,
)
from kernelwright.search.trials import describe_region
from kernelwright.search.work import region_size, region_work
from kernelwright.search.workshop import Workshop

# Seconds after which a step counts as hung.
COMPILE_TIMEOUT, TRIAL_TIMEOUT, LIBRARY_TIMEOUT, VERIFY_TIMEOUT = 60.0, 30.0, 300.0, 300.0
SHORTEST_SEARCH = 8.0  # seconds; in less, hardly a candidate is compiled and timed
AT_THE_FLOOR = 1.2  # a library within this factor of the floor is not worth a search
HOPELESS = 1.5  # nor is one that leads by this factor after a fair number of trials
FAIR_NUMBER = 8
MOST_VERIFICATIONS = 3
MOST_QUEUED_TRIALS = 4
# When one of these changes, a candidate's name may mean other code.
CANDIDATE_CODE = ("compiler/**/*.py", "runtime/device_functions.py", "search/candidates.py")


@functools.cache
def software() -> dict[str, str]:
    installed = {"torch": str(torch.__version__), "kernelwright": VERSION}
    triton = next(iter(metadata.distributions(name="triton")), None)
    return installed | ({"triton": triton.version} if triton else {})


def failed_trial(name: str, error: WorkerError) -> Trial:
    outcomes: dict[type, Outcome] = {WorkerTimeout: "timeout", WorkerCrashed: "crashed"}
    return Trial(name, outcomes.get(type(error), "failed"), detail=str(error))


def compile_trial(candidate: Candidate, target: Target, worker: Worker) -> Trial | None:
    """The trial that ends here, if the candidate is not fit to run."""
    limits = {"capability": target.capability, "shared_bytes": target.shared_bytes}
    try:
        program = asdict(candidate.program)
        flaw = worker.call("compile_program", COMPILE_TIMEOUT, program=program, **limits)
    except WorkerStopped:
        raise
    except WorkerError as error:
        return failed_trial(candidate.name, error)
    return Trial(candidate.name, "pruned", detail=flaw) if flaw else None


@dataclass
class Tuner:
    device: torch.device
    settings: Settings
    workshop: Workshop
    force: bool = False  # only generated kernels may win
    most_bytes: float = math.inf  # that a winner may allocate
    interrupted: bool = False
    out_of_memory: dict[str, str] = field(default_factory=dict)  # the message, by candidate

    def __post_init__(self) -> None:
        self.target = Target.of(self.device)
        machine = digest(
            self.target.name,
            software(),
            package_digest(*CANDIDATE_CODE),
            self.settings.cudnn_benchmark,
        )
        self.store = Store(machine)
        # By region's key, whether each candidate that ran lacked memory.
        self._starved: defaultdict[str, dict[str, bool]] = defaultdict(dict)

    def floor(self, amounts: Mapping[str, int]) -> Floor:
        return floor(amounts, self._ceiling)

    def _ceiling(self, name: str) -> float:
        if name not in self.store.ceilings():
            given = {"name": name, "device": str(self.device), "threads": torch.get_num_threads()}
            task = self.workshop.runner.submit(lambda w: w.call("ceiling", VERIFY_TIMEOUT, **given))
            self.store.set_ceiling(name, task.result())
        return self.store.ceilings()[name]

    def search(self, regions: Mapping[Region, int], budget: float) -> None:
        """``regions`` counts the uses of each. Seconds spent on them in earlier runs count too.

        Ctrl-C ends the search, and keeps what was measured.
        """
        past = {region: self.store.search(region.key) for region in regions}
        deadline = time.monotonic() + budget - sum(seconds for seconds, _ in past.values())
        sizes = {region: uses * region_size(region) for region, uses in regions.items()}
        waiting = sorted((r for r in regions if not past[r][1]), key=lambda r: -sizes[r])
        try:
            for index, region in enumerate(waiting):
                began = time.monotonic()
                if (left := deadline - began) <= 0:
                    break
                share = left * sizes[region] / sum(sizes[later] for later in waiting[index:])
                finished = False
                try:
                    finished = self._search(region, began + min(max(share, SHORTEST_SEARCH), left))
                finally:
                    lost = self._lost_share(region)  # the next run makes up for it
                    seconds = past[region][0] + (time.monotonic() - began) * (1 - lost)
                    self.store.set_search(region.key, seconds, finished and not lost)
                    if self.workshop.librarian.pending:
                        self.workshop.librarian.abandon()
        except KeyboardInterrupt:
            self.interrupted = True
            progress("interrupted: going on with the best so far (Ctrl-C again to quit)")

    def _lost_share(self, region: Region) -> float:
        """Of a search, to a lack of memory. The library may need all of one to compile."""
        ran = dict(self._starved[region.key])  # a trial may still be ending
        if any(starved and is_library(name) for name, starved in ran.items()):
            return 1.0
        return sum(ran.values()) / max(len(ran), 1)

    def ranked(self, region: Region, library: bool | None = None) -> list[Trial]:
        """The trials that could win, fastest first: of the library, of the others, or all."""
        trials = [
            trial
            for trial in self.store.trials(region.key).values()
            if trial.ms is not None
            and trial.outcome in ("timed", "verified")
            and library in (None, is_library(trial.candidate))
            and ((trial.peak_bytes or 0) <= self.most_bytes or is_library(trial.candidate))
        ]
        return sorted(trials, key=lambda trial: trial.ms or 0.0)

    def _search(self, region: Region, deadline: float) -> bool:
        """Whether it ran out of candidates worth trying, rather than out of time."""
        shop, known = self.workshop, self.store.trials(region.key)
        libraries = library_candidates(region)
        if self.device.type != "cuda" and len(libraries) == 1:
            return True  # there is no choice to make
        library_trials = [
            shop.librarian.submit(functools.partial(self._time, region, candidate))
            for candidate in libraries
            if candidate.name not in known
        ]
        proposer = Proposer(region, self.target) if self.device.type == "cuda" else None
        if proposer:
            shop.runner.worker.start()  # it takes as long to start as the first kernel to compile
        tasks: set[Future[Any]] = set(library_trials)
        least = self.floor(region_work(region)) if proposer else None
        # Seldom does anything beat cuBLAS on a large product, so it is heard first.
        is_product = not region.convolves
        if least and least.bound == "compute" and is_product and not self.force:
            wait(library_trials, timeout=max(deadline - time.monotonic(), 0) / 2)
        while time.monotonic() < deadline:
            for task in [task for task in tasks if task.done()]:
                tasks.remove(task)
                if compiled := task.result():
                    tasks.add(shop.runner.submit(functools.partial(self._time, region, compiled)))
            if least and self._is_settled(region, least):
                return True
            if proposer:
                tasks.update(self._compile_next(region, proposer))
            lanes = [*shop.compilers, shop.runner]
            busy = tasks.union(*(lane.pending for lane in lanes if proposer))
            if not busy:
                return True
            wait(busy, max(deadline - time.monotonic(), 0), FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        return False

    def _compile_next(self, region: Region, proposer: Proposer) -> Iterator[Future[Any]]:
        """A task for each idle compiler, unless the runner is behind."""
        for lane in self.workshop.compilers:
            if not lane.pending and len(self.workshop.runner.pending) < MOST_QUEUED_TRIALS:
                leader = next((t.candidate for t in self.ranked(region, library=False)), None)
                if candidate := proposer.propose(self.store.trials(region.key), leader):
                    yield lane.submit(functools.partial(self._compile, region, candidate))

    def _is_settled(self, region: Region, least: Floor) -> bool:
        library = [trial.ms or 0.0 for trial in self.ranked(region, library=True)]
        generated = [trial.ms or 0.0 for trial in self.ranked(region, library=False)]
        if self.force or not library:
            return False
        hopeless = len(generated) >= FAIR_NUMBER and generated[0] > HOPELESS * library[0]
        return hopeless or library[0] < AT_THE_FLOOR * least.ms

    def _compile(self, region: Region, candidate: Candidate, worker: Worker) -> Candidate | None:
        if trial := compile_trial(candidate, self.target, worker):
            self.store.add_trial(region.key, trial)
            return None
        return candidate

    def _call(
        self, worker: Worker, function: str, timeout: float, region: Region, candidate: Candidate
    ) -> Any:
        described = describe_region(region, self.device, self.settings)
        return worker.call(function, timeout, program=asdict(candidate.program), region=described)

    def _record(self, region: Region, trial: Trial) -> None:
        """Another process may hold the card's memory, so a lack of it is not stored."""
        starved = self._starved[region.key][trial.candidate] = tells_of_no_memory(trial.detail)
        if starved:
            self.out_of_memory[trial.candidate] = trial.detail
        else:
            self.out_of_memory.pop(trial.candidate, None)
            self.store.add_trial(region.key, trial)

    def _time(self, region: Region, candidate: Candidate, worker: Worker) -> None:
        timeout = LIBRARY_TIMEOUT if is_library(candidate.name) else TRIAL_TIMEOUT
        try:
            ms, peak_bytes = self._call(worker, "time_program", timeout, region, candidate)
            trial = Trial(candidate.name, "timed", ms, peak_bytes)
        except WorkerStopped:
            return
        except WorkerError as error:
            trial = failed_trial(candidate.name, error)
        self._record(region, trial)
        if trial.ms is None or trial in self.ranked(region)[:1]:
            result = f"{trial.ms:.3f} ms" if trial.ms else f"{trial.outcome} ({trial.detail})"
            progress(f"{candidate.program.name}: {result} with {candidate.name}")

    def gain_ms(self, region: Region) -> float | None:
        """The leader's lead over the library, per use. None if the library was not timed."""
        library = self.ranked(region, library=True)
        leaders = self.ranked(region, library=False if self.force else None)
        return (library[0].ms or 0.0) - (leaders[0].ms or 0.0) if library and leaders else None

    def winners(
        self, regions: Iterable[Region], guess: Callable[[Region], bool]
    ) -> dict[Region, Candidate]:
        """The winner of each region that has one."""
        return {
            region: winner
            for region in regions
            if (self.force or guess(region) or self.ranked(region, library=True))
            and (winner := self.winner(region, guess(region)))
        }

    def winner(self, region: Region, guess: bool) -> Candidate | None:
        """The fastest candidate. Generated kernels count only once they are verified.

        With ``guess``, the cost model's favourite gets a turn whenever no timed kernel is left,
        unless the search had settled for the library.
        """
        wait(self.workshop.runner.pending)  # a trial may outlast its search
        is_settled = self.store.search(region.key)[1] and not self.force
        for _ in range(MOST_VERIFICATIONS):
            if guess and self.device.type == "cuda" and not (is_settled and self.ranked(region)):
                self._time_favourite(region)
            ranked = self.ranked(region, library=False if self.force else None)
            if not ranked:
                break
            trial = ranked[0]
            candidate = candidate_named(region, trial.candidate)
            trusted = trial.outcome == "verified" or is_library(trial.candidate)
            if trusted or self._verify(region, candidate, trial):
                return candidate
        return None

    def _time_favourite(self, region: Region) -> None:
        proposer, shop = Proposer(region, self.target), self.workshop
        for _ in range(MOST_VERIFICATIONS):
            if self.ranked(region, library=False):
                return
            if candidate := proposer.propose(self.store.trials(region.key), None):
                compiling = functools.partial(self._compile, region, candidate)
                if shop.compilers[0].submit(compiling).result():
                    shop.runner.submit(functools.partial(self._time, region, candidate)).result()

    def _verify(self, region: Region, candidate: Candidate, trial: Trial) -> bool:
        def run(worker: Worker) -> Any:
            return self._call(worker, "verify_program", VERIFY_TIMEOUT, region, candidate)

        try:
            failure = self.workshop.runner.submit(run).result()
            trial = replace(trial, outcome="wrong" if failure else "verified", detail=failure or "")
        except WorkerError as error:
            trial = failed_trial(candidate.name, error)
        if trial.outcome != "verified":
            progress(f"{candidate.program.name}: dropped {candidate.name}: {trial.detail}")
        self._record(region, trial)
        return trial.outcome == "verified"
