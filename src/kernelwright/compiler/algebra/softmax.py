"""Joins a softmax that is written out, so that its peak and its sum are found in one pass."""

import torch
from torch.fx import Node

from kernelwright.compiler.algebra.edit import Edit, producer
from kernelwright.compiler.algebra.windows import named_dims
from kernelwright.compiler.graph.builder import arguments, operation

aten = torch.ops.aten


def _sources(node: object, name: str, count: int) -> list[Node] | None:
    """Of a plain operation of this name on ``count`` tensors."""
    if not isinstance(node, Node) or operation(node) != name or node.kwargs:
        return None
    tensors = [arg for arg in node.args if isinstance(arg, Node)]
    return tensors if len(tensors) == len(node.args) == count else None


def _reduced(node: Node, *names: str) -> tuple[Node, list[int]] | None:
    """The source and the dimensions of such a reduction, if it keeps them."""
    while operation(node) in ("detach", "alias"):
        node = node.all_input_nodes[0]
    node = producer(node)
    if operation(node) not in names:
        return None
    given = arguments(node)
    is_plain = getattr(given, "keepdim", False) and not getattr(given, "dtype", None)
    return (given.input, named_dims(node)) if is_plain else None


def _exponentials(total: Node) -> tuple[Node, Node, Node, int] | None:
    """For ``exp(x - peak).sum(dim)``: ``x``, the peak, their difference, and the dimension."""
    if not (summed := _reduced(total, "sum")) or not (power := _sources(summed[0], "exp", 1)):
        return None
    if not (terms := _sources(power[0], "sub", 2)) or len(summed[1]) != 1:
        return None
    x, peak = terms
    return (
        (x, peak, power[0], summed[1][0])
        if _reduced(peak, "amax", "max") == (x, summed[1])
        else None
    )


def join_softmax(edit: Edit, node: Node) -> Node | None:
    """A form without the peak is left alone: where it overflows, the result would change."""
    if (terms := _sources(node, "div", 2)) and (found := _exponentials(terms[1])):
        x, _, shifted, dim = found
        edit.verb = "softmax is taken online"
        return edit(aten.softmax.int, x, dim) if _sources(terms[0], "exp", 1) == [shifted] else None
    terms = _sources(node, "sub", 2) or _sources(node, "add", 2) or []
    for other, logarithm in (terms, terms[::-1])[: 1 + (operation(node) == "add")] if terms else ():
        if (total := _sources(logarithm, "log", 1)) and (found := _exponentials(total[0])):
            x, peak, shifted, dim = found
            if operation(node) == "sub" and other is shifted:
                edit.verb = "log_softmax is taken online"
                return edit(aten.log_softmax.int, x, dim)
            if operation(node) == "add" and other is peak:
                edit.verb = "logsumexp is taken online"
                return edit(aten.logsumexp.default, x, [dim], True)
    return None
