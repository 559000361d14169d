"""Algebra: rewrites a graph as a cheaper one that is equal in exact arithmetic."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.algebra.affine import drop_cancelled, fold_into_weights
from kernelwright.compiler.algebra.cost import Costs
from kernelwright.compiler.algebra.edit import Edit
from kernelwright.compiler.algebra.extremes import take_extreme_first
from kernelwright.compiler.algebra.means import take_mean_first
from kernelwright.compiler.algebra.softmax import join_softmax
from kernelwright.compiler.algebra.upsampling import convolve_before_upsampling
from kernelwright.compiler.graph.capture import AtenGraph, remove_dead_nodes

LEAST_SHARE = 0.03  # of a graph's estimated cost; less is not worth compiling a second plan for
# Each is offered every node. It returns an equal one, or raises Unsupported or returns None.
Rule = Callable[[Edit, Node], Node | None]
RULES: tuple[Rule, ...] = (
    join_softmax,
    drop_cancelled,
    take_mean_first,
    take_extreme_first,
    fold_into_weights,
    convolve_before_upsampling,
)


@dataclass(frozen=True)
class Simplified:
    aten: AtenGraph
    rewrites: tuple[str, ...]  # a sentence for each
    saved_share: float  # an estimate


def simplified(aten: AtenGraph, frozen: bool = False) -> Simplified | None:
    """A copy, if any rule makes it cheaper. Work on ``frozen`` weights alone counts as free."""
    graph = Graph()
    graph.output(graph.graph_copy(aten.graph, {}))
    costs, rewrites, saved = Costs(frozen), list[str](), 0.0
    total = costs.of_graph(graph)
    with torch.autocast(aten.device.type, enabled=False):
        for rule in RULES:
            for node in list(graph.nodes):
                if node.op == "call_function" and node.users:
                    edit = Edit(node)
                    if saving := _applied(rule, edit, costs):
                        saved += saving
                        rewrites.append(edit.description())
    remove_dead_nodes(graph)
    if not rewrites:
        return None
    return Simplified(AtenGraph(graph, aten.device), tuple(rewrites), saved / total)


def _applied(rule: Rule, edit: Edit, costs: Costs) -> float:
    """What it saves. If that is nothing, the graph stays as it was."""
    saving = 0.0
    with contextlib.suppress(Unsupported), edit.graph.inserting_before(edit.root):
        if result := rule(edit, edit.root):
            edit.finish(result)
            saving = costs.of_nodes(edit.spared) - costs.of_nodes(edit.needed)
    if saving <= 0:
        edit.undo()
        return 0.0
    edit.commit()
    return saving
