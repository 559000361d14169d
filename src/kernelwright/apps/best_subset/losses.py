"""The convex losses. Coefficients are rows: [B, columns], or [B, 1, k] on a batch of supports."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = torch.finfo(torch.float64).eps
# Of the most that the logistic loss can have. Newton's step is stable from half of it.
LOGISTIC_CURVATURE = 0.6 / 4


def is_wide(x: Tensor) -> bool:
    """Whether two products with x cost less than one with a square matrix of its columns."""
    return x.shape[1] > 2 * x.shape[0]


class Plane(NamedTuple):
    """No coefficients c have a loss under ``height - slopes · |c|``. Rounding is allowed for."""

    height: Tensor
    slopes: Tensor


@dataclass(frozen=True)
class Squared:
    """``|X c - y|² - shift |c|²``, from XᵀX less the shift, or from X if that is smaller."""

    gram: Tensor | None
    x: Tensor
    correlations: Tensor
    norms: Tensor  # of the columns
    energy: float  # of y
    shift: float = 0.0
    free_columns = 0  # an intercept is removed by centring

    @classmethod
    def of(cls, x: Tensor, y: Tensor) -> Self:
        """The curvature that all directions have moves to the ridge, where it tightens bounds."""
        (rows, columns), shift = x.shape, 0.0
        gram = None if is_wide(x) else x.T @ x
        if gram is not None and rows > columns:
            least, most = torch.linalg.eigvalsh(gram)[[0, -1]].tolist()
            shift = max(0.999 * least - 4 * (rows + columns) * EPSILON * most * columns, 0)
            gram.diagonal().sub_(shift)
        return cls(gram, x, y @ x, x.norm(dim=0), float(y @ y), shift)

    @property
    def rows_of_work(self) -> int:
        return len(self.x) if self.gram is None else 1

    def on(self, supports: Tensor) -> Self:
        if self.gram is None:
            columns = self.x.T[supports]
            gram = columns @ columns.mT
        else:
            gram = self.gram[supports[:, :, None], supports[:, None]]
        correlations, norms = (each[supports[:, None]] for each in (self.correlations, self.norms))
        return replace(self, gram=gram, correlations=correlations, norms=norms)

    def _curved(self, c: Tensor) -> Tensor:
        return c @ self.x.T @ self.x if self.gram is None else c @ self.gram

    def value(self, c: Tensor) -> Tensor:
        return self.energy + (c * (self._curved(c) - 2 * self.correlations)).sum(-1)

    def gradient(self, c: Tensor) -> Tensor:
        return 2 * (self._curved(c) - self.correlations)

    def hessian(self, c: Tensor) -> Tensor:
        assert self.gram is not None
        return 2 * self.gram

    def plane(self, c: Tensor) -> Plane:
        """The tangent."""
        curved, rounding = self._curved(c), (len(self.x) + self.x.shape[1]) * EPSILON
        reach = (c.abs() * self.norms).sum(-1, keepdim=True) + self.energy**0.5
        height = self.energy - (c * curved).sum(-1) - rounding * reach[..., 0] ** 2
        slopes = (curved - self.correlations).abs_().addcmul_(reach, self.norms, value=rounding)
        return Plane(height, 2 * slopes)


@dataclass(frozen=True)
class Logistic:
    """``Σ log(1 + exp(-x c))``, with each row of x times its label of ±1."""

    x: Tensor
    labels: Tensor
    norms: Tensor
    free_columns: int  # the last one, if it is an intercept
    shift = 0.0

    @classmethod
    def of(cls, x: Tensor, labels: Tensor, has_intercept: bool) -> Self:
        signed = F.pad(x, (0, int(has_intercept)), value=1.0) * labels[:, None]
        return cls(signed, labels, signed.norm(dim=0), int(has_intercept))

    @property
    def rows_of_work(self) -> int:
        return len(self.labels)

    def on(self, supports: Tensor) -> Self:
        return replace(self, x=self.x.T[supports].mT, norms=self.norms[supports[:, None]])

    def value(self, c: Tensor) -> Tensor:
        return -F.logsigmoid(c @ self.x.mT).sum(-1)

    def gradient(self, c: Tensor) -> Tensor:
        return -(torch.sigmoid(-c @ self.x.mT) @ self.x)

    def hessian(self, c: Tensor) -> Tensor:
        margins = c @ self.x.mT
        return (self.x.mT * (margins.sigmoid() * (-margins).sigmoid())) @ self.x

    def plane(self, c: Tensor) -> Plane:
        """Any probabilities of error give one, by Fenchel's inequality.

        For the intercept to have no slope, both classes must have the same sum of them.
        """
        errors, rounding = torch.sigmoid(-c @ self.x.mT), 2 * len(self.labels) * EPSILON
        if self.free_columns:
            is_positive = self.labels > 0
            sums = errors @ torch.stack([is_positive, ~is_positive], 1).to(errors)
            shares = (sums.amin(-1, keepdim=True) / sums).nan_to_num_(0)
            errors *= shares[..., :1].where(is_positive, shares[..., 1:])
        entropies = torch.special.entr(errors) - torch.special.xlog1py(1 - errors, -errors)
        sizes = errors.norm(dim=-1, keepdim=True)
        slopes = (errors @ self.x).abs_().addcmul_(sizes, self.norms, value=rounding)
        return Plane(entropies.sum(-1) * (1 - rounding), slopes)


Loss = Squared | Logistic


@dataclass(frozen=True)
class Problem:
    """The loss plus ``ridge |c|²``, over at most ``k`` features with ``|c| ≤ box``."""

    loss: Loss
    k: int
    ridge: float
    box: float

    @property
    def features(self) -> int:
        return self.loss.x.shape[1] - self.loss.free_columns

    def savings(self, slopes: Tensor) -> Tensor:
        """How far each feature can take the plane and the ridge together under its height."""
        slopes = slopes[..., : slopes.shape[-1] - self.loss.free_columns]
        best = (slopes / (2 * self.ridge)).clamp_(max=self.box)
        return best * (slopes - self.ridge * best) * (1 + 4 * (self.k + 2) * EPSILON)
