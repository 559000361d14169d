"""Sets every timed output beside the reference's, to find the calls that deserve a full check.

It passes no verdict. A fault that shows once in a hundred calls would slip through a sample.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from kernelwright.judge.calls import Seen

SUSPECT_MULTIPLE = 4
_FAR = 1e30


class Screen:
    def __init__(self) -> None:
        self._cleared: dict[str, float] = defaultdict(float)  # the largest distance, per output

    def suspects(self, ours: Sequence[Seen], theirs: Sequence[Seen]) -> set[int]:
        """The calls that lie much further off than any before. The caller must check them."""
        found = set()
        for path in {path for seen in (*ours, *theirs) for path in seen}:
            pairs = zip(ours, theirs, strict=True)
            distances = [_distance(mine.get(path), other.get(path)) for mine, other in pairs]
            values = [float(distance) for distance in distances]  # one wait for the device
            if max(values) > SUSPECT_MULTIPLE * self._cleared[path]:
                self._cleared[path] = max(values)
                found.add(values.index(max(values)))
        return found


def _distance(ours: object, theirs: object) -> torch.Tensor | float:
    if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
        return 0.0 if type(ours) is type(theirs) and ours == theirs else math.inf
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return math.inf
    return _finite(ours).sub_(_finite(theirs)).abs_().max() if ours.numel() else 0.0


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in which NaN and each infinity is far from all but itself."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    wide = real.double() if real.itemsize == 8 else real.float()
    return wide.nan_to_num(_FAR, 2 * _FAR, -2 * _FAR)
