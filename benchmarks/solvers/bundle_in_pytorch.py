"""Bundle adjustment in PyTorch: our damping and preconditioner, with analytic, stored Jacobians.

Tensors have their observations last, and products are broadcast sums, so that Inductor fuses them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from scipy.spatial import transform
from torch import Tensor

from kernelwright.apps.least_squares import solver
from kernelwright.apps.least_squares.bal import Bundle
from kernelwright.measure.timer import captured

MOST_STEPS, MOST_LINEAR = 100, 50


class State(NamedTuple):
    turns: Tensor  # [3, 3, cameras]
    rest: Tensor  # [6, cameras]
    points: Tensor  # [3, points]


class Seen(NamedTuple):
    cameras: Tensor
    points: Tensor
    pixels: Tensor


class System(NamedTuple):
    """Kept in place, so that an iteration can be replayed from a CUDA graph."""

    by_camera: Tensor  # [2, 9, observations]
    by_point: Tensor  # [2, 3, observations]
    point_inverses: Tensor
    point_gradient: Tensor
    camera_inverses: Tensor
    damped: Tensor
    step: Tensor
    residual: Tensor
    direction: Tensor
    remaining: Tensor


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return sum(matrix[:, k] * vector[k] for k in range(len(vector)))  # type: ignore[return-value]


def _transposed_times(matrix: Tensor, vector: Tensor) -> Tensor:
    return _times(matrix.transpose(0, 1), vector)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return sum(a[:, k, None] * b[k] for k in range(len(b)))  # type: ignore[return-value]


def _summed(values: Tensor, indices: Tensor, count: int) -> Tensor:
    return values.new_zeros(*values.shape[:-1], count).index_add_(-1, indices, values)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3)])


def _projected(state: State, seen: Seen) -> tuple[Tensor, Tensor, Tensor]:
    turns, rest = state.turns[..., seen.cameras], state.rest[:, seen.cameras]
    points, (focal, second, fourth) = state.points[:, seen.points], rest[3:]
    local = _times(turns, points) + rest[:3]
    flat = -local[:2] / local[2]
    square = flat[0] ** 2 + flat[1] ** 2
    stretch, slope = 1 + square * (second + fourth * square), 2 * (second + 2 * fourth * square)
    identity = torch.eye(2, dtype=flat.dtype, device=flat.device)[..., None]
    by_flat = focal * (stretch * identity + slope * flat[:, None] * flat)
    by_local = -torch.cat([by_flat, _times(by_flat, flat)[:, None]], 1) / local[2]
    by_point = _product(by_local, turns)
    by_turn = torch.stack([_cross(points, row) for row in by_point])
    by_lens = flat[:, None] * torch.stack([stretch, focal * square, focal * square**2])
    return (
        focal * stretch * flat - seen.pixels,
        torch.cat([by_turn, by_local, by_lens], 1),
        by_point,
    )


def _cost(state: State, seen: Seen) -> Tensor:
    return _projected(state, seen)[0].square().sum(dtype=torch.float64) / 2


def _linearize(state: State, seen: Seen, damping: Tensor, into: System) -> tuple[Tensor, Tensor]:
    """Gives the residuals, and the lower triangles of the cameras' blocks."""
    residuals, by_camera, by_point = _projected(state, seen)
    cameras, points = state.rest.shape[1], state.points.shape[1]
    blocks = _summed(_product(by_point.transpose(0, 1), by_point), seen.points, points)
    blocks = blocks * (1 + damping * torch.eye(3, device=blocks.device)[..., None])
    cofactors = torch.stack([_cross(blocks[k - 2], blocks[k - 1]) for k in range(3)])
    inverses = cofactors / (cofactors[0] * blocks[0]).sum(0)
    gradient = -_summed(_transposed_times(by_point, residuals), seen.points, points)

    taken = _product(by_point, inverses[..., seen.points])
    weighted = by_camera - _product(_product(taken, by_point.transpose(0, 1)), by_camera)
    rows, columns = torch.tril_indices(9, 9, device=blocks.device)
    entries = by_camera[0, rows] * weighted[0, columns] + by_camera[1, rows] * weighted[1, columns]
    left = residuals + _times(taken, gradient[:, seen.points])
    into.residual.copy_(-_summed(_transposed_times(by_camera, left), seen.cameras, cameras))
    into.damped.copy_(damping * _summed(by_camera.square().sum(0), seen.cameras, cameras))
    for kept, value in zip(into, (by_camera, by_point, inverses, gradient), strict=False):
        kept.copy_(value)
    return residuals, _summed(entries, seen.cameras, cameras)


def _change(s: System, seen: Seen, step: Tensor, gradient: Tensor | int) -> tuple[Tensor, Tensor]:
    """Of the residuals and of the points, which follow the cameras."""
    change = _times(s.by_camera, step[:, seen.cameras])
    pull = _summed(_transposed_times(s.by_point, change), seen.points, s.point_gradient.shape[1])
    moves = _times(s.point_inverses, gradient - pull)
    return change + _times(s.by_point, moves[:, seen.points]), moves


def _iterate(s: System, seen: Seen) -> None:
    pull = _transposed_times(s.by_camera, _change(s, seen, s.direction, 0)[0])
    image = _summed(pull, seen.cameras, s.step.shape[1]) + s.damped * s.direction
    alpha = s.remaining / (image * s.direction).sum()
    s.step.add_(alpha * s.direction)
    s.residual.sub_(alpha * image)
    probe = _times(s.camera_inverses, s.residual)
    remaining = (probe * s.residual).sum()
    s.direction.copy_(probe + remaining / s.remaining * s.direction)
    s.remaining.copy_(remaining)


def _moved(state: State, seen: Seen, s: System, residuals: Tensor) -> tuple[State, Tensor]:
    """With the new cost and the predicted decrease."""
    change, moves = _change(s, seen, s.step, s.point_gradient)
    x, y, z = s.step[:3]
    skew = torch.stack([0 * x, -z, y, z, 0 * x, -x, -y, x, 0 * x]).unflatten(0, (3, 3))
    half_turns = (x * x + y * y + z * z).sqrt() / torch.pi
    turn = half_turns.sinc() * skew + (half_turns / 2).sinc() ** 2 / 2 * _product(skew, skew)
    turns = state.turns + _product(state.turns, turn)
    trial = State(turns, state.rest + s.step[3:], state.points + moves)
    predicted = -(change * (residuals + change / 2)).sum(dtype=torch.float64)
    return trial, torch.stack([_cost(trial, seen), predicted])


class Adjuster:
    """Its order of observations, buffers and graph are made once, outside of any timing."""

    def __init__(
        self, bundle: Bundle, like: Tensor, compiled: Callable[[Any], Any], by_camera: bool
    ) -> None:
        def moved(array: Any) -> Tensor:
            return torch.as_tensor(array).movedim(0, -1).to(like).contiguous()

        self.bundle, count = bundle, len(bundle.pixels)
        turns = transform.Rotation.from_rotvec(bundle.cameras[:, :3]).as_matrix()
        self.start = State(*map(moved, (turns, bundle.cameras[:, 3:], bundle.points)))
        order = bundle[2 if by_camera else 3].argsort(kind="stable")
        indices = (torch.as_tensor(each[order], device=like.device).int() for each in bundle[2:4])
        self.seen = Seen(next(indices), next(indices), moved(bundle.pixels[order]))
        cameras, points = len(bundle.cameras), len(bundle.points)
        shapes = (2, 9, count), (2, 3, count), (3, 3, points), (3, points), (9, 9, cameras)
        self.system = System(*map(like.new_ones, (*shapes, *[(9, cameras)] * 4, ())))
        self.cost, self.linearize, self.moved = map(compiled, (_cost, _linearize, _moved))
        iterate = compiled(_iterate)
        self.iterate: Callable[[], object] = lambda: iterate(self.system, self.seen)
        if like.is_cuda:
            self.iterate = captured([self.iterate], like.device).replay
        self.pairs = tuple(torch.tril_indices(9, 9, device=like.device))

    def _solve(self, entries: Tensor) -> None:
        s, (rows, columns) = self.system, self.pairs
        blocks = torch.empty_like(s.camera_inverses)
        blocks[rows, columns] = blocks[columns, rows] = entries
        blocks = blocks.movedim(-1, 0) + s.damped.T.diag_embed()
        s.camera_inverses.copy_(torch.linalg.inv_ex(blocks)[0].movedim(0, -1))
        s.step.zero_()
        torch.sum(s.camera_inverses * s.residual, 1, out=s.direction)
        first = float(s.remaining.copy_((s.direction * s.residual).sum()))
        for _ in range(MOST_LINEAR):
            self.iterate()
            if not float(s.remaining) > solver.LINEAR_TOLERANCE * first:
                break

    def run(self, target: float) -> State:
        state, damping, growth = self.start, solver.FIRST_DAMPING, 2.0
        cost = float(self.cost(state, self.seen))
        for _ in range(MOST_STEPS):
            if cost <= target:
                break
            given = state, self.seen, state.rest.new_full((), damping), self.system
            residuals, entries = self.linearize(*given)
            self._solve(entries)
            trial, found = self.moved(state, self.seen, self.system, residuals)
            new, predicted = found.tolist()
            if new < cost and predicted > 0:
                damping *= max(1 / 3, 1 - (2 * (cost - new) / predicted - 1) ** 3)
                damping = max(damping, solver.LEAST_DAMPING[state.rest.dtype])
                state, cost, growth = trial, new, 2.0
            else:
                damping, growth = damping * growth, 2 * growth
        return state

    def adjusted(self, state: State) -> Bundle:
        turns, rest, points = (each.movedim(-1, 0).double().cpu() for each in state)
        vectors = torch.as_tensor(transform.Rotation.from_matrix(turns.numpy()).as_rotvec())
        cameras = torch.cat([vectors, rest], 1).numpy()
        return self.bundle._replace(cameras=cameras, points=points.numpy())
