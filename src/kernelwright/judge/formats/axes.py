"""The arithmetic of expression axes. The text is parsed, and never run."""

import ast
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

LONGEST_EXPRESSION = 200  # characters, which also bounds its nesting
_LARGEST_TERM = 2**128
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def evaluate(expression: str, sizes: Mapping[str, int]) -> int:
    """Raises ValueError with the words that follow the expression's name in a message."""
    if len(expression) > LONGEST_EXPRESSION:
        raise ValueError(f"is longer than {LONGEST_EXPRESSION} characters")
    try:
        value = _value(ast.parse(expression.strip(), mode="eval").body, sizes)
    except (SyntaxError, TypeError):
        raise ValueError("is not arithmetic on axes and numbers") from None
    except ZeroDivisionError:
        raise ValueError("divides by zero") from None
    if value.denominator != 1 or not 0 <= value < 2**63:
        raise ValueError(f"gives {value}, which is not a size")
    return int(value)


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Fraction:
    match node:
        case ast.Constant(int(number) | float(number)):
            value = Fraction(repr(number))
        case ast.Name(name):
            if name not in sizes:
                raise ValueError(f"uses {name}, which is not an axis, or is a later expression")
            value = Fraction(sizes[name])
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_value(operand, sizes))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            first, second = _value(left, sizes), _value(right, sizes)
            if isinstance(op, ast.Pow) and abs(second) > 128:
                raise ValueError("is too large")
            try:
                value = Fraction(_OPERATORS[type(op)](first, second))
            except OverflowError:
                raise ValueError("is too large") from None
        case _:
            raise TypeError
    if max(abs(value.numerator), value.denominator) > _LARGEST_TERM:
        raise ValueError("is too large")
    return value
