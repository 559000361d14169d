"""The mixture's kernels and routes, against the textbook formulas in float64."""

import random

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from kernelwright.base.target import Target
from kernelwright.measure.compare import compare
from kernelwright.ops import settings
from kernelwright.ops.mixture import launching, operators, reference, routes
from kernelwright.ops.mixture.routes import Evaluator, Route, routes_needed
from kernelwright.ops.mixture.values import Frame, Mixture, Moments
from kernelwright.runtime import build, hazards
from tests.ops.build_support import compiled_in_place_of_launched


@pytest.fixture(autouse=True)
def kernels_everywhere(monkeypatch):
    monkeypatch.setattr(settings, "has_kernels", lambda device: True)


def problem(rows, count, depth, spherical, device, spread=0.5):
    means = torch.randn(count, depth, dtype=torch.float64) * spread + 3
    variances = torch.rand(count, 1 if spherical else depth, dtype=torch.float64) / 2 + 0.75
    weights = torch.rand(count, dtype=torch.float64).add(0.5)
    x = (means[torch.arange(rows) % count] + torch.randn(rows, depth)).float()
    mixture = weights / weights.sum(), means, variances, variances.rsqrt()
    return x.to(device), Mixture(*(each.to(device) for each in mixture))


def frame_of(x, mixture):
    return Frame.around(x.mean(0), *torch.cat([x, mixture.means]).aminmax(dim=0))


def evaluator(x, mixture, **options):
    frame = frame_of(x, mixture)
    needed = routes_needed(mixture, frame, x.dtype).cpu()
    return Evaluator(mixture.components(), frame, x.dtype, needed, **options)


def textbook(x, mixture):
    normal = torch.distributions.Normal(mixture.means, mixture.covariances.sqrt())
    logits = normal.log_prob(x.double()[:, None]).sum(2) + mixture.weights.log()
    weights = logits.softmax(1)
    means = weights.T @ x.double() / weights.sum(0)[:, None]
    scatter = (weights[:, :, None] * (x[:, None] - means).square()).sum(0)
    return logits, Moments(weights.sum(0), means, scatter.sum_to_size(mixture.covariances.shape))


def assert_near(x, mixture, tolerance, taken):
    """Logarithms within ``tolerance``, and moments within that share of their natural sizes."""
    ours, (logits, exact) = evaluator(x, mixture), textbook(x, mixture)
    assert set(ours.routes.tolist()) == set(taken)
    (densities, moments), scores = ours.moments(x), ours.scores(x)
    chosen = logits.gather(1, scores.labels[:, None])[:, 0]
    pairs = [(each, logits.logsumexp(1)) for each in (densities, scores.densities)]
    for got, wanted in [*pairs, (scores.peaks, logits.amax(1)), (chosen, logits.amax(1))]:
        torch.testing.assert_close(got.double(), wanted, atol=tolerance, rtol=1e-6)
    counts, held = exact.counts[:, None], exact.counts > 1e-3
    errors = [
        (moments.counts - exact.counts) / exact.counts,
        (moments.means - exact.means) / mixture.covariances.sqrt(),
        (moments.scatter - exact.scatter) / (exact.scatter + counts * mixture.covariances),
    ]
    assert max(error[held].abs().max() for error in errors) <= tolerance


@pytest.mark.parametrize(
    ("rows", "count", "depth", "spherical"),
    [(1, 1, 1, True), (129, 65, 128, True), (70, 3, 129, True), (33, 5, 100, False)],
)
def test_sizes_at_the_edges_of_tiles(device, rows, count, depth, spherical):
    assert_near(*problem(rows, count, depth, spherical, device), 3e-4, [Route.FLOAT32])


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes_in_several_chunks(device, seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(launching, "SCRATCH_BYTES", 0)
    target = Target("one multiprocessor", 90 if device.type == "cpu" and seed < 2 else 80, 0, 1)
    monkeypatch.setattr(launching, "target_for", lambda x: target)
    sizes = draw.randint(260, 330), draw.randint(2, 40), draw.randint(2, 40)
    assert_near(*problem(*sizes, seed % 2, device), 1e-4, [Route.FLOAT32])


@pytest.mark.parametrize("spherical", [True, False])
def test_tf32_takes_one_product_unless_that_would_cancel(device, spherical, monkeypatch):
    monkeypatch.setattr(routes, "_narrows_products", lambda device: True)
    assert_near(*problem(100, 5, 20, spherical, device), 0.01, [Route.TF32])
    x, mixture = problem(100, 5, 20, spherical, device, spread=12)
    assert_near(x, mixture, *((0.1, [Route.TF32]) if spherical else (2e-3, [Route.FLOAT32])))
    assert evaluator(x, mixture, uses_kernels=False).routes.unique() == Route.FLOAT64


@pytest.mark.parametrize("spherical", [True, False])
def test_tight_components_take_wider_routes_beside_the_kernels(device, spherical):
    x, mixture = problem(120, 6, 8, spherical, device, spread=1)
    for component, deviation in ((1, 1e-3), (4, 1e-7)):
        mixture.means[component] = mixture.means[component].float()
        mixture.covariances[component], mixture.factors[component] = deviation**2, 1 / deviation
        x[component::6] = mixture.means[component] + deviation * torch.randn_like(x[::6])
    assert_near(x, mixture, 1e-4, [Route.FLOAT32, Route.FLOAT64, Route.DIRECT])
    probabilities = evaluator(x, mixture, uses_kernels=False).logits(x).softmax(1)
    torch.testing.assert_close(probabilities, textbook(x, mixture)[0].softmax(1), atol=1e-5, rtol=0)


def test_features_of_any_scale_stay_in_the_kernels(device):
    x, (weights, means, variances, factors) = problem(100, 4, 7, False, device)
    scales = 10.0 ** torch.arange(-9, 10, 3, device=device, dtype=torch.float64)
    scaled = Mixture(weights, means * scales, variances * scales**2, factors / scales)
    assert_near((x * scales).float(), scaled, 1e-4, [Route.FLOAT32])


@pytest.mark.parametrize(("distance", "route"), [(1e3, Route.FLOAT32), (1e7, Route.FLOAT64)])
def test_an_outlier_takes_no_bits_from_the_other_rows(device, distance, route):
    x, mixture = problem(100, 4, 6, False, device)
    frame = frame_of(x, mixture)
    x[7, 2], frame.units[2] = distance, 2.0 ** np.ceil(np.log2(distance))
    needed = routes_needed(mixture, frame, x.dtype).cpu()
    ours = Evaluator(mixture.components(), frame, x.dtype, needed)
    assert ours.routes.unique() == route
    densities, moments = ours.moments(x)
    logits, exact = textbook(x, mixture)
    torch.testing.assert_close(densities.double(), logits.logsumexp(1), atol=1e-4, rtol=1e-6)
    torch.testing.assert_close(moments.counts, exact.counts, atol=1e-3, rtol=0)


def test_long_sums_survive_tensor_cores_that_truncate(monkeypatch):
    def truncating(self, a, b, sums, *_):
        left, right, total = (each.data.astype(np.float64) for each in (a, b, sums))
        for k in range(0, len(right), 16):
            total = total + left[:, k : k + 16] @ right[k : k + 16]
            total = (total.view(np.int64) & -(2**29)).view(np.float64)
        return interpreter.TensorHandle(total.astype(sums.data.dtype), sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", truncating)
    monkeypatch.setattr(launching, "INTERPRETED", Target("one slab", 90, 0, 0))
    monkeypatch.setattr(launching._Passes, "_chunk_rows", lambda self: 2048)
    x, mixture = problem(2048, 2, 4, False, "cpu", spread=25)
    ours, exact = evaluator(x, mixture), textbook(x, mixture)[1]
    assert ours.routes.unique() == Route.FLOAT32
    shifts = (each.means - x.mean(0) for each in (ours.moments(x)[1], exact))
    torch.testing.assert_close(*shifts, atol=0, rtol=1e-6)


def operands(device):
    x, mixture = problem(20, 3, 5, False, device)
    given = x, *frame_of(x, mixture), *mixture.components()
    candidates = torch.randint(-1, 20, (4, 7), device=device)
    return {
        operators.scores: (*given, False),
        operators.sums: (*given, None, True),
        operators.candidate_distances: (x[:4].clone(), x, candidates),
    }


def test_the_operators_are_well_formed_and_compile(device):
    for operator, given in operands(device).items():
        torch.library.opcheck(operator, given)
        compiled = torch.compile(lambda *t, op=operator: op(*t), fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(*given), operator(*given), atol=0, rtol=0)


@pytest.mark.parametrize("depth", [1, 37, 300])
def test_distances_to_candidates(device, depth):
    vectors = torch.randn(50, depth, device=device) + 1000
    candidates = torch.randint(-1, 50, (3, 45), device=device)
    candidates[:, 0] = torch.arange(3)
    got = operators.candidate_distances(vectors[:3], vectors, candidates)
    exact = (vectors.double()[candidates] - vectors[:3, None]).square().sum(2)
    plain = reference.candidate_distances(vectors[:3], vectors, candidates)
    assert compare(got, plain, exact.where(candidates >= 0, torch.inf)).failure is None
    assert torch.equal(plain.isinf(), candidates < 0) and not got[:, 0].any()


@pytest.mark.parametrize(
    ("card", "spherical"), [("sm_90", True), ("sm_90", False), ("sm_86", False)]
)
def test_the_widest_kernels_fit_their_cards(monkeypatch, card, spherical):
    x, mixture = problem(256, 2, 128, spherical, "meta")
    target = Target.named(card)
    kernels = compiled_in_place_of_launched(monkeypatch, target)
    monkeypatch.setattr(launching, "target_for", lambda x: target)
    launching.sums(x, frame_of(x, mixture), mixture.components(), None, False)
    assert len(kernels) == 3
    for kernel in kernels.values():
        assert kernel.metadata.shared <= target.shared_bytes, kernel.name
        # What the first pass spills, it spills before its loop.
        assert build.resources(kernel).spilled_bytes <= (320 if "score" in kernel.name else 96)
        assert not hazards.may_race(kernel.asm["ptx"]), kernel.name


@pytest.mark.gpu
@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(
    ("depth", "spherical"), [(128, True), (128, False), (200, True), (9, False)]
)
def test_real_sizes_match_float64_and_repeat_exactly(depth, spherical, tf32):
    torch.backends.cuda.matmul.allow_tf32 = tf32
    x, mixture = problem(300_007, 1000, depth, spherical, "cuda")
    ours, wide = evaluator(x, mixture), evaluator(x.double(), mixture)
    assert ours.routes.unique() == (Route.TF32 if tf32 else Route.FLOAT32)
    (densities, moments), (exact_densities, exact) = ours.moments(x), wide.moments(x.double())
    torch.testing.assert_close(
        densities.double(), exact_densities, atol=0.05 if tf32 else 3e-4, rtol=0
    )
    tolerance = 3e-3 if tf32 else 3e-5
    torch.testing.assert_close(moments, exact, atol=tolerance, rtol=tolerance)
    assert (ours.scores(x).labels != wide.scores(x.double()).labels).float().mean() < 3 * tolerance
    for _ in range(5):
        torch.testing.assert_close(ours.moments(x), (densities, moments), atol=0, rtol=0)


@pytest.mark.gpu
def test_rows_beyond_two_billion_elements():
    x, mixture = problem(1024, 8, 128, True, "cuda")
    many, ours = x.repeat(2**14 + 1, 1), evaluator(x, mixture)
    densities, moments = ours.moments(many)
    torch.testing.assert_close(densities[-1024:], ours.scores(x).densities)
    torch.testing.assert_close(moments.means, ours.moments(x)[1].means, atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_the_operators_replay_from_a_cuda_graph():
    for operator, given in operands("cuda").items():
        operator(*given)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = operator(*given)
        given[0].copy_(given[0].flip(0))
        graph.replay()
        torch.testing.assert_close(replayed, operator(*given), atol=0, rtol=0)
