"""Norms as what they are to a later reduction: one affine map for all of a channel's positions."""

import operator
from collections.abc import Callable

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.algebra.edit import Edit, producer
from kernelwright.compiler.algebra.windows import shape_of
from kernelwright.compiler.graph.builder import arguments, operation
from kernelwright.compiler.graph.statistics import written_out

_BATCH_NORM = "_native_batch_norm_legit"
STORED = f"{_BATCH_NORM}_no_training"  # its statistics are buffers


def measures_its_input(norm: Node) -> bool:
    """Whether it is a group, instance or batch norm that uses its input's statistics."""
    name = operation(norm)
    if name not in ("group_norm", "instance_norm", _BATCH_NORM, f"{_BATCH_NORM}_functional"):
        return False
    given = arguments(norm)
    if name == "instance_norm":
        return bool(given.use_input_stats and not (given.running_mean or given.running_var))
    updates_in_place = name == _BATCH_NORM and hasattr(given, "running_mean")
    return name == "group_norm" or (given.training and not updates_in_place)


def uniform_dims(node: Node) -> list[int]:
    """Along which a norm's scale and shift are the same. There are none if it is no such norm."""
    norm = producer(node)
    if not (operation(norm) == STORED or measures_its_input(norm)):
        return []
    rank = len(shape_of(node))
    return [-rank] * ("batch" in operation(norm)) + [*range(2 - rank, 0)]


def normalised_later(
    edit: Edit, node: Node, reduce: Callable[[Node], Node], reduce_further: Callable[[Node], Node]
) -> Node:
    """The norm, applied to its reduced input. Only a norm without statistics reduces further."""
    norm = producer(node)
    x, others = arguments(norm).input, [user for user in norm.users if user is not node]
    edit.passes(node)
    if operation(norm) == STORED:
        return edit(operator.getitem, edit.like(norm, {x: reduce_further(x)}), 0)
    normed, updates = written_out(edit, norm, reduce(edit.cast(x, torch.float32)))
    for user in others if norm is not node else ():
        if user.args[1] not in updates:
            raise Unsupported("its saved statistics are used")
        edit.replaced[user] = updates[user.args[1]]  # type: ignore[index]
    return edit.cast(normed, node.meta["val"].dtype)
