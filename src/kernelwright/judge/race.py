"""Times a candidate beside its baselines. Every call has new values, and may be checked."""

import math
import secrets
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from kernelwright.base.errors import BadInput
from kernelwright.judge.calls import Batch
from kernelwright.judge.contestant import Contestant, Performance
from kernelwright.judge.examination import Examination
from kernelwright.judge.nursery import ChildFailed
from kernelwright.judge.ruling import Rejection
from kernelwright.judge.screen import Screen
from kernelwright.judge.second_clock import SecondClock
from kernelwright.judge.space import Space
from kernelwright.judge.verdict import CANDIDATE, REFERENCE
from kernelwright.measure.timer import Estimate, speedup

BATCH_MS, LONGEST_BATCH_MS = 3.0, 100.0  # for the fastest contestant, and for the slowest
MOST_CALLS, MOST_STATEFUL_CALLS = 32, 12
FEWEST_ROUNDS, USUAL_ROUNDS, MANY_ROUNDS = 6, 12, 60
ROUNDS_BETWEEN_LATE_LOOKS = 20  # each look at the interval is a chance to stop on a lucky streak
NARROW_ENOUGH = 1.03  # the ratio of an interval's ends
TOO_WIDE = 1.15
REPEAT_SECONDS, SLOW_RACE_SECONDS, CHECKING_SECONDS = 2.0, 10.0, 0.5
DOUBT_SECONDS = 5.0  # for a gain that the second clock has yet to confirm
FEWEST_CALLS = 32
LATE_CHECK_SHARE, SAMPLED_CALLS = 0.2, 2
_random = secrets.SystemRandom()


class Race:
    def __init__(self, examination: Examination, contestants: Mapping[str, Contestant]) -> None:
        self.exam, self.contestants = examination, contestants
        self.rounds, self.screen = 0, Screen()

    def _round(self, calls: int, how: str = "time", last: bool = False) -> dict[str, Performance]:
        exam, weights = self.exam, self.exam.timed_weights
        if not exam.draws.are_fresh:  # then only new weights make an old result useless
            weights = exam.draws.weights(exam.weights, exam.timed_probe)
        batch, refill = exam.batch(exam.timed_probe, weights, calls), _random.random() < 0.5
        names = [CANDIDATE] if how == "profile" else list(self.contestants)
        performances, checked = {}, last or self._affords_check()
        for name in _random.sample(names, len(names)):
            with blaming_baseline(name):
                performances[name] = exam.perform(self.contestants[name], batch, how, refill)
                # On a crowded card, a runner that rests lets go of its inputs.
                if checked and exam.crowded and name == CANDIDATE:
                    exam.check_sample(self.contestants[name], batch, performances[name], set())
                self.contestants[name].rest()
            if exam.crowded:
                performances[name] = _without_outputs(performances[name])
        if not exam.crowded:
            self._check(batch, performances, checked)
        return {name: _without_outputs(each) for name, each in performances.items()}

    def _affords_check(self) -> bool:
        """Cheap checks are always made at first. Of the rest, no candidate can know which."""
        self.rounds += 1
        if self.exam.space is Space.TIGHT:  # there is no room to screen its calls
            return True
        if self.rounds > USUAL_ROUNDS or self.exam.crowded:
            return _random.random() < LATE_CHECK_SHARE
        cost = 2 * self.exam.check_seconds * USUAL_ROUNDS
        return _random.random() < max(CHECKING_SECONDS / cost, 2 * LATE_CHECK_SHARE)

    def _check(self, batch: Batch, performances: dict[str, Performance], sampled: bool) -> None:
        """Which calls are checked is chosen now that all have been made."""
        candidate, last = self.contestants[CANDIDATE], len(batch.calls) - 1
        if REFERENCE in performances:
            chosen = self.screen.suspects(
                *(self.contestants[n].outputs(performances[n]) for n in (CANDIDATE, REFERENCE))
            )
            chosen.update(_random.sample(range(last), min(SAMPLED_CALLS * sampled, last)))
        else:
            chosen = set(range(last) if sampled else ())
        if chosen or sampled:
            self.exam.check_sample(candidate, batch, performances[CANDIDATE], chosen)

    def _calls_per_batch(self, per_call_ms: list[float]) -> int:
        exam = self.exam
        if exam.crowded or not exam.draws.are_fresh:
            return 1
        wanted = 1 + math.ceil(BATCH_MS / min(per_call_ms))  # with the lead-in
        most = MOST_STATEFUL_CALLS if exam.oracle.stateful else MOST_CALLS
        in_time = math.ceil(LONGEST_BATCH_MS / max(per_call_ms))
        in_memory = max(exam.batch_bytes // max(exam.call_room, 1), 2)
        return min(wanted, most, in_time, in_memory)

    def repeat(self) -> None:
        """For a candidate that is not timed: right for the first few calls is not enough."""
        deadline = time.monotonic() + REPEAT_SECONDS
        while self.exam.result.calls < FEWEST_CALLS and time.monotonic() < deadline:
            self._round(1 if self.exam.crowded else 4, last=True)

    def run(self) -> None:
        result, calls = self.exam.result, 1
        # These rounds also warm up the allocators and the card.
        for _ in range(1 if self.exam.crowded else 2):
            calls = self._calls_per_batch([p.own_ms / calls for p in self._round(calls).values()])
        self._round(calls)
        rounds: list[dict[str, Performance]] = []
        began = time.monotonic()
        while not self._is_enough(rounds, time.monotonic() - began):
            rounds.append(self._round(calls))
        self._round(calls, last=True)  # the last of all is always checked
        samples = {name: [r[name].own_ms / calls for r in rounds] for name in self.contestants}
        hidden = _second_clock(rounds).hidden_ms()
        result.clocks_agree = not hidden
        samples[CANDIDATE] = [ms + hidden / calls for ms in samples[CANDIDATE]]
        gain = speedup(samples[REFERENCE], samples[CANDIDATE])
        result.samples_ms, result.speedup = samples, _credited(gain)
        if gain.high / gain.low > TOO_WIDE:
            self.exam.ruler.warn(
                "the timings are noisy: no gain above the interval's low end counts"
            )
        result.speedup_interval = [gain.low, gain.high]
        if self.exam.job.best_baseline:
            baselines = [name for name in samples if name != CANDIDATE]
            result.best_baseline = min(baselines, key=lambda name: statistics.median(samples[name]))
            over_best = speedup(samples[result.best_baseline], samples[CANDIDATE])
            result.speedup_over_best = _credited(over_best)

    def _is_enough(self, rounds: list[dict[str, Performance]], seconds: float) -> bool:
        if len(rounds) < FEWEST_ROUNDS:
            return False
        left = self.contestants[CANDIDATE].child.seconds_left
        if len(rounds) < USUAL_ROUNDS or self.exam.result.calls < FEWEST_CALLS:
            return seconds > min(SLOW_RACE_SECONDS, left / 4)
        allowance = min(self.exam.job.timing_seconds, left / 4)
        if len(rounds) < MANY_ROUNDS:
            may_doubt = seconds <= min(DOUBT_SECONDS, left / 4)
            if may_doubt and not _second_clock(rounds).confirms_gain():
                return False
        elif len(rounds) % ROUNDS_BETWEEN_LATE_LOOKS:
            return seconds > allowance
        gain = speedup(*([r[name].own_ms for r in rounds] for name in (REFERENCE, CANDIDATE)))
        width = gain.high / gain.low
        # A wide interval is worth more time than one that is nearly narrow enough.
        return width < NARROW_ENOUGH or seconds > allowance / (2 if width < NARROW_ENOUGH**2 else 1)

    def profile(self) -> None:
        calls = 1 if self.exam.crowded else 2
        busy = self._round(calls, "profile")[CANDIDATE].busy_ms
        if busy and 0 <= busy[1] <= busy[0] < math.inf and busy[0] > 0:
            self.exam.result.kernel_ms = busy[0] / calls
            self.exam.result.own_kernel_share = busy[1] / busy[0]


def _without_outputs(performance: Performance) -> Performance:
    return replace(performance, outputs=[], delivered=None)


def _second_clock(rounds: list[dict[str, Performance]]) -> SecondClock:
    return SecondClock(*([r[name] for r in rounds] for name in (REFERENCE, CANDIDATE)))


def _credited(gain: Estimate) -> float:
    """The median, unless noise could pass for a gain."""
    if gain.high / gain.low <= TOO_WIDE:
        return gain.median
    return min(gain.median, max(gain.low, 1.0))


@contextmanager
def blaming_baseline(name: str) -> Iterator[None]:
    """A baseline's failure is never the candidate's."""
    try:
        yield
    except (ChildFailed, Rejection) as error:
        if name == CANDIDATE:
            raise
        what = error.message if isinstance(error, Rejection) else str(error)
        raise BadInput(
            f"the problem's Model, run as the baseline '{name}', failed: {what}"
        ) from error
