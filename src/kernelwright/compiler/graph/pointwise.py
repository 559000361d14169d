"""Pointwise ATen operations as Triton expressions on float32."""

import math
import string
from collections.abc import Callable

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.tensors import dtype_name
from kernelwright.compiler.graph import views
from kernelwright.compiler.graph.builder import (
    Arguments,
    Builder,
    Input,
    apply,
    arguments,
    literal,
    operation,
    tensor_of,
)
from kernelwright.compiler.graph.ir import Value
from kernelwright.compiler.graph.views import View

_TRUNCATED = "tl.where({x} < 0, tl.ceil({x}), tl.floor({x}))"
# Fields are the names in the operation's schema, with `x` for its first argument.
_EXPRESSIONS = {
    "abs": "tl.abs({x})",
    "addcdiv": "{x} + {value} * ({tensor1} / {tensor2})",
    "addcmul": "{x} + {value} * {tensor1} * {tensor2}",
    "ceil": "tl.ceil({x})",
    "celu": "tl.where({x} > 0, {x}, {alpha} * expm1({x} / {alpha}))",
    "clamp_max": "min_nan({x}, {max})",
    "clamp_min": "max_nan({x}, {min})",
    "cos": "tl.cos({x})",
    "elu": "{scale} * tl.where({x} > 0, {x}, {alpha} * expm1({x} * {input_scale}))",
    "eq": "{x} == {other}",
    "erf": "tl.erf({x})",
    "exp": "exp({x})",
    "exp2": "tl.exp2({x})",
    "expm1": "expm1({x})",
    "floor": "tl.floor({x})",
    "frac": "{x} - " + _TRUNCATED,
    "full_like": "tl.zeros_like({x}) + {fill_value}",
    "ge": "{x} >= {other}",
    "gt": "{x} > {other}",
    "hardshrink": "tl.where(tl.abs({x}) <= {lambd}, 0.0, {x})",
    "hardsigmoid": "hardsigmoid({x})",
    "hardswish": "{x} * hardsigmoid({x})",
    "hardtanh": "min_nan(max_nan({x}, {min_val}), {max_val})",
    "isfinite": 'tl.abs({x}) < float("inf")',
    "isinf": 'tl.abs({x}) == float("inf")',
    "isnan": "{x} != {x}",
    "le": "{x} <= {other}",
    "leaky_relu": "tl.where({x} > 0, {x}, {x} * {negative_slope})",
    "lerp": (  # from the nearer end, so that both ends are exact
        "tl.where(({weight} < 0.5) & ({weight} > -0.5), {x} + {weight} * ({end} - {x}),"
        " {end} - ({end} - {x}) * (1.0 - {weight}))"
    ),
    "log": "tl.log({x})",
    "log10": "tl.log2({x}) * 0.3010299956639812",
    "log1p": "log1p({x})",
    "log2": "tl.log2({x})",
    "log_sigmoid": "-softplus(-{x})",
    "lt": "{x} < {other}",
    "masked_fill": "tl.where({mask}, {value}, {x})",
    "maximum": "max_nan({x}, {other})",
    "minimum": "min_nan({x}, {other})",
    "mish": "mish({x})",
    "mul": "{x} * {other}",
    "ne": "{x} != {other}",
    "neg": "-{x}",
    "ones_like": "tl.zeros_like({x}) + 1.0",
    "reciprocal": "1.0 / {x}",
    "relu": "max_nan({x}, 0.0)",
    "relu6": "min_nan(max_nan({x}, 0.0), 6.0)",
    "round": "round_even({x})",
    "rsqrt": "tl.rsqrt({x})",
    "selu": "1.0507009873554805 * tl.where({x} > 0, {x}, 1.6732632423543772 * expm1({x}))",
    "sigmoid": "sigmoid({x})",
    "sign": "tl.where({x} > 0, 1.0, tl.where({x} < 0, -1.0, 0.0))",
    "silu": "{x} * sigmoid({x})",
    "sin": "tl.sin({x})",
    "softplus": "tl.where({x} * {beta} > {threshold}, {x}, softplus({x} * {beta}) / {beta})",
    "sqrt": "tl.sqrt({x})",
    "square": "{x} * {x}",
    "tan": "tl.sin({x}) / tl.cos({x})",
    "tanh": "tanh({x})",
    "threshold": "tl.where({x} <= {threshold}, {value}, {x})",
    "trunc": _TRUNCATED,
    "where": "tl.where({condition}, {x}, {other})",
    "zeros_like": "tl.zeros_like({x})",
}
_LOGICAL = {"logical_and": "{x} & {other}", "logical_or": "{x} | {other}", "logical_not": "~{x}"}
_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt", "isfinite", "isinf", "isnan")
# Models use these to catch an overflow of float16, which float32 would hide from them.
_OVERFLOW_GUARDS = ("isfinite", "isinf", "nan_to_num")
# One side may have waited in 16 bits between passes, while its extreme has not.
_FINDS_TIES = ("eq", "ne", "ge", "le")
_SYNONYMS = {
    "__and__": "logical_and",
    "__or__": "logical_or",
    "absolute": "abs",
    "bitwise_and": "logical_and",
    "bitwise_not": "logical_not",
    "bitwise_or": "logical_or",
    "clip": "clamp",
    "divide": "div",
    "fix": "trunc",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "max": "maximum",
    "min": "minimum",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "sgn": "sign",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "true_divide": "div",
}
_POWERS = {
    1: "{x}",
    2: "{x} * {x}",
    3: "{x} * {x} * {x}",
    4: "({x} * {x}) * ({x} * {x})",
    0.5: "tl.sqrt({x})",
    -0.5: "tl.rsqrt({x})",
    -1: "1.0 / {x}",
    -2: "1.0 / ({x} * {x})",
}


def _expression(name: str, given: Arguments, dtype: torch.dtype) -> str | None:
    match name:
        case "add" | "sub":
            other = "{other}" if given.alpha == 1 else "{alpha} * {other}"
            return f"{{x}} {'+' if name == 'add' else '-'} {other}"
        case "rsub":
            return "{other} - {alpha} * {x}"
        case "div" if getattr(given, "rounding_mode", None) is None:
            if isinstance(given.other, (int, float)) and 1e-30 < abs(given.other) < math.inf:
                return "{x} * " + literal(1 / given.other)  # as PyTorch does on a GPU
            return "{x} / {other}"
        case "clamp":
            raised = "{x}" if given.min is None else "max_nan({x}, {min})"
            return raised if given.max is None else f"min_nan({raised}, {{max}})"
        case "gelu":
            return "gelu_tanh({x})" if given.approximate == "tanh" else "gelu({x})"
        case "pow":
            return _POWERS.get(given.exponent, "power({x}, {exponent})")
        case "nan_to_num" if dtype.is_floating_point:
            largest = torch.finfo(dtype).max
            high = literal(largest if given.posinf is None else given.posinf)
            low = literal(-largest if given.neginf is None else given.neginf)
            return f"nan_to_num({{x}}, {literal(given.nan or 0.0)}, {high}, {low})"
        case "_to_copy" if dtype != torch.bool:
            return "{x}" if dtype == torch.float32 else f"{{x}}{_rounding(dtype)}"
        case "minimum" | "maximum" if not hasattr(given, "other"):  # a reduction
            return None
        case "round" if getattr(given, "decimals", 0):
            return None
    return _EXPRESSIONS.get(name) or _LOGICAL.get(name)


def _rounding(dtype: torch.dtype) -> str:
    return f".to(tl.{dtype_name(dtype)}).to(tl.float32)"


def _rounded(field: str, dtype: torch.dtype) -> str:
    return field + _rounding(dtype) if dtype in (torch.float16, torch.bfloat16) else field


def _name(node: Node) -> str:
    return _SYNONYMS.get(operation(node), operation(node))


def template(node: Node) -> str | None:
    """The node's expression, or None if it is not a pointwise operation that we know."""
    name, given = _name(node), arguments(node)
    dtype = getattr(node.meta.get("val"), "dtype", torch.float32)
    expression = _expression(name, given, dtype)
    if expression is None:
        return None
    if (name in _LOGICAL or name in _COMPARISONS) != (tensor_of(node).dtype == torch.bool):
        raise Unsupported("arithmetic on booleans")
    if name in _OVERFLOW_GUARDS and tensor_of(given.input).dtype == torch.float16:
        return expression.replace("{x}", _rounded("{x}", torch.float16))
    if name in _FINDS_TIES and isinstance(given.other, Node) and "scalar" not in given.other.meta:
        compared = torch.result_type(tensor_of(given.input), tensor_of(given.other))
        return expression.format(x=_rounded("{x}", compared), other=_rounded("{other}", compared))
    return expression


def pointwise_value(node: Node, lower_argument: Callable[[object], Input]) -> Value:
    name, given, expression = _name(node), arguments(node), template(node)
    assert expression
    fields = list(dict.fromkeys(f for _, f, _, _ in string.Formatter().parse(expression) if f))
    terms, slots = [], {}
    for position, field in enumerate(fields):
        source = getattr(given, "input" if field == "x" else field)
        term = lower_argument(source)
        is_mask = isinstance(term, Value) and tensor_of(source).dtype == torch.bool
        if (name in _LOGICAL or field in ("mask", "condition")) != is_mask:
            if not is_mask:
                raise Unsupported("a number used as a boolean")
            term = apply("as_float", "{0}.to(tl.float32)", term)
        terms.append(term)
        slots[field] = f"{{{position}}}"
    boolean = tensor_of(node).dtype == torch.bool
    return apply(name.strip("_"), expression.format(**slots), *terms, boolean=boolean)


def lower_pointwise(builder: Builder, node: Node) -> View | None:
    """The node's value, or None if it is not a pointwise operation that we know."""
    if template(node) is None:
        return None
    result = tensor_of(node)
    if result.device != builder.device:
        raise Unsupported("a change of device")
    inside = [builder.views[arg] for arg in node.all_input_nodes if arg in builder.views]
    dims = builder.broadcast(inside, result.shape)
    spans = views.spans_of(dims, builder.rank)  # refuses an axis that is paired with itself
    value = pointwise_value(node, lambda source: builder.term(source, dims))
    if [span.grain for span in value.spans] != [span.grain for span in spans]:
        raise Unsupported("an expanded operand that only repeats the result")
    return View(value, dims)
