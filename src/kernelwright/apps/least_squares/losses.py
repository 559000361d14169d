"""Robust losses, by SciPy's names. Each is a function of a factor's squared norm."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelwright.apps.least_squares.symbolic.expressions import ONE, Expr, where

# The loss and its derivative.
LOSSES: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "linear": lambda z: (z, ONE),
    # Not 2 (root - 1), which cancels for small residuals.
    "soft_l1": lambda z: (2 * z / (np.sqrt(1 + z) + 1), 1 / np.sqrt(1 + z)),
    "huber": lambda z: (where(z <= 1, z, 2 * np.sqrt(z) - 1), where(z <= 1, 1, 1 / np.sqrt(z))),
    "cauchy": lambda z: (np.log1p(z), 1 / (1 + z)),
    "arctan": lambda z: (np.arctan(z), 1 / (1 + z * z)),
}


def cost_and_weight(loss: str, square: Expr, scale: Expr) -> tuple[Expr, Expr]:
    """The weight makes a plain square's gradient that of the cost."""
    value, slope = LOSSES[loss](square / scale**2)
    return value * scale**2 / 2, slope
