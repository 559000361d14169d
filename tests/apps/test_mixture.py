"""The estimator, beside scikit-learn's and on data that breaks an expanded distance."""

import contextlib
import pickle
import warnings
from unittest import mock

import numpy as np
import pytest
import sklearn.mixture
import torch
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from benchmarks.library import mixture as figure
from kernelwright.apps.mixture import GaussianMixture, em, rows, starts
from kernelwright.base.errors import BadInput
from kernelwright.ops import settings
from kernelwright.ops.mixture import reference
from kernelwright.ops.mixture.values import Mixture

KINDS = "spherical", "diag", "full", "tied"
ATTRIBUTES = "weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"
X = make_blobs(300, 4, centers=5, cluster_std=3, random_state=0)[0]
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def assert_same_fit(ours, theirs, tolerance):
    assert (ours.n_iter_, ours.converged_) == (theirs.n_iter_, theirs.converged_)
    for name in (*ATTRIBUTES, "lower_bound_"):
        got, wanted = getattr(ours, name), getattr(theirs, name)
        assert np.shape(got) == np.shape(wanted), name
        np.testing.assert_allclose(got, wanted, 0, tolerance * np.abs(wanted).max(), err_msg=name)


def start_for(kind, count=3):
    model = sklearn.mixture.GaussianMixture(count, covariance_type=kind, max_iter=1, random_state=3)
    model.fit(X)
    return {
        f"{name}_init": getattr(model, f"{name}_") for name in ("weights", "means", "precisions")
    }


def test_it_has_the_same_arguments_and_passes_the_estimator_checks():
    theirs = sklearn.mixture.GaussianMixture().get_params()
    assert GaussianMixture().get_params() == theirs | {"device": None}
    with warnings.catch_warnings(action="ignore"):
        check_estimator(GaussianMixture())


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_method_agrees_from_the_same_start(device, kind, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_ROWS", 131)
    monkeypatch.setitem(reference.CHUNK_ELEMENTS, device.type, 512)
    monkeypatch.setattr(reference, "SLAB_ROWS", 16)
    options, x = start_for(kind) | {"covariance_type": kind, "random_state": 0}, X.astype(dtype)
    theirs = sklearn.mixture.GaussianMixture(3, **options).fit(X)
    ours = GaussianMixture(3, **options, device=device)
    assert np.array_equal(ours.fit_predict(x), theirs.predict(X))
    assert_same_fit(ours, theirs, tolerance)
    assert {getattr(ours, name).dtype for name in ATTRIBUTES} == {np.dtype(dtype)}
    for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        got, wanted = getattr(ours, method)(x), getattr(theirs, method)(X)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=method)
    np.testing.assert_allclose(ours.sample(20)[0], theirs.sample(20)[0], 0, 100 * tolerance)


@pytest.mark.parametrize("method", ["kmeans", "k-means++", "random", "random_from_data"])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_same_seed_gives_the_same_best_of_two_fits(device, kind, method):
    options = {"covariance_type": kind, "init_params": method, "n_init": 2, "random_state": 1}
    ours = GaussianMixture(4, **options, device=device).fit(X)
    assert_same_fit(ours, sklearn.mixture.GaussianMixture(4, **options).fit(X), 1e-9)


@pytest.mark.parametrize("given", ["weights_init", "means_init", "precisions_init"])
def test_a_partial_start(given):
    options = {given: start_for("full")[given], "random_state": 0}
    theirs = sklearn.mixture.GaussianMixture(3, **options).fit(X)
    assert_same_fit(GaussianMixture(3, **options).fit(X), theirs, 1e-9)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_fit_through_the_kernels(kind, monkeypatch):
    monkeypatch.setattr(settings, "has_kernels", lambda device: True)
    monkeypatch.setattr(starts, "KMEANS_ITERATIONS", 2)
    options = {"covariance_type": kind, "max_iter": 2, "random_state": 0, "device": "cpu"}
    ours = GaussianMixture(3, **options).fit(X[:100].astype(np.float32))
    assert_same_fit(ours, GaussianMixture(3, **options).fit(X[:100]), 1e-5)


@pytest.mark.parametrize("tightness", [1, 1e-3])
def test_steps_that_are_queued_ahead_give_the_same_bits(device, tightness, monkeypatch):
    """The tight cluster leaves the kernels on the way, so a queued step must be dropped."""
    monkeypatch.setattr(settings, "has_kernels", lambda device: True)
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    x[:32] = x[:32] * tightness + 3
    problem = em.Problem(rows.Rows(x.to(device), device), "diag", 1e-9)
    ones = torch.ones(2, 4, dtype=torch.float64, device=device)
    start = Mixture(ones[:, 0] / 2, x[[0, -1]].to(ones), 9 * ones, ones / 3)
    plain = ahead = problem.state(start)
    were_queued = []
    for _ in range(5):
        (plain, wanted), (ahead, got) = problem.step(plain), problem.step(ahead, True)
        torch.testing.assert_close((got, ahead.mixture), (wanted, plain.mixture), rtol=0, atol=0)
        were_queued.append(ahead.queued is not None)
    assert (were_queued[0], were_queued[-1], plain.queued) == (True, tightness == 1, None)


def test_warm_starts_continue_and_warn_until_they_converge():
    options = {"random_state": 0, "tol": 1e-9}
    warm = GaussianMixture(3, max_iter=2, warm_start=True, **options)
    with pytest.warns(ConvergenceWarning, match="2 iterations") as caught:
        warm.fit(X).fit(X)
    assert caught[0].filename == __file__ and not warm.converged_
    np.testing.assert_allclose(warm.means_, GaussianMixture(3, max_iter=4, **options).fit(X).means_)
    assert warm.set_params(max_iter=1000).fit(X).converged_


def test_pipelines_clones_and_pickles():
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(3, random_state=0)).fit(X)
    for copy in (pickle.loads(pickle.dumps(pipeline)), clone(pipeline).fit(X)):
        assert np.array_equal(copy.predict_proba(X), pipeline.predict_proba(X))


def test_any_container_gives_the_same_fit_and_stays_unchanged(device, tmp_path):
    x = X.astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    tensor = torch.tensor(x, device=device, requires_grad=True)
    model = GaussianMixture(3, covariance_type="diag", random_state=0, device=device)
    wanted, states = clone(model).fit(x), (torch.get_rng_state(), np.random.get_state()[1].copy())
    mapped, backwards = np.load(tmp_path / "x.npy", mmap_mode="r"), x[::-1].copy()[::-1]
    for given in (mapped, backwards, np.asfortranarray(x), tensor.T.contiguous().T, tensor):
        with warnings.catch_warnings(action="error"), torch.autocast(device.type):
            assert_same_fit(model.fit(given), wanted, 0)
    for method in (model.predict, model.predict_proba, model.score_samples):
        torch.testing.assert_close(method(tensor), torch.tensor(method(x), device=device))
    assert np.array_equal(tensor.detach().cpu(), X.astype(np.float32))
    assert torch.equal(states[0], torch.get_rng_state())
    assert np.array_equal(states[1], np.random.get_state()[1])
    assert model.fit(tensor.bfloat16()).means_.dtype == np.float32
    assert model.fit(x.astype(">i2")).means_.dtype == np.float64


@pytest.mark.parametrize(
    ("dtype", "places", "scales"),
    [
        (np.float32, [-1e3, 0, 1, 1e3], [1e-2] * 3),
        (np.float32, [0, 30, 60], [1e-9, 1, 1e15]),
        (np.float64, [1e9, 1e9 + 1, -1e9], [1e-3] * 3),
    ],
)
@pytest.mark.parametrize("kind", ["diag", "full"])
@pytest.mark.parametrize("is_start_given", [False, True])
def test_tight_distant_clusters_keep_their_variances(
    device, is_start_given, kind, dtype, places, scales
):
    centres = np.outer(places, np.array(scales) / scales[1])
    clusters = (
        centres[:, None] + np.random.default_rng(0).normal(size=(len(places), 50, 3)) * scales
    )
    clusters = clusters.astype(dtype)
    options = {"covariance_type": kind, "reg_covar": 0, "random_state": 0, "device": device}
    if is_start_given:
        precisions = np.tile(1 / (np.array(scales) * 3) ** 2, (len(places), 1))
        precisions = precisions if kind == "diag" else precisions[:, None] * np.eye(3)
        options |= {"means_init": centres, "precisions_init": precisions, "max_iter": 1}
    model = GaussianMixture(len(places), **options)
    labels = model.fit_predict(clusters.reshape(-1, 3)).reshape(len(places), -1)
    assert (labels == labels[:, :1]).all()
    variances = model.covariances_ if kind == "diag" else model.covariances_.diagonal(0, 1, 2)
    exact = (clusters - centres[:, None]).var(1)
    np.testing.assert_allclose(variances[labels[:, 0]], exact, rtol=1e-3)


def test_a_step_that_collapses_a_broad_component_is_repeated(device):
    noise = np.random.default_rng(0).normal(size=(2, 100, 2))
    clusters = (noise * [[[1e-3]], [[1.0]]] + [[[20.0]], [[-20.0]]]).astype(np.float32)
    start = {"means_init": [[20, 20], [-20, -20]], "precisions_init": np.ones((2, 2))}
    model = GaussianMixture(
        2, covariance_type="diag", reg_covar=0, max_iter=1, **start, device=device
    )
    model.fit(clusters.reshape(-1, 2))
    np.testing.assert_allclose(model.covariances_, clusters.astype(np.float64).var(1), rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_empty_components_keep_their_places(device, kind):
    start = start_for(kind) | {"weights_init": [0.5, 0.5, 0.0], "max_iter": 1}
    start["means_init"][1] = 1e4
    model = GaussianMixture(3, covariance_type=kind, **start, device=device)
    assert not model.fit_predict(X.astype(np.float32)).any()
    np.testing.assert_allclose(model.means_, [X.mean(0), *start["means_init"][1:]], atol=1e-5)
    assert model.weights_[1:].max() < 1e-8


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("distinct", [1, 2, 6])
def test_as_many_components_as_points_of_which_few_differ(device, kind, distinct):
    x = X[np.arange(6) % distinct].astype(np.float32)
    model = GaussianMixture(6, covariance_type=kind, random_state=0, device=device).fit(x)
    np.testing.assert_allclose(model.means_[model.predict(x)], x)
    assert model.score(x) == pytest.approx(-2 * np.log(2e-6 * np.pi) - np.log(distinct), abs=1e-4)


def test_a_start_from_a_sample_finds_the_clusters(monkeypatch):
    monkeypatch.setattr(starts, "LEAST_SAMPLE", 1)
    x, truth = make_blobs(3000, centers=[[0, 0], [20, 0], [0, 20]], shuffle=False, random_state=0)
    labels = GaussianMixture(3, random_state=0).fit_predict(x)
    assert len({*zip(labels, truth, strict=True)}) == len({*labels}) == 3


def test_streaming_waits_for_each_copy_and_for_each_use(monkeypatch):
    """On stand-ins for a card's streams, which note what is asked of them."""
    notes = mock.Mock()
    events = [notes.arrived0, notes.used0, notes.arrived1, notes.used1]
    monkeypatch.setattr(torch.cuda, "Event", iter(events).__next__)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: notes.copying)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: notes.working)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    streamed, empty = rows.Rows(X, torch.device("cpu"), torch.float32), torch.empty
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, **_: empty(shape, dtype=dtype))
    monkeypatch.setattr(rows, "BLOCK_ROWS", 110)
    streamed.is_streamed, seen = True, []
    for some, block in streamed.blocks():
        assert notes.mock_calls[-1] == mock.call.working.wait_event(events[len(seen) % 2 * 2])
        assert np.array_equal(block, X[some].astype(np.float32))
        seen.append(len(block))
    assert seen == [110, 110, 80]
    refill = [
        mock.call.used0.record(notes.working),
        mock.call.arrived0.synchronize(),
        mock.call.copying.wait_event(notes.used0),
        mock.call.arrived0.record(notes.copying),
    ]
    notes.assert_has_calls(refill)
    assert notes.mock_calls[-1] == mock.call.working.wait_stream(notes.copying)


def spoilt(value):
    x = X.copy()
    x[217, 2] = value
    return x


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({}, spoilt(np.nan), "NaN in row 217, column 2"),
        ({}, torch.tensor(spoilt(-np.inf)), "infinity.* in row 217, column 2"),
        ({"n_components": 301}, X, "more components than points.* 301.* 300"),
        ({"n_components": 0}, X, "n_components"),
        ({"covariance_type": "banded"}, X, "covariance_type"),
        ({"device": "tpu"}, X, "device"),
        ({}, X[0], "2D"),
        ({}, torch.zeros(3, 2, 2), "matrix"),
        ({}, torch.eye(3).to_sparse(), "dense"),
        ({"weights_init": [0.5]}, X, "add up to 1"),
        ({"means_init": np.zeros((1, 3))}, X, r"means_init should have the shape \(1, 4\)"),
        ({"means_init": np.full((1, 4), np.nan)}, X, "means_init has NaN"),
        ({"precisions_init": -np.eye(4)[None]}, X, "positive definite"),
        ({"precisions_init": np.tril(np.eye(4) + 1)[None]}, X, "symmetric"),
        ({"reg_covar": 0}, np.ones((5, 2)), "component 0 has an ill-defined covariance"),
        ({}, (X * 1e25).astype(np.float32), "covariances_ overflows"),
    ],
)
def test_bad_input_names_its_cause(options, x, message, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_ROWS", 100)
    with pytest.raises(BadInput, match=message):
        (model := GaussianMixture(**options)).fit(x)
    with pytest.raises(NotFittedError):
        model.sample()


def test_new_rows_are_checked_too():
    model = GaussianMixture().fit(X)
    for x, message in ((spoilt(np.nan), "row 217"), (torch.zeros(5, 3), "3 features")):
        with pytest.raises(BadInput, match=message):
            model.score_samples(x)


def test_the_benchmark(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(figure, "ROUNDS", 1)
    monkeypatch.setattr(figure, "release_unused_memory", lambda: None)
    sizes = figure.Sizes(320, 4, 16, (160,), 700)
    result = figure.measured(sizes, [("spherical", False), ("diag", False)], torch.device("cpu"))
    assert len(result["rows"][0]["forms_ms"]) == 4 and len(result["fit"]["likelihoods"]) == 5
    assert result["fit"]["fresh_likelihood"] == pytest.approx(
        result["fit"]["true_likelihood"], abs=1
    )
    page = figure.section([result | {"device": "cpu", "commit": "0", "software": {}}])
    assert any(line.startswith("| diag |") for line in page)


@pytest.mark.parametrize("form", figure.peers.FORMS.values())
@pytest.mark.parametrize("kind", figure.KINDS)
def test_every_form_of_the_peer_takes_our_step(kind, form):
    start = figure.true_mixture(kind, figure.Sizes(components=3, depth=5), torch.device("cpu"))
    x = figure.drawn(start, 96)
    theirs = figure.peers.chunked_step(form, 32, 2, x, start)
    torch.testing.assert_close([*figure.our_step(kind, x, start)()], [*theirs], check_dtype=False)


@pytest.mark.gpu
@pytest.mark.parametrize("is_pinned", [False, True])
def test_streamed_rows_give_the_bits_of_resident_ones(is_pinned, monkeypatch):
    x = torch.randn(1_000_003, 64, pin_memory=is_pinned)
    monkeypatch.setattr(rows, "STAGED_BYTES", 2**24)
    monkeypatch.setattr(rows, "BLOCK_BYTES", 2**24)
    model = GaussianMixture(512, covariance_type="diag", max_iter=3, tol=0, random_state=0)
    labels = (resident := clone(model)).fit_predict(x)
    monkeypatch.setattr(rows, "RESIDENT_SHARE", 0)
    assert torch.equal(model.fit_predict(x), labels)
    assert_same_fit(model, resident, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", figure.KINDS)
def test_a_step_at_full_size_needs_under_100_mb(kind):
    start = figure.true_mixture(kind, figure.Sizes(), device := torch.device("cuda", 0))
    step = figure.our_step(kind, figure.drawn(start, 10**6), start)
    assert figure.peak_memory(step, device) < figure.TARGET_BYTES
