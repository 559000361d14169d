"""Expressions and their derivatives, beside PyTorch's autograd and SciPy's rotations."""

import hashlib
import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.spatial import transform

from kernelwright.apps.least_squares import Pose, Rotation, Variables, evaluate, where
from kernelwright.apps.least_squares.bal import CAMERA, reprojection
from kernelwright.apps.least_squares.symbolic.derivatives import pulled
from kernelwright.apps.least_squares.symbolic.expressions import ONE, ordered, symbol
from kernelwright.apps.least_squares.symbolic.sharing import with_shared_parts
from kernelwright.base.errors import BadInput
from tests.apps.test_least_squares import bundle_sources

F64 = torch.float64
# Each stays within its domain, and of a moderate size.
STEPS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a - 2 * b,
    lambda m, a, b: -a * b * 0.5,
    lambda m, a, b: a / (2 + b**2),
    lambda m, a, b: (1.5 + m.sin(a)) ** m.cos(b) + 2 ** m.tanh(a),
    lambda m, a, b: m.sqrt(1 + a * a) * (2 + m.tanh(b)) ** -3,
    lambda m, a, b: m.arctan2(a, 3 + m.sin(b)) + m.hypot(a, 2 + m.cos(b)),
    lambda m, a, b: m.log(2 + m.sin(a)) - m.log1p(m.square(b)) + m.exp(-abs(a)),
    lambda m, a, b: m.arcsin(m.sin(a) / 2) + m.arccos(m.cos(b) / 2) * m.expm1(m.sin(b)),
    lambda m, a, b: m.tan(m.tanh(a)) + m.sinh(m.arctan(b)) / m.cosh(m.sin(a)),
    lambda m, a, b: m.maximum(a, b + 0.1) - m.minimum(a * 2, b - 0.2) * m.sign(a),
    lambda m, a, b: (torch.where if m is torch else where)((a > 0.1) & ~(b >= 1), a * b, b - a),
    lambda m, a, b: (a < b) * a,
]


def assert_derivatives(symbolic, plain, x, device):
    got, [jacobian] = evaluate(symbolic, Variables(x.to(device)), jacobians=True, device=device)
    wanted = torch.stack([torch.autograd.functional.jacobian(plain, row) for row in x])
    torch.testing.assert_close(got.cpu(), torch.stack([*map(plain, x)]), rtol=1e-11, atol=1e-11)
    torch.testing.assert_close(jacobian.cpu(), wanted, rtol=1e-10, atol=1e-10)


def test_every_operation_and_its_derivative(anywhere):
    for repeats in (1, 7):  # by columns, and by rows
        assert_derivatives(
            lambda x: [step(np, x[0], x[-1]) for step in STEPS],
            lambda x: torch.stack([step(torch, x[0], x[-1]) for step in STEPS]),
            torch.randn(5, 2 * repeats, dtype=F64),
            anywhere,
        )


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_agree_with_autograd(seed):
    def function(module, x):
        draw, values = random.Random(seed), [*x]
        for _ in range(25):
            step = draw.choice(STEPS + STEPS[:3] * 3)
            values.append(step(module, *draw.sample(values[-7:], 2)))
        return values[-draw.choice([1, 2, 6]) :]

    plain = lambda x: torch.stack(function(torch, x))  # noqa: E731
    x = torch.randn(4, 4, dtype=F64, generator=torch.Generator().manual_seed(seed))
    assert_derivatives(lambda x: function(np, x), plain, x, torch.device("cpu"))


def matrix_of(turn):
    return torch.matrix_exp(torch.linalg.cross(torch.eye(3, dtype=F64), turn.expand(3, 3)))


def test_the_cameras_jacobian_is_autograds_in_the_tangent_space(anywhere):
    turns = transform.Rotation.random(6, random_state=0)
    rest, points, pixels = (torch.randn(6, size, dtype=F64) for size in (6, 3, 2))
    cameras = torch.cat([torch.tensor(turns.as_quat()) * 3, rest], 1)
    given = Variables(cameras, CAMERA), Variables(points), pixels
    got, jacobians = evaluate(reprojection, *given, jacobians=True, device=anywhere)
    for at, matrix in enumerate(torch.tensor(turns.as_matrix())):

        def plain(step, at=at, matrix=matrix):
            shift, (focal, second, fourth) = (rest[at] + step[3:9]).split(3)
            seen = matrix @ matrix_of(step[:3]) @ (points[at] + step[9:]) + shift
            square = (flat := -seen[:2] / seen[2]).square().sum()
            return focal * (1 + second * square + fourth * square**2) * flat - pixels[at]

        still = torch.zeros(12, dtype=F64)
        torch.testing.assert_close(got[at], plain(still), rtol=1e-10, atol=1e-10)
        wanted = torch.autograd.functional.jacobian(plain, still)
        torch.testing.assert_close(torch.cat(jacobians, 2)[at], wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F64, 1e-12), (torch.float32, 2e-6)])
def test_exp_and_log_undo_each_other_at_every_angle(anywhere, dtype, tolerance):
    angles = torch.tensor([0, 1e-30, 1e-9, 9e-5, 1.1e-4, 2.1e-4, 1e-2, 1, 3], dtype=F64)
    turns = torch.nn.functional.normalize(torch.randn(9, 3, dtype=F64)) * angles[:, None]
    got, [jacobian] = evaluate(
        lambda turn: (Rotation.exp(turn), Rotation(-Rotation.exp(turn).quaternion).log()),
        Variables(turns),
        jacobians=True,
        dtype=dtype,
        device=anywhere,
    )
    wanted = np.hstack([transform.Rotation.from_rotvec(turns).as_quat(), turns])
    np.testing.assert_allclose(got, wanted, tolerance, tolerance / 10)
    np.testing.assert_allclose(jacobian[:, 4:], np.tile(np.eye(3), (9, 1, 1)), 0, tolerance)


def test_poses_compose_as_their_matrices_do():
    def drawn(seed):
        turns, shifts = transform.Rotation.random(5, random_state=seed), np.random.randn(5, 3)
        matrices = np.tile(np.eye(4), (5, 1, 1))
        matrices[:, :3, :3], matrices[:, :3, 3] = turns.as_matrix(), shifts
        return Variables(np.hstack([turns.as_quat(), shifts]), Pose), matrices

    (a, of_a), (b, of_b), point = drawn(0), drawn(1), [1.0, -2.0, 0.5]
    got = evaluate(lambda a, b: (a.inverse() * b) * point, a, b)
    np.testing.assert_allclose(got, (np.linalg.inv(of_a) @ of_b @ [*point, 1])[:, :3], atol=1e-12)


def test_a_branch_that_is_not_taken_leaves_no_nan():
    def function(x):
        root = np.sqrt(x[0])
        return where(x[0] > 0, root * x[1], 0) + where(x[0] > 1, where(x[1] > 0, root, 1), 2)

    x = Variables([[-1.0, 1], [0, 1], [4, 3]])
    got, [jacobian] = evaluate(function, x, jacobians=True)
    assert got.tolist() == [2, 2, 8] and jacobian[:, 0].tolist() == [[0, 0], [0, 0], [1, 2]]


def test_nan_passes_through_choices_as_in_numpy():
    def function(x):
        root = np.sqrt(x)
        return np.maximum(root, 1), np.minimum(1, root), np.sign(root), abs(root)

    assert np.isnan(evaluate(function, -1.0)).all()


def test_numpys_own_functions_work_on_vectors():
    def function(v, scale):
        turned = np.array([[0, 1.0, 0], [2, 0, 0], [0, 0, 1]]) @ np.cos(v) * scale
        turned -= scale
        return np.concatenate([np.cross(turned, v), [np.linalg.norm(v), v.sum(), v.mean()]])

    x = np.random.randn(4, 3)
    np.testing.assert_allclose(evaluate(function, x, 2.5), [function(row, 2.5) for row in x])
    assert evaluate(lambda a, b: a == b, [1, 2], 2).tolist() == [0, 1]


def operations(results):
    return sum(bool(node.operands) for node in ordered(results))


def test_common_parts_are_computed_once_but_written_sums_keep_their_order():
    a, b, c, d = map(symbol, "abcd")
    assert np.sin(a * b + c) is np.sin(c + b * a)
    for results in ([a * b * c, a * d * c], [a + b + c, c + d + a]):
        assert (operations(results), operations(with_shared_parts(results))) == (4, 3)
        assert all(map(lambda x, y: x is y, with_shared_parts(results, results), results))


def test_a_long_chain_needs_no_recursion_and_its_gradient_stays_linear():
    x = y = symbol("x")
    for _ in range(3000):
        y = np.sin(y) * y
    assert operations(with_shared_parts(pulled([y], [ONE], [x]))) < 4 * operations([y])


def test_generated_text_is_the_same_in_every_process():
    script = """from tests.apps.test_least_squares import bundle_sources
import hashlib; print(hashlib.sha256(repr(bundle_sources()).encode()).hexdigest())"""
    other = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert other.stdout.strip() == hashlib.sha256(repr(bundle_sources()).encode()).hexdigest()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x > 0 else -x, "choose with `where`"),
        (lambda x: x if x == 0 else -x, "choose with `where`"),
        (lambda x: np.where(x > 0, x, 0), "choose with `where`"),
        (lambda x: math.sin(x), "such as np.sin"),
        (lambda x: np.floor(x), "np.floor is not available"),
        (lambda x: x[0], "TypeError"),
        (lambda x: None, "not NoneType"),
        (lambda x: [], "1 to 64 values"),
        (lambda x: Rotation([x, x, x]), "a vector of 4"),
        (lambda x: sum(np.sin(x + k) for k in range(2000)), "the limit is 5,000"),
    ],
)
def test_what_cannot_be_traced_is_named(function, cause):
    with pytest.raises(BadInput, match=cause):
        evaluate(function, [1.0, 2.0])
