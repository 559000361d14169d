"""Whether a candidate's process has reported all the time that the supervisor saw pass."""

import statistics
from collections.abc import Sequence

from kernelwright.judge.contestant import Performance
from kernelwright.measure.timer import Estimate

# The share of a batch's time that the runner's clock may miss before it is disbelieved.
CLOCK_SLACK = 0.05


class SecondClock:
    """Both sides have the same messages and outputs to deliver, so their gaps should match.

    A gap is the supervisor's time for a batch, less the runner's.
    """

    def __init__(self, reference: Sequence[Performance], candidate: Sequence[Performance]) -> None:
        sides = (reference, candidate)
        self.usual, self.seen = (sorted(p.outer_ms - p.own_ms for p in side) for side in sides)
        theirs, self.ours = (statistics.median(p.own_ms for p in side) for side in sides)
        self.gain = theirs - self.ours

    def _slack(self, delivery: float) -> float:  # it differs a little between two honest processes
        return CLOCK_SLACK * (self.ours + 2 * delivery)

    def hidden_ms(self) -> float:
        """Per batch."""
        usual, seen = Estimate.of(self.usual), Estimate.of(self.seen)
        if seen.low - usual.high > self._slack(usual.median):
            return seen.median - usual.median
        # A busy host blurs the medians, but it only adds time, so the quickest rounds still tell.
        # That is weaker evidence: it can take back a gain, if it accounts for most of it.
        doubted = min(self.seen[1] - self.usual[1], self.gain)
        return doubted if doubted > max(self._slack(self.usual[1]), self.gain / 2) else 0.0

    def confirms_gain(self) -> bool:
        """Whether the rounds so far rule out that half of a gain is unreported time."""
        usual, seen = Estimate.of(self.usual), Estimate.of(self.seen)
        slack = self._slack(usual.median)
        return self.gain <= slack or seen.high - usual.low <= max(slack, self.gain / 2)
