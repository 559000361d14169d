"""Builds a plan, and proves it on the whole model: it takes the planned path, and is right."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kernelwright.base.errors import describe
from kernelwright.base.progress import progress
from kernelwright.base.room import require_room
from kernelwright.judge.verify import Verdict
from kernelwright.measure.timer import Call
from kernelwright.optimizer.criteria import Peaks, Rejected, Samples
from kernelwright.optimizer.dropin import Built
from kernelwright.optimizer.first_calls import WARM_UP_CALLS, first_calls, preload_kernels
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.plan import AS_WRITTEN, Plan
from kernelwright.runtime.tracing import tracing_settings


@dataclass(frozen=True)
class Accepted:
    plan: Plan
    built: Built
    verdict: Verdict
    samples: Samples = field(default_factory=dict)  # by peer and for OURS
    peak_bytes: Peaks = field(default_factory=dict)
    # Speedups in the ranking, of the best plans with only algebra and with only kernels.
    # A plan without rewrites has none.
    parts: dict[str, float | None] | None = None
    # Our other plans, each with its time over this one's in the ranking.
    siblings: list[tuple[Plan, float]] = field(default_factory=list)


class Prover:
    """``build`` makes the very module that the user will get."""

    def __init__(self, job: Job, build: Callable[[Plan], Built]) -> None:
        self.job, self.build = job, build
        self.rejections: dict[str, str] = {}  # by the name of the plan or the peer
        self.misses_sizes = False  # the plan that was verified last
        with job.lock.held(brief=True):
            self.arguments = job.arguments()

    def _call(self, plan: Plan, built: Built) -> Call:
        """One module serves a plan with CUDA graphs and without, so that it is compiled once."""
        step = self.job.step(built.module, built.module, self.arguments)
        dispatcher, replayed = built.dispatchers[0], plan.guards.replayed

        def call() -> object:
            dispatcher.replayed = replayed
            return step()

        return call

    def _reject(self, name: str, reason: object) -> None:
        self.rejections[name] = str(reason)
        progress(f"dropped {name}: {reason}")

    def _record(self, plan: Plan, built: Built) -> None:
        first_calls(self.job, tracing_settings(), then=[self._call(plan, built)] * WARM_UP_CALLS)

    def started(self, plan: Plan) -> Built:
        """Raises Rejected unless the example takes the planned path."""
        progress(f"compiling the plan: {plan.name}")
        try:
            built = self.build(plan)
            if plan.guards.capability:
                preload_kernels(plan, built, self.job.device)
        except Exception as error:
            require_room(describe(error))
            raise Rejected(f"cannot be built: {describe(error)}") from error
        step = self.job.step(built.module, built.module, self.arguments)

        def direct_step() -> object:
            for replayer in built.dispatchers[0].replays:
                replayer.forget()  # its first call is a direct one
            return step()

        first_calls(self.job, tracing_settings(), direct_step)
        self._require_planned_path(built)
        return built

    def _require_planned_path(self, built: Built) -> None:
        if fallbacks := built.dispatchers[0].fallbacks:
            raise Rejected(f"it runs the original code: {next(iter(fallbacks))}")

    def verified(self, plan: Plan, built: Built) -> Verdict:
        """Raises Rejected on failure, except for the original code, which needs no proof."""
        progress(f"verifying {plan.name} against float64")
        dispatcher = built.dispatchers[0]
        dispatcher.replayed, before = plan.guards.replayed, dispatcher.planned_calls
        with tracing_settings():
            verdict = self.job.verify(built.module, plan.quantized)
            # Other kernels might agree on the probes by chance, as where noise rounds to zero.
            is_as_written = plan.name.startswith(AS_WRITTEN)
            if verdict.failure and is_as_written and self.job.equals_eager(built.module):
                verdict = replace(verdict, failure=None, equals_eager=True)
        if verdict.failure and not plan.is_original:
            require_room(verdict.failure)  # a probe may have had to be compiled
            raise Rejected(verdict.failure)
        if not plan.is_original and dispatcher.planned_calls == before:
            self._require_planned_path(built)  # a probe may take another branch, but not all may
        self.misses_sizes = bool(self.job.smaller and dispatcher.fallbacks)
        if self.misses_sizes:
            self._reject(f"{plan.name}, at some sizes or values", next(iter(dispatcher.fallbacks)))
        return verdict

    def unmeasured(self, plan: Plan) -> Accepted | None:
        try:
            built = self.started(plan)
            return Accepted(plan, built, self.verified(plan, built))
        except Rejected as reason:
            self._reject(plan.name, reason)
            return None
