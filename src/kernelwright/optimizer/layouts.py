"""Whether a graph means the same in another memory layout."""

import operator

import torch
from torch.fx import Graph, Node

from kernelwright.runtime.edits import draws_in_memory_order, named_arguments
from kernelwright.runtime.sizes import memory_order
from kernelwright.runtime.tracing import traced_value

# Each gives a view in some layouts, and a copy in others.
_MAY_COPY = ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous", "to")
_UPDATES = {operator.setitem} | {
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _memories(nodes: list[Node]) -> list[int]:
    tensors = [value for node in nodes if isinstance(value := traced_value(node), torch.Tensor)]
    return [t.untyped_storage()._cdata for t in tensors if t.layout == torch.strided]


def _updated(node: Node) -> list[Node]:
    """The nodes whose tensors this one may write to."""
    if getattr(node.target, "namespace", "aten") != "aten" or node.kwargs.get("out") is not None:
        return node.all_input_nodes
    name = _name(node)
    by_name = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    writes = by_name or node.target in _UPDATES or named_arguments(node).get("inplace")
    return node.all_input_nodes[:1] if writes else []


def survives_another_layout(graph: Graph) -> bool:
    """Not if anything could tell a view from a copy, now or after the call."""
    doubtful: set[int] = set()
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        updated = _updated(node)
        if "as_strided" in _name(node) or (updated and draws_in_memory_order(node)):
            return False
        if not doubtful.isdisjoint(_memories(updated)):
            return False
        only_casts = _name(node) == "to" and "memory_format" not in node.kwargs
        if _name(node) in _MAY_COPY and not only_casts:
            doubtful.update(_memories([node, *node.all_input_nodes[:1]]))
    results = graph.output_node().all_input_nodes
    tensors = [value for value in map(traced_value, results) if isinstance(value, torch.Tensor)]
    has_gaps = any(tensor.dim() > 2 and memory_order(tensor) is None for tensor in tensors)
    return not has_gaps and len(set(_memories(results))) == len(tensors)
