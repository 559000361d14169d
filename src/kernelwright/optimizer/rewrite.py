"""Writes a graph as a function in which operators stand in for regions."""

import operator
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kernelwright.base.files import digest
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.builder import arguments
from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.destinations import final_form
from kernelwright.compiler.graph.printer import Printer, as_tuple
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.graph.symbolic import expression, named_symbols
from kernelwright.optimizer.plan import Operator
from kernelwright.optimizer.updates import Updates, joint_updates

# Leftovers this few and small, such as a batch norm's counter, cost less than entering Inductor.
FEW_LEFTOVERS, SMALL_LEFTOVER = 6, 4096
_NAME = "THIS_GRAPH"


def leftovers(aten: AtenGraph, replaced: Collection[Site]) -> list[Node]:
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
    uploads = any(node.target is torch.tensor for node in work)  # which would wait for the device
    return large or uploads or len(work) > FEW_LEFTOVERS


def _short_name(placeholder: Node) -> str:
    """Dynamo names an input after its whole path, as in l_args_0_modules_conv_parameters_bias_."""
    pattern = r"^l_(args_0|self)_|^l_|(?<![a-z0-9])(modules|parameters|buffers)_"
    short = re.sub(pattern, "", placeholder.name.lower()).strip("_")
    return re.sub(r"^args_\d+$", "x", short)


@dataclass(frozen=True)
class Rewritten:
    name: str  # of the function, which follows from its code
    source: str
    folded: tuple[int, ...] = ()  # the inputs that ``{name}_fold`` makes its constants from


@dataclass(frozen=True)
class _Step:
    statement: str
    used: Sequence[Node]


def rewritten(
    aten: AtenGraph,
    order: Sequence[int] | None,
    operators: Mapping[Site, Operator],
    options: Mapping[str, Any] | None = None,
    constant: Collection[Node] = (),
) -> Rewritten:
    """With ``options`` the function compiles itself. ``constant`` nodes are computed apart.

    Raises Unsupported if an operation cannot be written down.
    """
    printer, placeholders = Printer(aten.device), aten.graph.find_nodes(op="placeholder")
    inputs = placeholders if order is None else [placeholders[index] for index in order]
    for node in inputs:
        printer.name(node, _short_name(node))
    last, kept = {site.nodes[-1]: site for site in operators}, set(leftovers(aten, operators))
    updates = Updates() if order is None else joint_updates(aten, operators)
    kept -= updates.nodes
    sizes = {s: printer.text(node) for s, node in named_symbols(aten.graph).items()}
    folding, steps, packed = list[_Step](), list[_Step](), list[str]()
    written = {
        site.outputs[site.destination.output]: site.destination.cat
        for site, chosen in operators.items()
        if chosen.into and site.destination
    }
    copied = {final_form(cat): cat for cat in written.values()}
    for node in aten.graph.nodes:
        if site := last.get(node):
            chosen, given = operators[site], [printer.text(source) for source in site.inputs]
            used = list(site.inputs)
            if (at := chosen.program.packed_input) is not None:
                packed.append(printer.names.fresh(f"packed_{given[at]}"))
                call = _packing(chosen, site, given[at])
                folding.append(_Step(f"{packed[-1]} = {call}", [used.pop(at)]))
                given[at] = packed[-1]
            if chosen.into and site.destination:
                if (whole := site.destination.cat) not in printer.known:
                    steps.append(_Step(_allocation(printer, whole), ()))
                given.append(printer.text(whole))
            steps.append(_Step(_call(printer, site, chosen, given, sizes), used))
        elif node in written.values():
            steps += _other_parts(printer, node, written)
        elif cat := copied.get(node):
            steps.append(_Step(f"{printer.name(node)} = {printer.text(cat)}", [cat]))
        elif node in kept:
            step = _Step(printer.statement(node), node.all_input_nodes)
            (folding if node in constant else steps).append(step)

    results = aten.graph.output_node()
    returned = [*map(printer.text, results.args[0])]  # type: ignore[arg-type]
    read = dict.fromkeys(source for step in steps for source in step.used)
    made = [node for node in read if node in constant and node.op != "placeholder"]
    alive = {*inputs, *made, *results.all_input_nodes, *updates.copies.values()}
    body = _body(printer, steps, alive, options is None)
    constants = [*map(printer.text, made), *packed]
    source = ""
    if options is not None:
        source = f"@torch.compile(dynamic=False, fullgraph=True, options={options})\n"
    if source and updates.nodes:  # Inductor would make a kernel of each update again
        handed = as_tuple([*returned, *map(printer.text, updates.copies.values())])
        source += printer.function(f"{_NAME}_compiled", inputs, body, handed, constants) + "\n\n"
        given = [*map(printer.text, inputs), *constants]
        returned = [printer.names.fresh("result") for _ in returned]
        names = ", ".join([*returned, *map(printer.text, updates.copies.values())])
        body = [f"[{names}] = {_NAME}_compiled({', '.join(given)})"]
    body += updates.lines(printer)
    source += printer.function(_NAME, inputs, body, as_tuple(returned), constants)
    folded: tuple[int, ...] = ()
    if constants:
        body = _body(printer, folding, {*inputs, *made}, frees=True)
        source = (
            f"{printer.function(f'{_NAME}_fold', inputs, body, as_tuple(constants))}\n\n{source}"
        )
        sources = {node for step in folding for node in step.used}
        folded = tuple(index for index, node in enumerate(inputs) if node in sources)
    name = f"graph_{digest(source)[:8]}"
    return Rewritten(name, re.sub(rf"(?<=def |\] = ){_NAME}", name, source), folded)


def _allocation(printer: Printer, cat: Node) -> str:
    spec = TensorSpec.of(final_form(cat).meta["val"])
    options = f"dtype=torch.{spec.dtype}, device=device"
    return f"{printer.name(cat)} = torch.empty_strided({spec.shape}, {spec.strides}, {options})"


def _other_parts(printer: Printer, cat: Node, written: Collection[Node]) -> Iterator[_Step]:
    """Copies what no kernel has written into a concatenation."""
    given, start = arguments(cat), 0
    for part in given.tensors:
        length = part.meta["val"].shape[given.dim]
        if part not in written:
            place = f"{printer.text(cat)}.narrow({given.dim}, {start}, {length})"
            yield _Step(f"{place}.copy_({printer.text(part)})", [part])
        start += length


def _packing(chosen: Operator, site: Site, weight: str) -> str:
    spec = list(site.region.inputs.values())[chosen.program.packed_input or 0]
    pack = f"{chosen.program.name}_pack"
    pack = f"interpreted({pack})" if chosen.interpreted else pack
    return f"packed_with({pack}, {weight}, {spec.strides})"


def _call(
    printer: Printer, site: Site, chosen: Operator, given: list[str], sizes: Mapping[Any, str]
) -> str:
    """Where sizes vary, kernels see all of them as one number of rows."""
    for index in chosen.varying:
        given[index] = f"{given[index]}.reshape{(-1, *chosen.inputs[index].shape[1:])}"
    returned = [n for at, n in enumerate(site.outputs) if not chosen.into or at != chosen.into[0]]
    results = [printer.name(output, "fused") for output in returned]
    is_bare = chosen.into and chosen.registered and len(results) == 1
    assigned = f"{results[0]} = " if is_bare else f"[{', '.join(results)}] = " * bool(results)
    lines = [f"{assigned}{chosen.name}({', '.join(given)})"]
    for result, output in zip(results, site.outputs, strict=True) if chosen.varying else ():
        shape = ", ".join(_size(expression(size), sizes) for size in output.meta["val"].shape)
        lines.append(f"{result} = {result}.view({shape})")
    return "\n    ".join(lines)


def _size(size: Any, names: Mapping[Any, str]) -> str:
    """A site's sizes are products of symbols and numbers."""
    factors = size.as_ordered_factors() if hasattr(size, "free_symbols") else [size]
    return " * ".join(names.get(factor) or str(int(factor)) for factor in factors)


def _body(printer: Printer, steps: Sequence[_Step], alive: set[Node], frees: bool) -> list[str]:
    """Python would keep every value until the function returns."""
    body: list[str] = []
    for step in reversed(steps):
        if (spent := [node for node in step.used if node not in alive]) and body and frees:
            body.append(f"del {', '.join(map(printer.text, spent))}")
        alive.update(step.used)
        body.append(step.statement)
    return body[::-1]
