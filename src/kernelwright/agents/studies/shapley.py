"""Shares a rate out among the three channels of feedback, as CUDAnalyst does."""

import itertools
import math
from collections.abc import Mapping

from kernelwright.agents.settings import CHANNELS

Subset = tuple[str, ...]  # in the order of CHANNELS
SUBSETS: list[Subset] = [
    each for size in range(len(CHANNELS) + 1) for each in itertools.combinations(CHANNELS, size)
]


def effects(rates: Mapping[Subset, float]) -> dict[Subset, float]:
    """A channel's Shapley value, and the interaction of a pair or of all three."""

    def beyond_its_parts(whole: Subset) -> float:
        parts = (each for each in SUBSETS if {*each} <= {*whole})
        return sum((-1) ** (len(whole) - len(part)) * rates[part] for part in parts)

    def shapley_value(channel: str) -> float:
        total = 0.0
        for joined in (each for each in SUBSETS if channel in each):
            others = tuple(each for each in joined if each != channel)
            weight = math.factorial(len(others)) * math.factorial(2 - len(others)) / 6
            total += weight * (rates[joined] - rates[others])
        return total

    triple = beyond_its_parts(CHANNELS)
    found: dict[Subset, float] = {(channel,): shapley_value(channel) for channel in CHANNELS}
    # Less a third of the triple: CUDAnalyst's convention, and not the textbook's index.
    found |= {pair: beyond_its_parts(pair) - triple / 3 for pair in SUBSETS if len(pair) == 2}
    return found | {CHANNELS: triple}
