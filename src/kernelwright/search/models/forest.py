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
    importances,
    named,
    residuals,
    schedule_numbers,
)

THREADS = 4


def _table(examples: Sequence[Example]) -> Array:
    steps = [schedule_numbers(Schedule.parse(each.candidate)) for each in examples]
    return np.hstack([named(examples, (*REGION, *HARDWARE, *LOWERED)), steps])


class Forest:
    def __init__(self, examples: Sequence[Example]) -> None:
        from sklearn.ensemble import ExtraTreesRegressor  # its import takes a second

        trees = ExtraTreesRegressor(64, min_samples_leaf=2, max_features=0.3, random_state=0)
        trees.set_params(n_jobs=THREADS).fit(
            _table(examples), residuals(examples), importances(examples)
        )
        self._trees = trees.set_params(n_jobs=1)  # threads would add the trees up in any order

    def corrections(self, examples: Sequence[Example]) -> Array:
        return self._trees.predict(_table(examples))
