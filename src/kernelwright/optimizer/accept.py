"""Decides between plans on the whole model: timed beside PyTorch, verified, and timed afresh."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from kernelwright.base.errors import describe, is_out_of_memory
from kernelwright.base.progress import progress
from kernelwright.judge.verify import Verdict
from kernelwright.measure.timer import Call, peak_memory, speedup, time_calls
from kernelwright.optimizer.dropin import Built
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.plan import COMPILE, EAGER, MAX_AUTOTUNE, Plan
from kernelwright.optimizer.planner import mode_options
from kernelwright.runtime.build import preload
from kernelwright.runtime.dispatch import compile_apart, generous_recompile_limit

OURS = "kernelwright"
LEAST_GAIN = 1.02  # below this a plan's lead is within the drift between runs
RANKING_ROUNDS, FINAL_ROUNDS = 5, 15
# A card's clock wanders by a few percent under load, so a close race gets more rounds.
CLOSE_RACE, CLOSE_RACE_ROUNDS = 1.1, 45


class Rejected(Exception):
    """A plan does not run, or not rightly."""


@dataclass(frozen=True)
class Accepted:
    plan: Plan
    built: Built
    verdict: Verdict
    samples: dict[str, list[float]] = field(default_factory=dict)  # ms, by peer and for OURS
    peak_bytes: dict[str, int | None] = field(default_factory=dict)


def best_peer(samples: dict[str, list[float]]) -> str:
    peers = [name for name in (EAGER, COMPILE, MAX_AUTOTUNE) if name in samples]
    return min(peers, key=lambda name: statistics.median(samples[name]))


class Acceptance:
    """``build`` makes the very module that the user will get."""

    def __init__(self, job: Job, build: Callable[[Plan], Built]) -> None:
        self.job, self.build = job, build
        self.rejections: dict[str, str] = {}  # by the name of the plan or the peer
        with job.lock.held(brief=True):
            self.args, self.kwargs = job.arguments()

    def _call(self, function: Callable[..., object]) -> Call:
        return functools.partial(function, *self.args, **self.kwargs)

    def _reject(self, name: str, reason: object) -> None:
        self.rejections[name] = str(reason)
        progress(f"dropped {name}: {reason}")

    def _first_call(self, call: Call) -> None:
        try:
            with self.job.lock.held_except_while_compiling(), generous_recompile_limit():
                call()
        except Exception as error:
            raise Rejected(f"raised {describe(error)}") from error

    def started(self, plan: Plan) -> Built:
        """Raises Rejected unless the example takes the planned path."""
        try:
            built = self.build(plan)
            if plan.guards.capability:  # compiled here, they do not hold up the device
                for kernel in (k for operator in plan.operators for k in operator.program.kernels):
                    preload(built.namespace[kernel.name], kernel)
        except Exception as error:
            raise Rejected(f"cannot be built: {describe(error)}") from error
        self._first_call(self._call(built.module))
        self._require_planned_path(built)
        return built

    def _require_planned_path(self, built: Built) -> None:
        if fallbacks := built.dispatchers[0].fallbacks:
            raise Rejected(f"it runs the original code: {next(iter(fallbacks))}")

    def verified(self, plan: Plan, built: Built) -> Verdict:
        """Raises Rejected on failure, except for the original code, which needs no proof."""
        progress(f"verifying {plan.name} against float64")
        with generous_recompile_limit():
            verdict = self.job.verify(built.module)
        if verdict.failure and plan.graphs:
            raise Rejected(verdict.failure)
        if plan.graphs and not built.dispatchers[0].planned_calls > 1:
            self._require_planned_path(built)  # a probe may take another branch, but not all may
        return verdict

    def unmeasured(self, plan: Plan) -> Accepted | None:
        try:
            built = self.started(plan)
            return Accepted(plan, built, self.verified(plan, built))
        except Rejected as reason:
            self._reject(plan.name, reason)
            return None

    def _peers(self) -> dict[str, Call]:
        peers = {EAGER: self._call(self.job.model)}
        for mode in (COMPILE, MAX_AUTOTUNE) if self.job.device.type == "cuda" else (COMPILE,):
            progress(f"compiling the model with {mode}")
            compiled = compile_apart(type(self.job.model).forward, options=mode_options(mode))
            call = functools.partial(compiled, self.job.model, self.args, self.kwargs)
            try:
                self._first_call(call)
                peers[mode] = call
            except Rejected as reason:
                self._reject(mode, reason)
        return peers

    def _measure(
        self, calls: dict[str, Call], rounds: int
    ) -> tuple[dict[str, list[float]], dict[str, int | None]]:
        device = self.job.device
        with self.job.lock.held():
            samples = time_calls(calls, device, rounds)
            return samples, {name: peak_memory(call, device) for name, call in calls.items()}

    def fastest(
        self, plans: Sequence[Plan], pytorch_plan: Callable[[str], Plan], force: bool
    ) -> Accepted:
        """With ``force``, a plan that is right is accepted whatever its time and memory."""
        peers, started = self._peers(), {}
        for plan in plans:
            try:
                started[plan.name] = self.started(plan)
            except Rejected as reason:
                self._reject(plan.name, reason)
        calls = peers | {name: self._call(built.module) for name, built in started.items()}
        samples, peaks = self._measure(calls, RANKING_ROUNDS)
        ranking = sorted(calls, key=lambda name: statistics.median(samples[name]))
        ours = [plan for name in ranking for plan in plans if plan.name == name]
        for plan in [*ours, *(pytorch_plan(name) for name in ranking if name in peers)]:
            must_win = plan in ours and not force
            try:
                if must_win:
                    _require_gain(plan.name, samples, peaks)
                built = started.get(plan.name) or self.started(plan)
                verdict = self.verified(plan, built)
                # The ranking favours lucky samples, so the figure comes from new ones.
                rounds = _final_rounds(plan.name, samples, self.job.device)
                final = self._measure(peers | {OURS: self._call(built.module)}, rounds)
                if must_win:
                    _require_gain(OURS, *final)
                elif plan.graphs and plan not in ours:
                    _require_lead_over_eager(final[0])
                return Accepted(plan, built, verdict, *final)
            except Exception as error:
                if not plan.graphs or not (isinstance(error, Rejected) or is_out_of_memory(error)):
                    raise
                self._reject(plan.name, error if isinstance(error, Rejected) else describe(error))
        raise AssertionError("the original code is always accepted")


def _final_rounds(name: str, samples: dict[str, list[float]], device: torch.device) -> int:
    is_close = speedup(samples[best_peer(samples)], samples[name]).median < CLOSE_RACE
    return CLOSE_RACE_ROUNDS if is_close and device.type == "cuda" else FINAL_ROUNDS


def _require_gain(name: str, samples: dict[str, list[float]], peaks: dict[str, int | None]) -> None:
    peer = best_peer(samples)
    if (gain := speedup(samples[peer], samples[name]).median) < LEAST_GAIN:
        raise Rejected(f"no gain: it runs at {gain:.2f} times the speed of {peer}")
    # Where the best peer needs more than eager, refusing this plan would save nothing.
    if (peaks[name] or 0) > max(peaks[EAGER] or 0, peaks[peer] or 0):
        raise Rejected(f"it needs {peaks[name]} bytes at its peak, and eager {peaks[EAGER]}")


def _require_lead_over_eager(samples: dict[str, list[float]]) -> None:
    if (gain := speedup(samples[EAGER], samples[OURS]).median) < 1:
        raise Rejected(f"behind its guards it runs at {gain:.2f} times the speed of eager")
