"""How a variable is stored, shown to a residual, and moved along its tangent space."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from kernelwright.apps.least_squares.symbolic.expressions import ONE, ZERO, Expr, dot, where
from kernelwright.apps.least_squares.symbolic.geometry import Pose, Rotation, vector
from kernelwright.base.errors import BadInput

MOST_VALUES = 64  # in one variable, all of which a thread holds
Part = type | int  # float, a vector's length, Rotation or Pose
Values = Sequence[Expr]


def _size(part: Part) -> int:
    sizes: dict[Part, int] = {float: 1, Rotation: 4, Pose: 7}
    return part if isinstance(part, int) else sizes[part]


def _shown(part: Part, values: Values) -> Any:
    if part is Pose:
        return Pose(Rotation(values[:4]), values[4:])
    return Rotation(values) if part is Rotation else values[0] if part is float else vector(values)


class Kind(NamedTuple):
    parts: tuple[Part, ...]
    is_record: bool

    @classmethod
    def of(cls, given: Any) -> Self:
        kind = cls(given, True) if isinstance(given, tuple) else cls((given,), False)
        for part in kind.parts or [None]:
            if not any(part is each for each in (float, Rotation, Pose)) and type(part) is not int:
                allowed = "float, a vector's length, Rotation, Pose, or a tuple of these"
                raise BadInput(f"kind must be {allowed}, not {given!r}")
        if not 0 < min(map(_size, kind.parts)) <= kind.size <= MOST_VALUES:
            raise BadInput(f"a variable holds 1 to {MOST_VALUES} values, not {kind.size}")
        return kind

    @property
    def size(self) -> int:
        return sum(map(_size, self.parts))

    @property
    def freedoms(self) -> int:
        return self.size - len(self.quaternions())

    def quaternions(self) -> list[slice]:
        return [stored for stored, _, turns in self._pieces() if turns]

    def _pieces(self) -> Iterator[tuple[slice, slice, bool]]:
        """Each quaternion and each other value: where it is stored, and where its tangent is."""
        stored = tangent = 0
        for part in self.parts:
            has_rotation = part is Rotation or part is Pose
            for turns in [True] * has_rotation + [False] * (_size(part) - 4 * has_rotation):
                ends = (stored + 4, tangent + 3) if turns else (stored + 1, tangent + 1)
                yield slice(stored, ends[0]), slice(tangent, ends[1]), turns
                stored, tangent = ends

    def shown(self, values: Values) -> Any:
        ends = np.cumsum([0, *map(_size, self.parts)])
        parts = [_shown(part, values[ends[k] : ends[k + 1]]) for k, part in enumerate(self.parts)]
        return tuple(parts) if self.is_record else parts[0]

    def moved(self, values: Values, step: Values) -> list[Expr]:
        """A rotation q becomes q * exp(step). One that does not move keeps its bits."""
        found: list[Expr] = []
        for stored, tangent, turns in self._pieces():
            if turns:
                turned = (Rotation(values[stored]) * Rotation.exp(step[tangent])).quaternion
                turned = turned / dot(turned, turned) ** 0.5
                rests = dot(step[tangent], step[tangent]) == 0
                found += [*where(rests, vector(values[stored]), turned)]
            else:
                found.append(values[stored][0] + step[tangent][0])
        return found

    def lifted(self, values: Values, step: Values) -> list[Expr]:
        """The derivative of ``moved`` at a step of zero, along this one."""
        found: list[Expr] = []
        for stored, tangent, turns in self._pieces():
            if turns:
                half = Rotation([*vector(step[tangent]) / 2, 0])
                found += [*(Rotation(values[stored]) * half).quaternion]
            else:
                found += step[tangent]
        return found

    def lowered(self, values: Values, gradient: Values) -> list[Expr]:
        """The transpose of ``lifted``."""
        found: list[Expr] = []
        for stored, _, turns in self._pieces():
            if turns:
                turned = Rotation(values[stored]).inverse() * Rotation(gradient[stored])
                found += [*turned.quaternion[:3] / 2]
            else:
                found += gradient[stored]
        return found

    def magnitudes(self, values: Values) -> list[Expr]:
        """For each freedom, the size whose rounding limits it."""
        pieces = ([ONE] * 3 if turns else values[stored] for stored, _, turns in self._pieces())
        return [each for piece in pieces for each in piece]


def unit(size: int, at: int) -> list[Expr]:
    return [ONE if k == at else ZERO for k in range(size)]
