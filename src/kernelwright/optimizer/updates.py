"""Finds the small updates of a graph's inputs that a few launches can make together.

In training mode each batch norm updates three buffers, which would otherwise be three launches.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.printer import Printer
from kernelwright.compiler.graph.regions import Site

aten = torch.ops.aten


@dataclass
class Updates:
    copies: dict[Node, Node] = field(default_factory=dict)  # a region's result, by input
    counters: list[Node] = field(default_factory=list)  # inputs that go up by one
    nodes: set[Node] = field(default_factory=set)  # of the graph, for which these stand

    def lines(self, printer: Printer) -> list[str]:
        """They must come after all that reads the old values."""
        lines = []
        if self.copies:
            lists = (printer.text(list(each)) for each in (self.copies, self.copies.values()))
            lines.append(f"torch._foreach_copy_({', '.join(lists)})")
        if self.counters:
            lines.append(f"torch._foreach_add_({printer.text(self.counters)}, 1)")
        return lines


def joint_updates(graph: AtenGraph, replaced: Collection[Site]) -> Updates:
    """For a whole graph. A region's results are new memory, so the order among these is free."""
    results, updates = {node for site in replaced for node in site.outputs}, Updates()
    copies = graph.graph.find_nodes(op="call_function", target=aten.copy_.default)
    for node in copies:
        old, new = node.args
        is_last = old.op == "placeholder" and not node.users and len(new.users) == 1
        if not is_last or old.meta["val"].device != graph.device:
            continue
        if new in results and _form(old) == _form(new):
            updates.copies[old] = new
            updates.nodes.add(node)
        elif _counts(old, new):
            updates.counters.append(old)
            updates.nodes.update((node, new))
    return updates if len(updates.copies) + len(updates.counters) > 1 else Updates()


def _form(node: Node) -> object:
    value = node.meta["val"]
    return value.shape, value.stride(), value.dtype


def _counts(old: Node, new: Node) -> bool:
    adds_one = new.target is aten.add.Tensor and new.args == (old, 1) and not new.kwargs
    return adds_one and old.meta["val"].dtype == torch.int64 and _form(old) == _form(new)
