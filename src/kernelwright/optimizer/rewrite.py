"""Writes a graph as a function in which programs stand in for regions."""

import operator
import re
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.printer import Printer, as_tuple
from kernelwright.compiler.graph.regions import Site
from kernelwright.optimizer.plan import operator_name
from kernelwright.runtime.program import Program

# Leftovers this few and small, such as a batch norm's counter, cost less than entering Inductor.
FEW_LEFTOVERS, SMALL_LEFTOVER = 6, 4096


def leftovers(aten: AtenGraph, replaced: Sequence[Site]) -> list[Node]:
    """The operations outside these sites that still have a use."""
    last = {site.nodes[-1]: site for site in replaced}
    inside = {node for site in replaced for node in site.nodes}
    needed, kept = set(aten.graph.output_node().all_input_nodes), []
    for node in reversed(aten.graph.nodes):
        if node in last:
            needed.update(last[node].inputs)
        elif node.op != "call_function" or node in inside:
            continue
        elif node in needed or not node.users:  # one without users is there for its effect
            needed.update(node.all_input_nodes)
            kept.append(node)
    return kept[::-1]


def needs_inductor(nodes: Sequence[Node]) -> bool:
    work = [
        node
        for node in nodes
        if node.target is not operator.getitem and not getattr(node.target, "is_view", False)
    ]
    touched = [other.meta.get("val") for node in work for other in (node, *node.all_input_nodes)]
    large = any(isinstance(t, torch.Tensor) and t.numel() > SMALL_LEFTOVER for t in touched)
    return large or len(work) > FEW_LEFTOVERS


def is_random(aten: AtenGraph) -> bool:
    tags = (getattr(node.target, "tags", ()) for node in aten.graph.nodes)
    return any(torch.Tag.nondeterministic_seeded in each for each in tags)


def inductor_options(aten: AtenGraph | None) -> dict[str, bool]:
    """Inductor draws other random numbers than eager does, unless it is told not to."""
    return {"fallback_random": True} if aten is None or is_random(aten) else {}


def _short_name(placeholder: Node) -> str:
    """Dynamo names an input after its whole path, as in l_args_0_modules_conv_parameters_bias_."""
    pattern = r"^l_(args_0|self)_|^l_|(?<![a-z0-9])(modules|parameters|buffers)_"
    short = re.sub(pattern, "", placeholder.name.lower()).strip("_")
    return re.sub(r"^args_\d+$", "x", short)


def rewritten(
    name: str,
    aten: AtenGraph,
    order: Sequence[int],
    programs: Mapping[Site, Program],
    compiled: bool,
) -> str:
    """Raises Unsupported if an operation cannot be written down."""
    printer, placeholders = Printer(aten.device), aten.graph.find_nodes(op="placeholder")
    inputs = [placeholders[index] for index in order]
    for node in inputs:
        printer.name(node, _short_name(node))
    last = {site.nodes[-1]: site for site in programs}
    kept = set(leftovers(aten, list(programs)))
    steps: list[tuple[str, Sequence[Node]]] = []
    for node in aten.graph.nodes:
        if site := last.get(node):
            call = f"{operator_name(programs[site], compiled)}{_listed(printer, site.inputs)}"
            results = ", ".join(printer.name(output, "fused") for output in site.outputs)
            steps.append((f"[{results}] = {call}", site.inputs))
        elif node in kept:
            steps.append((printer.statement(node), node.all_input_nodes))

    # Python would keep every value until the function returns.
    alive = {*inputs, *aten.graph.output_node().all_input_nodes}
    body: list[str] = []
    for statement, used in reversed(steps):
        if (spent := [node for node in used if node not in alive]) and body and not compiled:
            body.append(f"del {', '.join(map(printer.text, spent))}")
        alive.update(used)
        body.append(statement)
    returned = as_tuple(map(printer.text, aten.graph.output_node().args[0]))  # type: ignore[arg-type]
    source = printer.function(name, inputs, body[::-1], returned)
    if not compiled:
        return source
    return (
        f"@torch.compile(dynamic=False, fullgraph=True, options={inductor_options(aten)})\n{source}"
    )


def _listed(printer: Printer, nodes: Sequence[Node]) -> str:
    return f"({', '.join(map(printer.text, nodes))})"
