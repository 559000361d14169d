"""The search as scikit-learn's estimators."""

import copy
import math
import time
import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import Interval
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from kernelwright.apps.arrays import (
    Device,
    as_tensor,
    computing,
    device_for,
    refusals_as_bad_input,
)
from kernelwright.apps.best_subset.losses import Logistic, Loss, Problem, Squared
from kernelwright.apps.best_subset.rashomon import RashomonSet
from kernelwright.apps.best_subset.refit import NEAR_BOX, Models
from kernelwright.apps.best_subset.search import Goal, Outcome, Search, batch_size
from kernelwright.base.errors import BadInput

LEAST_GAP = 1e-8  # of which no warning tells, since bounds allow for rounding
LARGEST_VALUE = 1e100  # so that sums of squares stay finite


def _on_host(given: Any) -> Any:
    if not isinstance(given, Tensor):
        return given
    return (
        given.detach().cpu().to(torch.float64 if given.is_floating_point() else given.dtype).numpy()
    )


def _require_finite(name: str, values: np.ndarray) -> None:
    if values.dtype.kind == "f" and not max(values.max(), -values.min()) <= LARGEST_VALUE:
        place = np.argwhere(~(np.abs(values) <= LARGEST_VALUE))[0]
        value, where = values[tuple(place)], ", column ".join(map(str, place))
        raise BadInput(f"{name} has {'NaN' if np.isnan(value) else value} in row {where}")


class _BestSubset(BaseEstimator):  # type: ignore[misc]
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "k": [Interval(Integral, 1, None, closed="left")],
        "lambda2": [Interval(Real, 0, None, closed="neither")],
        "M": [Interval(Real, 0, math.inf, closed="right")],
        "fit_intercept": ["boolean"],
        "gap_tol": [Interval(Real, 0, 1, closed="left")],
        "time_limit": [Interval(Real, 0, math.inf, closed="both"), None],
        "rashomon": [Interval(Real, 0, None, closed="left"), None],
        "max_models": [Interval(Integral, 1, None, closed="left")],
        "batch_size": [Interval(Integral, 1, None, closed="left"), None],
        "device": [str, torch.device, None],
    }

    def __init__(
        self,
        k: int = 5,
        *,
        lambda2: float = 1.0,
        M: float = math.inf,
        fit_intercept: bool = True,
        gap_tol: float = 1e-4,
        time_limit: float | None = 60.0,
        rashomon: float | None = None,
        max_models: int = 1000,
        batch_size: int | None = None,
        device: Device = None,
    ) -> None:
        self.k, self.lambda2, self.M, self.fit_intercept = k, lambda2, M, fit_intercept
        self.gap_tol, self.time_limit, self.rashomon = gap_tol, time_limit, rashomon
        self.max_models, self.batch_size, self.device = max_models, batch_size, device

    def _features(self, X: Any, is_fitting: bool = False) -> np.ndarray:
        with refusals_as_bad_input():
            options = {"reset": is_fitting, "dtype": np.float64, "ensure_all_finite": False}
            x = validate_data(self, _on_host(X), **options)
        _require_finite("X", x)
        return x

    def _checked(self, X: Any, y: Any, is_fitting: bool) -> tuple[np.ndarray, np.ndarray]:
        if y is None:
            raise BadInput("this requires y to be passed, but the target y is None")
        x = self._features(X, is_fitting)
        with refusals_as_bad_input():
            y = column_or_1d(_on_host(y), warn=True)
            if len(y) != len(x):
                raise BadInput(f"X has {len(x)} samples, but y has {len(y)}")
            _require_finite("y", y)
            return x, self._targets(y, is_fitting)

    def _decisions(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._features(X) @ self.coef_.ravel() + self.intercept_

    def _become(
        self, support: np.ndarray, weights: np.ndarray, intercept: float, objective: float
    ) -> None:
        self.coef_, self.support_ = np.zeros(self.n_features_in_), support
        self.coef_[support], self.objective_ = weights, float(objective)
        self.intercept_: Any = float(intercept)
        self.gap_ = max(1 - self.lower_bound_ / self.objective_, 0.0) if objective > 0 else 0.0

    def fit(self, X: Any, y: Any) -> Self:
        began = time.monotonic()
        with refusals_as_bad_input():
            self._validate_params()
        device, (x, y) = device_for(self.device, X), self._checked(X, y, is_fitting=True)
        deadline = began + (math.inf if self.time_limit is None else self.time_limit)
        with computing():
            matrix, targets = (as_tensor(each).to(device) for each in (x, y))
            centre = matrix.mean(0) * bool(self.fit_intercept)
            loss, offset = self._loss(matrix - centre, targets)
            k, ridge = min(int(self.k), x.shape[1]), float(self.lambda2) + loss.shift
            problem = Problem(loss, k, ridge, float(self.M))
            search = Search(problem, Goal(self.gap_tol, deadline, self.rashomon, self.max_models))
            outcome = search.run(self.batch_size or batch_size(problem))

            def arrays(models: Models) -> list[np.ndarray]:
                weights, own = models.coefficients[:, :k], models.coefficients[:, k:].sum(1)
                intercepts = own + offset - (centre[models.supports] * weights).sum(1)
                found = models.supports, weights, intercepts, models.objectives
                return [each.cpu().numpy() for each in found]

            best, others = arrays(outcome.best), arrays(outcome.rashomon)
        support, weights, intercept, _ = (each[0] for each in best)
        # From the data, where the search has it from products that cancel.
        objective = self._losses(x[:, support] @ weights + intercept, y).sum()
        objective += self.lambda2 * weights @ weights
        self.lower_bound_, self.n_nodes_ = float(min(outcome.lower_bound, objective)), outcome.nodes
        self._become(support, weights, intercept, objective)
        self.__dict__.pop("rashomon_", None)
        if self.rashomon is not None:
            complete = outcome.is_finished and not outcome.is_capped
            self.rashomon_ = RashomonSet(*others, complete, copy.copy(self))  # type: ignore[call-arg,arg-type]
        self._warn(outcome)
        return self

    def _warn(self, outcome: Outcome) -> None:
        limit = f"The time limit of {self.time_limit} s was reached"
        if self.gap_ > max(self.gap_tol, LEAST_GAP):
            cause = "Rounding limits the bound" if outcome.is_finished else limit
            advice = "A smaller M or a larger lambda2 tightens the bounds"
            message = f"{cause}, with a gap of {self.gap_:.3g}. {advice}."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        if self.rashomon is not None and not self.rashomon_.complete:
            cause = f"It has over {self.max_models} models" if outcome.is_finished else limit
            warnings.warn(f"The Rashomon set is incomplete. {cause}.", ConvergenceWarning, 3)
        if np.abs(self.coef_).max() >= NEAR_BOX * self.M:
            message = f"A coefficient has reached M = {self.M}; a larger M may give a better model."
            warnings.warn(message, UserWarning, stacklevel=3)


class BestSubsetRegressor(RegressorMixin, _BestSubset):  # type: ignore[misc]
    """Minimizes ``Σ (prediction - y)² + lambda2 |coef|²`` over k features with ``|coef| ≤ M``."""

    def _targets(self, y: np.ndarray, is_fitting: bool) -> np.ndarray:
        _require_finite("y", y := y.astype(np.float64))
        return y

    def _loss(self, x: Tensor, y: Tensor) -> tuple[Loss, float]:
        offset = float(y.mean()) * bool(self.fit_intercept)
        return Squared.of(x, y - offset), offset

    def _losses(self, decisions: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (decisions - y) ** 2

    def predict(self, X: Any) -> np.ndarray:
        return self._decisions(X)


class BestSubsetClassifier(ClassifierMixin, _BestSubset):  # type: ignore[misc]
    """Minimizes the logistic loss plus ``lambda2 |coef|²`` over k features with ``|coef| ≤ M``."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _targets(self, y: np.ndarray, is_fitting: bool) -> np.ndarray:
        if is_fitting:
            check_classification_targets(y)
            if len(classes := np.unique(y)) != 2:
                found = "1 class" if len(classes) == 1 else f"{len(classes)} classes"
                raise BadInput(f"Only binary classification is supported, but y has {found}")
            self.classes_ = classes
        if (is_new := ~np.isin(y, self.classes_)).any():
            raise BadInput(f"y has an unknown class in row {is_new.argmax()}")
        return np.where(y == self.classes_[1], 1.0, -1.0)

    def _loss(self, x: Tensor, y: Tensor) -> tuple[Loss, float]:
        return Logistic.of(x, y, bool(self.fit_intercept)), 0.0

    def _losses(self, decisions: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, -y * decisions)

    def _become(
        self, support: np.ndarray, weights: np.ndarray, intercept: float, objective: float
    ) -> None:
        super()._become(support, weights, intercept, objective)
        self.coef_, self.intercept_ = self.coef_[None], np.array([intercept])

    def decision_function(self, X: Any) -> np.ndarray:
        return self._decisions(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return expit(self._decisions(X)[:, None] * [-1, 1])

    def predict(self, X: Any) -> np.ndarray:
        is_positive = self._decisions(X) > 0
        return self.classes_[is_positive.astype(int)]
