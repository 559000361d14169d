"""Forward and reverse differentiation, from expressions to expressions."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelwright.apps.least_squares.symbolic.expressions import (
    CONDITIONS,
    ONE,
    ZERO,
    Expr,
    ordered,
    where,
)

# From the result and the operands, the derivative by each operand.
PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "multiply": lambda y, a, b: (b, a),
    "negative": lambda y, a: (-1,),
    "reciprocal": lambda y, a: (-y * y,),
    "power": lambda y, a, b: (b * a ** (b - 1), where(a == 0, 0, y * a.log())),
    "arctan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "sqrt": lambda y, a: (0.5 / y,),
    "exp": lambda y, a: (y,),
    "expm1": lambda y, a: (a.exp(),),
    "log": lambda y, a: (1 / a,),
    "log1p": lambda y, a: (1 / (1 + a),),
    "sin": lambda y, a: (a.cos(),),
    "cos": lambda y, a: (-a.sin(),),
    "tan": lambda y, a: (1 + y * y,),
    "arcsin": lambda y, a: (1 / (1 - a * a).sqrt(),),
    "arccos": lambda y, a: (-1 / (1 - a * a).sqrt(),),
    "arctan": lambda y, a: (1 / (1 + a * a),),
    "sinh": lambda y, a: (a.cosh(),),
    "cosh": lambda y, a: (a.sinh(),),
    "tanh": lambda y, a: (1 - y * y,),
}
Guarded = tuple[Expr, Expr]  # a condition, and a value that counts only where that holds


def pushed(results: Sequence[Expr], tangents: Mapping[Expr, Expr]) -> list[Expr]:
    """The results' change for this change of the inputs."""
    known = defaultdict(lambda: ZERO, tangents)
    for node in ordered(results):
        changes = [known[each] for each in node.operands]
        if node.operation in CONDITIONS or all(each is ZERO for each in changes):
            continue
        if node.operation == "where":
            known[node] = where(node.operands[0], *changes[1:])
        else:
            partials = PARTIALS[node.operation](node, *node.operands)
            known[node] = sum(map(operator.mul, partials, changes), ZERO)
    return [known[each] for each in results]


def _joined(shares: Sequence[Guarded]) -> Guarded:
    guards = dict.fromkeys(guard for guard, _ in shares)
    if len(guards) == 1:
        return shares[0][0], sum((value for _, value in shares), ZERO)
    any_guard = ONE if ONE in guards else functools.reduce(operator.or_, guards)
    return any_guard, sum((where(guard, value, 0) for guard, value in shares), ZERO)


def pulled(results: Sequence[Expr], weights: Sequence[Expr], inputs: Sequence[Expr]) -> list[Expr]:
    """The gradient of the weighted sum of the results.

    A branch's condition travels with its share. Zero times the other branch could be NaN.
    """
    shares = defaultdict[Expr, list[Guarded]](list)
    for result, weight in zip(results, weights, strict=True):
        shares[result].append((ONE, weight))
    for node in reversed(ordered(results)):
        if not node.operands or node not in shares:
            continue
        guard, share = _joined(shares[node])
        if node.operation == "where":
            condition, *branches = node.operands
            for holds, branch in zip((condition, ~condition), branches, strict=True):
                shares[branch].append((holds if guard is ONE else guard & holds, share))
        else:
            partials = PARTIALS[node.operation](node, *node.operands)
            for partial, operand in zip(partials, node.operands, strict=True):
                shares[operand].append((guard, partial * share))
    return [where(*_joined(shares[each]), 0) if each in shares else ZERO for each in inputs]
