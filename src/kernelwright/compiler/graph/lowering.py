"""Lowers the operations behind an anchor: views, reductions, pools and norms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph import views
from kernelwright.compiler.graph.builder import (
    Arguments,
    Builder,
    apply,
    arguments,
    centred,
    operation,
    reduce_over,
    reduce_to,
    tensor_of,
)
from kernelwright.compiler.graph.ir import UNIFORM, Reduce, Slide, Span, Value, Window
from kernelwright.compiler.graph.pointwise import lower_pointwise
from kernelwright.compiler.graph.views import Dims, View

# An operation with several results gives a list, with None for those that we do not compute.
Lowered = View | list[View | None]
Rule = Callable[[Builder, Node, Arguments], Lowered]
_RULES: dict[str, Rule] = {}

RESHAPES = ("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
PERMUTES = ("permute", "transpose", "t")
ALIASES = ("alias", "detach", "contiguous")
SLIDING_POOLS = tuple(
    form.format(rank)
    for form in ("max_pool{}d", "max_pool{}d_with_indices", "avg_pool{}d")
    for rank in (1, 2, 3)
)


def lower(builder: Builder, node: Node) -> Lowered:
    name = operation(node)
    if name and (view := lower_pointwise(builder, node)):
        return view
    if name not in _RULES:
        raise Unsupported("no rule for this operation")
    given = arguments(node)
    if name not in (*RESHAPES, *PERMUTES, *ALIASES, "clone"):
        if tensor_of(given.input).dtype == torch.bool:
            raise Unsupported("arithmetic on booleans")
        _shape(node)  # refuses a result of another kind, such as an integer sum
    return _RULES[name](builder, node, given)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _shape(node: Node) -> Sequence[int]:
    result = node.meta["val"]
    return result[0].shape if isinstance(result, (tuple, list)) else tensor_of(node).shape


def pool_rank(name: str) -> int:
    return int(name.removesuffix("_with_indices")[-2])


def per_axis(setting: int | Sequence[int], rank: int) -> list[int]:
    numbers = [setting] if isinstance(setting, int) else list(setting)
    return numbers * rank if len(numbers) == 1 else numbers


@_rule(*RESHAPES, *ALIASES, "clone")
def _reshape(builder: Builder, node: Node, given: Arguments) -> Lowered:
    if hasattr(given, "dtype"):
        raise Unsupported("a view as another dtype")
    x = builder.view(given.input)
    return View(x.value, views.reshaped(x.dims, _shape(node)))


def permutation(given: Arguments, rank: int) -> list[int]:
    """For each dimension of a permuted tensor, the one that it was."""
    order = [dim % rank for dim in getattr(given, "dims", range(rank))]
    if not hasattr(given, "dims") and rank > 1:
        first, second = getattr(given, "dim0", 0), getattr(given, "dim1", 1)
        order[first], order[second] = order[second], order[first]
    return order


@_rule(*PERMUTES)
def _permute(builder: Builder, node: Node, given: Arguments) -> Lowered:
    x = builder.view(given.input)
    return View(x.value, tuple(x.dims[dim] for dim in permutation(given, len(x.dims))))


@_rule("prelu")
def _prelu(builder: Builder, node: Node, given: Arguments) -> Lowered:
    x = builder.view(given.input)
    slope = builder.operand(given.weight, x.dims, trailing=max(len(x.dims) - 2, 0))
    return View(apply("prelu", "tl.where({0} > 0, {0}, {0} * {1})", x.value, slope), x.dims)


def _reduced_dims(x: View, given: Arguments) -> list[int]:
    dim = getattr(given, "dim", None)
    dims = [dim] if isinstance(dim, int) else list(dim or range(len(x.dims)))
    return [dim % len(x.dims) for dim in dims] if x.dims else []


def _without(dims: Dims, reduced: Sequence[int]) -> Dims:
    return tuple(() if position in reduced else dim for position, dim in enumerate(dims))


def _mean(total: Reduce) -> Value:
    return apply("mean", "{0} * {1}", total, 1 / total.length)


def _variance(squares: Reduce, correction: float = 0) -> Value:
    if squares.length <= correction:
        raise Unsupported("a variance of too few elements")
    return apply("variance", "{0} * {1}", squares, 1 / (squares.length - correction))


def _reduced_view(value: Value, x: View, dims: Sequence[int], node: Node) -> View:
    return View(value, views.reshaped(_without(x.dims, dims), _shape(node)))


@_rule("sum", "mean", "amax", "amin", "max", "min", "logsumexp")
def _reduction(builder: Builder, node: Node, given: Arguments) -> Lowered:
    name, x = operation(node), builder.view(given.input)
    dims = _reduced_dims(x, given)
    value: Value
    if name in ("amax", "max", "amin", "min"):
        value = reduce_over("max" if name.endswith("max") else "min", x, dims)
    elif name == "logsumexp":
        peak = reduce_over("max", x, dims)
        value = apply(name, "tl.log({0}) + finite_or_zero({1})", centred("exps", peak), peak)
    else:
        total = reduce_over("sum", x, dims)
        value = _mean(total) if name == "mean" else total
    result = _reduced_view(value, x, dims, node)
    return [result, None] if isinstance(node.meta["val"], (tuple, list)) else result


@_rule("var", "std", "var_mean", "std_mean")
def _spread(builder: Builder, node: Node, given: Arguments) -> Lowered:
    name, x = operation(node), builder.view(given.input)
    dims = _reduced_dims(x, given)
    mean, squares = _moments(x, dims)
    correction = getattr(given, "correction", getattr(given, "unbiased", None))
    value = _variance(squares, 1 if correction is None else correction)
    value = apply("std", "tl.sqrt({0})", value) if name.startswith("std") else value
    spread = _reduced_view(value, x, dims, node)
    return [spread, View(mean, spread.dims)] if name.endswith("_mean") else spread


def _sum_of_squares(x: View, dims: Sequence[int]) -> Reduce:
    return reduce_over("sum", View(apply("square", "{0} * {0}", x.value), x.dims), dims)


@_rule("linalg_vector_norm", "linalg_norm")
def _vector_norm(builder: Builder, node: Node, given: Arguments) -> Lowered:
    x, order = builder.view(given.input), given.ord
    dims = _reduced_dims(x, given)
    if operation(node) == "linalg_norm" and order is not None and len(dims) > 1:
        raise Unsupported("a matrix norm")
    value: Value
    if order in (None, 2):
        value = apply("norm", "tl.sqrt({0})", _sum_of_squares(x, dims))
    elif order in (1, math.inf):
        sizes = View(apply("abs", "tl.abs({0})", x.value), x.dims)
        value = reduce_over("sum" if order == 1 else "max", sizes, dims)
    else:
        raise Unsupported(f"a norm of order {order}")
    return _reduced_view(value, x, dims, node)


@_rule("softmax", "_softmax", "log_softmax", "_log_softmax")
def _softmax(builder: Builder, node: Node, given: Arguments) -> Lowered:
    x = builder.view(given.input)
    peak = reduce_over("max", x, _reduced_dims(x, given))
    # peak - peak is NaN for an infinite peak, which spoils the whole row as it does in PyTorch.
    total = apply("denominator", "{0} + ({1} - {1})", centred("exps", peak), peak)
    if "log" in operation(node):
        value = apply("log_softmax", "({0} - {1}) - tl.log({2})", x.value, peak, total)
    else:
        expression = "exp({0} - finite_or_zero({1})) * (1.0 / {2})"
        value = apply("softmax", expression, x.value, peak, total)
    return View(value, x.dims)


def _pooled_axis(x: View, dim: int) -> int:
    pieces = x.dims[dim]
    if len(pieces) != 1 or len(views.chain(x.dims, pieces[0].axis)) != 1:
        raise Unsupported("a pool along a reshaped dimension")
    return pieces[0].axis


def _pool(x: View, slides: dict[int, Slide], shape: Sequence[int], kind: Any) -> View:
    """``slides`` is keyed by tensor dimension; ``kind`` is one of a Window's."""
    idle = Slide(1, 1, 0, 1)
    axes = {dim: _pooled_axis(x, dim) for dim, slide in slides.items() if slide != idle}
    tiles_exactly = all(
        (slides[dim].padding, slides[dim].dilation) == (0, 1)
        and (slides[dim].size == slides[dim].stride or shape[dim] == 1)
        and slides[dim].size * shape[dim] <= x.shape[dim]
        and slides[dim].size > 1
        for dim in axes
    )
    value: Value
    if tiles_exactly:
        coarse = {
            axis: Span(x.value.spans[axis].grain * slides[dim].size, shape[dim])
            for dim, axis in axes.items()
        }
        value = reduced = reduce_to("max" if kind == "max" else "sum", x.value, coarse)
        if kind.startswith("mean"):
            value = _mean(reduced)
    else:
        spans = list(x.value.spans)
        for dim, axis in axes.items():
            spans[axis] = Span(1, shape[dim]) if shape[dim] > 1 else UNIFORM
        by_axis = {axis: slides[dim] for dim, axis in axes.items()}
        value = Window("pooled", tuple(spans), (x.value,), id(by_axis), kind, by_axis)
    dims = list(x.dims)
    for dim, axis in axes.items():
        dims[dim] = views.plain_dim(axis, value.spans[axis])
    return View(value, tuple(dims))


def pool_slides(node: Node) -> list[Slide]:
    given, rank = arguments(node), pool_rank(operation(node))
    settings = (given.kernel_size, given.stride or given.kernel_size, given.padding)
    columns = [per_axis(setting, rank) for setting in (*settings, getattr(given, "dilation", 1))]
    return [Slide(*row) for row in zip(*columns, strict=True)]


@_rule(*SLIDING_POOLS)
def _sliding_pool(builder: Builder, node: Node, given: Arguments) -> Lowered:
    name, x = operation(node), builder.view(given.input)
    slides = dict(enumerate(pool_slides(node), -pool_rank(name)))
    if name.startswith("max"):
        peaks = _pool(x, slides, _shape(node), "max")
        return [peaks, None] if name.endswith("_with_indices") else peaks
    if divisor := getattr(given, "divisor_override", None):
        total = _pool(x, slides, _shape(node), "sum")
        return View(apply("mean", "{0} * {1}", total.value, 1 / divisor), total.dims)
    return _pool(x, slides, _shape(node), "mean" + "_with_padding" * given.count_include_pad)


@_rule(*(f"adaptive_{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)))
@_rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_pool(builder: Builder, node: Node, given: Arguments) -> Lowered:
    name, x, shape = operation(node), builder.view(given.input), _shape(node)
    slides = {}
    for dim in range(-pool_rank(name), 0):
        size, uneven = divmod(x.shape[dim], shape[dim])
        if uneven:
            raise Unsupported("an adaptive pool with uneven windows")
        slides[dim] = Slide(size, size, 0, 1)
    if "max" in name:
        return [_pool(x, slides, shape, "max"), None]
    return _pool(x, slides, shape, "mean")


def _moments(x: View, dims: Sequence[int]) -> tuple[Value, Reduce]:
    total = reduce_over("sum", x, dims)
    return _mean(total), centred("squares", total)


def _normalise(
    builder: Builder, x: View, moments: tuple[Value, Value], given: Arguments, trailing: int
) -> View:
    """Folding the weight into the scale first leaves two operations per element."""
    mean, variance = moments
    scale = apply("scale", "tl.rsqrt({0} + {1})", variance, given.eps)
    if weight := getattr(given, "weight", None):
        scale = apply("scale", "{0} * {1}", scale, builder.operand(weight, x.dims, trailing))
    value = apply("normed", "({0} - {1}) * {2}", x.value, mean, scale)
    if bias := getattr(given, "bias", None):
        value = apply("normed", "{0} + {1}", value, builder.operand(bias, x.dims, trailing))
    return View(value, x.dims)


@_rule("layer_norm")
def _layer_norm(builder: Builder, node: Node, given: Arguments) -> Lowered:
    x = builder.view(given.input)
    mean, squares = _moments(x, range(-len(given.normalized_shape), 0))
    return _normalise(builder, x, (mean, _variance(squares)), given, trailing=0)


@_rule("rms_norm")
def _rms_norm(builder: Builder, node: Node, given: Arguments) -> Lowered:
    x = builder.view(given.input)
    mean = _mean(_sum_of_squares(x, range(-len(given.normalized_shape), 0)))
    eps = torch.finfo(torch.float32).eps if given.eps is None else given.eps  # in 16 bits too
    value = apply("normed", "{0} * {1}", x.value, apply("scale", "tl.rsqrt({0} + {1})", mean, eps))
    if given.weight:
        value = apply("normed", "{0} * {1}", value, builder.operand(given.weight, x.dims))
    return View(value, x.dims)


@_rule("group_norm")
def _group_norm(builder: Builder, node: Node, given: Arguments) -> Lowered:
    x = builder.view(given.input)
    grouped = (x.shape[0], given.num_groups, math.prod(x.shape[1:]) // given.num_groups)
    mean, squares = _moments(View(x.value, views.reshaped(x.dims, grouped)), [2])
    return _normalise(builder, x, (mean, _variance(squares)), given, len(x.dims) - 2)


@_rule("instance_norm")
def _instance_norm(builder: Builder, node: Node, given: Arguments) -> Lowered:
    if not given.use_input_stats:  # capture has written out any update of the statistics
        return _with_running_statistics(builder, given)
    x = builder.view(given.input)
    mean, squares = _moments(x, range(2, len(x.dims)))
    return _normalise(builder, x, (mean, _variance(squares)), given, len(x.dims) - 2)


def _running_statistics(builder: Builder, given: Arguments) -> tuple[Value, Value]:
    dims = builder.view(given.input).dims
    mean = builder.operand(given.running_mean, dims, len(dims) - 2)
    return mean, builder.operand(given.running_var, dims, len(dims) - 2)


def _with_running_statistics(builder: Builder, given: Arguments) -> View:
    x = builder.view(given.input)
    return _normalise(builder, x, _running_statistics(builder, given), given, len(x.dims) - 2)


@_rule(*(f"_native_batch_norm_legit{form}" for form in ("", "_functional", "_no_training")))
def _batch_norm(builder: Builder, node: Node, given: Arguments) -> Lowered:
    """Its results are the output, two that only backward needs, and the new running statistics."""
    if not getattr(given, "training", False):
        return [_with_running_statistics(builder, given), None, None, None, None]
    x = builder.view(given.input)
    mean, squares = _moments(x, [0, *range(2, len(x.dims))])
    output = _normalise(builder, x, (mean, _variance(squares)), given, len(x.dims) - 2)
    if not hasattr(given, "running_mean"):
        return [output, None, None]
    if not operation(node).endswith("_functional"):
        raise Unsupported("a batch norm that updates running statistics in place")
    batch = (mean, _variance(squares, correction=1))
    updates = [
        apply("running", "{0} * {1} + {2} * {3}", old, 1 - given.momentum, new, given.momentum)
        for old, new in zip(_running_statistics(builder, given), batch, strict=True)
    ]
    return [output, None, None, *(View(update, (x.dims[1],)) for update in updates)]
