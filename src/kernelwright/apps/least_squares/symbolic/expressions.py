"""A graph of scalar operations, in which equal expressions are one node.

Vectors are NumPy arrays of these nodes, so a residual is written with NumPy's own functions.
"""

import functools
import numbers
import operator
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from kernelwright.base.errors import BadInput

# NumPy's names.
FUNCTIONS = "sqrt exp expm1 log log1p sin cos tan arcsin arccos arctan sinh cosh tanh".split()  # noqa: SIM905
CONDITIONS = "less", "less_equal", "equal", "logical_and", "logical_or", "logical_not"
COMMUTATIVE = "add", "multiply", "equal", "logical_and", "logical_or"
MOST_MULTIPLIED_POWER = 64


@functools.lru_cache(maxsize=2**12)
def _called(name: str, *operands: "Expr") -> "Expr":
    """Every solve traces its residuals anew, since they may read variables of their scope."""
    return UFUNCS[name](*operands)


def _forward(name: str) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        for each in operands:
            if not isinstance(each, (Expr, numbers.Real, np.bool_)):
                return NotImplemented
        return _called(name, *map(as_expr, operands))

    return method


def _reflected(name: str) -> Callable[..., Any]:
    return lambda right, left: _forward(name)(left, right)


class Expr:
    """An ``input`` or a ``constant`` has a ``detail``, and any other operation has operands."""

    def __init__(self, operation: str, operands: tuple["Expr", ...], detail: Any) -> None:
        self.operation, self.operands, self.detail = operation, operands, detail
        # The same in every process, so that the order of operands and the generated text are too.
        label = zlib.crc32(f"{operation}{detail!r}".encode())
        self.rank: int = hash((label, *(each.rank for each in operands)))

    __hash__ = object.__hash__
    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __pow__, __rpow__ = _forward("power"), _reflected("power")
    __neg__, __pos__, __abs__ = _forward("negative"), _forward("positive"), _forward("absolute")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")
    __and__, __or__ = _forward("logical_and"), _forward("logical_or")
    __invert__ = _forward("logical_not")

    def __bool__(self) -> NoReturn:
        raise BadInput("a symbol has no truth value: compare scalars, and choose with `where`")

    def __float__(self) -> NoReturn:
        raise BadInput("a symbol is no number: use NumPy's functions, such as np.sin")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, out: Any = None) -> Any:
        if method != "__call__" or ufunc.__name__ not in UFUNCS:
            raise BadInput(f"np.{ufunc.__name__} is not available for symbols")
        each = np.frompyfunc(_forward(ufunc.__name__), ufunc.nin, 1)
        return each(*(np.asarray(operand, object) for operand in given), out=out)

    def conjugate(self) -> "Expr":  # for np.linalg.norm and np.vdot
        return self


_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def _node(operation: str, operands: tuple[Expr, ...] = (), detail: Any = None) -> Expr:
    key = operation, repr(detail), *map(id, operands)
    found = _nodes.get(key)
    return _nodes.setdefault(key, Expr(operation, operands, detail)) if found is None else found


def symbol(detail: Any) -> Expr:
    return _node("input", detail=detail)


def as_expr(value: Any) -> Expr:
    if isinstance(value, Expr):
        return value
    if not isinstance(value, numbers.Real | np.bool_):
        raise BadInput(f"expected a number or a symbol, not {type(value).__name__}")
    return _node("constant", detail=float(value) + 0.0)


ZERO, ONE = as_expr(0), as_expr(1)


def _as_number(x: Expr) -> Expr:
    return _node("where", (x, ONE, ZERO)) if x.operation in CONDITIONS else x


def _as_condition(x: Expr) -> Expr:
    is_one = x.operation in (*CONDITIONS, "constant")
    return x if is_one else applied("logical_not", applied("equal", x, ZERO))


def _simplified_product(a: Expr, b: Expr) -> Expr | None:
    if a is ZERO or a is ONE:
        return ZERO if a is ZERO else b
    if a.operation == "negative":
        return -(a.operands[0] * b)
    if a.operation == "constant" and a.detail < 0:
        return -(-a.detail * b)
    if a.operation == "constant" and b.operation == "multiply":
        first, rest = b.operands
        return a.detail * first.detail * rest if first.operation == "constant" else None
    return None


def _simplified(operation: str, operands: list[Expr]) -> Expr | None:
    a, b = operands[0], operands[-1]
    if operation == "where":
        if a.operation == "constant" or operands[1] is b:
            return b if a is ZERO else operands[1]
    elif all(each.operation == "constant" for each in operands):
        with np.errstate(all="ignore"):
            return as_expr(getattr(np, operation)(*(each.detail for each in operands)))
    elif operation == "add" and a is ZERO:
        return b
    elif operation == "multiply":
        found = _simplified_product(a, b)
        return _simplified_product(b, a) if found is None else found
    elif operation == a.operation and operation in ("negative", "logical_not"):
        return a.operands[0]
    return None


def applied(operation: str, *given: Expr) -> Expr:
    """One of the graph's own operations."""
    conditions = len(given) if operation.startswith("logical") else operation == "where"
    operands = [*map(_as_condition, given[:conditions]), *map(_as_number, given[conditions:])]
    if operation in COMMUTATIVE:
        operands.sort(key=lambda each: (each.operation != "constant", each.rank))
    simpler = _simplified(operation, operands)
    return _node(operation, tuple(operands)) if simpler is None else simpler


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """As ``np.where``. The branch that is not taken may be NaN, and so may its derivative."""
    choose = np.frompyfunc(lambda *each: applied("where", *map(as_expr, each)), 3, 1)
    return choose(*(np.asarray(each, object) for each in (condition, chosen, otherwise)))


def _power(base: Expr, exponent: Expr) -> Expr:
    count = exponent.detail if exponent.operation == "constant" else None
    if count is None or not (abs(count) <= MOST_MULTIPLIED_POWER and count % 1 == 0):
        return applied("sqrt", base) if count == 0.5 else applied("power", base, exponent)
    if count <= 0:
        return 1 / base**-count if count else ONE
    half = base ** (count // 2)
    return half * half * base if count % 2 else half * half


UFUNCS: dict[str, Callable[..., Expr]] = {
    name: lambda *operands, name=name: applied(name, *operands)
    for name in (*FUNCTIONS, *CONDITIONS, "add", "multiply", "negative", "reciprocal", "arctan2")
}
UFUNCS |= {
    "subtract": lambda a, b: a + -b,
    "divide": lambda a, b: a * applied("reciprocal", b),
    "power": _power,
    "positive": lambda a: a,
    "square": lambda a: a * a,
    "hypot": lambda a, b: applied("sqrt", a * a + b * b),
    "greater": lambda a, b: b < a,
    "greater_equal": lambda a, b: b <= a,
    "not_equal": lambda a, b: operator.invert(a == b),
    "absolute": lambda a: where(a < 0, -a, a),
    # These pass NaN on, as NumPy does.
    "sign": lambda a: where(a < 0, -1, where(a > 0, 1, where(a == 0, 0, a))),
    "maximum": lambda a, b: where((a < b) | (b != b), b, a),
    "minimum": lambda a, b: where((b < a) | (b != b), b, a),
}
for _name in (*FUNCTIONS, "arctan2", "hypot"):  # on an array of objects, NumPy calls these
    setattr(Expr, _name, _forward(_name))


def ordered(results: Iterable[Expr]) -> list[Expr]:
    """All nodes, each after its operands. Depth first, which keeps few values alive."""
    done: dict[Expr, None] = {}
    waiting = [(each, False) for each in reversed([*results])]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            waiting += [(node, True), *((each, False) for each in reversed(node.operands))]
    return [*done]


def substituted(results: Iterable[Expr], inputs: Mapping[Expr, Expr]) -> list[Expr]:
    results, new = [*results], dict(inputs)
    for node in ordered(results):
        if node.operands:
            new[node] = applied(node.operation, *(new.get(each, each) for each in node.operands))
    return [new.get(each, each) for each in results]


def dot(left: Iterable[Any], right: Iterable[Any]) -> Expr:
    return sum((a * b for a, b in zip(left, right, strict=True)), ZERO)
