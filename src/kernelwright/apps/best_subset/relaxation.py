"""Solves the perspective relaxations of a batch of nodes roughly, in float32, by ADMM.

All nodes share the loss's curvature, so its inverse is one matrix, and an iteration is matrix
products and the proximal step. No bound depends on how well this works.
"""

from dataclasses import replace

import torch
from torch import Tensor

from kernelwright.apps.best_subset import prox
from kernelwright.apps.best_subset.losses import (
    LOGISTIC_CURVATURE,
    Logistic,
    Problem,
    Squared,
    is_wide,
)

STIFFNESS = 0.3  # of a feature's own curvature; chosen by counting iterations on drawn data


class Relaxation:
    def __init__(self, problem: Problem) -> None:
        loss = problem.loss
        curvature = 2 if isinstance(loss, Squared) else LOGISTIC_CURVATURE
        own = (loss.norms.square() - loss.shift).clamp(min=0) * curvature
        stiffness = STIFFNESS * own + 2 * problem.ridge
        shrinks = (2 * problem.ridge / stiffness).clamp(min=torch.finfo(torch.float32).tiny)
        stiffness[problem.features :] = STIFFNESS * own[problem.features :]
        shrinks[problem.features :] = 0
        self.stiffness, self.shrinks = stiffness.float(), shrinks.float()
        self.box = min(problem.box, prox.LARGEST_BOX)
        self._step = prox.kernel_step if prox.has_kernel(loss.x) else prox.plain_step

        # The inverse of curvature plus stiffness, or for wide data Woodbury's factor of it.
        roots, self._is_wide = stiffness.rsqrt(), is_wide(loss.x)
        if isinstance(loss, Squared) and loss.gram is not None:
            inner = loss.gram * (curvature * roots * roots[:, None])
        else:
            scaled = loss.x * (curvature**0.5 * roots)
            inner = scaled @ scaled.T if self._is_wide else scaled.T @ scaled
        inner.diagonal().add_(1)
        lower = torch.linalg.cholesky_ex(inner)[0]
        if self._is_wide:
            matrix = torch.linalg.solve_triangular(lower, scaled * roots, upper=False)
        else:
            matrix = torch.cholesky_inverse(lower) * (roots * roots[:, None])
        self._matrix = matrix.float()
        self._logistic: Logistic | None = None
        if isinstance(loss, Squared):
            self._pull = 2 * loss.correlations.float()
        else:
            self._logistic = replace(loss, x=loss.x.float())

    def _solved(self, forces: Tensor) -> Tensor:
        if self._is_wide:
            return forces / self.stiffness - forces @ self._matrix.T @ self._matrix
        return forces @ self._matrix

    def _smooth(self, before: Tensor, anchors: Tensor) -> Tensor:
        """Minimizes the loss plus springs to the anchors: exactly, or by one step from before."""
        if self._logistic is None:
            return self._solved(torch.addcmul(self._pull, self.stiffness, anchors))
        gradient = self._logistic.gradient(before).addcmul_(self.stiffness, before - anchors)
        return before - self._solved(gradient)

    def iterate(
        self, points: Tensor, states: Tensor, room: Tensor, iterations: int
    ) -> tuple[Tensor, Tensor]:
        """Gives the loss's iterate and the sparse one. ``points`` are all that a restart needs."""
        smooth = sparse = torch.zeros_like(points)
        for _ in range(iterations):
            anchors = self._step(points, sparse, smooth, states, room, self.shrinks, self.box)
            smooth = self._smooth(smooth, anchors)
        self._step(points, sparse, smooth, states, room, self.shrinks, self.box)
        return smooth, sparse
