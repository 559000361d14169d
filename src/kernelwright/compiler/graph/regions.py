"""Cuts a graph into regions: an anchor and as much of what follows as the generator covers."""

import contextlib
import functools
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace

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
from kernelwright.compiler.graph.destinations import Destination, destination_of
from kernelwright.compiler.graph.einsum import expand_einsums
from kernelwright.compiler.graph.growth import Admission, Growth, absorb, admit_all
from kernelwright.compiler.graph.inlining import MOVES
from kernelwright.compiler.graph.ir import Computation, Result, Value
from kernelwright.compiler.graph.printer import Names, Printer, as_tuple
from kernelwright.compiler.graph.statistics import split_norm_before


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
        return [n.meta.get("slice") or TensorSpec.of(n.meta["val"]) for n in self.output_nodes]

    @property
    def sliced_output(self) -> int | None:
        """Which output is a slice of a concatenation. The launcher takes that one as ``out=``."""
        return next((i for i, node in enumerate(self.output_nodes) if "slice" in node.meta), None)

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
        sliced = [] if self.sliced_output is None else [self.sliced_output]
        return digest(self.source("reference"), specs, self.tf32, self.varies, *sliced)

    def source(self, name: str) -> str:
        """The region in plain PyTorch."""
        printer = Printer(self.device)
        inputs = self.graph.find_nodes(op="placeholder")
        for node in inputs:
            printer.name(node, node.name)
        body = [printer.statement(n) for n in self.graph.nodes if n.op == "call_function"]
        return printer.function(name, inputs, body, as_tuple(map(printer.text, self.output_nodes)))

    def specification(self, name: str) -> str:
        """What its kernels are verified against."""
        return self.source(name)

    @functools.cached_property
    def computation(self) -> Computation:
        start = next(node for node in self.graph.nodes if is_anchor(node))
        computed = {
            n for n in self.graph.nodes if n.op == "call_function" and "scalar" not in n.meta
        }
        anchor, builder = lower_anchor(start, computed)
        for node in self.graph.nodes:
            if node not in builder.views and _reads(node, builder):
                absorb(builder, node)
        results = []
        for node, spec in zip(self.output_nodes, self.outputs, strict=True):
            view = builder.views[node]
            terms = views.terms_of(view.dims, spec.shape, spec.strides)
            results.append(Result(view.value, spec, terms))
        alike: set[Value] = {anchor}
        for node, view in builder.views.items():
            is_widened = operation(node) == "_to_copy" and alike.issuperset(view.value.args)
            if is_widened or tensor_of(node).dtype == tensor_of(start).dtype:
                alike.add(view.value)
        return Computation(anchor, self.inputs, tuple(results), self.tf32, frozenset(alike))


@dataclass(frozen=True, eq=False)
class Site:
    """Where a region stands in its graph. It runs in place of the last of its nodes."""

    region: Region
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    stopped_by: str | None  # why the tail goes no further
    destination: Destination | None = None


def find_regions(
    aten: AtenGraph,
    settings: Settings,
    claimed: Collection[Node] = (),
    admit: Admission = admit_all,
    *,
    reorder: bool = False,
    concatenate: bool = False,
    split_norms: bool = False,
) -> tuple[list[Site], list[str]]:
    """The sites, and a line for each anchor that is left to PyTorch.

    With ``reorder``, nodes of the graph may be moved so that more of them join a region. With
    ``concatenate``, a result that only a concatenation uses is laid out as its slice of that.
    With ``split_norms``, a norm before a convolution is rewritten as its statistics and a prologue.
    """
    tails, skipped = {}, expand_einsums(aten.graph, claimed)
    anchors = [node for node in aten.graph.nodes if is_anchor(node)]
    # An image in TF32 is rounded on its way in, so a group norm costs less there than in a sweep.
    rounded = [a for a in anchors if operation(a) in CONVOLUTIONS and _is_tf32(a, settings)]
    put_off = {
        node
        for start in rounded * split_norms
        if start not in claimed
        for node in split_norm_before(start, claimed, "group")
    }
    growth = Growth(aten.graph, [*claimed, *put_off], admit)
    for start in anchors:
        if start in growth.taken:
            continue
        try:
            admit(start, start)
            tails[start] = growth.tail(start, reorder)
        except Unsupported as reason:
            skipped.append(f"{operation(start)}: {reason}")
    if split_norms:
        growth.taken -= put_off
        for start in (start for start in tails if operation(start) in CONVOLUTIONS):
            split_norm_before(start, growth.taken)
        growth = Growth(aten.graph, growth.taken, admit)
    # Only now, since a node costs less in the tail that produces it than in front of its user.
    sites = []
    for start, (nodes, stopped_by) in tails.items():
        site = _site(nodes, aten.device, _is_tf32(start, settings), stopped_by)
        site = _with_chains(site, start, growth)
        sites.append(_with_destination(site) if concatenate else site)
    return sites, skipped


def _is_tf32(anchor: Node, settings: Settings) -> bool:
    allowed = settings.conv_tf32 if operation(anchor) in CONVOLUTIONS else settings.matmul_tf32
    return allowed and anchor.meta["val"].dtype == torch.float32


def _with_chains(site: Site, start: Node, growth: Growth) -> Site:
    """The site with the nodes that compute its operands and then its image, where they lower."""
    region, shared = site.region, set[Node]()
    for prologue in (False, True):
        chain, borrowed = growth.chains(start, list(site.nodes), prologue)
        if not chain and not borrowed:
            continue
        borrowed = (borrowed | shared) - chain
        nodes = growth.in_order({*site.nodes, *chain, *borrowed})
        larger = _site(nodes, region.device, region.tf32, site.stopped_by, borrowed)
        with contextlib.suppress(Unsupported):
            if larger.region.computation:
                growth.taken.update(chain)
                site, shared = larger, borrowed
    return site


def _with_destination(site: Site) -> Site:
    region = site.region
    for index, node in enumerate(site.outputs):
        if destination := destination_of(node, index, site.nodes):
            region.output_nodes[index].meta["slice"] = destination.spec
            return replace(site, region=replace(region), destination=destination)
    return site


def _reads(node: Node, builder: Builder) -> bool:
    return node.op == "call_function" and any(a in builder.views for a in node.all_input_nodes)


def _is_variance(user: Node) -> bool:
    """Whether the node leads straight to a root, as the variance of a decomposed norm does."""
    if operation(user) in (*MOVES, "_to_copy", "add") and len(user.all_input_nodes) == 1:
        return any(map(_is_variance, user.users))
    return operation(user) in ("sqrt", "rsqrt")


def _role(user: Node, source: Node) -> str:
    """An input's name: ``x`` and ``weight`` at the anchor, else as its user's schema says."""
    field = next((name for name, given in vars(arguments(user)).items() if given is source), "")
    if is_anchor(user):
        factors = PRODUCTS.get(operation(user), ("input", "weight"))[:2]
        return dict(zip(factors, ("x", "weight"), strict=True)).get(field, "bias")
    if field in ("weight", "bias"):
        return f"{'prelu' if operation(user) == 'prelu' else 'norm'}_{field}"
    if field in ("running_mean", "running_var"):
        return field
    return "running_var" if _is_variance(user) else "operand"


def _site(
    nodes: list[Node],
    device: torch.device,
    tf32: bool,
    stopped_by: str | None,
    borrowed: Collection[Node] = (),
) -> Site:
    """The ``borrowed`` among the nodes are copied into the region, and also stay in the graph."""
    graph, names, inside = Graph(), Names(), set(nodes)
    copies: dict[Node, Node] = {}
    scalars = []
    for node in nodes:
        for source in node.all_input_nodes:
            if source in inside or source in copies:
                continue
            if "scalar" in source.meta and operation(node) != "prelu" and not is_anchor(node):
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
    nodes = [node for node in nodes if node not in borrowed]
    outputs = tuple(node for node in nodes if not inside.issuperset(node.users))
    graph.output(tuple(copies[node] for node in outputs))
    return Site(Region(graph, device, tf32), tuple(nodes), inputs, outputs, stopped_by)
