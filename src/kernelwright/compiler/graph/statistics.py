"""Splits a norm before a convolution into its statistics, and maps that can be a prologue."""

import functools
import math
import operator
from collections.abc import Callable, Collection

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph.builder import Arguments, arguments, operation, tensor_of
from kernelwright.compiler.graph.capture import add_node
from kernelwright.compiler.graph.inlining import can_inline

aten = torch.ops.aten
NewNode = Callable[..., Node]
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def split_norm_before(convolution: Node, taken: Collection[Node]) -> None:
    """Rewrites the graph, if a norm that computes statistics is behind the image alone."""
    result, device = arguments(convolution).input, tensor_of(convolution).device
    while len(result.users) == 1 and result not in taken and can_inline(result, device):
        result = result.all_input_nodes[0]
    norm = result.all_input_nodes[0] if result.target is operator.getitem else result
    if len(result.users) != 1 or norm in taken or not _is_splittable(norm, result):
        return
    given, graph, tensor = arguments(norm), norm.graph, tensor_of(result)
    new = functools.partial(add_node, graph)
    with graph.inserting_before(norm):
        updates: dict[int, Node] = {}
        if operation(norm) == "group_norm":
            normed = _group_norm(new, given)
        else:
            normed, updates = _batch_norm(new, given)
        per_channel = [-1, *[1] * (tensor.dim() - 2)]
        for function, source in ((aten.mul.Tensor, given.weight), (aten.add.Tensor, given.bias)):
            if source:
                normed = new(function, normed, new(aten.reshape.default, source, per_channel))
        layout = torch.contiguous_format if tensor.is_contiguous() else _FORMATS[tensor.dim()]
        normed = new(aten._to_copy.default, normed, dtype=tensor.dtype, memory_format=layout)
    for old in [norm] if result is norm else list(norm.users):
        old.replace_all_uses_with(normed if old is result else updates[old.args[1]])  # type: ignore[index]
        graph.erase_node(old)
    if result is not norm:
        graph.erase_node(norm)


def _is_splittable(norm: Node, result: Node) -> bool:
    if operation(norm) == "_native_batch_norm_legit_functional":
        picked = {user.args[1] for user in norm.users}
        known = arguments(norm).training and result.args[1] == 0 and picked <= {0, 3, 4}
    else:
        known = operation(norm) == "group_norm"
    try:
        tensor = tensor_of(result)
    except Unsupported:
        return False
    layout = _FORMATS.get(tensor.dim(), torch.contiguous_format)
    return bool(known and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=layout)))


def _normalised(new: NewNode, x: Node, dims: list[int], eps: float) -> tuple[Node, Node, Node]:
    """In float32, with the mean and the variance."""
    wide = new(aten._to_copy.default, x, dtype=torch.float32)
    moments = new(aten.var_mean.correction, wide, dims, correction=0, keepdim=True)
    variance, mean = (new(operator.getitem, moments, index) for index in (0, 1))
    scale = new(aten.rsqrt.default, new(aten.add.Tensor, variance, eps))
    return new(aten.mul.Tensor, new(aten.sub.Tensor, x, mean), scale), mean, variance


def _group_norm(new: NewNode, given: Arguments) -> Node:
    batch, channels, *space = shape = tensor_of(given.input).shape
    grouped = [batch, given.num_groups, channels // given.num_groups, *space]
    x = new(aten.reshape.default, given.input, grouped)
    normed, _, _ = _normalised(new, x, list(range(2, len(grouped))), given.eps)
    return new(aten.reshape.default, normed, list(shape))


def _batch_norm(new: NewNode, given: Arguments) -> tuple[Node, dict[int, Node]]:
    """With the new running statistics, by their places among the operation's results."""
    shape = tensor_of(given.input).shape
    dims = [0, *range(2, len(shape))]
    normed, mean, variance = _normalised(new, given.input, dims, given.eps)
    count = math.prod(shape[dim] for dim in dims)

    def updated(old: Node, moment: Node, weight: float) -> Node:
        kept = new(aten._to_copy.default, old, dtype=torch.float32)
        kept = new(aten.mul.Tensor, kept, 1 - given.momentum)
        moment = new(aten.reshape.default, moment, [-1])
        total = new(aten.add.Tensor, kept, moment, alpha=given.momentum * weight)
        return new(aten._to_copy.default, total, dtype=tensor_of(old).dtype)

    means = updated(given.running_mean, mean, 1.0)
    return normed, {3: means, 4: updated(given.running_var, variance, count / (count - 1))}
