"""Takes one job through its stages, and words the verdict."""

import dataclasses
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from kernelwright.base.errors import BadInput, tells_of_no_memory
from kernelwright.base.room import require_room
from kernelwright.base.target import Target, software
from kernelwright.judge.client import build_environment, build_folder, claimed
from kernelwright.judge.contestant import Contestant
from kernelwright.judge.examination import Examination, naming
from kernelwright.judge.job import Job, Limits
from kernelwright.judge.nursery import Child, ChildFailed
from kernelwright.judge.problem import interrupted_after, leaving_no_trace
from kernelwright.judge.race import Race, blaming_baseline
from kernelwright.judge.ruling import Rejection
from kernelwright.judge.space import Space
from kernelwright.judge.verdict import CANDIDATE, REFERENCE, ShapeResult, Stage, Verdict
from kernelwright.judge.workers import report_wait
from kernelwright.measure.lock import DeviceLock

COMPILE_MODES = {"torch.compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}
GRAPHED_MODE = {"torch.compile with CUDA graphs": "reduce-overhead"}
BASELINE_LIMITS = Limits(seconds=900.0, log_bytes=2**40)
CACHE_POLICY = {
    "cuda": "inputs cold: new for each call, with L2 evicted before each batch of calls",
    "cpu": "inputs new for each call; caches are not evicted",
}
LONGEST_REASON = 1500
LEAST_PROBLEM_SECONDS = 30.0  # a short timeout is meant for the candidate


class Hearing:
    def __init__(
        self,
        job: Job,
        device: torch.device,
        spawn: Callable[[], Child],
        quiet: Callable[[], None],
        space: Space,
    ) -> None:
        """``quiet`` returns once the supervisor has no process left that is still starting."""
        self.job, self.device, self.spawn, self.quiet = job, device, spawn, quiet
        self.space, self.could_make_room = space, False
        self.stage: Stage = "compile"
        self.results: list[ShapeResult] = []
        self.warnings: list[str] = []
        self.settings: dict[str, bool] = {}

    def verdict(self) -> Verdict:
        self.folder = build_folder(self.job.candidate.read_bytes())
        with claimed(self.folder):
            self.candidate = self._contestant(self.job.limits)
            self.candidate.is_candidate = True
            try:
                for shape in self.job.shapes or ("",):
                    self._hear(shape)
                verdict = self._accepted()
            except ChildFailed as failure:
                verdict = self._rejected(
                    Rejection(failure.fault, str(failure), places=failure.places)
                )
            except Rejection as rejection:
                verdict = self._rejected(rejection)
            finally:
                log = self.candidate.close()
        if verdict.fault in ("compile", "runtime"):
            require_room(verdict.reason + log)
        verdict.log, verdict.shapes = log, self.results
        verdict.warnings = list(dict.fromkeys(self.warnings))
        verdict.environment = {
            "device": Target.of(self.device).name,
            "software": software(),
            "settings": self.settings,
            "cache": CACHE_POLICY[self.device.type],
        }
        return verdict

    def _contestant(self, limits: Limits) -> Contestant:
        child = self.spawn()
        child.restrict(limits)
        return Contestant(child, self.device)

    def _load(self, contestant: Contestant, exam: Examination, **candidate: Any) -> bool:
        problem = {"problem": str(self.job.problem), "source": exam.problem.source}
        return contestant.child.call(
            "load", **problem, shape=exam.shape, settings=self.settings, **candidate
        )

    def _hear(self, shape: str) -> None:
        with ExitStack() as cleanup:
            cleanup.enter_context(leaving_no_trace(self.job.problem))
            patience = max(self.job.limits.seconds, LEAST_PROBLEM_SECONDS)
            with interrupted_after(patience):
                exam = Examination(self.job, shape, self.device, self.space)
            self.could_make_room = self.device.type == "cuda" and exam.space is Space.AMPLE
            cleanup.callback(lambda: self.warnings.extend(exam.ruler.warnings))
            self.settings = dataclasses.asdict(exam.settings)
            lock = DeviceLock(self.device, report_wait)
            with lock.held(shared=True), interrupted_after(patience):
                exam.study()
            self.could_make_room = exam.space is Space.TIGHT
            self.results.append(exam.result)
            self.stage = "compile"
            if not self._load(
                self.candidate,
                exam,
                candidate=str(self.job.candidate),
                environment=build_environment(self.folder),
                inherits_globals=self.job.inherits_globals,
            ):
                raise Rejection(
                    "compile", "it has no class ModelNew that derives from torch.nn.Module"
                )
            with lock.held(shared=True):
                self.stage = "build"
                exam.seat(self.candidate)
                self.stage = "probes"
                exam.probe_all(self.candidate)
                self._note_settings()
                contestants = {CANDIDATE: self.candidate}
                if not self.job.timed or self.candidate.interpreted:
                    with naming("repeated calls"):
                        return Race(exam, contestants).repeat()
                self.stage = "timing"
                contestants |= self._baselines(exam, cleanup)
            self.quiet()
            with lock.held(), naming("timed calls"):
                race = Race(exam, contestants)
                race.run()
                race.profile()  # afterwards, because a profiler leaves its process slower
            for contestant in contestants.values():  # so that they end side by side
                if not contestant.is_candidate or len(self.results) >= len(self.job.shapes):
                    contestant.child.dismiss()
            if not exam.result.clocks_agree:
                self.warnings.append(
                    "its process reported less time than passed; the judge's own clock was used"
                )

    def _baselines(self, exam: Examination, cleanup: ExitStack) -> dict[str, Contestant]:
        modes: dict[str, str | None] = {REFERENCE: None}
        if self.job.best_baseline:
            modes.update(COMPILE_MODES)
            modes.update(GRAPHED_MODE if self.device.type == "cuda" else {})
        baselines = {}
        for name, mode in modes.items():
            baseline = self._contestant(BASELINE_LIMITS)
            cleanup.callback(baseline.close)
            try:
                with blaming_baseline(name):
                    self._load(baseline, exam)
                    exam.seat(baseline, mode)
                    batch = exam.batch(exam.timed_probe, exam.timed_weights, 1)
                    exam.perform(baseline, batch, "time")
                    baseline.rest()
                baselines[name] = baseline
            except BadInput as error:
                if name == REFERENCE:
                    raise
                self.warnings.append(str(error)[:300])
        return baselines

    def _note_settings(self) -> None:
        now = self.candidate.settings
        if changed := [name for name, was in self.settings.items() if now.get(name) != was]:
            self.warnings.append(f"it changed PyTorch's settings: {', '.join(changed)}")

    def _rejected(self, rejection: Rejection) -> Verdict:
        fault, message = rejection.fault, rejection.message
        if rejection.probe:
            self.results[-1].probes[rejection.probe] = {"passed": False, **rejection.errors}
        if fault == "runtime" and tells_of_no_memory(message):
            fault = "limit"
        elif fault == "runtime" and (self.stage == "compile" or _is_compiler_error(message)):
            fault = "compile"
        if len(message) > LONGEST_REASON:  # compilers state the first error early, Triton last
            message = f"{message[: LONGEST_REASON // 2]} ... {message[-LONGEST_REASON // 2 :]}"
        lines = [place[-1] for place in rejection.places if place[:1] == [str(self.job.candidate)]]
        if fault == "runtime" and self.device.type == "cpu" and "Interpreter" in message:
            self.warnings.append("Triton's interpreter lacks some of what a GPU can run")
        several = len(self.job.shapes) > 1 and self.results
        steps = [
            self.stage,
            several and self.results[-1].inputs,
            rejection.probe,
            rejection.where,
            lines and f"line {lines[-1]}",
            message,
        ]
        return Verdict(
            "rejected",
            ": ".join(step for step in steps if isinstance(step, str) and step),
            stage=self.stage,
            fault=fault,
            probe=rejection.probe,
            where=rejection.where,
            index=rejection.index,
            evidence="interpreted" if self.candidate.interpreted else "checked",
        )

    def _accepted(self) -> Verdict:
        def mean(values: list[float | None]) -> float | None:
            known = [value for value in values if value is not None]
            return statistics.geometric_mean(known) if len(known) == len(values) else None

        results = self.results
        checked = sum(result.checked_calls for result in results)
        verdict = Verdict(
            "accepted", f"it agrees with the reference on all {checked} calls checked"
        )
        verdict.too_constant = all(result.too_constant for result in results)
        if verdict.too_constant:
            verdict.reason += ", but the problem's output is too constant to judge"
        verdict.speedup = mean([result.speedup for result in results])
        verdict.speedup_over_best = mean([result.speedup_over_best for result in results])
        if verdict.speedup is not None:
            ends = zip(*(result.speedup_interval or () for result in results), strict=True)
            verdict.speedup_interval = [statistics.geometric_mean(end) for end in ends]
            verdict.evidence = "measured"
        if self.candidate.interpreted:
            verdict.evidence = "interpreted"
        if shares := [r.own_kernel_share for r in results if r.own_kernel_share is not None]:
            verdict.own_kernel_share = statistics.mean(shares)
        return verdict


def _is_compiler_error(message: str) -> bool:
    """Triton compiles at the first launch, and an extension may be built as late."""
    return message.startswith(("raised CompilationError", "raised RuntimeError: Error building"))
