"""A rough price for a graph's nodes, in bytes of a card's memory traffic.

It only decides which rewrites are worth timing.
"""

import math
import operator
import re
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from kernelwright.compiler.graph.anchors import CONVOLUTIONS, PRODUCTS, is_anchor, is_transposed
from kernelwright.compiler.graph.builder import arguments, operation
from kernelwright.compiler.graph.growth import VIEWS
from kernelwright.runtime.tracing import is_weight

FLOPS_PER_BYTE = 100  # of TF32 products on Hopper; twice that in 16 bits
CHEAP, TRANSCENDENTAL = 2**-5, 1.0  # per element; the former mostly hides behind loads
UNFUSED = 0.25  # of the products, whose results a library stores for the next kernel
_TRANSCENDENTALS = re.compile(
    "(^|_)(a?tanh|sigmoid|exp(?!and)|x?log(?!ical)|erf|[cs]?elu|softplus|softmax)"
)
_TWO_PASSES = re.compile("(group|instance|layer)_norm|batch_norm_legit(_functional)?$|softmax")
_REDUCTIONS = ("sum", "amax", "max")


def _tensors(node: Node) -> list[torch.Tensor]:
    values = tree_leaves(node.meta.get("val"))
    return [v for v in values if isinstance(v, torch.Tensor) and isinstance(v.numel(), int)]


def _elements(node: Node) -> int:
    return sum(tensor.numel() for tensor in _tensors(node))


def _bytes(node: Node) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(node))


def _is_free(node: Node) -> bool:
    return node.target is operator.getitem or operation(node) in (*VIEWS, "slice")


def _behind_views(node: Node) -> Node:
    while _is_free(node):
        node = node.all_input_nodes[0]
    return node


def _multiplications(node: Node) -> int:
    given, name = arguments(node), operation(node)
    if name in CONVOLUTIONS:
        per_element = math.prod(given.weight.meta["val"].shape[1:])
        return _elements(given.input if is_transposed(node) else node) * int(per_element)
    return _elements(node) * int(getattr(given, PRODUCTS[name][0]).meta["val"].shape[-1])


def _needs_a_second_pass(node: Node) -> bool:
    """As a norm does, or an operation between a tensor and its own reduction."""
    sources = node.all_input_nodes
    reductions = [s for s in map(_behind_views, sources) if operation(s) in _REDUCTIONS]
    meets_itself = any(each.args[0] in sources for each in reductions)
    return meets_itself or bool(_TWO_PASSES.search(operation(node)))


class Costs:
    def __init__(self, frozen: bool) -> None:
        self.frozen = frozen
        self._constant: set[Node] = set()

    def of_graph(self, graph: Graph) -> float:
        results = sum(map(_bytes, graph.output_node().all_input_nodes))
        return self.of_nodes(graph.nodes) + results

    def of_nodes(self, nodes: Iterable[Node]) -> float:
        """Their sources must be among them, or have been priced before."""
        return math.fsum(map(self._of, sorted(nodes)))

    def _of(self, node: Node) -> float:
        sources = node.all_input_nodes
        is_derived = sources and self._constant.issuperset(sources)
        if self.frozen and (is_derived or (node.op == "placeholder" and is_weight(node))):
            self._constant.add(node)
        if node in self._constant or node.op != "call_function" or _is_free(node):
            return 0.0
        origins = {source: _behind_views(source) for source in sources}
        if is_anchor(node) and all(map(_elements, [node, *sources])):
            arithmetic = _multiplications(node) * _bytes(node) / _elements(node) / 2
            written = (s for s in sources if origins[s].all_input_nodes)
            stores = sum(_bytes(source) for source in written if source not in self._constant)
            return max(arithmetic / FLOPS_PER_BYTE, sum(map(_bytes, sources))) + stores
        loads = sum(
            _bytes(source) * (origin.op == "placeholder" or UNFUSED * is_anchor(origin))
            for source, origin in origins.items()
        )
        price = TRANSCENDENTAL if _TRANSCENDENTALS.search(operation(node)) else CHEAP
        stored = 2 * max(map(_bytes, sources), default=0) * _needs_a_second_pass(node)
        return loads + stored + price * max(map(_elements, [node, *sources]))
