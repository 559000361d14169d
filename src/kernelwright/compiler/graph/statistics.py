"""Splits a norm into its statistics and maps, which can then be a convolution's prologue."""

import math
import operator
from collections.abc import Collection

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph.builder import Arguments, arguments, operation, tensor_of
from kernelwright.compiler.graph.inlining import can_inline
from kernelwright.compiler.graph.nodes import NewNodes

aten = torch.ops.aten
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def split_norm_before(convolution: Node, taken: Collection[Node], kinds: str = "") -> list[Node]:
    """Rewrites the graph, if a norm that computes statistics is behind the image alone.

    Its name must hold ``kinds``. Returns the new nodes that come after the statistics.
    """
    result, device = arguments(convolution).input, tensor_of(convolution).device
    while len(result.users) == 1 and result not in taken and can_inline(result, device):
        result = result.all_input_nodes[0]
    norm = result.all_input_nodes[0] if result.target is operator.getitem else result
    if len(result.users) != 1 or norm in taken or kinds not in operation(norm):
        return []
    if not _is_splittable(norm, result):
        return []
    graph, tensor, new = norm.graph, tensor_of(result), NewNodes(norm.graph)
    with graph.inserting_before(norm):
        normed, updates = written_out(new, norm, arguments(norm).input)
        layout = torch.contiguous_format if tensor.is_contiguous() else _FORMATS[tensor.dim()]
        normed = new(aten._to_copy.default, normed, dtype=tensor.dtype, memory_format=layout)
    for old in [norm] if result is norm else list(norm.users):
        old.replace_all_uses_with(normed if old is result else updates[old.args[1]])  # type: ignore[index]
        graph.erase_node(old)
    if result is not norm:
        graph.erase_node(norm)
    last = max(at for at, node in enumerate(new.made) if node.target is operator.getitem)
    return new.made[last + 1 :]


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


def per_channel(new: NewNodes, vector: Node, rank: int) -> Node:
    return new(aten.reshape.default, vector, [-1, *[1] * (rank - 2)])


def written_out(new: NewNodes, norm: Node, values: Node) -> tuple[Node, dict[int, Node]]:
    """``values`` normalised in float32, by the statistics of a group, instance or batch norm.

    Then the new running statistics, by their places among the norm's results.
    """
    given, name = arguments(norm), operation(norm)
    shape, updates = tensor_of(given.input).shape, {}
    if name == "group_norm":
        normed = _group_norm(new, given, values)
    else:
        dims = [0] * ("batch" in name) + [*range(2, len(shape))]
        variance, mean = _moments(new, given.input, dims)
        normed = _normalised(new, values, variance, mean, given.eps)
        if name.endswith("_functional"):
            count = math.prod(shape[dim] for dim in dims)
            updates[3] = _updated(new, given, given.running_mean, mean, 1.0)
            updates[4] = _updated(new, given, given.running_var, variance, count / (count - 1))
    for function, source in ((aten.mul.Tensor, given.weight), (aten.add.Tensor, given.bias)):
        if source:
            normed = new(function, normed, per_channel(new, source, len(shape)))
    return normed, updates


def _moments(new: NewNodes, x: Node, dims: list[int]) -> tuple[Node, Node]:
    wide = new(aten._to_copy.default, x, dtype=torch.float32)
    moments = new(aten.var_mean.correction, wide, dims, correction=0, keepdim=True)
    return new(operator.getitem, moments, 0), new(operator.getitem, moments, 1)


def _normalised(new: NewNodes, values: Node, variance: Node, mean: Node, eps: float) -> Node:
    scale = new(aten.rsqrt.default, new(aten.add.Tensor, variance, eps))
    return new(aten.mul.Tensor, new(aten.sub.Tensor, values, mean), scale)


def _group_norm(new: NewNodes, given: Arguments, values: Node) -> Node:
    def grouped(node: Node) -> Node:
        batch, channels, *space = tensor_of(node).shape
        shape = [batch, given.num_groups, channels // given.num_groups, *space]
        return new(aten.reshape.default, node, shape)

    x = grouped(given.input)
    moments = _moments(new, x, list(range(2, tensor_of(x).dim())))
    normed = _normalised(new, grouped(values), *moments, given.eps)
    return new(aten.reshape.default, normed, list(tensor_of(values).shape))


def _updated(new: NewNodes, given: Arguments, old: Node, moment: Node, weight: float) -> Node:
    kept = new(aten._to_copy.default, old, dtype=torch.float32)
    kept = new(aten.mul.Tensor, kept, 1 - given.momentum)
    moment = new(aten.reshape.default, moment, [-1])
    total = new(aten.add.Tensor, kept, moment, alpha=given.momentum * weight)
    return new(aten._to_copy.default, total, dtype=tensor_of(old).dtype)
