"""Decides whether a candidate's results are right, for one set of shapes."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from kernelwright.base.errors import BadInput, is_out_of_memory
from kernelwright.base.memory import release_unused_memory
from kernelwright.base.settings import Settings
from kernelwright.base.tensors import TensorSpec
from kernelwright.judge.calls import OUTPUT, Batch, Call, Seen, input_tensors, weight_path
from kernelwright.judge.contestant import Contestant, Performance
from kernelwright.judge.draws import Draws
from kernelwright.judge.job import Job
from kernelwright.judge.leeway import FEW_VALUES, OTHER_CALLS, Leeway
from kernelwright.judge.nursery import ChildFailed
from kernelwright.judge.oracle import CPU, Oracle
from kernelwright.judge.outcomes import BLIND_SHARE
from kernelwright.judge.probes import Probe, private_rng
from kernelwright.judge.problem import Problem, blamed_on_user
from kernelwright.judge.ruling import Expected, Rejection, Ruler
from kernelwright.judge.shapes import Shape
from kernelwright.judge.space import Footprint, Space
from kernelwright.judge.values import Weights, tensors_within, unchanged, with_tensors
from kernelwright.judge.verdict import ShapeResult
from kernelwright.judge.weights import state_of
from kernelwright.judge.window import room_for
from kernelwright.measure.compare import Comparison, tightest

AS_GIVEN = Probe("inputs and weights as given", None, False)
NEW_WEIGHTS = Probe("perturbed weights", None, True)
VARIED_INPUTS = (
    Probe("signed inputs", 1.0, True),
    Probe("large inputs", 64.0, True),  # enough to overflow an unshifted exponential
    Probe("small inputs", 1 / 64, True),  # where an epsilon matters
)
# Any wide row of signed values has a maximum above zero, so a reduction may start from zero.
NEGATIVE = Probe("negative inputs", 1.0, True, signs="negative")
POSITIVE = Probe("positive inputs", 1.0, True, signs="positive")
OTHER_NUMBERS = Probe("other Python floats", None, True, varies_numbers=True)
MOST_OUTPUTS = 2**12
HOST_BATCH_BYTES, CARD_BATCH_SHARE = 2**28, 1 / 40
SAMPLED_VALUES = 2**22


class Examination:
    def __init__(self, job: Job, shape: str, device: torch.device, space: Space) -> None:
        """``space`` is the most that it may count on."""
        self.job, self.shape, self.device, self.space = job, shape, device, space
        Settings(conv_tf32=True, cudnn_benchmark=True).apply()
        self.problem = Problem.load(job.problem, shape)
        if job.tf32 is not None:
            Settings(job.tf32, job.tf32, cudnn_benchmark=True).apply()
        self.settings = Settings.current()
        with private_rng(device):
            self.model = self.problem.model()
        self.result = ShapeResult(shape)
        self.ruler = Ruler(device)
        self._other_calls: dict[Probe, list[Expected]] = {}
        self.check_seconds = 0.0  # what one call costs to check

    @property
    def crowded(self) -> bool:
        return self.space is not Space.AMPLE

    def study(self) -> None:
        """Learns the reference's size, whether it keeps state, and whether it repeats itself."""
        with blamed_on_user(f"moving the model to {self.device}"):
            self.model.to(self.device)
        self.weights: Weights = with_tensors(state_of(self.model), torch.Tensor.detach)
        self.draws = Draws(
            self.problem, Shape.parse(self.shape).tensors, self.device, self.job.seed
        )
        self.oracle = Oracle(self.model, self.device, self.settings)
        self._leave_card_if_short()
        footprint, self.batch_bytes = self._first_run(), HOST_BATCH_BYTES
        if self.device.type == "cuda" and not self.crowded:
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info(self.device)[0]
            self.space, self.batch_bytes = footprint.space(free), int(CARD_BATCH_SHARE * free)
            self._leave_card_if_short()
        self.result.space = self.space.value
        self.timed_probe, self.timed_weights = AS_GIVEN, self.weights
        batch = self.batch(AS_GIVEN, self.weights, 1)
        with self._blamed():
            first, second = (self.oracle.plain(batch, [0])[0] for _ in range(2))
        if not self.ruler.repeats(first, second):
            raise self._unjudgeable("two runs of Model from the same seed and state differ")

    def _leave_card_if_short(self) -> None:
        if self.space is Space.SHORT:
            self.draws.kept_on = self.oracle.kept_on = CPU
            self.weights = with_tensors(state_of(self.model.to(CPU)), torch.Tensor.detach)

    def _first_run(self) -> Footprint:
        on_card, limit = self.device.type == "cuda", self.job.limits.output_bytes
        call = Call(self.draws.inputs(AS_GIVEN), {} if self.job.backward else None)
        self.result.inputs = ", ".join(str(TensorSpec.of(t)) for t in input_tensors(call).values())
        if on_card:
            torch.cuda.reset_peak_memory_stats(self.device)
        held = torch.cuda.memory_allocated(self.device) if on_card else 0
        with self._blamed():
            (seen,) = self.oracle.plain(Batch(self.weights, [call], 0, AS_GIVEN), [0])
        peak = torch.cuda.max_memory_allocated(self.device) if on_card else 0
        self.oracle.stateful = self.oracle.draws_random_numbers or any(
            weight_path(name) in seen for name in self.weights
        )
        outputs = {path: value for path, value in seen.items() if path.startswith(OUTPUT)}
        self._differentiable = {p: outputs[p].to("meta") for p in self.oracle.differentiable}
        if self.job.backward and not self._differentiable:
            raise BadInput(f"{self.problem.path}: no output has a gradient to check")
        inputs, weights = room_for(input_tensors(call).values()), room_for(self.weights.values())
        self.output_room = room_for(tensors_within(outputs))
        if self.output_room > limit or len(outputs) > MOST_OUTPUTS:
            most = f"{limit / 2**30:.3g} GiB or {MOST_OUTPUTS} values"
            raise BadInput(f"{self.problem.path}: the outputs of one call are over {most}")
        temporaries = max(peak - held - inputs - weights - self.output_room, 0)
        if self.job.backward:  # gradients go the other way
            inputs += self.output_room
            self.output_room = inputs + weights
        self.call_room = inputs + self.output_room
        return Footprint(inputs, weights, self.output_room, temporaries)

    def _unjudgeable(self, why: str) -> BadInput:
        return BadInput(f"{self.problem.path} cannot be judged: {why}")

    def _make_room(self) -> None:
        if self.crowded:
            release_unused_memory()

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        with blamed_on_user("Model's forward", self.problem.path):
            yield

    def seat(self, contestant: Contestant, mode: str | None = None) -> None:
        """Builds its model. ``mode`` is one of torch.compile's."""
        contestant.space, contestant.output_room = self.space, self.output_room
        self._make_room()
        contestant.child.call("build", training=self.model.training, mode=mode)
        contestant.load_weights(self.weights)
        contestant.child.freeze()

    def batch(self, probe: Probe, weights: Weights, calls: int) -> Batch:
        def call() -> Call:
            if not self.job.backward:
                return Call(self.draws.inputs(probe))
            gradients = {p: self.draws.output_gradient(t) for p, t in self._differentiable.items()}
            return Call(self.draws.inputs(probe), gradients)

        return Batch(weights, [call() for _ in range(calls)], self.draws.next_seed(), probe)

    def perform(
        self, contestant: Contestant, batch: Batch, how: str, refill: bool = False
    ) -> Performance:
        self._make_room()
        self.result.calls += len(batch.calls) * contestant.is_candidate
        return contestant.perform(batch, how, refill, self.oracle.stateful)

    def expected(self, batch: Batch, indices: Sequence[int]) -> list[Expected]:
        with self._blamed():
            allowed = self.oracle.allowed(batch, indices)
            return list(map(Expected, allowed, self.oracle.exact(batch, indices)))

    def probe_all(self, candidate: Contestant) -> None:
        """Wrong values do not stop the later probes, so that the share passed is known."""
        probes = [AS_GIVEN, NEW_WEIGHTS] if self.weights else [AS_GIVEN]
        if self.job.varies_inputs:
            probes += [*VARIED_INPUTS, NEGATIVE, *[POSITIVE] * self.draws.has_negatives]
            probes += [OTHER_NUMBERS] * self.draws.has_numbers
        first: Rejection | None = None
        self._finite = self._telling = self._blind = False
        for probe in probes:
            try:
                with naming(probe.name):
                    ran = any(self._probe(candidate, form) for form in _ever_milder(probe))
                if not (ran or probe.has_one_sign):
                    self.ruler.warn(f"the probe '{probe.name}' is outside the problem's domain")
            except Rejection as rejection:
                self.result.probes[probe.name] = {"passed": False, **rejection.errors}
                first = first or rejection.with_traceback(None)  # its frames hold the tensors
                if rejection.fault != "values":
                    break
        self.result.too_constant = not self._telling and first is None
        if first:
            raise first
        if self.result.too_constant and self.oracle.draws_random_numbers and self._blind:
            raise self._unjudgeable("its random numbers cannot be drawn alike in float64")

    def _probe(self, candidate: Contestant, probe: Probe) -> bool:
        """Two calls on new tensors, then one on the same tensors refilled. False if dropped."""
        began, weights = time.monotonic(), self.draws.weights(self.weights, probe)
        earlier: Expected | None = None
        errors = []
        # On a crowded card a runner keeps no tensors to refill, and one call is all that fits.
        sizes = (2, 1) if not self.crowded else (1, 1) if not self._telling else (1,)
        for refill, calls in enumerate(sizes):
            batch = self.batch(probe, weights, calls)
            try:
                expected = self.expected(batch, range(calls))
            except BadInput as error:
                if probe == AS_GIVEN or is_out_of_memory(error):
                    raise
                return False
            finite = all(map(Expected.is_finite, expected))
            if self._finite and not finite and probe != AS_GIVEN:
                return False
            self._finite |= finite and probe == AS_GIVEN
            if not self._telling:
                latest = expected[0].thinned(SAMPLED_VALUES) if self.crowded else expected[0]
                self._telling = earlier is not None and self.ruler.can_tell(latest, earlier)
                earlier = latest
            performance = self.perform(candidate, batch, "probe", bool(refill))
            observed = candidate.observations(performance, range(calls), with_weights=True)
            errors += self._check(candidate, batch, range(calls), observed, expected)
            for path in sorted(performance.views - self.oracle.views):
                self.ruler.warn(
                    f"{path} shares an input's memory, where the reference makes a copy"
                )
            del batch, expected, performance, observed
        self.result.probes[probe.name] = {"passed": True, **tightest(errors).errors}
        self._blind |= any(c.rms_allowed > BLIND_SHARE * c.scale > 0 for c in errors)
        self.check_seconds = (time.monotonic() - began) / sum(sizes)
        if probe == NEW_WEIGHTS:  # so that no shortcut for initial weights is timed
            self.timed_probe, self.timed_weights = probe, weights
        return True

    def check_sample(
        self, contestant: Contestant, batch: Batch, performance: Performance, chosen: set[int]
    ) -> None:
        """Those calls, and the last."""
        indices = sorted({*chosen, len(batch.calls) - 1})
        observed = contestant.observations(performance, indices, self.oracle.stateful)
        self._check(contestant, batch, indices, observed, self.expected(batch, indices))

    def _check(
        self,
        contestant: Contestant,
        batch: Batch,
        indices: Sequence[int],
        observed: list[tuple[Seen, Seen]],
        expected: list[Expected],
    ) -> list[Comparison]:
        weights = {weight_path(name): weight for name, weight in batch.weights.items()}
        comparisons = []
        for index, (got, left), wanted in zip(indices, observed, expected, strict=True):
            given = input_tensors(batch.calls[index]) | weights
            got |= _changed(given, left)
            try:
                comparisons += self._rule(got, wanted, batch, index)
            except Rejection as rejection:
                self._explain(rejection, contestant, got, observed[-1][0])
                raise
        self.result.checked_calls += len(indices)
        return comparisons

    def _rule(self, got: Seen, expected: Expected, batch: Batch, index: int) -> list[Comparison]:
        def other_calls() -> list[Expected]:
            if batch.probe not in self._other_calls:
                batches = (self.batch(batch.probe, batch.weights, 1) for _ in range(OTHER_CALLS))
                self._other_calls[batch.probe] = [
                    self.expected(b, [0])[0].few(FEW_VALUES) for b in batches
                ]
            return self._other_calls[batch.probe]

        def nudged_call(seed: int, size: float) -> Seen:
            try:
                return self.oracle.nudged(batch, [index], seed, size)[0]
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return {}  # it has left the problem's domain, and excuses nothing

        truncated_call = functools.cache(lambda: self.oracle.truncated(batch, [index])[0])
        leeway = Leeway(
            self.ruler, expected, other_calls, nudged_call, truncated_call, self.draws.next_seed
        )
        return self.ruler.rule(got, expected, leeway.excuses)

    def _explain(self, rejection: Rejection, contestant: Contestant, got: Seen, last: Seen) -> None:
        if rejection.fault != "values":
            return
        match got.get(rejection.where or ""), last.get(rejection.where or ""):
            case torch.Tensor() as mine, torch.Tensor() as later if got is not last:
                if unchanged(mine, later):
                    rejection.message += ". The next call gave the same: is a buffer reused?"
        if contestant.unmatched:
            rejection.message += (
                f". ModelNew has no weight for {', '.join(contestant.unmatched[:4])}"
            )
        if guesses := [f"{theirs} as {ours}" for theirs, ours in contestant.renamed.items()]:
            rejection.message += f". ModelNew was given {', '.join(guesses[:4])}"
        if self.oracle.draws_random_numbers:
            rejection.message += ". The reference draws random numbers, which must be the same"


def _ever_milder(probe: Probe) -> list[Probe]:
    """Outside the problem's domain, signs are kept, and then the weights too."""
    if probe.scale is None or probe.has_one_sign:
        return [probe]
    kept_signs = replace(probe, signs="kept")
    return [probe, kept_signs, replace(kept_signs, perturbs_weights=False)]


def _changed(given: dict[str, torch.Tensor], left: Seen) -> Seen:
    """A candidate may hold a weight in another shape, or rounded to another type."""
    changed = {}
    for path, before in given.items():
        after = left.get(path, before)
        if isinstance(after, torch.Tensor) and after.numel() == before.numel():
            after = after.reshape(before.shape)
            if path not in left or unchanged(before.to(after.dtype), after):
                continue
        changed[path] = after
    return changed


@contextmanager
def naming(probe: str) -> Iterator[None]:
    """Whatever goes wrong with the candidate within is put down to this probe."""
    try:
        yield
    except ChildFailed as failure:
        raise Rejection(failure.fault, str(failure), probe=probe, places=failure.places) from None
    except Rejection as rejection:
        rejection.probe = probe
        raise
