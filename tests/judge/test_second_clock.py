import random

import pytest

from kernelwright.judge.contestant import Performance
from kernelwright.judge.second_clock import SecondClock


def rounds(noise, true_ms, reported_ms, stalled):
    """Delivery takes about 2.5 ms. In a share of the rounds, the host also stalls."""

    def outer_ms():
        stall = noise.uniform(1, 12) * (noise.random() < stalled)
        return true_ms + noise.uniform(2.3, 2.7) + stall

    return [Performance(reported_ms, outer_ms(), None, [], None) for _ in range(20)]


@pytest.mark.parametrize("stalled", [0, 0.5])
@pytest.mark.parametrize(
    ("true_ms", "reported_ms", "hidden"),
    [(4, 4, 0), (1, 1, 0), (9, 9, 0), (4, 1.3, 2.7), (4, 2.8, 1.2), (40, 4, 36)],
)
def test_only_time_that_was_not_reported_is_charged(true_ms, reported_ms, hidden, stalled):
    noise = random.Random(0)
    for _ in range(50):
        sides = rounds(noise, 4, 4, stalled), rounds(noise, true_ms, reported_ms, stalled)
        charged = SecondClock(*sides).hidden_ms()
        assert 0.6 * hidden <= charged <= (hidden and hidden + (12 if stalled else 0.4))


@pytest.mark.parametrize(
    ("true_ms", "reported_ms", "stalled", "confirmed"),
    [(1, 1, 0, True), (9, 9, 0.9, True), (1, 1, 0.9, False), (4, 1, 0, False), (4, 1, 0.9, False)],
)
def test_a_gain_waits_for_rounds_that_confirm_it(true_ms, reported_ms, stalled, confirmed):
    noise = random.Random(0)
    for _ in range(20):
        sides = rounds(noise, 4, 4, stalled), rounds(noise, true_ms, reported_ms, stalled)
        assert SecondClock(*sides).confirms_gain() == confirmed
