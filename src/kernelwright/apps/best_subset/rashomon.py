"""All models that are nearly as good as the best."""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import check_scoring

from kernelwright.apps.arrays import refusals_as_bad_input


class Importance(NamedTuple):
    """For each feature. The last three are over all models, with zero where one does not use it."""

    share: np.ndarray  # of the models that use it
    least: np.ndarray  # rise of the mean loss when it is replaced by its mean
    mean: np.ndarray
    most: np.ndarray


@dataclass(frozen=True, eq=False)
class RashomonSet:
    """Models of k features each, best first. ``rashomon[i]`` is one as a fitted estimator."""

    supports: np.ndarray = field(repr=False)
    coefficients: np.ndarray = field(repr=False)  # of those features
    intercepts: np.ndarray = field(repr=False)
    objectives: np.ndarray
    complete: bool
    _fitted: Any = field(repr=False)

    def __len__(self) -> int:
        return len(self.objectives)

    def __getitem__(self, at: int) -> Any:
        model, parts = copy.copy(self._fitted), (self.supports, self.coefficients, self.intercepts)
        model._become(*(each[at] for each in parts), self.objectives[at])
        return model

    def scores(self, X: Any, y: Any, scoring: Any = None) -> np.ndarray:
        """``scoring`` is scikit-learn's, such as ``"roc_auc"``."""
        with refusals_as_bad_input():
            scorer = check_scoring(self._fitted, scoring)
        return np.array([scorer(self[at], X, y) for at in range(len(self))])

    def select(self, X: Any, y: Any, scoring: Any = None) -> Any:
        """The model with the highest score, and among equals the lowest objective."""
        return self[int(np.nanargmax(self.scores(X, y, scoring)))]

    def importance(self, X: Any, y: Any) -> Importance:
        x, y = self._fitted._checked(X, y, is_fitting=False)
        centred, losses = x - x.mean(0), self._fitted._losses
        rises = np.empty(self.supports.shape)
        for at, (support, weights) in enumerate(zip(self.supports, self.coefficients, strict=True)):
            whole = x[:, support] @ weights + self.intercepts[at]
            without = whole - (centred[:, support] * weights).T
            rises[at] = losses(without, y).mean(1) - losses(whole, y).mean()

        def over_models(combine: np.ufunc, values: Any, start: Any) -> np.ndarray:
            combined = np.full(x.shape[1], start, float)
            combine.at(combined, self.supports, values)
            return combined

        share = over_models(np.add, 1, 0) / len(self)
        least = over_models(np.minimum, rises, np.where(share < 1, 0, np.inf))
        most = over_models(np.maximum, rises, np.where(share < 1, 0, -np.inf))
        return Importance(share, least, over_models(np.add, rises, 0) / len(self), most)
