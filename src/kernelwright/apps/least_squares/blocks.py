"""The damped inverse of one variable's block of JᵀJ, as expressions."""

from collections.abc import Mapping

from kernelwright.apps.least_squares.symbolic.expressions import ZERO, Expr, dot, where
from kernelwright.apps.least_squares.symbolic.kinds import Values

MOST_SIDE = 12  # a larger block is cut into such squares along its diagonal
Triangle = Mapping[tuple[int, int], Expr]


def pairs(freedoms: int) -> list[tuple[int, int]]:
    """The entries of the lower triangle that are kept."""
    return [(i, j) for i in range(freedoms) for j in range(i - i % MOST_SIDE, i + 1)]


def triangle(freedoms: int, entries: Values) -> Triangle:
    return dict(zip(pairs(freedoms), entries, strict=False))


def inverse_factor(matrix: Triangle, damping: Values, is_fixed: Values) -> Triangle:
    """The inverse of Cholesky's factor. It is zero for fixed and unobserved freedoms."""
    lower: dict[tuple[int, int], Expr] = {}
    inverse: dict[tuple[int, int], Expr] = {}
    for i, j in matrix:
        before = range(i - i % MOST_SIDE, j)
        rest = matrix[i, j] - dot((lower[i, k] for k in before), (lower[j, k] for k in before))
        if j < i:
            lower[i, j] = rest * inverse[j, j]
            continue
        # Only rounding can take a pivot under the damping.
        pivot = where(rest < 0, 0, rest) + damping[i]
        inverse[i, i] = where((pivot == 0) | is_fixed[i], 0, 1 / pivot**0.5)
        for column in before:
            between = range(column, i)
            total = dot((lower[i, k] for k in between), (inverse[k, column] for k in between))
            inverse[i, column] = -total * inverse[i, i]
    return {pair: inverse[pair] for pair in matrix}


def whitened(factor: Triangle, values: Values, transposed: bool = False) -> list[Expr]:
    found = [ZERO] * len(values)
    for pair, entry in factor.items():
        i, j = pair[::-1] if transposed else pair
        found[i] += entry * values[j]
    return found


def solved(factor: Triangle, values: Values) -> list[Expr]:
    return whitened(factor, whitened(factor, values), transposed=True)
