"""Expectation and maximization."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kernelwright.apps.mixture.rows import Rows
from kernelwright.base.errors import BadInput
from kernelwright.ops.mixture.routes import Evaluator, Route, routes_needed
from kernelwright.ops.mixture.values import Mixture, Moments, diagonal, nonzero
from kernelwright.ops.settings import Arriving

EMPTY_EPSILONS = 10  # a smaller count is none; scikit-learn adds as much to every count


def covariance_shape(kind: str, count: int, depth: int) -> tuple[int, ...]:
    """As it is held here. scikit-learn leaves out the dimension of size 1."""
    shapes = {"spherical": (count, 1), "diag": (count, depth), "tied": (1, depth, depth)}
    return shapes.get(kind, (count, depth, depth))


def inverse_factors(matrices: Tensor) -> Tensor:
    """Upper triangles that give each inverse. NaN for a matrix that is not positive definite."""
    if matrices.dim() == 2:
        return matrices.where(matrices > 0, torch.nan).rsqrt()
    lower, failed = torch.linalg.cholesky_ex(matrices)
    identity = torch.eye(lower.shape[1], dtype=lower.dtype, device=lower.device)
    factors = torch.linalg.solve_triangular(lower, identity, upper=False).mT
    return factors.where(failed[:, None, None] == 0, torch.nan).contiguous()


def refuse_collapsed(mixture: Mixture) -> None:
    if len(collapsed := (~mixture.factors.flatten(1).isfinite().all(1)).nonzero()):
        raise BadInput(
            f"component {int(collapsed[0])} has an ill-defined covariance: it has too few distinct "
            "samples, or their squares overflow. Increase reg_covar, use fewer components, or "
            "scale the data"
        )


class _Attempt(NamedTuple):
    """A step that is queued. Its report is the total log-likelihood, and the routes needed next."""

    evaluator: Evaluator
    after: Mixture
    report: Arriving


class State(NamedTuple):
    """A mixture, ready for a step. ``needed`` has its routes, on the host."""

    mixture: Mixture
    needed: Tensor
    queued: _Attempt | None = None


@dataclass(frozen=True)
class Problem:
    rows: Rows
    kind: str
    regularization: float

    def _routes_needed(self, mixture: Mixture) -> Tensor:
        return routes_needed(mixture, self.rows.frame, self.rows.dtype)

    def state(self, mixture: Mixture) -> State:
        return State(mixture, self._routes_needed(mixture).cpu())

    def maximized(self, moments: Moments, before: Mixture | None = None) -> Mixture:
        """An empty component keeps the mean and covariance that it had ``before``."""
        counts, means, scatter = moments
        least = EMPTY_EPSILONS * torch.finfo(self.rows.dtype).eps
        is_empty = counts < least
        weights = counts.where(~is_empty, least)
        each = (-1, *[1] * (scatter.dim() - 1))
        if self.kind == "tied":
            covariances = scatter.sum(0, keepdim=True) / counts.sum()
        else:
            spread_over = self.rows.depth if self.kind == "spherical" else 1
            covariances = scatter / (nonzero(counts) * spread_over).view(each)
        if covariances.dim() == 3:
            covariances = (covariances + covariances.mT) / 2
        diagonal(covariances).clamp_(min=0).add_(self.regularization)
        if before is not None:
            means = before.means.where(is_empty[:, None], means)
            if self.kind != "tied":
                covariances = before.covariances.where(is_empty.view(each), covariances)
        return Mixture(weights / weights.sum(), means, covariances, inverse_factors(covariances))

    def _expected(self, evaluator: Evaluator) -> tuple[Tensor, Moments]:
        blocks = (evaluator.moments(block) for _, block in self.rows.blocks())
        densities, moments = next(blocks)
        total = densities.sum(dtype=torch.float64)
        for densities, more in blocks:
            total, moments = total + densities.sum(dtype=torch.float64), moments.merged(more)
        return total, moments

    def _attempt(self, mixture: Mixture, needed: Tensor) -> _Attempt:
        evaluator = Evaluator(mixture.components(), self.rows.frame, self.rows.dtype, needed)
        total, moments = self._expected(evaluator)
        after = self.maximized(moments, mixture)
        report = Arriving(torch.cat([total[None], self._routes_needed(after)]))
        return _Attempt(evaluator, after, report)

    def step(self, state: State, expects_more: bool = False) -> tuple[State, float]:
        """With the mean log-likelihood before it.

        A component may end up too tight for the route that it took. The step is then repeated.
        If the caller ``expects_more``, the next step is queued on the same routes before this one
        is waited for, so that the card works while the host checks and launches.
        """
        mixture, needed, attempt = state
        while True:
            evaluator, after, report = attempt or self._attempt(mixture, needed)
            attempt = None
            if expects_more and evaluator.only_queues and not self.rows.is_streamed:
                attempt = self._attempt(after, evaluator.routes)
            found = report.waited_for()
            total, needed_after = float(found[0]), found[1:].long()
            if (needed_after <= evaluator.routes).all():
                break
            needed, attempt = needed.maximum(needed_after), None
        if needed_after.max() >= Route.FLOAT64:
            refuse_collapsed(after)
        if attempt and not evaluator.routes_for(needed_after).equal(evaluator.routes):
            attempt = None
        return State(after, needed_after, attempt), total / self.rows.count
