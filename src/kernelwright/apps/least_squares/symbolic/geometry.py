"""Rotations and rigid motions, as residuals receive them."""

from typing import Any

import numpy as np

from kernelwright.apps.least_squares.symbolic.expressions import as_expr, dot, where
from kernelwright.base.errors import BadInput

SMALL_SQUARE = 1e-8  # of an angle, under which two terms of a series are exact in float64


def vector(values: Any, size: int | None = None) -> np.ndarray:
    parts = np.asarray(values, object)
    if size is not None and parts.shape != (size,):
        raise BadInput(f"expected a vector of {size} values, not one of shape {[*parts.shape]}")
    return np.array([as_expr(each) for each in parts.flat], object)


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``np.cross`` takes longer than the rest of a trace."""
    return np.array([a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3)])


class Rotation:
    """A unit quaternion, as x, y, z, w. ``a * b`` composes, and ``a * vector`` rotates."""

    __array_ufunc__ = None

    def __init__(self, quaternion: Any) -> None:
        self.quaternion = vector(quaternion, 4)

    @staticmethod
    def exp(rotation_vector: Any) -> "Rotation":
        """From the axis times the angle in radians."""
        turn = vector(rotation_vector, 3)
        square: Any = dot(turn, turn)
        angle, is_small = np.sqrt(square), square < SMALL_SQUARE
        sine = where(is_small, 0.5 - square / 48, np.sin(angle / 2) / angle)
        return Rotation([*turn * sine, where(is_small, 1 - square / 8, np.cos(angle / 2))])

    def log(self) -> np.ndarray:
        """The rotation vector, with an angle of up to pi."""
        quaternion = where(self.quaternion[3] < 0, -self.quaternion, self.quaternion)
        axis, cosine = quaternion[:3], quaternion[3]
        square: Any = dot(axis, axis)
        sine, series = np.sqrt(square), (1 - square / (3 * cosine**2)) / cosine
        return axis * (2 * where(square < SMALL_SQUARE, series, np.arctan2(sine, cosine) / sine))

    def inverse(self) -> "Rotation":
        return Rotation([*-self.quaternion[:3], self.quaternion[3]])

    def __mul__(self, other: Any) -> Any:
        axis, w = self.quaternion[:3], self.quaternion[3]
        if isinstance(other, Rotation):
            its_axis, its_w = other.quaternion[:3], other.quaternion[3]
            turned = w * its_axis + its_w * axis + _cross(axis, its_axis)
            return Rotation([*turned, w * its_w - dot(axis, its_axis)])
        point = vector(other, 3)
        across = _cross(2 * axis, point)
        return point + w * across + _cross(axis, across)


class Pose:
    """A rotation, and then a translation. ``a * b`` composes, and ``a * point`` moves."""

    __array_ufunc__ = None

    def __init__(self, rotation: Rotation, translation: Any) -> None:
        if not isinstance(rotation, Rotation):
            raise BadInput(f"a Pose takes a Rotation first, not {type(rotation).__name__}")
        self.rotation, self.translation = rotation, vector(translation, 3)

    def inverse(self) -> "Pose":
        back = self.rotation.inverse()
        return Pose(back, -(back * self.translation))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Pose):
            return Pose(self.rotation * other.rotation, self * other.translation)
        return self.rotation * other + self.translation
