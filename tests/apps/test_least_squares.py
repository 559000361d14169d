"""The solver, beside dense steps and SciPy, in PyTorch and in its kernels."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import scipy.optimize
import torch

from benchmarks.solvers.scenes import drawn_bundle
from kernelwright.apps.least_squares import Factor, Pose, Rotation, Variables, evaluate, solve
from kernelwright.apps.least_squares.bal import CAMERA, reprojection
from kernelwright.apps.least_squares.kernels import launching
from kernelwright.apps.least_squares.layout import Layout
from kernelwright.apps.least_squares.losses import LOSSES
from kernelwright.apps.least_squares.solver import Descent
from kernelwright.apps.least_squares.stages import Structure, stages_of
from kernelwright.base.errors import BadInput
from kernelwright.runtime import build
from kernelwright.runtime.cuda_kernel import CudaKernel
from tests.apps.solver_support import emulated_card

F32, F64, CPU = torch.float32, torch.float64, torch.device("cpu")
EXAMPLES = Path(__file__).parents[2] / "examples" / "least_squares"
TIMES = np.linspace(0, 4, 300)


def bundle_factor(cameras=4, points=60, **options):
    bundle = drawn_bundle(cameras, points)
    views = Variables(bundle.camera_records(), CAMERA)[bundle.camera_indices]
    seen = Variables(bundle.points)[bundle.point_indices]
    return Factor(reprojection, views, seen, bundle.pixels, **options)


def bundle_kernels(dtype=F32, capability=90):
    structure = Structure.of(Layout([bundle_factor()], dtype, CPU, sorts=True))
    stages = stages_of(structure, launching.CudaRunner.STORES_ABOVE)
    frozen = tuple(stages.items())
    return {name: b.kernel for name, b in launching.built_for(frozen, dtype, capability).items()}


def bundle_sources():
    with mock.patch.object(CudaKernel, "binary"):
        return [kernel.source for kernel in bundle_kernels().values()]


def decay(parameters, time, seen):
    return parameters[0] * np.exp(-parameters[1] * time) + parameters[2] - seen


def readings(noise=0.05):
    return decay([2.5, 1.3, 0.5], TIMES, 0) + noise * np.random.default_rng(0).normal(size=300)


def mixed_factors(draw, points):
    """Every way to reach a variable, with fixed ones, an unobserved one and a robust loss."""
    fixed = np.zeros((5, 6), bool)
    fixed[0], fixed[2, 4] = True, True
    poses = Variables(draw.normal(size=(5, 7)), Pose, fixed=fixed)
    spots = Variables(draw.normal(size=(points, 2)), fixed=np.arange(points) == 3)
    gain, links = Variables([1.2]), draw.random((9, 4)).argsort(1).T
    views, seen = draw.integers(0, 4, 333), draw.integers(0, points - 1, 333)

    def sighting(pose, spot, gain, wanted):
        return (pose * [*spot, 1])[:2] * gain - wanted

    def link(a, b):
        return (a.inverse() * b).rotation.log(), a.translation[0] - b.translation[1]

    sightings = poses[views], spots[seen], gain, draw.normal(size=(333, 2))
    return [poses, spots, gain], [
        Factor(sighting, *sightings, loss="soft_l1", f_scale=2.0),
        Factor(link, poses[links[0]], poses[links[1]]),
        Factor(lambda a, b: 0.1 * (a + b), gain, gain),
        Factor(lambda constant: constant, [3.0, 4.0]),
        Factor(link, poses[[]], poses[[]]),
    ]


def dense_step(variables, factors, damping):
    """From the Jacobians alone, with its predicted decrease."""
    sizes = [len(each) * each._kind.freedoms for each in variables]
    starts = dict(zip(variables, np.cumsum([0, *sizes]), strict=False))
    rows, residuals = [], []
    for factor in (each for each in factors if each._count):
        given = factor._arguments
        results, jacobians = evaluate(factor._residual, *given, jacobians=True, device="cpu")
        results = np.asarray(results).reshape(factor._count, -1)
        matrix = np.zeros((*results.shape, sum(sizes)))
        # An argument that is given twice has its whole derivative in both places.
        free = {id(a.indices): a for a in given if a.variables in starts and a.indices is not None}
        for argument, jacobian in zip([a for a in given if a.variables in starts], jacobians):  # noqa: B905
            size, is_picked = jacobian.shape[2], id(argument.indices) in free
            for at in range(factor._count):
                first = starts[argument.variables] + (
                    argument.indices[at] * size if is_picked else 0
                )
                block = matrix[at, :, first : first + size]
                block[:] = jacobian[at] + block * is_picked
        roots = (1 + (results**2).sum(1, keepdims=True) / 4) ** (-0.25 * (factor._loss != "linear"))
        rows.append((matrix * roots[..., None]).reshape(-1, sum(sizes)))
        residuals.append((results * roots).ravel())
    matrix, residual = np.vstack(rows), np.concatenate(residuals)
    flags = [torch.zeros(1, 1) if each._fixed is None else each._fixed for each in variables]
    fixed = [f.expand(len(v), v._kind.freedoms).ravel() for f, v in zip(flags, variables)]  # noqa: B905
    moves = (np.concatenate(fixed) == 0) & matrix.any(0)
    normal, step = matrix[:, moves].T @ matrix[:, moves], np.zeros(sum(sizes))
    damped = normal + damping * np.diag(normal.diagonal())
    step[moves] = np.linalg.solve(damped, -matrix[:, moves].T @ residual)
    return step, -(matrix @ step) @ (residual + matrix @ step / 2)


@pytest.mark.parametrize(("points", "stores_above"), [(40, 0), (40, 1e9), (6, 1e9)])
def test_a_step_solves_the_damped_normal_equations(anywhere, points, stores_above, monkeypatch):
    variables, factors = mixed_factors(np.random.default_rng(points), points)
    monkeypatch.setattr(launching.CudaRunner, "STORES_ABOVE", stores_above)
    layout = Layout(factors, F64, anywhere, sorts=True)
    assert (Structure.of(layout).eliminated is not None) == (points == 40)
    runner = Descent(layout).runner
    runner.step(5.0, 1e-2, 2)  # must leave nothing behind
    report = runner.step(0.1, 1e-26, 100)
    got = [runner.arrays[f"probe_{layout.blocks[each].number}"].cpu().ravel() for each in variables]
    with mock.patch("kernelwright.ops.settings.target_of", lambda _: SimpleNamespace(capability=0)):
        wanted, predicted = dense_step(variables, factors, 0.1)
    np.testing.assert_allclose(np.concatenate(got), wanted, 0, 1e-9)
    assert report.predicted == pytest.approx(predicted, 1e-9)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_bundle_adjustment_reaches_the_noise(anywhere, dtype):
    factor = bundle_factor()
    solution = solve(factor, dtype=dtype, device=anywhere, tolerance=1e-3)
    freedoms = 2 * factor._count - (4 * 9 + 60 * 3 - 7)
    assert solution.converged and solution.initial_cost > 10 * solution.final_cost
    assert solution.final_cost == pytest.approx(0.5 * freedoms * 0.5**2, rel=0.3)
    moved = [
        Variables(solution[a.variables], kind)
        for a, kind in zip(factor._arguments, (CAMERA, 3), strict=False)
    ]
    given = (each[a.indices] for each, a in zip(moved, factor._arguments, strict=False))
    residuals = evaluate(reprojection, *given, factor._arguments[2].variables._table, device=CPU)
    assert (residuals**2).sum() / 2 == pytest.approx(solution.final_cost, rel=1e-3)


@pytest.mark.parametrize("loss", LOSSES)
def test_robust_fits_are_scipys(device, loss):
    seen = readings()
    seen[::17] += 3
    start, options = [2.0, 1.0, 0.0], {"loss": loss, "f_scale": 0.3}
    theirs = scipy.optimize.least_squares(decay, start, args=(TIMES, seen), ftol=1e-14, **options)
    x = Variables([start])
    ours = solve(Factor(decay, x, TIMES, seen, **options), tolerance=1e-13, device=device)
    assert ours.converged and ours.final_cost == pytest.approx(theirs.cost, 1e-10)
    np.testing.assert_allclose(ours[x], [theirs.x], 1e-5)
    assert {each.linear_iterations for each in ours.iterations} == {0}


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    ("residual", "start", "wanted"),
    [
        (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1], [1, 1]),
        (lambda x: [x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2], [1, 1], [1e6, 2e-6]),
        (lambda x: [x[0] + x[1] - 0.3, x[0] + 1.01 * x[1] - 0.3], [5, -4], [0.3, 0]),
        (lambda x: [np.arctan(x[0]), x[1]], [10, 0], [0, 0]),
    ],
)
def test_hard_starts_and_zero_residuals_converge(residual, start, wanted, dtype):
    x = Variables([start])
    solution = solve(Factor(residual, x), dtype=dtype, device=CPU)
    costs = [solution.initial_cost, *(each.cost for each in solution.iterations)]
    assert solution.converged and costs == sorted(costs, reverse=True)
    np.testing.assert_allclose(solution[x][0], wanted, 1e-4, 0 if wanted[1] else 1e-4)


def test_a_variable_wider_than_a_block(device):
    matrix, wanted = np.random.default_rng(0).normal(size=(200, 15)), np.arange(15.0)
    x = Variables(np.zeros((1, 15)))
    solution = solve(Factor(lambda x, a, b: a @ x - b, x, matrix, matrix @ wanted), device=device)
    np.testing.assert_allclose(solution[x][0], wanted, atol=1e-9)


def test_many_small_problems_and_their_containers(device):
    start = torch.ones(1000, device=device, requires_grad=True)
    squares, held = torch.arange(1.0, 1001), torch.arange(1000) == 8
    x = Variables(start, fixed=held)
    with torch.autocast(device.type):
        got = solve(Factor(lambda x, square: x * x - square, x, squares), tolerance=0)[x]
    torch.testing.assert_close(got, squares.sqrt().where(~held, 1).to(device))
    assert (start == 1).all()


def test_a_solve_that_does_not_converge_says_so():
    x = Variables([[9.0, 9.0, 9.0]])
    with pytest.warns(RuntimeWarning, match="did not converge: .* after 2 iterations") as caught:
        solution = solve(Factor(decay, x, TIMES, readings()), max_iterations=2)
    assert not solution.converged and caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match="did not converge"):
        solution = solve(Factor(lambda x: x + 10 * (x < 1), Variables([1.0])))
    assert solution.final_cost == 0.5 and "no step lowers the cost" in solution.message


def test_a_factor_that_is_listed_twice_counts_twice():
    factor = bundle_factor()
    once, twice = (solve([factor] * n, target_cost=1e30, device=CPU) for n in (1, 2))
    assert twice.initial_cost == pytest.approx(2 * once.initial_cost, 1e-12)


def test_a_target_cost_ends_the_solve():
    factor = Factor(decay, Variables([[1.0, 1.0, 1.0]]), TIMES, readings())
    early, whole = solve(factor, target_cost=1.0), solve(factor)
    assert early.converged and whole.final_cost < early.final_cost <= 1


def test_steps_into_nan_are_rejected(anywhere):
    x = Variables([9.0, 9.0, 9.0])
    solution = solve(Factor(lambda x: np.log(x) + 3, x), device=anywhere)
    assert solution.converged and not solution.iterations[0].accepted
    np.testing.assert_allclose(solution[x], np.exp(-3))


def same(x, *_):
    return x


def root(x, offset):
    return np.sqrt(x + offset)


@pytest.mark.parametrize(
    ("factor", "cause"),
    [
        (lambda: Factor(same, Variables([1.0, 2])[[0, 2]]), "argument 1 .* index 2 in row 1"),
        (lambda: Factor(same, Variables([1.0, 2])[[0, -1]]), "index -1 in row 1"),
        (lambda: Factor(same, Variables([1.0])[[2**32]]), "index 4294967296 in row 0"),
        (lambda: Factor(same, Variables([1.0])[[0.0]]), "indices must be one integer or"),
        (lambda: Factor(same, Variables([1.0]), [[0, np.nan]]), "2 .* nan in row 0, column 1"),
        (lambda: Factor(same, Variables(np.ones(2, "f4")), 1e300), "too large for float32"),
        (lambda: Factor(same, Variables([[0.0] * 4], Rotation)), "quaternion .* in row 0"),
        (lambda: Factor(same, Variables([[0.0] * 6], Pose)), r"must be \[N, 7\]"),
        (lambda: Factor(same, Variables([1.0], "pose")), "kind must be"),
        (lambda: Factor(same, Variables(np.ones((1, 65)))), "1 to 64 values"),
        (lambda: Factor(same, Variables([1.0, 2], fixed=[0])), "fixed must be one bool"),
        (lambda: Factor(same, Variables(["a"])), "real numbers"),
        (lambda: Factor(same, Variables([1.0, 2]), [1, 2, 3]), "have 2, 3 rows"),
        (lambda: Factor(same, Variables([1.0]), loss="l1"), "loss must be one of"),
        (lambda: Factor(same, Variables([1.0]), f_scale=0), "f_scale must be"),
        (lambda: [Factor(same, Variables([1.0]))] * 129, "state all factors of one type as one"),
        (lambda: [], "a Factor, or a list"),
        (lambda: Factor(same, Variables([1e200])), "the cost overflows"),
        (lambda: Factor(root, Variables([1.0]), [0, -1]), "derivative .* not finite in row 1"),
        (
            lambda: Factor(root, Variables([1.0, 2])[np.arange(40) % 2], -3 * (np.arange(40) == 7)),
            "root has a residual that is not finite in row 7",
        ),
    ],
)
def test_bad_problems_are_refused_with_the_place(device, factor, cause):
    with pytest.raises(BadInput, match=cause):
        solve(factor(), device=device)


def test_a_functions_name_stays_in_a_comment():
    def function(x):
        return x - 1

    function.__name__ = "*/ }\n#error \\"
    with emulated_card():
        assert evaluate(function, [3.0], device=CPU) == 2


@pytest.mark.parametrize(("dtype", "capability"), [(F32, 90), (F64, 80)])
def test_the_kernels_compile_with_wide_accesses(dtype, capability):
    code = build.disassembly(bundle_kernels(dtype, capability)["iterate"].binary())
    assert "LDG.E.128" in code and bool(re.search(r"RED\S*F32x4", code)) == (capability == 90)


@pytest.mark.parametrize("name", ["bundle_adjustment", "pose_graph", "curve_fit"])
def test_the_examples_recover_the_truth(device, name):
    before, after = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](str(device))
    assert after < before / 5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_large_bundle_takes_the_steps_of_the_pytorch_path(dtype):
    factor, options = bundle_factor(200, 60_000, loss="huber"), {"tolerance": 1e-3, "dtype": dtype}
    ours = solve(factor, **options)
    with mock.patch("kernelwright.ops.settings.target_of", lambda _: SimpleNamespace(capability=0)):
        plain = solve(factor, **options)
    for got, wanted in zip(ours.iterations[:3], plain.iterations, strict=False):
        assert got.cost == pytest.approx(wanted.cost, 1e-8 if dtype == F64 else 1e-2)
    assert ours.final_cost == pytest.approx(plain.final_cost, 1e-3)
