"""Pointwise ATen operations as Triton expressions on float32."""

import math
import string

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.tensors import dtype_name
from kernelwright.compiler.graph import views
from kernelwright.compiler.graph.builder import (
    Arguments,
    Builder,
    apply,
    arguments,
    literal,
    operation,
    tensor_of,
)
from kernelwright.compiler.graph.ir import Value
from kernelwright.compiler.graph.views import View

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
    "ge": "{x} >= {other}",
    "gt": "{x} > {other}",
    "hardshrink": "tl.where(tl.abs({x}) <= {lambd}, 0.0, {x})",
    "hardsigmoid": "hardsigmoid({x})",
    "hardswish": "{x} * hardsigmoid({x})",
    "hardtanh": "min_nan(max_nan({x}, {min_val}), {max_val})",
    "le": "{x} <= {other}",
    "leaky_relu": "tl.where({x} > 0, {x}, {x} * {negative_slope})",
    "log": "tl.log({x})",
    "log1p": "log1p({x})",
    "log2": "tl.log2({x})",
    "log_sigmoid": "-softplus(-{x})",
    "lt": "{x} < {other}",
    "masked_fill": "tl.where({mask}, {value}, {x})",
    "max": "max_nan({x}, {other})",
    "maximum": "max_nan({x}, {other})",
    "min": "min_nan({x}, {other})",
    "minimum": "min_nan({x}, {other})",
    "mish": "mish({x})",
    "mul": "{x} * {other}",
    "multiply": "{x} * {other}",
    "ne": "{x} != {other}",
    "neg": "-{x}",
    "reciprocal": "1.0 / {x}",
    "relu": "max_nan({x}, 0.0)",
    "relu6": "min_nan(max_nan({x}, 0.0), 6.0)",
    "rsqrt": "tl.rsqrt({x})",
    "selu": "1.0507009873554805 * tl.where({x} > 0, {x}, 1.6732632423543772 * expm1({x}))",
    "sigmoid": "sigmoid({x})",
    "silu": "{x} * sigmoid({x})",
    "sin": "tl.sin({x})",
    "softplus": "tl.where({x} * {beta} > {threshold}, {x}, softplus({x} * {beta}) / {beta})",
    "sqrt": "tl.sqrt({x})",
    "square": "{x} * {x}",
    "tanh": "tanh({x})",
    "threshold": "tl.where({x} <= {threshold}, {value}, {x})",
    "where": "tl.where({condition}, {x}, {other})",
}
_LOGICAL = {
    **dict.fromkeys(["logical_and", "bitwise_and", "__and__"], "{x} & {other}"),
    **dict.fromkeys(["logical_or", "bitwise_or", "__or__"], "{x} | {other}"),
    **dict.fromkeys(["logical_not", "bitwise_not"], "~{x}"),
}
_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt")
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
        case "add" | "sub" | "subtract":
            other = "{other}" if given.alpha == 1 else "{alpha} * {other}"
            return f"{{x}} {'+' if name == 'add' else '-'} {other}"
        case "rsub":
            return "{other} - {alpha} * {x}"
        case "div" | "divide" | "true_divide" if getattr(given, "rounding_mode", None) is None:
            if isinstance(given.other, (int, float)) and 1e-30 < abs(given.other) < math.inf:
                return "{x} * " + literal(1 / given.other)  # as PyTorch does on a GPU
            return "{x} / {other}"
        case "clamp" | "clip":
            raised = "{x}" if given.min is None else "max_nan({x}, {min})"
            return raised if given.max is None else f"min_nan({raised}, {{max}})"
        case "gelu":
            return "gelu_tanh({x})" if given.approximate == "tanh" else "gelu({x})"
        case "pow" if isinstance(given.exponent, (int, float)):
            return _POWERS.get(given.exponent)
        case "_to_copy" if dtype != torch.bool:
            rounding = f".to(tl.{dtype_name(dtype)}).to(tl.float32)"
            return "{x}" + (rounding if dtype != torch.float32 else "")
        case "min" | "max" if not hasattr(given, "other"):
            return None
    return _EXPRESSIONS.get(name) or _LOGICAL.get(name)


def lower_pointwise(builder: Builder, node: Node) -> View | None:
    """The node's value, or None if it is not a pointwise operation that we know."""
    name, given = operation(node), arguments(node)
    dtype = getattr(node.meta.get("val"), "dtype", torch.float32)
    expression = _expression(name, given, dtype)
    if expression is None:
        return None
    result = tensor_of(node)
    boolean = name in _LOGICAL or name in _COMPARISONS
    if result.device != builder.device or boolean != (dtype == torch.bool):
        raise Unsupported("a change of device, or arithmetic on booleans")
    inside = [builder.views[arg] for arg in node.all_input_nodes if arg in builder.views]
    dims = builder.broadcast(inside, result.shape)
    spans = views.spans_of(dims, builder.rank)  # refuses an axis that is paired with itself

    fields = list(dict.fromkeys(f for _, f, _, _ in string.Formatter().parse(expression) if f))
    terms, slots = [], {}
    for position, field in enumerate(fields):
        source = getattr(given, "input" if field == "x" else field)
        term = builder.term(source, dims)
        is_mask = isinstance(term, Value) and tensor_of(source).dtype == torch.bool
        if (name in _LOGICAL or field in ("mask", "condition")) != is_mask:
            if not is_mask:
                raise Unsupported("a number used as a boolean")
            term = apply("as_float", "{0}.to(tl.float32)", term)
        terms.append(term)
        slots[field] = f"{{{position}}}"
    value = apply(name.strip("_"), expression.format(**slots), *terms, boolean=boolean)
    if [span.grain for span in value.spans] != [span.grain for span in spans]:
        raise Unsupported("an expanded operand that only repeats the result")
    return View(value, dims)
