"""Regions of a graph whose batch or sequence size is a symbol.

A region can take those sizes at run time if they only count its rows: every tensor that depends on
them has them first, and is dense along them. Such a region is cut from a copy of the graph in
which one symbol stands for all rows of the largest call, and the others for 1.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves, tree_map

from kernelwright.base.errors import Unsupported
from kernelwright.base.settings import Settings
from kernelwright.compiler.graph.anchors import is_anchor
from kernelwright.compiler.graph.builder import operation
from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.growth import Admission, admit_all
from kernelwright.compiler.graph.lowering import RESHAPES
from kernelwright.compiler.graph.regions import Site, find_regions

Symbol = Any  # SymPy's


def expression(size: Any) -> Any:
    """A plain number, or a SymPy expression. Unlike a SymInt, comparing it adds no guard."""
    if not isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return size
    formula = size.node.expr
    return int(formula) if formula.is_Integer else formula


def symbols_of(node: Node) -> frozenset[Symbol]:
    sizes = [
        size
        for value in tree_leaves(node.meta.get("val"))
        for size in ((*value.shape, *value.stride()) if torch.is_tensor(value) else (value,))
    ]
    return frozenset(s for n in sizes for s in getattr(expression(n), "free_symbols", ()))


def named_symbols(graph: Graph) -> dict[Symbol, Node]:
    """The inputs that hold a symbol's value."""
    inputs = {n: expression(n.meta.get("val")) for n in graph.find_nodes(op="placeholder")}
    return {value: node for node, value in inputs.items() if getattr(value, "is_Symbol", False)}


def _require_rows_first(tensor: torch.Tensor, symbols: frozenset[Symbol]) -> None:
    shape, strides = ([*map(expression, sizes)] for sizes in (tensor.shape, tensor.stride()))
    count = next((dim for dim, size in enumerate(shape) if isinstance(size, int)), len(shape))
    leading, trailing = (
        zip(shape[:count], strides, strict=False),
        (*shape[count:], *strides[count:]),
    )
    ratio: Any = math.prod(shape[:count]) / math.prod(symbols)
    step = strides[count - 1] if count else None
    if not (isinstance(step, int) and step > 0 and ratio.is_Integer):
        raise Unsupported("a size that varies is not its number of rows")
    is_dense = all(s == step * math.prod(shape[d + 1 : count]) for d, (_, s) in enumerate(leading))
    if not is_dense or not all(isinstance(size, int) for size in trailing):
        raise Unsupported("a size that varies is not its number of rows")


def _admit(anchor: Node, node: Node, known: Mapping[Symbol, Node]) -> None:
    symbols = symbols_of(anchor)
    if node is not anchor and not any(map(symbols_of, (node, *node.all_input_nodes))):
        return  # it prepares a weight
    if not symbols <= known.keys():
        raise Unsupported("a size that depends on data")
    if node is anchor and symbols and "conv" not in operation(node) and node.meta["val"].dim() != 2:
        raise Unsupported("a batch of products whose sizes vary")
    if "pool" in operation(node) and symbols and "conv" not in operation(anchor):
        raise Unsupported("a pool along a size that varies")
    for other in (node, *node.all_input_nodes):
        own = symbols_of(other)
        if other is not node and not own:
            continue
        values = tree_leaves(other.meta.get("val"))
        if not all(map(torch.is_tensor, values)):
            if operation(node) not in RESHAPES:
                raise Unsupported("arithmetic with a size that varies")
        elif own != symbols:
            raise Unsupported("it works across a size that varies")
        elif symbols:
            for tensor in values:
                _require_rows_first(tensor, symbols)


def _concrete(aten: AtenGraph, sizes: Mapping[Symbol, int]) -> AtenGraph:
    """Nothing is run, so values outside the regions of these symbols may make no sense."""
    graph, mode = copy.deepcopy(aten.graph), FakeTensorMode()

    def number(size: Any) -> Any:
        size = expression(size)
        return int(size.xreplace(sizes)) if hasattr(size, "free_symbols") else size

    def value(old: Any) -> Any:
        if not torch.is_tensor(old):
            return number(old) if isinstance(old, torch.SymInt) else old
        shape, strides = ([max(number(n), 0) for n in ns] for ns in (old.shape, old.stride()))
        with mode:
            return torch.empty_strided(shape, strides, dtype=old.dtype, device=old.device)

    for node in list(graph.nodes):
        if "val" in node.meta and symbols_of(node) <= sizes.keys():
            node.meta["val"] = tree_map(value, node.meta["val"])
        if operation(node) in RESHAPES:
            node.args = torch.fx.node.map_arg(
                node.args, lambda arg: size if isinstance(size := arg.meta["val"], int) else arg
            )
    return AtenGraph(graph, aten.device)


def _substitutions(aten: AtenGraph) -> Iterator[tuple[frozenset[Symbol], dict[Symbol, int]]]:
    known = named_symbols(aten.graph)
    largest = {symbol: node.meta["val"].node.hint or 1 for symbol, node in known.items()}
    nodes = list(aten.graph.nodes)
    for symbols in dict.fromkeys(symbols_of(node) for node in nodes if is_anchor(node)):
        sizes = dict(largest)
        if symbols and symbols <= known.keys():
            values = (n.meta.get("val") for n in nodes if symbols_of(n) == symbols)
            firsts = (expression(v.shape[0]) for v in values if torch.is_tensor(v) and v.dim())
            outermost = next((size for size in firsts if size in symbols), min(symbols, key=str))
            sizes |= dict.fromkeys(symbols, 1)
            sizes[outermost] = math.prod(largest[symbol] for symbol in symbols)
        yield symbols, sizes


def find_varying_sites(
    aten: AtenGraph, settings: Settings, admit: Admission = admit_all
) -> tuple[list[Site], list[str]]:
    """As ``find_regions``, for a graph that was traced at its largest sizes."""
    known, sites, skipped = named_symbols(aten.graph), list[Site](), []
    for symbols, sizes in _substitutions(aten):
        concrete = _concrete(aten, sizes)
        back = dict(zip(concrete.graph.nodes, aten.graph.nodes, strict=True))
        taken = {node for site in sites for node in site.nodes}
        claimed = [
            copied
            for copied, node in back.items()
            if node in taken or (is_anchor(node) and symbols_of(node) != symbols)
        ]

        def admit_varying(anchor: Node, node: Node, back: Mapping[Node, Node] = back) -> None:
            admit(anchor, node)
            _admit(back[anchor], back[node], known)

        found, reasons = find_regions(concrete, settings, claimed, admit_varying)
        skipped += reasons
        for site in found:
            boundary = [back[node] for node in (*site.inputs, *site.outputs)]
            pairs = zip(boundary, (*site.inputs, *site.outputs), strict=True)
            rows = sizes[max(symbols, key=sizes.__getitem__)] if symbols else 1
            if any(symbols_of(old) and new.meta["val"].shape[0] % rows for old, new in pairs):
                skipped.append(f"{site.region.operations[0]}: its rows come in several orders")
                continue
            nodes = {
                name: tuple(back[node] for node in getattr(site, name))
                for name in ("nodes", "inputs", "outputs")
            }
            region = replace(site.region, varies=bool(symbols))
            sites.append(replace(site, region=region, **nodes))  # type: ignore[arg-type]
    return sites, skipped
