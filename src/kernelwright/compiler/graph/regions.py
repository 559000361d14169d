"""Cuts a graph into regions: an anchor and as much of what follows as the generator covers."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass

import torch
from torch.fx import Graph, Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.files import digest
from kernelwright.base.settings import Settings
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph import views
from kernelwright.compiler.graph.anchors import CONVOLUTIONS, PRODUCTS, is_anchor, lower_anchor
from kernelwright.compiler.graph.builder import Builder, arguments, operation, tensor_of
from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.ir import Computation, Result
from kernelwright.compiler.graph.lowering import ALIASES, PERMUTES, RESHAPES, lower
from kernelwright.compiler.graph.printer import Names, Printer, as_tuple

LONGEST_TAIL = 200  # nodes; bounds a kernel's size and its compile time
# Given an anchor and a node that would join its region, or itself, it may raise Unsupported.
Admission = Callable[[Node, Node], None]


@dataclass(frozen=True, eq=False)
class Region:
    """A graph of its own with canonical names, so that equal regions have equal keys."""

    graph: Graph
    device: torch.device
    tf32: bool
    varies: bool = False  # the anchor's first axis may be shorter at run time

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        nodes = self.graph.find_nodes(op="placeholder")
        return {node.name: TensorSpec.of(node.meta["val"]) for node in nodes}

    @property
    def outputs(self) -> list[TensorSpec]:
        return [TensorSpec.of(node.meta["val"]) for node in self.output_nodes]

    @property
    def output_nodes(self) -> list[Node]:
        return list(self.graph.output_node().all_input_nodes)

    @property
    def operations(self) -> list[str]:
        nodes = [node for node in self.graph.nodes if "scalar" not in node.meta]
        return [operation(node).strip("_") for node in nodes if operation(node)]

    @property
    def convolves(self) -> bool:
        return any(operation(node) in CONVOLUTIONS for node in self.graph.nodes)

    @functools.cached_property
    def key(self) -> str:
        specs = [asdict(spec) for spec in (*self.inputs.values(), *self.outputs)]
        return digest(self.source("reference"), specs, self.tf32, self.varies)

    def source(self, name: str) -> str:
        """The region in plain PyTorch: its specification."""
        printer = Printer(self.device)
        inputs = self.graph.find_nodes(op="placeholder")
        for node in inputs:
            printer.name(node, node.name)
        body = [printer.statement(n) for n in self.graph.nodes if n.op == "call_function"]
        return printer.function(name, inputs, body, as_tuple(map(printer.text, self.output_nodes)))

    @functools.cached_property
    def computation(self) -> Computation:
        start = next(node for node in self.graph.nodes if is_anchor(node))
        anchor, builder = lower_anchor(start)
        for node in self.graph.nodes:
            if node not in builder.views and _reads(node, builder):
                _absorb(builder, node)
        results = []
        for node, spec in zip(self.output_nodes, self.outputs, strict=True):
            view = builder.views[node]
            terms = views.terms_of(view.dims, spec.shape, spec.strides)
            results.append(Result(view.value, spec, terms))
        return Computation(anchor, self.inputs, tuple(results), self.tf32)


@dataclass(frozen=True, eq=False)
class Site:
    """Where a region stands in its graph. It runs in place of the last of its nodes."""

    region: Region
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    stopped_by: str | None  # why the tail goes no further


def find_regions(
    aten: AtenGraph,
    settings: Settings,
    claimed: Iterable[Node] = (),
    admit: Admission = lambda anchor, node: None,
) -> tuple[list[Site], list[str]]:
    """The sites, and a line for each anchor that is left to PyTorch."""
    position = {node: index for index, node in enumerate(aten.graph.nodes)}
    taken = set(claimed)
    sites, skipped = [], []
    for start in filter(is_anchor, position):
        if start in taken:
            continue
        try:
            admit(start, start)
            nodes, stopped_by = _grow(start, position, taken, admit)
        except Unsupported as reason:
            skipped.append(f"{operation(start)}: {reason}")
            continue
        taken.update(nodes)
        allowed = settings.conv_tf32 if operation(start) in CONVOLUTIONS else settings.matmul_tf32
        tf32 = allowed and start.meta["val"].dtype == torch.float32
        sites.append(_site(nodes, aten.device, tf32, stopped_by))
    return sites, skipped


def _reads(node: Node, builder: Builder) -> bool:
    return node.op == "call_function" and any(a in builder.views for a in node.all_input_nodes)


def _absorb(builder: Builder, node: Node) -> list[Node]:
    """Lower the node, with the ``getitem`` nodes that unpack it. On failure nothing changes."""
    lowered = lower(builder, node)
    if not isinstance(lowered, list):
        builder.views[node] = lowered
        return [node]
    picked = {}
    for user in node.users:
        view = lowered[user.args[1]] if user.target is operator.getitem else None  # type: ignore[call-overload, index]
        if view is None:
            raise Unsupported("its indices or saved statistics are used")
        picked[user] = view
    builder.views.update(picked)
    return [node, *picked]


def _grow(
    start: Node, position: dict[Node, int], taken: set[Node], admit: Admission
) -> tuple[list[Node], str | None]:
    """Take users in graph order until one cannot join.

    Every outside user then comes after every node taken, so regions can never form a cycle.
    """
    _, builder = lower_anchor(start)
    nodes, waiting, stopped_by = [start], set(start.users), None
    while waiting and len(nodes) < LONGEST_TAIL:
        node = min(waiting, key=position.__getitem__)
        if node.op == "output" or node in taken or is_anchor(node) or operation(node) == "copy_":
            break
        try:
            admit(start, node)
            joined = _absorb(builder, node)
        except Unsupported as reason:
            stopped_by = f"{operation(node) or node.target}: {reason}"
            break
        nodes += joined
        waiting = (waiting | {user for new in joined for user in new.users}) - set(nodes)
    # A view at the end costs nothing outside, and keeps its aliasing there.
    while operation(nodes[-1]) in (*RESHAPES, *PERMUTES, *ALIASES):
        nodes.pop()
    return nodes, stopped_by


def _role(user: Node, source: Node) -> str:
    """An input's name: ``x`` and ``weight`` at the anchor, else as its user's schema says."""
    field = next((name for name, given in vars(arguments(user)).items() if given is source), "")
    if is_anchor(user):
        factors = PRODUCTS.get(operation(user), ("input", "weight"))[:2]
        return dict(zip(factors, ("x", "weight"), strict=True)).get(field, "bias")
    if field in ("weight", "bias"):
        return f"{'prelu' if operation(user) == 'prelu' else 'norm'}_{field}"
    return field if field in ("running_mean", "running_var") else "operand"


def _site(nodes: list[Node], device: torch.device, tf32: bool, stopped_by: str | None) -> Site:
    graph, names, inside = Graph(), Names(), set(nodes)
    copies: dict[Node, Node] = {}
    scalars = []
    for node in nodes:
        for source in node.all_input_nodes:
            if source in inside or source in copies:
                continue
            if "scalar" in source.meta and operation(node) != "prelu" and node is not nodes[0]:
                scalars.append(source)
            else:
                copies[source] = graph.placeholder(names.fresh(_role(node, source)))
                copies[source].meta["val"] = tensor_of(source)
    inputs = tuple(copies)
    for source in scalars:
        value = source.meta["val"]
        options = {"dtype": value.dtype, "device": value.device}
        maker = torch.ops.aten.scalar_tensor.default
        copies[source] = graph.call_function(maker, (source.meta["scalar"],), options)
        copies[source].meta = {"val": value, "scalar": source.meta["scalar"]}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs = tuple(node for node in nodes if not inside.issuperset(node.users))
    graph.output(tuple(copies[node] for node in outputs))
    return Site(Region(graph, device, tf32), tuple(nodes), inputs, outputs, stopped_by)
