"""A whole decode step as one region of the project's tuner, whose candidates are schedules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch.fx import Graph

from kernelwright.base.errors import BadInput
from kernelwright.base.settings import Settings
from kernelwright.base.store import Store, Trial
from kernelwright.base.target import Target
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.patterns.pattern import Pattern
from kernelwright.decode.schedule.launch import RUNTIMES
from kernelwright.decode.schedule.lowering import Recipe
from kernelwright.decode.schedule.recipes import neighbours, recipe_name, recipe_named
from kernelwright.decode.schedule.step import Shape, step_of
from kernelwright.decode.schedule.tasks import Schedule
from kernelwright.decode.schedule.validator import flaws
from kernelwright.decode.tuning import records, trials
from kernelwright.judge.workers import Worker, WorkerError
from kernelwright.ops.settings import Choice
from kernelwright.runtime.program import Program
from kernelwright.search.candidates import Candidate, Proposer
from kernelwright.search.lab import COMPILE_TIMEOUT, VERIFY_TIMEOUT, announce, failed_trial
from kernelwright.search.tuner import Tuner
from kernelwright.search.workshop import Workshop

CORES = 3  # a schedule compiles about as fast as it is timed
_PROGRAM = Program("decode", "")  # a candidate's name says all


@dataclass(frozen=True, eq=False, kw_only=True)
class StepRegion(Pattern):
    shape: Shape

    @property
    def key(self) -> str:
        return records.key_of(self.shape)

    @property
    def dtype(self) -> str:
        return self.shape.dtype

    @property
    def products(self) -> int:
        operations = step_of(self.shape, 1).operations.values()
        return sum(each.units * each.columns * each.matrices for each in operations)

    @property
    def moved(self) -> list[TensorSpec]:
        """Only the order of work depends on this, so quantized weights count in full."""
        return [TensorSpec.dense((self.products,), self.dtype)]

    def choices(self, target: Target) -> list[Choice]:
        return []

    def choice_named(self, name: str) -> Choice:
        return {}

    def write(self, choice: Choice) -> Program:
        return _PROGRAM


class Climber(Proposer):
    """The neighbours of each runtime's fastest recipe, the faster runtime's first."""

    def __init__(self, region: StepRegion, target: Target) -> None:
        super().__init__(region, target)
        self._shape, self._proposed = region.shape, set[str]()

    def _names(self, known: Mapping[str, Trial]) -> Iterator[str]:
        leaders: dict[str, Recipe] = {}
        for trial in sorted(known.values(), key=lambda trial: trial.ms or 0.0):
            if trial.ms and trial.outcome != "wrong" and (recipe := recipe_named(trial.candidate)):
                leaders.setdefault(recipe.launch.runtime, recipe)
        for leader in leaders.values():
            legal = (
                r for r in neighbours(leader, self._shape, self.target) if not r.flaws(self._shape)
            )
            yield from map(recipe_name, legal)

    def propose(self, trials: Mapping[str, Trial], leader: str | None) -> Candidate | None:
        for name in self._names(trials):
            if name not in trials and name not in self._proposed:
                self._proposed.add(name)
                return Candidate(name, _PROGRAM)
        return None


class StepTuner(Tuner):
    """No schedule reaches the card before the validator has passed it, in ``compile``."""

    @property
    def store(self) -> Store:
        return records.store_for(self.target)

    def libraries(self, region: Region) -> list[Candidate]:
        return []

    def proposer(self, region: Region) -> Proposer:
        assert isinstance(region, StepRegion)
        return Climber(region, self.target)

    def _step(self, step: str, region: Region, trial: Trial, worker: Worker, **given: Any) -> Any:
        """The worker's answer, or else the trial as it has failed."""
        assert isinstance(region, StepRegion)
        timeout = COMPILE_TIMEOUT if step == "compile_step" else VERIFY_TIMEOUT
        try:
            return worker.call(
                step, timeout, name=trial.candidate, shape=asdict(region.shape), **given
            )
        except WorkerError as error:
            return failed_trial(trial.candidate, error)

    def _ended(self, region: Region, answer: Any, otherwise: Trial) -> Trial:
        trial = answer if isinstance(answer, Trial) else otherwise
        self._record(region, trial)
        return trial

    def compile(self, region: Region, candidate: Candidate, worker: Worker) -> Trial | None:
        pruned = Trial(candidate.name, "pruned")
        flaw = self._step("compile_step", region, pruned, worker, target=asdict(self.target))
        return flaw and self._ended(region, flaw, replace(pruned, detail=flaw))

    def time(self, region: Region, candidate: Candidate, worker: Worker) -> Trial:
        timed = Trial(candidate.name, "timed")
        ms = self._step("time_step", region, timed, worker, device=str(self.device))
        return self._ended(region, ms, replace(timed, ms=ms))

    def verify(self, region: Region, candidate: Candidate, trial: Trial, worker: Worker) -> bool:
        failure = self._step("verify_step", region, trial, worker, device=str(self.device))
        judged = replace(trial, outcome="wrong" if failure else "verified", detail=failure or "")
        return self._ended(region, failure, judged).outcome == "verified"

    def heard(self, region: StepRegion, schedule: Schedule) -> Trial:
        """An outside proposal. One that the validator refuses leaves no trace."""
        if schedule.shape != region.shape:
            return Trial("", "pruned", detail=f"it is for {schedule.shape}")
        if found := flaws(schedule, self.target):
            return Trial("", "pruned", detail="; ".join(found[:3]))
        return self._trial(region, records.kept(schedule))

    def _trial(self, region: StepRegion, name: str) -> Trial:
        """Whatever the budget. One that has failed gets another chance."""
        if (known := self.store.trials(region.key).get(name)) and self.could_win(known):
            return known
        candidate = Candidate(name, _PROGRAM)
        [trial] = self.workshop.interleaved([self.tried(region, candidate)])
        announce(candidate, trial)
        return trial

    def tuned(self, shape: Shape, budget: float, proposals: Sequence[Schedule]) -> dict[str, Any]:
        region = StepRegion(Graph(), self.device, False, names={}, shape=shape)
        names = {each: records.default_name(shape, self.target, each) for each in RUNTIMES}
        defaults = {runtime: self._trial(region, name).ms for runtime, name in names.items()}
        heard = [self.heard(region, each) for each in proposals]
        self.search({region: 1}, budget)
        winner, known = self.winner(region, guess=True), self.store.trials(region.key)
        return {
            "winner": asdict(known[winner.name]) if winner else None,
            "defaults": defaults,
            "proposals": [asdict(known.get(trial.candidate, trial)) for trial in heard],
            "trials": [asdict(trial) for trial in known.values()],
        }


def tune(
    shape: Shape, device: torch.device, budget: float, proposals: Sequence[Schedule] = ()
) -> dict[str, Any]:
    """On random weights. Every later engine for this shape and card takes the winner."""
    if device.type != "cuda":
        raise BadInput("schedules are tuned on a GPU; without one they can only be validated")
    if not 0 <= budget < 1e9:
        raise BadInput(f"budget must be a number of seconds from 0 up, not {budget}")
    with Workshop(CORES, trials.__name__) as workshop:
        return StepTuner(device, Settings(), workshop, force=True).tuned(shape, budget, proposals)
