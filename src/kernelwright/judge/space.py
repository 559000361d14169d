"""How much of a hearing fits on the card."""

import enum
from dataclasses import dataclass

# Copies that three processes may hold at once when calls come in batches.
COPIES_OF_TENSORS, COPIES_OF_TEMPORARIES = 24, 5
COMPARISON_BYTES = 2**31  # one chunk of each tensor, and its errors in float64


class Space(enum.StrEnum):
    AMPLE = enum.auto()
    TIGHT = enum.auto()  # one call at a time, and whoever is idle gives its memory back
    SHORT = enum.auto()  # and the supervisor's copies lie on the host, which takes minutes


@dataclass(frozen=True)
class Footprint:
    """Bytes that one call of the reference needs."""

    inputs: int
    weights: int
    outputs: int
    temporaries: int

    def space(self, free: int) -> Space:
        tensors = self.inputs + self.weights + self.outputs
        if COPIES_OF_TENSORS * tensors + COPIES_OF_TEMPORARIES * self.temporaries <= free:
            return Space.AMPLE
        # The peak is the float64 run that checks a timed call.
        windows = 2 * max(self.inputs + self.weights, self.outputs)
        held = self.inputs + 2 * self.outputs + 4 * self.weights  # two results, and two runners
        needed = windows + held + 2 * (tensors + self.temporaries) + COMPARISON_BYTES
        return Space.TIGHT if needed <= free else Space.SHORT
