"""Notices when a graph updates a tensor that another of its inputs overlaps.

A planned graph reads all of its inputs as they were before the call, and Dynamo's guards only see
that one tensor is given twice. This file needs only torch and its neighbours: every export
includes it.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree

from kernelwright.runtime.tracing import is_weight, name_of, traced_value
from kernelwright.runtime.watch import picker


def memories_of(nodes: Sequence[torch.fx.Node]) -> list[int]:
    tensors = [value for node in nodes if isinstance(value := traced_value(node), torch.Tensor)]
    return [t.untyped_storage()._cdata for t in tensors if t.layout == torch.strided]


def updated_memories(graph: torch.fx.Graph) -> set[int]:
    """By the version counters of Dynamo's fake tensors, which only a foreach leaves alone."""
    updated = []
    for node in graph.nodes:
        value = traced_value(node)
        if isinstance(value, torch.Tensor) and (value.is_inference() or value._version):
            updated.append(node)
        elif re.fullmatch("_foreach_.*_", name_of(node)):
            updated += torch.utils._pytree.tree_leaves(node.args[:1]) or node.all_input_nodes
    return set(memories_of(updated))


def _storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _any_overlap(tensors: Sequence[Any], updated: Sequence[int], others: Sequence[int]) -> bool:
    """Parts of one storage, such as the keys and the values of a cache, may lie apart."""
    addresses = {at: _storage_address(tensors[at]) for at in others}
    for one, other in itertools.product(updated, others):
        if one != other and addresses[one] == addresses[other]:
            pair = [tensors[one], tensors[other]]
            may_overlap = torch._C._dynamo.guards.compute_overlapping_tensors(pair, False)
            if may_overlap or pair[0].itemsize != pair[1].itemsize:  # it counts in elements
                return True
    return False


def overlap_test(
    graph: torch.fx.Graph, inputs: Sequence[Any]
) -> Callable[[Sequence[Any]], bool] | None:
    """It takes the inputs of a call. There is none if no call could fail it.

    Weights are compared with each other only now, since a model may have hundreds.
    """
    nodes, memories = graph.find_nodes(op="placeholder"), updated_memories(graph)
    plain = [
        at
        for at, value in enumerate(inputs)
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    ]
    updated = [at for at in plain if not memories.isdisjoint(memories_of([nodes[at]]))]
    weights = [at for at in plain if is_weight(nodes[at])]
    if _any_overlap(inputs, [at for at in updated if at in weights], weights):
        return lambda _: True
    # Counters, of which each batch norm has one, are not worth a look on every call.
    updated = [at for at in updated if at not in weights or inputs[at].dim()]
    dtypes = {inputs[at].dtype for at in updated}
    moving = [at for at in plain if at not in weights and inputs[at].dtype in dtypes]
    suspects = sorted({*moving, *updated})
    if not moving or len(suspects) < 2:
        return None
    of_moving, of_weights = picker(moving), picker([at for at in updated if at in weights])

    def overlaps(given: Sequence[Any]) -> bool:
        addresses = {*map(_storage_address, of_moving(given))}
        are_apart = len(addresses) == len(moving) and addresses.isdisjoint(
            map(_storage_address, of_weights(given))
        )
        return not are_apart and _any_overlap(given, updated, suspects)

    return overlaps
