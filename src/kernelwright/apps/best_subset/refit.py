"""The best coefficients of many supports at once, in float64, and a search for good supports."""

import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.apps.best_subset.losses import Problem

MOST_STEPS, TOLERANCE, ELEMENTS_AT_ONCE = 200, 1e-13, 2**25
NEAR_BOX = 1 - 1e-12
GROWN_CANDIDATES, SWAPPED_CANDIDATES, MOST_SWAPS = 64, 16, 20


class Models(NamedTuple):
    """An intercept's coefficient comes last. A bound is under the best objective of its support."""

    supports: Tensor
    coefficients: Tensor
    objectives: Tensor
    bounds: Tensor

    def at(self, chosen: Tensor) -> "Models":
        return Models(*(each[chosen] for each in self))

    def best(self, count: int = 1) -> "Models":
        return self.at(self.objectives.argsort(stable=True)[:count])


def joined(*parts: Models) -> Models:
    return Models(*map(torch.cat, zip(*parts, strict=True)))


def _columns(problem: Problem, supports: Tensor) -> Tensor:
    return F.pad(supports, (0, problem.loss.free_columns), value=problem.features)


def _newton(problem: Problem, supports: Tensor, start: Tensor) -> Models:
    """Projected onto the box. Each support halves its own step until that lowers its objective."""
    loss, c = problem.loss.on(_columns(problem, supports)), start[:, None]
    is_feature = torch.arange(c.shape[2], device=c.device) < supports.shape[1]
    ridges = is_feature.double() * problem.ridge
    boxes = torch.full_like(ridges, problem.box).where(is_feature, torch.inf)

    def objective(c: Tensor) -> Tensor:
        return (loss.value(c) + c.square() @ ridges)[..., None]

    c = c.clamp(-boxes, boxes)
    value, length = objective(c), c.new_ones(len(c), 1, 1)
    for _ in range(MOST_STEPS):
        gradient = loss.gradient(c) + 2 * ridges * c
        is_held = (c.abs() >= NEAR_BOX * boxes) & (gradient * c < 0)
        gradient = gradient.masked_fill(is_held, 0)
        hessian = loss.hessian(c).masked_fill(is_held | is_held.mT, 0) + (2 * ridges).diag()
        step = torch.linalg.solve_ex(hessian, gradient.mT)[0].mT
        is_close = (step * gradient).sum(2, keepdim=True) <= TOLERANCE * value.abs()
        trial = (c - length * step).clamp(-boxes, boxes)
        # The last step is too small for the objective to show, but the bound needs it.
        is_better = ((new := objective(trial)) < value) | is_close
        c, value = trial.where(is_better, c), new.where(is_better, value)
        length = (length / 2).masked_fill(is_better, 1)
        if (is_close | (length < TOLERANCE)).all():
            break
    height, slopes = loss.plane(c)
    bounds = height - problem.savings(slopes).sum(-1)
    return Models(supports, c[:, 0], value[:, 0, 0].nan_to_num(torch.inf), bounds[:, 0])


def refitted(problem: Problem, supports: Tensor, start: Tensor | None = None) -> Models:
    """``start`` has a value for every column, in one row or in one for each support."""
    supports = supports.sort().values
    columns = _columns(problem, supports)
    if start is None:
        start = problem.loss.x.new_zeros(1, problem.loss.x.shape[1])
    start = start.expand(len(columns), -1).gather(1, columns).double().nan_to_num(0, 0, 0)
    size = columns.shape[1] * max(problem.loss.rows_of_work, columns.shape[1])
    parts = (each.split(max(ELEMENTS_AT_ONCE // size, 1)) for each in (supports, start))
    return joined(*(_newton(problem, *part) for part in zip(*parts, strict=True)))


def spread(problem: Problem, models: Models) -> Tensor:
    """The coefficients of all columns."""
    whole = models.coefficients.new_zeros(len(models.supports), problem.loss.x.shape[1])
    return whole.scatter_(1, _columns(problem, models.supports), models.coefficients)


def _steepest(problem: Problem, supports: Tensor, c: Tensor, count: int) -> Tensor:
    """The features outside of each support whose gradients promise most."""
    loss, count = problem.loss, min(count, problem.features - supports.shape[1])
    pulls = (loss.gradient(c).square() / (loss.norms.square() + problem.ridge)).nan_to_num()
    return pulls[:, : problem.features].scatter(1, supports, -1).topk(count).indices


def _extended(problem: Problem, supports: Tensor, c: Tensor, count: int) -> Models:
    """The best of all supports with one of their steepest features."""
    chosen = _steepest(problem, supports, c, count)
    supports, c = (each.repeat_interleave(chosen.shape[1], 0) for each in (supports, c))
    return refitted(problem, torch.cat([supports, chosen.view(-1, 1)], 1), c).best()


def good_model(problem: Problem, deadline: float) -> Models:
    """Adds features one by one, and then swaps them while that helps. Late, it adds all at once."""
    x, k = problem.loss.x, problem.k
    supports, c = x.new_zeros(1, 0, dtype=torch.int64), x.new_zeros(1, x.shape[1])
    for size in range(k):
        if k == problem.features or time.monotonic() >= deadline:
            rest = _steepest(problem, supports, c, k - size)
            return refitted(problem, torch.cat([supports, rest], 1), c)
        best = _extended(problem, supports, c, GROWN_CANDIDATES)
        supports, c = best.supports, spread(problem, best)
    others = ~torch.eye(k, dtype=torch.bool, device=x.device)
    for _ in range(MOST_SWAPS):
        if time.monotonic() >= deadline:
            break
        fewer = best.supports.expand(k, k)[others].view(k, k - 1)
        c = spread(problem, best).expand(k, -1).scatter(1, best.supports.T, 0)
        swapped = _extended(problem, fewer, c, SWAPPED_CANDIDATES)
        if swapped.supports.equal(best.supports) or not swapped.objectives < best.objectives:
            break
        best = swapped
    return best
