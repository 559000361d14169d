"""A second look at values over the tolerance, where one run of the reference is a poor guide."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.judge.calls import Seen
from kernelwright.judge.outcomes import BLIND_SHARE
from kernelwright.judge.ruling import Expected, Ruler
from kernelwright.judge.values import is_float
from kernelwright.measure.compare import RMS_MULTIPLE, Comparison

NOISE_MULTIPLE = 16
FEW_VALUES, OTHER_CALLS = 64, 16
TRUNCATION_MULTIPLE = 1.5  # on signed data, bfloat16 has three times truncation's error
NUDGES = 4
FLIPPED_SHARE = 0.05  # of the output's scale: ties that fall otherwise change no more than this
JUMP = 8  # times what a nudge moves a smooth function by


@dataclass
class Leeway:
    ruler: Ruler
    expected: Expected
    other_calls: Callable[[], list[Expected]]  # on new inputs of the same kind
    nudged_call: Callable[[int, float], Seen]  # from a seed, and a relative size
    truncated_call: Callable[[], Seen]  # empty where TF32 is not allowed
    next_seed: Callable[[], int]

    def excuses(self, path: str, ours: torch.Tensor, found: Comparison) -> bool:
        if not is_float(ours):
            return not ours.is_floating_point() and self._ties_explain_indices(path, ours)
        if not found.worst_error:  # the fault is a NaN or an infinity
            return False
        if self._truncation_explains(path, ours):
            return True
        # The true value cancels to nothing, so both results are rounding noise alone.
        if (
            found.rms_allowed > RMS_MULTIPLE * BLIND_SHARE * found.scale
            and ours.numel() >= FEW_VALUES
        ):
            return found.worst_error <= NOISE_MULTIPLE * found.worst_allowed
        # Among few values, the reference may be nearly exact by luck.
        if ours.numel() < FEW_VALUES and found.worst_error <= self._usual_allowance(path):
            return True
        return found.rms_error < FLIPPED_SHARE * found.scale and self._ties_explain(
            path, ours, found.scale
        )

    def _own_error(self, path: str, expected: Expected) -> Comparison:
        return self.ruler.compare_one(path, expected.allowed[path], expected)

    def _truncation_explains(self, path: str, ours: torch.Tensor) -> bool:
        """``tl.dot`` truncates to TF32, and on data of one sign those errors do not average out."""
        if path not in (truncated := self.truncated_call()):
            return False
        expected = Expected(truncated, self.expected.exact)
        found = self.ruler.compare_one(path, ours, expected)
        most = TRUNCATION_MULTIPLE * self._own_error(path, expected).rms_error
        return not found.failure and found.rms_error <= most

    def _usual_allowance(self, path: str) -> float:
        others = [other for other in self.other_calls() if is_float(other.allowed.get(path))]
        return max((self._own_error(path, other).worst_allowed for other in others), default=0.0)

    @functools.cached_property
    def _nudge(self) -> float:
        """Half of the relative error that the first output may have."""
        floats = (path for path, value in self.expected.allowed.items() if is_float(value))
        own = next((self._own_error(path, self.expected) for path in floats), Comparison())
        return min(own.rms_allowed / own.scale / 2, 2.0**-7) if own.scale else 2.0**-17

    def _nudged(self, path: str) -> Iterator[torch.Tensor]:
        """A ReLU's gradient, a floor or an argmax may fall either way at a near tie.

        Such places show when the inputs move by a rounding error, one way and then the other.
        """
        seeds, shape = [self.next_seed() for _ in range(NUDGES)], self.expected.allowed[path].shape
        calls = itertools.product(seeds, (self._nudge, -self._nudge))
        # Unlike a loop here, this holds no result while the next is made.
        results: Iterator[Any] = (self.nudged_call(*call).get(path) for call in calls)
        return filter(lambda nudged: nudged is not None and nudged.shape == shape, results)

    def _ties_explain(self, path: str, ours: torch.Tensor, scale: float) -> bool:
        theirs = self.expected.allowed[path]

        def ties(nudged: torch.Tensor) -> torch.Tensor | None:
            moved = (nudged - theirs).abs_().nan_to_num_(0.0, 0.0)
            norm = float(torch.linalg.vector_norm(moved.float()))
            if norm > FLIPPED_SHARE * scale * math.sqrt(moved.numel()):
                return None  # the reference tests its inputs for exact values
            jumps = moved > JUMP * self._nudge * scale
            return jumps.logical_and_((ours - theirs).abs_() <= moved.mul_(2))

        for tied in map(ties, self._nudged(path)):
            if tied is not None and tied.any():
                ours = torch.where(tied, theirs, ours)
                if not self.ruler.compare_one(path, ours, self.expected).failure:
                    return True
        return False

    def _ties_explain_indices(self, path: str, ours: torch.Tensor) -> bool:
        theirs = self.expected.allowed[path]
        most = max(FLIPPED_SHARE * theirs.numel(), 1)
        if ours.is_complex() or int((ours != theirs).sum()) > most:
            return False
        for nudged in self._nudged(path):
            if int((nudged != theirs).sum()) <= most:
                ours = torch.where(ours == nudged, theirs, ours)
        return not self.ruler.compare_one(path, ours, self.expected).failure
