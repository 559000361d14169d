"""Scales and shifts: folded into the layer before them, or dropped where a later norm cancels."""

import operator

import torch
from torch.fx import Node

from kernelwright.compiler.algebra.edit import DEEPEST, Edit, is_only_used_once, producer
from kernelwright.compiler.algebra.norms import measures_its_input
from kernelwright.compiler.algebra.windows import named_dims, shape_of, varies
from kernelwright.compiler.graph.anchors import CONVOLUTIONS, is_anchor, is_transposed
from kernelwright.compiler.graph.builder import arguments, operation, tensor_of
from kernelwright.compiler.graph.growth import VIEWS
from kernelwright.runtime.tracing import is_weight

aten = torch.ops.aten
LAYERS = ("linear", *CONVOLUTIONS)
Operand = Node | float


def _affine_step(node: Node) -> tuple[Node, Operand] | None:
    """The source and the operand of ``x * a``, ``x / a``, ``x + a`` or ``x - a``.

    The operand is a number or a weight. An input could be a mask, whose huge values absorb ``x``.
    """
    name = operation(node)
    if name not in ("add", "sub", "mul", "div") or len(node.args) != 2 or node.kwargs:
        return None
    for x, operand in (node.args, node.args[::-1])[: 1 + (name in ("add", "mul"))]:
        if isinstance(x, Node) and _is_fixed(operand) and is_only_used_once(x):
            before, after = tensor_of(x), tensor_of(node)
            if (before.shape, before.dtype) == (after.shape, after.dtype):
                return x, operand  # type: ignore[return-value]
    return None


def _is_fixed(operand: object) -> bool:
    while isinstance(operand, Node) and operation(operand) in VIEWS:
        operand = operand.all_input_nodes[0]
    if isinstance(operand, Node):
        return operand.op == "placeholder" and is_weight(operand)
    return isinstance(operand, (int, float))


def _channels(layer: Node) -> int:
    """The dimension of its result, counted from the end."""
    return -1 if operation(layer) == "linear" else 1 - len(shape_of(arguments(layer).weight))


def fold_into_weights(edit: Edit, node: Node) -> Node | None:
    """Only where that leaves the layer without a tail, which a library would need a pass for."""
    if not all(u.op == "output" or is_anchor(u) or operation(u) in VIEWS for u in node.users):
        return None
    layer, steps = node, list[tuple[Node, Operand]]()
    while len(steps) < DEEPEST and (step := _affine_step(layer)):
        steps.insert(0, (layer, step[1]))
        layer = step[0]
    # A scaled float16 weight may leave the type's narrow range.
    if not steps or operation(layer) not in LAYERS or tensor_of(node).dtype == torch.float16:
        return None
    given, channels = arguments(layer), _channels(layer)
    rank, dtype = len(shape_of(given.weight)), tensor_of(node).dtype
    transposed = is_transposed(layer)
    others = [dim for dim in range(-len(shape_of(node)), 0) if dim != channels]
    if rank < 2 or (transposed and given.groups > 1):
        return None
    if any(varies(operand, dim) for _, operand in steps for dim in others):
        return None
    weight = edit.cast(given.weight, torch.float32)
    bias = given.bias and edit.cast(given.bias, torch.float32)
    for old, operand in steps:
        edit.passes(old)
        vector = per_filter = operand
        if isinstance(operand, Node):
            count = shape_of(operand).numel()
            vector = edit.reshaped(edit.cast(operand, torch.float32), [count])
            per_filter = edit.reshaped(vector, [count, *[1] * (rank - 1 - transposed)])
        function = getattr(aten, operation(old)).Tensor
        if operation(old) in ("mul", "div"):
            weight, bias = edit(function, weight, per_filter), bias and edit(function, bias, vector)
        else:
            bias = bias or edit(aten.new_zeros.default, weight, [shape_of(node)[channels]])
            bias = edit(function, bias, vector)
    edit.verb = f"{operation(layer)} takes into its weights"
    return edit.with_weights(layer, edit.cast(weight, dtype), bias and edit.cast(bias, dtype))


def _shift_free_dims(norm: Node) -> list[int]:
    """A shift changes nothing in this operation if it is the same along these."""
    name = operation(norm)
    if name.lstrip("_") in ("softmax", "log_softmax"):
        return named_dims(norm)
    if name == "layer_norm":
        return [*range(-len(arguments(norm).normalized_shape), 0)]
    if not measures_its_input(norm):
        return []
    rank = len(shape_of(arguments(norm).input))
    first = {"group_norm": [1 - rank], "instance_norm": []}.get(name, [-rank])
    return [*first, *range(2 - rank, 0)]


def drop_cancelled(edit: Edit, node: Node) -> Node | None:
    norm = producer(node)
    if not (dims := _shift_free_dims(norm)) or isinstance(node.meta["val"], (tuple, list)):
        return None
    given = arguments(norm)
    x, shifts = given.input, list[tuple[Operand, int]]()
    while is_only_used_once(x) and operation(x) in ("add", "sub") and (step := _affine_step(x)):
        if any(varies(step[1], dim) for dim in dims):
            break
        edit.passes(x)
        shifts.append((step[1], 1 if operation(x) == "add" else -1))
        x = step[0]
    has_bias = operation(x) in LAYERS and is_only_used_once(x) and arguments(x).bias
    if has_bias and _channels(x) not in dims and len(shape_of(has_bias)) == 1:
        edit.passed.append(f"the bias of {operation(x)}")
        shifts.append((has_bias, 1))
        x = edit.with_weights(x, arguments(x).weight, None)
    if not shifts:
        return None
    edit.verb = f"{'batch_norm' if norm is not node else operation(norm).strip('_')} cancels"
    result = edit.like(norm, {given.input: x})
    if norm is node:
        return result
    for user in norm.users:
        if user.args[1] == 3:  # the running mean does see them
            edit.replaced[user] = _shifted(edit, result, shifts, given.momentum)
        elif user.args[1] == 4:
            edit.replaced[user] = edit(operator.getitem, result, 4)
        elif user is not node:
            return None
    return edit(operator.getitem, result, 0)


def _shifted(edit: Edit, norm: Node, shifts: list[tuple[Operand, int]], momentum: float) -> Node:
    mean = edit(operator.getitem, norm, 3)
    dtype = tensor_of(mean).dtype
    for shift, sign in shifts:
        flat = edit.reshaped(shift, [shape_of(shift).numel()]) if isinstance(shift, Node) else shift
        mean = edit(aten.add.Tensor, mean, flat, alpha=sign * momentum)
    return edit.cast(mean, dtype)
