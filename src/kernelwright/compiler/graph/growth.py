"""Chooses a region's nodes: forwards from the anchor, then backwards from its operands."""

import operator
import re
from collections.abc import Callable, Collection, Iterable
from fractions import Fraction

from torch.fx import Graph, Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.anchors import CONVOLUTIONS, PRODUCTS, is_anchor, lower_anchor
from kernelwright.compiler.graph.builder import (
    Builder,
    arguments,
    is_pointwise,
    operation,
    tensor_of,
)
from kernelwright.compiler.graph.inlining import MOVES, can_inline
from kernelwright.compiler.graph.lowering import ALIASES, PERMUTES, RESHAPES, lower

LONGEST_TAIL = 200  # nodes; bounds a kernel's size and its compile time
MOST_EXTRA_BYTES = 1.25  # that a chain may make others store, over what it saves
VIEWS = (*RESHAPES, *PERMUTES, *ALIASES)
# Given an anchor and a node that would join its region, or itself, it may raise Unsupported.
Admission = Callable[[Node, Node], None]


def admit_all(anchor: Node, node: Node) -> None:
    pass


def absorb(builder: Builder, node: Node) -> list[Node]:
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


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(TensorSpec.of(tensor_of(node)).nbytes for node in nodes)


def _widens(node: Node) -> bool:
    if operation(node) != "_to_copy":
        return False
    before, after = (each.meta["val"] for each in (node.all_input_nodes[0], node))
    return bool(after.element_size() > before.element_size())


def _is_cheaper_outside(nodes: list[Node]) -> bool:
    """Whether the last is a map of what is stored anyway, which its users can apply as they read.

    So it is with half of a rotary embedding, whose other half slices.
    """
    last, inside = nodes[-1], set(nodes)
    if not (is_pointwise(last) and all(map(is_pointwise, last.users))):
        return False
    sources = inside.intersection(last.all_input_nodes)
    return not any(inside.issuperset(source.users) for source in sources)


def _takes_epilogue(node: Node, taken: Collection[Node]) -> bool:
    """Whether a compiler could apply pointwise operations to the node as it computes it."""
    while node.target is operator.getitem or operation(node) in VIEWS:
        node = node.all_input_nodes[0]
    if node in taken:
        return False
    return is_pointwise(node) or bool(re.search("_to_copy|norm|softmax|upsample", operation(node)))


def _sources(nodes: Collection[Node]) -> list[Node]:
    given = (source for node in nodes for source in node.all_input_nodes)
    return [s for s in dict.fromkeys(given) if s not in nodes and "scalar" not in s.meta]


class Growth:
    """Knows the order of a graph's nodes, and which belong to a region already."""

    def __init__(self, graph: Graph, claimed: Iterable[Node], admit: Admission) -> None:
        self.position = {node: Fraction(index) for index, node in enumerate(graph.nodes)}
        self.taken, self.admit = set(claimed), admit

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)

    def tail(self, start: Node, reorder: bool) -> tuple[list[Node], str | None]:
        """Take users in graph order until one cannot join, and say why if that is a limit of ours.

        With ``reorder``, later users that need nothing new are moved ahead of that one and taken.
        Every outside user then comes after every node taken, so regions can never form a cycle.
        """
        _, builder = lower_anchor(start)
        nodes, waiting, seen = [start], set(start.users), {start}
        blocker, stopped_by = None, None
        while waiting and len(nodes) < LONGEST_TAIL and (reorder or not blocker):
            node = min(waiting, key=self.position.__getitem__)
            joined = []
            if self._may_join(node, builder) and (not blocker or self._ready(node, nodes, blocker)):
                try:
                    self.admit(start, node)
                    joined = absorb(builder, node)
                except Unsupported as reason:
                    if not blocker:
                        stopped_by = f"{operation(node) or node.target}: {reason}"
            if not joined:
                blocker = blocker or node
            nodes += joined
            seen.update([node, *joined])
            waiting = (waiting | {user for new in joined for user in new.users}) - seen
        if reorder:
            nodes = self._gathered(nodes, blocker or self.in_order(nodes)[-1].next)
        # A view at the end costs nothing outside, and keeps its aliasing there.
        while operation(nodes[-1]) in VIEWS or _is_cheaper_outside(nodes):
            nodes.pop()
        self.taken.update(nodes)
        return nodes, stopped_by

    def _may_join(self, node: Node, builder: Builder) -> bool:
        if node.op == "output" or node in self.taken or is_anchor(node):
            return False
        return operation(node) != "copy_" and not self._suits_a_later_anchor(node, builder)

    def _suits_a_later_anchor(self, node: Node, builder: Builder) -> bool:
        """Whether a small result meets a large tensor that another anchor makes, or loads."""
        makers = [arg for arg in node.all_input_nodes if is_anchor(arg) and len(arg.users) == 1]
        readers = [u for u in node.users if operation(u) in CONVOLUTIONS and len(node.users) == 1]
        later = [a for a in (*makers, *readers) if a not in self.taken and a not in builder.views]
        if not later or not can_inline(node, builder.device):
            return False
        ours = [builder.views[arg] for arg in node.all_input_nodes if arg in builder.views]
        return all(view.value.numel < tensor_of(node).numel() for view in ours)

    def _ready(self, node: Node, nodes: list[Node], blocker: Node) -> bool:
        """Whether the node's arguments exist before the blocker runs."""
        known = {*nodes, *_sources(set(nodes))}
        # Another region's results only appear where its last node stands.
        return all(
            source in known
            or ("scalar" in source.meta and not source.all_input_nodes)
            or (self.position[source] < self.position[blocker] and source not in self.taken)
            for source in node.all_input_nodes
        )

    def _gathered(self, nodes: list[Node], blocker: Node) -> list[Node]:
        """Move the nodes ahead of the blocker, and behind them the views that only others use."""
        kept: set[Node] = set()
        for node in reversed(nodes):
            if operation(node) not in VIEWS or not kept.isdisjoint(node.users):
                kept.add(node)
        scalars = {s for node in kept for s in node.all_input_nodes if "scalar" in s.meta}
        late = [n for n in {*scalars, *kept} if self.position[n] > self.position[blocker]]
        for node in [*self.in_order(late), *self.in_order(set(nodes) - kept)]:
            if node is not blocker.prev:
                self.position[node] = (self.position[blocker.prev] + self.position[blocker]) / 2
                blocker.prepend(node)
        return self.in_order(kept)

    def chains(self, start: Node, nodes: list[Node], prologue: bool) -> tuple[set[Node], set[Node]]:
        """Pointwise nodes that only these use: behind a convolution's image, or behind operands.

        Then the nodes behind those that others use too, but that cost nothing to repeat.
        """
        given, device = arguments(start), tensor_of(start).device
        fields = PRODUCTS.get(operation(start), ("input", "weight"))[:2]
        rows, columns = (getattr(given, field) for field in fields)
        inside, chain, borrowed = set(nodes), set[Node](), set[Node]()
        roots = [rows] * (operation(start) in CONVOLUTIONS) if prologue else _sources(inside)
        barred, waiting = {columns} if prologue else {rows, columns}, set(roots)
        while waiting and len(chain) < LONGEST_TAIL:
            waiting.remove(node := max(waiting, key=self.position.__getitem__))
            owned = inside.issuperset(node.users)
            # A group norm's statistics and its result both read one reshape of the image.
            cheap = _widens(node) or (prologue and operation(node) in RESHAPES)
            free = (owned or cheap) and node not in barred and node not in self.taken
            if free and can_inline(node, device) and self._admits(start, node):
                (chain if owned else borrowed).add(node)
                inside.update([node] * owned)
                waiting.update(node.all_input_nodes)
        joined = chain | borrowed
        worthwhile = self._gains(
            start, chain, borrowed, [r for r in roots if r in joined], prologue
        )
        return (chain, borrowed) if worthwhile else (set(), set())

    def _gains(
        self, start: Node, chain: set[Node], borrowed: set[Node], roots: list[Node], prologue: bool
    ) -> bool:
        """Whether it saves memory traffic, given that Inductor would fuse it into what precedes."""
        leaves = _sources(chain | borrowed)
        if any(isinstance(leaf.meta.get("val"), (tuple, list)) for leaf in leaves):
            return False
        loose = [leaf for leaf in leaves if _takes_epilogue(leaf, self.taken)]
        if not prologue:
            return _bytes(loose) <= MOST_EXTRA_BYTES * _bytes(roots)
        # A prologue may run once for each tap, so it must save the image's whole round trip.
        stored_for_us = [leaf for leaf in loose if chain.issuperset(leaf.users)]
        computes = any(operation(node) not in MOVES for node in chain | borrowed)
        # Packing can change the layout too. A depthwise convolution packs no image.
        copies = "clone" in map(operation, chain) and arguments(start).groups == 1
        copies &= all(chain.issuperset(leaf.users) for leaf in leaves)
        return (computes or copies) and _bytes(stored_for_us) < _bytes(roots) / 2

    def _admits(self, start: Node, node: Node) -> bool:
        try:
            self.admit(start, node)
        except Unsupported:
            return False
        return True
