"""Turns the generator's Triton expressions, and the functions that they call, into C++."""

import ast
import functools
import math

import numpy as np

from kernelwright.base.errors import IllegalSchedule
from kernelwright.runtime.program import device_functions

_LIBRARY = {
    "tl.abs": "fabsf",
    "tl.ceil": "ceilf",
    "tl.cos": "cosf",
    "tl.erf": "erff",
    "tl.exp2": "fast_exp2",
    "tl.floor": "floorf",
    "tl.log": "logf",
    "tl.log2": "log2f",
    "tl.minimum": "fminf",
    "tl.rsqrt": "rsqrtf",
    "tl.sin": "sinf",
    "tl.sqrt": "sqrtf",
    "tl.where": "where",
}
_CASTS = {
    "tl.float32": "float",
    "tl.float32 bitcast": "__int_as_float",
    "tl.int32 bitcast": "__float_as_int",
}
_INSTRUCTIONS = ("max_nan", "min_nan", "round_tf32")  # the card has them, so none is translated
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.BitAnd, ast.BitOr)
# Their divisors are at least one, so a quotient needs no scaling around its reciprocal.
_LARGE_DIVISORS = ("sigmoid", "softplus", "tanh", "mish")


class _ByReciprocal(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Div) or isinstance(node.right, ast.Constant):
            return node
        inverse = ast.Call(ast.Name("fast_reciprocal"), [node.right], [])
        return ast.BinOp(node.left, ast.Mult(), inverse)


def _float(number: float) -> ast.expr:
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if math.isfinite(single):
        return ast.Name(f"{single!s}f")
    return ast.Name(f"__int_as_float({single.view(np.int32):#x})")


def _enclosed(node: ast.expr) -> ast.expr:
    return ast.Name(f"({ast.unparse(node)})")


def _refused(node: ast.AST) -> IllegalSchedule:
    return IllegalSchedule(f"`{ast.unparse(node)}` has no form in CUDA C++")


def _call(node: ast.Call) -> ast.expr:
    name, arguments = ast.unparse(node.func), node.args
    if name == "float":
        return _float(float(ast.literal_eval(arguments[0])))
    if name == "tl.zeros_like":
        return _float(0.0)
    if isinstance(node.func, ast.Attribute) and node.func.attr == "to":
        cast = " ".join([ast.unparse(arguments[0]), *(str(each.arg) for each in node.keywords)])
        name, arguments = _CASTS.get(cast, "."), [node.func.value]
    elif node.keywords:
        raise _refused(node)
    if not (name := _LIBRARY.get(name, name)).isidentifier():
        raise _refused(node)
    return ast.Call(ast.Name(name), [*map(_translated, arguments)], [])


def _translated(node: ast.expr) -> ast.expr:
    """A tree that prints as C++. Integers are never negative where they are divided."""
    match node:
        case ast.Constant(float() as number):
            return _float(number)
        case ast.Name() | ast.Constant(int()):
            return node
        case ast.Subscript(array, index):
            return ast.Subscript(_translated(array), _translated(index))
        case ast.Call():
            return _call(node)
        case ast.UnaryOp(ast.Invert(), operand):
            return ast.Name(f"!({ast.unparse(_translated(operand))})")
        case ast.UnaryOp(ast.USub(), ast.UnaryOp() as operand):  # C++ would read a decrement
            return ast.UnaryOp(ast.USub(), _enclosed(_translated(operand)))
        case ast.UnaryOp(ast.USub(), operand):
            return ast.UnaryOp(ast.USub(), _translated(operand))
        case ast.BinOp(ast.Constant(int() as number), ast.Div(), divisor):
            return ast.BinOp(_float(number), ast.Div(), _translated(divisor))
        case ast.BinOp(left, operator, right) if isinstance(operator, _OPERATORS):
            operator = ast.Div() if isinstance(operator, ast.FloorDiv) else operator
            return ast.BinOp(_translated(left), operator, _translated(right))
        case ast.Compare(left, [comparison], [right]):
            return ast.Compare(_compared(left), [comparison], [_compared(right)])
    raise _refused(node)


def _compared(node: ast.expr) -> ast.expr:
    """In C++, a comparison binds more tightly than & and |."""
    is_loose = isinstance(node, ast.BinOp) and isinstance(node.op, (ast.BitAnd, ast.BitOr))
    return _enclosed(_translated(node)) if is_loose else _translated(node)


def expression_in_cpp(text: str) -> str:
    return ast.unparse(_translated(ast.parse(text, mode="eval").body))


@functools.cache
def _function_in_cpp(source: str) -> str:
    [function] = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    if function.name in _INSTRUCTIONS:
        return ""
    if function.name in _LARGE_DIVISORS:
        _ByReciprocal().visit(function)
    known, lines = [each.arg for each in function.args.args], []
    header = f"DEVICE auto {function.name}({', '.join(f'float {name}' for name in known)}) {{"
    for statement in function.body:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                lines.append(f"{'auto ' * (name not in known)}{name} = ")
                known.append(name)
            case ast.Return(ast.expr() as value):
                lines.append("return ")
            case _:
                raise _refused(statement)
        lines[-1] += f"{ast.unparse(_translated(value))};"
    return "\n    ".join([header, *lines]) + "\n}\n"


def functions_in_cpp(code: str) -> str:
    """The device functions that the code calls."""
    return "".join(map(_function_in_cpp, device_functions([code])))
