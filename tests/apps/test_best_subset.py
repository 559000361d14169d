"""The certified models, beside every support fitted by SciPy."""

import functools
import itertools
import pickle
import runpy
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.optimize
import torch
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.utils.estimator_checks import check_estimator

from benchmarks.solvers import best_subset as figure
from kernelwright.apps.best_subset import (
    BestSubsetClassifier,
    BestSubsetRegressor,
    pool,
    prox,
    refit,
    relaxation,
    search,
)
from kernelwright.apps.best_subset.losses import Logistic, Problem, Squared
from kernelwright.apps.best_subset.refit import refitted
from kernelwright.base.errors import BadInput
from kernelwright.base.target import Target
from kernelwright.runtime import build
from tests.ops.build_support import compiled_in_place_of_launched

KINDS = {"squared": BestSubsetRegressor, "logistic": BestSubsetClassifier}
pytestmark = pytest.mark.filterwarnings("ignore:A coefficient has reached")


@functools.cache
def drawn(loss, rows, features, seed=0):
    """Correlated, off centre, and of different scales."""
    draw = np.random.default_rng(seed)
    x = draw.normal(size=(rows, features)).cumsum(1) / np.sqrt(np.arange(1, features + 1))
    signal = x @ (draw.normal(size=features) * (draw.random(features) < 0.5)) + 0.7
    y = signal + draw.normal(size=rows)
    return (x + 1) * draw.uniform(0.3, 3, features), y if loss == "squared" else y > np.median(
        y
    ) / 2


def fitted_by_scipy(loss, x, y, ridge, box, intercept):
    x, k = np.hstack([x, np.ones((len(x), int(intercept)))]), x.shape[1]
    ridges, boxes = np.zeros(x.shape[1]), np.full(x.shape[1], np.inf)
    ridges[:k], boxes[:k] = ridge, box
    if loss == "squared":
        stacked = np.vstack([x, np.diag(ridges**0.5)]), np.concatenate([y, 0 * ridges])
        return 2 * scipy.optimize.lsq_linear(*stacked, (-boxes, boxes), "bvls").cost

    def objective(c):
        margins = (signs := 2 * y - 1) * (x @ c)
        value = np.logaddexp(0, -margins).sum() + ridges @ c**2
        return value, 2 * ridges * c - x.T @ (signs * expit(-margins))

    limits, options = np.stack([-boxes, boxes], 1), {"ftol": 1e-15, "gtol": 1e-10}
    return scipy.optimize.minimize(
        objective, 0 * ridges, jac=True, bounds=limits, options=options
    ).fun


@functools.cache
def enumerated(loss, rows, features, k, ridge=0.5, box=np.inf, intercept=True, seed=0):
    x, y = drawn(loss, rows, features, seed)
    supports = itertools.combinations(range(features), k)
    return {s: fitted_by_scipy(loss, x[:, s], y, ridge, box, intercept) for s in supports}


def test_they_pass_the_estimator_checks():
    with warnings.catch_warnings(action="ignore"):
        for kind in KINDS.values():
            check_estimator(kind(2, gap_tol=0.1))


@pytest.mark.parametrize("loss", KINDS)
@pytest.mark.parametrize(
    ("rows", "features", "k", "ridge", "box", "intercept"),
    [
        (60, 20, 2, 0.5, np.inf, True),
        (40, 12, 4, 0.5, 0.3, True),
        (14, 11, 5, 0.01, 2.0, False),
        (6, 14, 3, 2.0, 1.0, True),
        (30, 7, 1, 1e-3, np.inf, False),
        (30, 5, 5, 1.0, 0.5, True),
    ],
)
def test_the_best_model_and_the_rashomon_set_are_those_of_full_enumeration(
    device, loss, rows, features, k, ridge, box, intercept
):
    every, (x, y) = (
        enumerated(loss, rows, features, k, ridge, box, intercept),
        drawn(loss, rows, features),
    )
    least, options = min(every.values()), {"lambda2": ridge, "M": box, "fit_intercept": intercept}
    model = KINDS[loss](k, **options, gap_tol=1e-7, device=device).fit(x, y)
    assert model.objective_ == pytest.approx(least, 1e-7) == every[tuple(model.support_)]
    assert least * (1 - 2e-7) <= model.lower_bound_ <= least * (1 + 1e-14) and model.gap_ <= 1e-7
    assert np.array_equal(model.coef_.ravel().nonzero()[0], model.support_)

    found = model.set_params(rashomon=0.15).fit(x, y).rashomon_
    wanted = sorted((value, s) for s, value in every.items() if value <= 1.15 * least)
    assert found.complete and [*map(tuple, found.supports)] == [s for _, s in wanted]
    np.testing.assert_allclose(found.objectives, [value for value, _ in wanted], 1e-7)


@pytest.mark.parametrize("loss", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_a_plane_from_any_point_bounds_every_support(loss, seed):
    every, (x, y) = enumerated(loss, 25, 6, 2, 0.5, 0.8, seed=seed), drawn(loss, 25, 6, seed)
    x, y = torch.tensor(x - x.mean(0)), torch.tensor(y).double()
    own = Squared.of(x, y - y.mean()) if loss == "squared" else Logistic.of(x, 2 * y - 1, True)
    problem, supports = Problem(own, 2, 0.5 + own.shift, 0.8), torch.tensor([*every])
    points = torch.randn(50, own.x.shape[1]).double() * torch.logspace(-3, 3, 50)[:, None]
    height, slopes = own.plane(points)
    bounds = height[:, None] - problem.savings(slopes)[:, supports].sum(2)
    values = torch.tensor([*every.values()], dtype=torch.float64)
    assert (bounds <= values).all()
    tight = refitted(problem, supports).bounds
    assert (tight <= values).all() and (tight >= values * (1 - 1e-8)).all()


@pytest.mark.parametrize("loss", KINDS)
@pytest.mark.parametrize("fault", ["nan", "noise", "one node", "full pool"])
def test_the_answer_does_not_depend_on_the_iterates_or_the_order(loss, fault, monkeypatch):
    def spoilt(self, points, *_):
        return [torch.randn_like(points) * (torch.nan if fault == "nan" else 1)] * 2

    if fault in ("nan", "noise"):
        monkeypatch.setattr(relaxation.Relaxation, "iterate", spoilt)
    monkeypatch.setattr(pool, "BEST_FIRST_BYTES", 0 if fault == "full pool" else 2**30)
    monkeypatch.setattr(search, "good_model", lambda p, _: refitted(p, torch.arange(3)[None]))
    batch = {"one node": 1, "full pool": 4}.get(fault)
    model = KINDS[loss](3, lambda2=0.5, batch_size=batch, device="cpu").fit(*drawn(loss, 40, 9))
    least = min(enumerated(loss, 40, 9, 3).values())
    assert model.lower_bound_ <= least <= model.objective_ * (1 + 1e-9) and model.gap_ <= 1e-4


@pytest.mark.parametrize("loss", KINDS)
def test_at_the_time_limit_the_gap_is_true(loss):
    least, gaps = min(enumerated(loss, 40, 12, 4, 0.5, 0.3).values()), []
    for ticks in (0, 8, 11):
        model = KINDS[loss](4, lambda2=0.5, M=0.3, time_limit=ticks, batch_size=1, rashomon=0.01)
        with (
            mock.patch("time.monotonic", side_effect=itertools.count()),
            pytest.warns(ConvergenceWarning, match="time limit"),
        ):
            model.fit(*drawn(loss, 40, 12))
        assert model.lower_bound_ <= least <= model.objective_ * (1 + 1e-9)
        assert model.gap_ == pytest.approx(1 - model.lower_bound_ / model.objective_)
        assert not model.rashomon_.complete and len(model.rashomon_) >= 1
        gaps.append(model.gap_)
    assert 1 == gaps[0] > gaps[1] >= gaps[2]


def test_a_large_k_takes_one_fit_once_time_is_up():
    with mock.patch.object(refit, "_newton", wraps=refit._newton) as fits, pytest.warns():
        model = BestSubsetRegressor(40, time_limit=0).fit(*drawn("squared", 200, 50))
    assert (fits.call_count, len(model.support_)) == (1, 40)


def test_a_capped_set_has_the_best_models_and_says_so():
    every, model = enumerated("squared", 40, 9, 3), BestSubsetRegressor(3, lambda2=0.5, rashomon=9)
    with pytest.warns(ConvergenceWarning, match="over 7 models"):
        found = model.set_params(max_models=7, batch_size=4).fit(*drawn("squared", 40, 9)).rashomon_
    assert not found.complete and [*map(tuple, found.supports)] == sorted(every, key=every.get)[:7]
    assert not hasattr(model.set_params(rashomon=None).fit(*drawn("squared", 40, 9)), "rashomon_")


def test_importance_and_selection_by_auc():
    (x, y), (other_x, other_y) = drawn("logistic", 40, 9), drawn("logistic", 40, 9, 1)
    model = BestSubsetClassifier(3, rashomon=0.2).fit(x, np.where(y, "yes", "no"))
    found, labels = pickle.loads(pickle.dumps(model)).rashomon_, np.where(other_y, "yes", "no")
    areas = [roc_auc_score(other_y, each.decision_function(other_x)) for each in found]
    chosen = found.select(other_x, labels, "roc_auc")
    assert len(set(areas)) > 2 and np.array_equal(chosen.support_, found.supports[np.argmax(areas)])
    assert chosen.objective_ == found.objectives[np.argmax(areas)] and chosen.gap_ > model.gap_

    def rise(each, feature):
        flat = np.where(np.arange(9) == feature, other_x.mean(0), other_x)
        return np.subtract(*(log_loss(labels, each.predict_proba(t)) for t in (flat, other_x)))

    rises = np.array([[rise(each, feature) for feature in range(9)] for each in found])
    wanted = (rises != 0).mean(0), rises.min(0), rises.mean(0), rises.max(0)
    np.testing.assert_allclose(found.importance(other_x, labels), wanted, atol=1e-12)


def test_degenerate_columns_and_targets(device):
    x, y = drawn("squared", 40, 9)
    x = np.hstack([x, x[:, :2], np.ones((40, 1)), 1e8 * x[:, 3:4], 1e-8 * x[:, 4:5]])
    supports = itertools.combinations(range(14), 2)
    least = min(fitted_by_scipy("squared", x[:, s], y, 1.0, np.inf, True) for s in supports)
    model = BestSubsetRegressor(2, device=device).fit(torch.tensor(x, device=device), y)
    assert model.lower_bound_ <= least <= model.objective_ * (1 + 1e-9) and model.gap_ <= 1e-4
    assert (model.fit(x, np.full(40, 3.0)).predict(x) == 3).all() and model.gap_ == 0
    with pytest.warns(UserWarning, match="reached M = 0.01"):
        BestSubsetRegressor(2, M=0.01, device=device).fit(x, y)


@pytest.mark.parametrize(("columns", "box"), [(5, 1e30), (37, 0.4), (1025, 2.0)])
def test_the_kernel_is_the_proximal_step(device, columns, box):
    points, sparse, smooth = torch.randn(3, 4, columns, device=device)
    states = torch.randint(-1, 2, (4, columns), dtype=torch.int8, device=device)
    room, shrinks = torch.tensor([0, 1, 3, columns], device=device), points.new_empty(columns)
    shrinks.uniform_(0.01, 1)[-1], states[:, -1] = 0, prox.IN
    results = []
    for step in (prox.plain_step, prox.kernel_step):
        given = points.clone(), sparse.clone()
        results.append([step(*given, smooth, states, room, shrinks, box), *given])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    kept = results[1][2][:, :-1]
    assert not kept[states[:, :-1] == prox.OUT].any() and kept.abs().max() <= box * (1 + 1e-6)
    assert ((kept * (states[:, :-1] == prox.FREE)).abs().sum(1) <= box * room * (1 + 1e-5)).all()


@pytest.mark.parametrize(
    ("card", "columns"), [("sm_90", 1000), ("sm_80", prox.MOST_KERNEL_COLUMNS)]
)
def test_the_kernel_compiles_for_the_longest_rows(monkeypatch, card, columns):
    kernels = compiled_in_place_of_launched(monkeypatch, Target.named(card))
    rows = torch.empty(2, columns, device="meta")
    prox.kernel_step(rows, rows, rows, rows.char(), rows[:, 0].long(), rows[0], 2.0)
    [kernel] = kernels.values()
    assert build.resources(kernel).spilled_bytes <= (0 if columns == 1000 else 256)


@pytest.mark.parametrize("loss", KINDS)
@pytest.mark.parametrize("rows", [20, 200])
def test_the_relaxation_closes_its_own_gap(device, loss, rows):
    """Where the sparse iterate's value meets the bound, both are the relaxation's optimum."""
    x, y = (torch.tensor(each, device=device).double() for each in drawn(loss, rows, 50))
    own = Squared.of(x, y) if loss == "squared" else Logistic.of(x, 2 * y - 1, False)
    problem, room = Problem(own, 3, 5.0 + own.shift, np.inf), torch.tensor([3], device=device)
    states = torch.zeros(1, 50, dtype=torch.int8, device=device)
    smooth, sparse = relaxation.Relaxation(problem).iterate(states.float(), states, room, 1500)
    height, slopes = own.plane(smooth.double())
    bound = height - problem.savings(slopes).topk(3).values.sum()
    sizes = sparse[0].double().abs().sort(descending=True).values
    splits = [n for n in range(3) if sizes[n] <= sizes[n:].sum() / (3 - n)]
    penalty = sizes[: splits[0]].square().sum() + sizes[splits[0] :].sum() ** 2 / (3 - splits[0])
    value = own.value(sparse.double()) + problem.ridge * penalty
    assert value * (1 - 2e-3) <= bound <= value


@pytest.mark.parametrize(
    ("options", "change", "cause"),
    [
        ({"k": 0}, None, "'k' parameter"),
        ({"lambda2": 0}, None, "'lambda2' parameter"),
        ({"M": np.nan}, None, "'M' parameter"),
        ({"device": "tpu"}, None, "unknown device"),
        ({}, lambda x, y: (np.where(x == x[3, 2], np.nan, x), y), "X has NaN in row 3, column 2"),
        ({}, lambda x, y: (x * 1e200, y), "X has .*e.* in row 0, column 0"),
        ({}, lambda x, y: (x, np.where(np.arange(40) == 5, np.inf, y)), "y has inf in row 5"),
        ({}, lambda x, y: (x, y[1:]), "40 samples, but y has 39"),
        ({}, lambda x, y: (x, np.arange(40) % 3), "Only binary"),
    ],
)
def test_bad_input_is_named(options, change, cause):
    data = drawn("logistic", 40, 9)
    with pytest.raises(BadInput, match=cause):
        BestSubsetClassifier(**options).fit(*(change(*data) if change else data))


def test_the_example_on_real_data(device):
    example = Path(__file__).parents[2] / "examples" / "best_subset.py"
    best, chosen = runpy.run_path(str(example))["main"](str(device))
    assert best.gap_ < 1e-8 and best.rashomon_.complete and len(best.rashomon_) > 10
    assert best.objective_ <= chosen.objective_ * (1 + 1e-12) <= 1.1 * best.objective_


def test_the_figure_at_a_small_size(device):
    cases = [figure.Case(loss, 0.5, 24, 2) for loss in KINDS]
    result = figure.measured(cases, device, 0.0)
    assert all(row["is_lower_bound"] for row in result["rows"])
    page = figure.section([result | {"device": "cpu", "commit": "0", "software": {}}])
    assert "at least" in page[2] and any(line.startswith("| logistic |") for line in page)
