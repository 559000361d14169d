"""The steps of a trial. Workers carry them out, and each result goes into the store at once."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from kernelwright.base.errors import IllegalSchedule, tells_of_no_memory
from kernelwright.base.files import digest, package_digest
from kernelwright.base.progress import progress
from kernelwright.base.settings import Settings
from kernelwright.base.store import Outcome, Store, Trial
from kernelwright.base.target import Target, software
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.patterns.pattern import Pattern
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.judge.workers import (
    Worker,
    WorkerCrashed,
    WorkerError,
    WorkerTimeout,
    tells_of_a_kill,
)
from kernelwright.measure.floor import Floor, floor
from kernelwright.measure.hardware.ceilings import ceiling, is_known, measured_target
from kernelwright.measure.timer import NOT_CAPTURED
from kernelwright.search.baseline import anchor_alone, ms_around
from kernelwright.search.candidates import (
    ESTIMATE,
    Candidate,
    Proposer,
    is_library,
    library_candidates,
)
from kernelwright.search.cost import CostModel
from kernelwright.search.guided import GuidedProposer
from kernelwright.search.models import DEFAULT, MOST_EXAMPLES, Model, fitted
from kernelwright.search.models.features import features_of
from kernelwright.search.models.prior import prior
from kernelwright.search.trials import describe_region
from kernelwright.search.workshop import Errand, Workshop

# Seconds after which a step counts as hung.
COMPILE_TIMEOUT, TRIAL_TIMEOUT, LIBRARY_TIMEOUT, VERIFY_TIMEOUT = 60.0, 30.0, 300.0, 300.0
# When one of these changes, a candidate's name may mean other code.
CANDIDATE_CODE = (
    "compiler/**/*.py",
    "ops/**/*.cuh",
    "ops/**/*.py",
    "runtime/descriptors.py",
    "runtime/device_functions.py",
    "runtime/hopper.py",
    "search/candidates.py",
    "search/baseline.py",
)


def failed_trial(name: str, error: WorkerError) -> Trial:
    outcomes: dict[type, Outcome] = {WorkerTimeout: "timeout", WorkerCrashed: "crashed"}
    return Trial(name, outcomes.get(type(error), "failed"), detail=str(error))


def _is_bad_luck(trial: Trial) -> bool:
    """Another process may hold the memory, or have killed the worker."""
    return tells_of_no_memory(trial.detail) or tells_of_a_kill(trial.detail)


def compile_trial(candidate: Candidate, target: Target, worker: Worker) -> Trial | None:
    """The trial that ends here, if the candidate is not fit to run."""
    limits = {"capability": target.capability, "shared_bytes": target.shared_bytes}
    try:
        program = asdict(candidate.program)
        flaw = worker.call("compile_program", COMPILE_TIMEOUT, program=program, **limits)
    except WorkerError as error:
        return failed_trial(candidate.name, error)
    return Trial(candidate.name, "pruned", detail=flaw) if flaw else None


def announce(candidate: Candidate, trial: Trial) -> None:
    result = f"{trial.ms:.3f} ms" if trial.ms else f"{trial.outcome} ({trial.detail})"
    progress(f"{candidate.program.name}: {result} with {candidate.name}")


@dataclass
class Lab:
    """The methods that take a worker run in the thread of its lane."""

    device: torch.device
    settings: Settings
    workshop: Workshop
    force: bool = False  # only generated kernels may win
    most_bytes: float = math.inf  # that a winner may allocate
    device_time: bool = False  # on a card, trials are replayed from a CUDA graph
    out_of_memory: dict[str, str] = field(default_factory=dict)  # the message, by candidate

    def __post_init__(self) -> None:
        self.target = measured_target(self.device)
        self.on_card = self.device.type == "cuda"
        code = package_digest(*CANDIDATE_CODE)
        machine = self.target.name, software(), code, self.settings.cudnn_benchmark
        self._stores = {replays: Store(digest(*machine, replays)) for replays in (False, True)}
        self._ceilings: dict[str, float] = {}
        self._costs: dict[str, CostModel] = {}  # by region's key; each keeps the passes it planned
        # By region's key, whether each candidate that ran lacked memory.
        self._starved: defaultdict[str, dict[str, bool]] = defaultdict(dict)

    @property
    def _replays(self) -> bool:
        return self.device_time and self.on_card

    @property
    def store(self) -> Store:
        """Times with and without the host's share are never compared."""
        return self._stores[self._replays]

    def libraries(self, region: Region) -> list[Candidate]:
        return library_candidates(region, estimated=self._replays)

    @functools.cached_property
    def _fitted(self) -> Model:
        return fitted(DEFAULT, [*prior(), *self.store.examples(MOST_EXAMPLES)])

    def proposer(self, region: Region) -> Proposer | GuidedProposer:
        if isinstance(region, Pattern):
            return Proposer(region, self.target, self.on_card)
        return GuidedProposer(region, self.target, self._fitted, self._replays, self.most_bytes)

    def floor(self, amounts: Mapping[str, int]) -> Floor:
        return floor(amounts, self.ceiling)

    def ceiling(self, name: str) -> float:
        """Bytes or operations per second. A worker measures one that the store lacks."""
        if name not in self._ceilings:
            self._ceilings[name] = self._found_ceiling(name)
        return self._ceilings[name]

    def _found_ceiling(self, name: str) -> float:
        if is_known(name, self.device):
            return ceiling(name, self.device)
        given = {"name": name, "device": str(self.device), "threads": torch.get_num_threads()}
        task = self.workshop.runner.submit(lambda w: w.call("ceiling", VERIFY_TIMEOUT, **given))
        return float(task.result())

    def could_win(self, trial: Trial) -> bool:
        fits = (trial.peak_bytes or 0) <= self.most_bytes or is_library(trial.candidate)
        return trial.ms is not None and trial.outcome in ("timed", "verified") and fits

    def ranked(self, region: Region, library: bool | None = None) -> list[Trial]:
        """The trials that could win, fastest first: of the library, of the others, or all."""
        trials = [
            trial
            for trial in self.store.trials(region.key).values()
            if self.could_win(trial) and library in (None, is_library(trial.candidate))
        ]
        return sorted(trials, key=lambda trial: trial.ms or 0.0)

    def is_kept_from_winning(self, region: Region) -> bool:
        """Whether the fastest trial allocates too much."""
        timed = (t for t in self.store.trials(region.key).values() if t.outcome == "timed" and t.ms)
        fastest = min([*timed, *self.ranked(region)], key=lambda t: t.ms or 0.0, default=None)
        return fastest is not None and not self.could_win(fastest)

    def lost_share(self, region: Region) -> float:
        """Of a search, to a lack of memory. The library may need all of one to compile."""
        ran = dict(self._starved[region.key])  # a trial may still be ending
        if any(starved and is_library(name) for name, starved in ran.items()):
            return 1.0
        return sum(ran.values()) / max(len(ran), 1)

    def tried(self, region: Region, candidate: Candidate) -> Errand[Trial]:
        """Compiled and then timed, outside of a campaign."""
        shop = self.workshop
        compiler = min(shop.compilers, key=lambda lane: len(lane.pending))
        yield (flawed := compiler.submit(functools.partial(self.compile, region, candidate)))
        if trial := flawed.result():
            return trial
        yield (timed := shop.runner.submit(functools.partial(self.time, region, candidate)))
        return timed.result()

    def compile(self, region: Region, candidate: Candidate, worker: Worker) -> Trial | None:
        """The trial that ends here, if the candidate is not fit to run."""
        if trial := compile_trial(candidate, self.target, worker):
            (self._record if _is_bad_luck(trial) else self._store)(region, trial)
        return trial

    def time(self, region: Region, candidate: Candidate, worker: Worker) -> Trial:
        timeout = LIBRARY_TIMEOUT if is_library(candidate.name) else TRIAL_TIMEOUT
        timed, added_ms = region, 0.0
        if candidate.name == ESTIMATE:
            timed, added_ms = anchor_alone(region), ms_around(region.computation, self.floor)
        given = self._arguments(timed, candidate) | {"device_time": self._replays}
        try:
            ms, peak_bytes = worker.call("time_program", timeout, **given)
            trial = Trial(candidate.name, "timed", ms + added_ms, peak_bytes)
        except WorkerError as error:
            trial = failed_trial(candidate.name, error)
            if NOT_CAPTURED in trial.detail:
                worker.stop()  # torch's allocator and generator may think that it still captures
        self._record(region, trial)
        return trial

    def verify(self, region: Region, candidate: Candidate, trial: Trial, worker: Worker) -> bool:
        given = self._arguments(region, candidate)
        try:
            failure = worker.call("verify_program", VERIFY_TIMEOUT, **given)
            trial = replace(trial, outcome="wrong" if failure else "verified", detail=failure or "")
        except WorkerError as error:
            trial = failed_trial(candidate.name, error)
        if trial.outcome != "verified":
            progress(f"{candidate.program.name}: dropped {candidate.name}: {trial.detail}")
        self._record(region, trial)
        return trial.outcome == "verified"

    def _arguments(self, region: Region, candidate: Candidate) -> dict[str, Any]:
        described = describe_region(region, self.device, self.settings)
        return {"program": asdict(candidate.program), "region": described}

    def _record(self, region: Region, trial: Trial) -> None:
        """Bad luck is not stored, so the next run tries again."""
        starved = self._starved[region.key][trial.candidate] = _is_bad_luck(trial)
        if starved:
            self.out_of_memory[trial.candidate] = trial.detail
        else:
            self.out_of_memory.pop(trial.candidate, None)
            self._store(region, trial)

    def _store(self, region: Region, trial: Trial) -> None:
        self.store.add_trial(region.key, trial)
        is_schedule = not (is_library(trial.candidate) or isinstance(region, Pattern))
        if is_schedule and self.on_card and trial.outcome in ("timed", "pruned"):
            with contextlib.suppress(IllegalSchedule):  # the estimate may not see how it fits
                costs = self._costs.setdefault(
                    region.key, CostModel(region.computation, self.target)
                )
                features = features_of(costs, Schedule.parse(trial.candidate), self._replays)
                self.store.add_example(region.key, trial, features)
