"""Which tensors an operation in one of Dynamo's graphs may write to."""

import operator

from torch.fx import Node

from kernelwright.runtime.edits import named_arguments
from kernelwright.runtime.tracing import name_of

_UPDATES = {operator.setitem} | {
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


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
