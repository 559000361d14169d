"""A forest over the region, the schedule, its lowering and the card."""

from collections.abc import Sequence

import numpy as np

from kernelwright.base.store import Example
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.search.models.features import (
    HARDWARE,
    LOWERED,
    REGION,
    Array,
    named,
    residuals,
    schedule_numbers,
)


def _table(examples: Sequence[Example]) -> Array:
    steps = [schedule_numbers(Schedule.parse(each.candidate)) for each in examples]
    return np.hstack([named(examples, (*REGION, *HARDWARE, *LOWERED)), steps])


class Forest:
    def __init__(self, examples: Sequence[Example]) -> None:
        from sklearn.ensemble import ExtraTreesRegressor  # its import takes a second

        trees = ExtraTreesRegressor(48, min_samples_leaf=2, max_features=0.5, random_state=0)
        self._trees = trees.fit(_table(examples), residuals(examples))

    def corrections(self, examples: Sequence[Example]) -> Array:
        return self._trees.predict(_table(examples))
