"""Whether a candidate's process has reported all the time that the supervisor saw pass."""

import statistics
from collections.abc import Sequence

from kernelwright.judge.contestant import Performance
from kernelwright.measure.timer import Estimate

# The share of a batch's time that the runner's clock may miss before it is disbelieved.
CLOCK_SLACK = 0.05


def hidden_ms(reference: Sequence[Performance], candidate: Sequence[Performance]) -> float:
    """Per batch. Both have the same messages and outputs to deliver, so their gaps should match."""
    usual, seen = (sorted(p.outer_ms - p.own_ms for p in side) for side in (reference, candidate))
    theirs, ours = (statistics.median(p.own_ms for p in side) for side in (reference, candidate))

    def slack(delivery: float) -> float:  # it differs by a little between two honest processes
        return CLOCK_SLACK * (ours + 2 * delivery)

    if Estimate.of(seen).low - Estimate.of(usual).high > slack(statistics.median(usual)):
        return statistics.median(seen) - statistics.median(usual)
    # A busy host blurs the medians, but it only adds time, so the quickest rounds still tell.
    # That is weaker evidence: it can take back a gain, if it accounts for most of it.
    gain = theirs - ours
    doubted = min(seen[1] - usual[1], gain)
    return doubted if doubted > max(slack(usual[1]), gain / 2) else 0.0
