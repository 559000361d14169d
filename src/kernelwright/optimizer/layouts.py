"""Whether a graph means the same in another memory layout."""

import torch
from torch.fx import Graph

from kernelwright.optimizer.aliases import memories_of, updated_by
from kernelwright.runtime.edits import draws_in_memory_order
from kernelwright.runtime.sizes import memory_order
from kernelwright.runtime.tracing import name_of, traced_value

# Each gives a view in some layouts, and a copy in others.
_MAY_COPY = ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous", "to")


def survives_another_layout(graph: Graph) -> bool:
    """Not if anything could tell a view from a copy, now or after the call."""
    doubtful: set[int] = set()
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        updated = updated_by(node)
        if "as_strided" in name_of(node) or (updated and draws_in_memory_order(node)):
            return False
        if not doubtful.isdisjoint(memories_of(updated)):
            return False
        only_casts = name_of(node) == "to" and "memory_format" not in node.kwargs
        if name_of(node) in _MAY_COPY and not only_casts:
            doubtful.update(memories_of([node, *node.all_input_nodes[:1]]))
    results = graph.output_node().all_input_nodes
    tensors = [value for value in map(traced_value, results) if isinstance(value, torch.Tensor)]
    has_gaps = any(tensor.dim() > 2 and memory_order(tensor) is None for tensor in tensors)
    return not has_gaps and len(set(memories_of(results))) == len(tensors)
