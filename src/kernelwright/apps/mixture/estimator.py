"""scikit-learn's estimator, with every pass over the data replaced."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import sklearn.mixture
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from kernelwright.apps.arrays import (
    Device,
    computing,
    device_for,
    refusals_as_bad_input,
    returned_like,
)
from kernelwright.apps.mixture import starts
from kernelwright.apps.mixture.em import (
    Problem,
    covariance_shape,
    inverse_factors,
    refuse_collapsed,
)
from kernelwright.apps.mixture.rows import Rows, as_matrix
from kernelwright.base.errors import BadInput
from kernelwright.ops.mixture.routes import Evaluator, routes_needed
from kernelwright.ops.mixture.values import Frame, Mixture

PROBABILITIES_AT_ONCE = 2**24
WEIGHT_SUM_TOLERANCE = 1e-6


class _Run(NamedTuple):
    mixture: Mixture
    bounds: list[float]
    converged: bool

    @property
    def bound(self) -> float:
        return self.bounds[-1] if self.bounds else -math.inf


def _parameter(name: str, given: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if not isinstance(given, Tensor):
        with refusals_as_bad_input():
            given = torch.from_numpy(np.array(given, dtype=np.float64))
    if given.shape != shape:
        raise BadInput(f"{name} should have the shape {shape}, not {tuple(given.shape)}")
    if not given.isfinite().all():
        raise BadInput(f"{name} has NaN or infinity")
    return given.detach().to(device, torch.float64, copy=True)


def _times_transpose(factors: Tensor) -> Tensor:
    return factors @ factors.mT if factors.dim() == 3 else factors.square()


class GaussianMixture(sklearn.mixture.GaussianMixture):  # type: ignore[misc]
    """Takes scikit-learn's arguments, and ``device``: by default the data's card, or any card.

    Fitted attributes are NumPy arrays. A method that is given a tensor returns one on its device.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: int | np.random.RandomState | None = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        device: Device = None,
    ) -> None:
        super().__init__(
            n_components,
            covariance_type=covariance_type,
            tol=tol,
            reg_covar=reg_covar,
            max_iter=max_iter,
            n_init=n_init,
            init_params=init_params,
            weights_init=weights_init,
            means_init=means_init,
            precisions_init=precisions_init,
            random_state=random_state,
            warm_start=warm_start,
            verbose=verbose,
            verbose_interval=verbose_interval,
        )
        self.device = device

    def _rows(self, X: Any, is_fitting: bool = False, resets: bool = False) -> Rows:
        matrix = as_matrix(X, least_rows=2 if is_fitting else 1)
        if is_fitting and len(matrix) < self.n_components:
            sizes = f"n_components = {self.n_components}, n_samples = {len(matrix)}"
            raise BadInput(f"there are more components than points: {sizes}")
        with refusals_as_bad_input():
            validate_data(self, X, skip_check_array=True, reset=resets)
        return Rows(matrix, device_for(self.device, X))

    def _shapes(self, depth: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of covariances, as they are held and as scikit-learn shows them."""
        held = covariance_shape(self.covariance_type, self.n_components, depth)
        return held, {"spherical": held[:1], "tied": held[1:]}.get(self.covariance_type, held)

    def _given_start(self, rows: Rows) -> dict[str, Tensor]:
        count, given = self.n_components, {}
        if self.weights_init is not None:
            weights = _parameter("weights_init", self.weights_init, (count,), rows.device)
            if weights.min() < 0 or abs(weights.sum() - 1) > WEIGHT_SUM_TOLERANCE:
                raise BadInput("weights_init should be in the range [0, 1], and add up to 1")
            given["weights"] = weights
        if self.means_init is not None:
            shape = count, rows.depth
            given["means"] = _parameter("means_init", self.means_init, shape, rows.device)
        if self.precisions_init is not None:
            held, shown = self._shapes(rows.depth)
            precisions = _parameter("precisions_init", self.precisions_init, shown, rows.device)
            precisions = precisions.reshape(held)
            covariances = _times_transpose(inverse_factors(precisions))
            given |= {"covariances": covariances, "factors": inverse_factors(covariances)}
            is_symmetric = len(held) == 2 or torch.allclose(precisions, precisions.mT)
            if not (is_symmetric and given["factors"].isfinite().all()):
                raise BadInput("precisions_init should be symmetric and positive definite")
        return given

    def _fitted(self, rows: Rows) -> Mixture:
        held, shown = self._shapes(rows.depth)

        def attribute(name: str, shape: tuple[int, ...]) -> Tensor:
            return _parameter(name, getattr(self, name), shape, rows.device)

        return Mixture(
            attribute("weights_", (self.n_components,)),
            attribute("means_", (self.n_components, rows.depth)),
            attribute("covariances_", shown).reshape(held),
            attribute("precisions_cholesky_", shown).reshape(held),
        )

    def _run(self, problem: Problem, start: Mixture, bound: float) -> _Run:
        refuse_collapsed(start)
        state, bounds, converged, change = problem.state(start), list[float](), False, math.inf
        while len(bounds) < self.max_iter and not converged:
            # A step that is queued in vain costs as much as several waits for the card.
            expects_more = len(bounds) + 1 < self.max_iter and change >= 2 * self.tol
            before, (state, bound) = bound, problem.step(state, expects_more)
            bounds.append(bound)
            change = abs(bound - before)
            converged = change < self.tol
            if self.verbose and len(bounds) % self.verbose_interval == 0:
                print(f"  Iteration {len(bounds)}: lower bound {bound:.5f}")
        if self.verbose:
            print(f"Initialization {'converged' if converged else 'did not converge'}.")
        return _Run(state.mixture, bounds, converged)

    def _keep(self, run: _Run, rows: Rows) -> None:
        weights, means, covariances, factors = run.mixture
        shown = self._shapes(rows.depth)[1]
        attributes = {
            "weights_": weights,
            "means_": means,
            "covariances_": covariances.reshape(shown),
            "precisions_cholesky_": factors.reshape(shown),
            "precisions_": _times_transpose(factors).reshape(shown),
        }
        arrays = {name: each.to("cpu", rows.dtype).numpy() for name, each in attributes.items()}
        if overflowed := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise BadInput(f"{overflowed[0]} overflows the data's type; scale it, or use float64")
        for name, array in arrays.items():
            setattr(self, name, array)
        self.converged_, self.n_iter_ = run.converged, len(run.bounds)
        self.lower_bound_, self.lower_bounds_ = run.bound, run.bounds

    def _fit(self, X: Any) -> Rows:
        with refusals_as_bad_input():
            self._validate_params()
        is_warm = self.warm_start and hasattr(self, "converged_")
        rows = self._rows(X, is_fitting=True, resets=not is_warm)
        problem = Problem(rows, self.covariance_type, float(self.reg_covar))
        given, random = self._given_start(rows), check_random_state(self.random_state)

        def from_new_start() -> _Run:
            if len(given) == len(Mixture._fields):
                return self._run(problem, Mixture(**given), -math.inf)
            drawn = starts.initial(problem, self.init_params, self.n_components, random)
            return self._run(problem, drawn._replace(**given), -math.inf)

        if is_warm:
            best = self._run(problem, self._fitted(rows), self.lower_bound_)
        else:
            best = max((from_new_start() for _ in range(self.n_init)), key=lambda run: run.bound)
        self._keep(best, rows)
        if self.max_iter and not best.converged:
            advice = "raise max_iter or tol, try another start, or look for degenerate data"
            message = f"The best run did not converge in {self.max_iter} iterations: {advice}"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return rows

    def _evaluator(self, rows: Rows, uses_kernels: bool = True) -> Evaluator:
        # About the mixture's own centre, since these rows may all lie in one corner of it.
        mixture = self._fitted(rows)
        centre = (mixture.weights @ mixture.means).to(rows.dtype)
        low, high = mixture.means.aminmax(dim=0)
        frame = Frame.around(centre, low.minimum(rows.low), high.maximum(rows.high))
        needed = routes_needed(mixture, frame, rows.dtype).cpu()
        return Evaluator(mixture.components(), frame, rows.dtype, needed, uses_kernels)

    def _new_rows(self, X: Any) -> Rows:
        check_is_fitted(self)
        return self._rows(X)

    def _labels(self, X: Any, rows: Rows) -> Any:
        scores = self._evaluator(rows).scores
        return _collected(X, rows, lambda block: scores(block).labels, torch.int64)

    @computing()
    def fit(self, X: Any, y: Any = None) -> Self:
        self._fit(X)
        return self

    @computing()
    def fit_predict(self, X: Any, y: Any = None) -> Any:
        return self._labels(X, self._fit(X))

    @computing()
    def predict(self, X: Any) -> Any:
        return self._labels(X, self._new_rows(X))

    @computing()
    def predict_proba(self, X: Any) -> Any:
        logits = self._evaluator(rows := self._new_rows(X), uses_kernels=False).logits
        count = self.n_components
        at_once = max(PROBABILITIES_AT_ONCE // max(count, rows.depth), 1)
        return _collected(X, rows, lambda x: logits(x).softmax(1), rows.dtype, (count,), at_once)

    @computing()
    def score_samples(self, X: Any) -> Any:
        scores = self._evaluator(rows := self._new_rows(X)).scores
        return _collected(X, rows, lambda block: scores(block).densities, rows.dtype)

    @computing()
    def score(self, X: Any, y: Any = None) -> float:
        scores = self._evaluator(rows := self._new_rows(X)).scores
        sums = (scores(block).densities.sum(dtype=torch.float64) for _, block in rows.blocks())
        return float(sum(sums)) / rows.count

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "means_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = False  # attributes stay arrays, whatever the data is
        return tags


def _collected(
    given: Any,
    rows: Rows,
    compute: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
    shape: tuple[int, ...] = (),
    at_once: int | None = None,
) -> Any:
    """A result for each row, gathered where the ``given`` data lies."""
    home = given.device if isinstance(given, Tensor) else "cpu"
    results = torch.empty(rows.count, *shape, dtype=dtype, device=home)
    for some, block in rows.blocks():
        size = at_once or len(block)
        for chunk, place in zip(block.split(size), results[some].split(size), strict=True):
            place.copy_(compute(chunk))
    return returned_like(given, results)
