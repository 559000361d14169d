"""Which tensors of one of Dynamo's graphs share memory, and which are written to."""

import operator

import torch
from torch.fx import Node

from kernelwright.runtime.edits import named_arguments
from kernelwright.runtime.tracing import name_of, traced_value

_UPDATES = {operator.setitem} | {
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


def memories_of(nodes: list[Node]) -> list[int]:
    tensors = [value for node in nodes if isinstance(value := traced_value(node), torch.Tensor)]
    return [t.untyped_storage()._cdata for t in tensors if t.layout == torch.strided]


def updated_by(node: Node) -> list[Node]:
    """The nodes whose tensors this one may write to."""
    if getattr(node.target, "namespace", "aten") != "aten" or node.kwargs.get("out") is not None:
        return node.all_input_nodes
    if node.target in (operator.and_, operator.or_):  # whose names only look like updates
        return []
    name = name_of(node)
    by_name = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    writes = by_name or node.target in _UPDATES or named_arguments(node).get("inplace")
    return node.all_input_nodes[:1] if writes else []
