"""The nodes around a scan that make it run backwards, or leave out each element's own term."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from torch.fx import Node

from kernelwright.compiler.graph.builder import arguments, operation

# Of rows: reverse them, cut off the last element, put a head in front, or do the last two at once.
Move = Literal["flip", "drop", "prepend", "shift"]
MOST_MOVES = 3  # on either side of the scan


@dataclass(frozen=True)
class ScanSteps:
    nodes: list[Node]  # in running order
    backwards: bool
    head: Node | float | None  # each row's first result, if the scan is exclusive
    is_seeded: bool  # the head is a term of all results, too

    @property
    def source(self) -> Node:
        """What the first node reads."""
        return _source(self.nodes[0])


def _source(node: Node) -> Node:
    given = arguments(node)
    source: Node = given.tensors[-1] if operation(node) == "cat" else given.input
    return source


def _head(node: Node) -> Node | float:
    given = arguments(node)
    head: Node | float = given.tensors[0] if operation(node) == "cat" else given.value or 0.0
    return head


def _move(node: Node) -> Move | None:
    name = operation(node)
    if name not in ("flip", "slice", "cat", "pad", "constant_pad_nd"):
        return None
    given, before, after = arguments(node), _source(node).meta["val"], node.meta["val"]
    if not after.dim() or before.shape[:-1] != after.shape[:-1] or before.dtype != after.dtype:
        return None
    if name == "flip":
        return "flip" if [dim % after.dim() for dim in given.dims] == [after.dim() - 1] else None
    growth = after.shape[-1] - before.shape[-1]
    if name == "slice":
        return "drop" if growth == -1 and not given.start and given.step == 1 else None
    if name == "cat":
        head, *others = given.tensors
        is_one_head = growth == 1 == len(others) and head is not others[0]
        return "prepend" if is_one_head and head.meta["val"].dtype == after.dtype else None
    if getattr(given, "mode", "constant") != "constant" or any(given.pad[2:]):
        return None
    paddings: dict[tuple[int, ...], Move] = {(1, 0): "prepend", (0, -1): "drop", (1, -1): "shift"}
    return paddings.get(tuple(given.pad[:2]))


def _moves_before(node: Node) -> Iterator[Node]:
    while len((node := _source(node)).users) == 1 and _move(node):
        yield node


def _moves_after(node: Node) -> Iterator[Node]:
    while len(node.users) == 1 and _move(user := next(iter(node.users))) and _source(user) is node:
        yield (node := user)


def steps_around(scan: Node, claimed: Collection[Node]) -> Iterator[ScanSteps]:
    """The runs of nodes that amount to one scan of a row into a row as long. Longer ones first."""
    before = list(itertools.islice(_moves_before(scan), MOST_MOVES))
    after = list(itertools.islice(_moves_after(scan), MOST_MOVES))
    counts = itertools.product(range(len(before) + 1), range(len(after) + 1))
    for earlier, later in sorted(counts, key=sum, reverse=True):
        nodes = [*before[:earlier][::-1], scan, *after[:later]]
        if any(node in claimed for node in nodes):
            continue
        backwards = _move(nodes[0]) == _move(nodes[-1]) == "flip"
        inner = nodes[1:-1] if backwards else nodes
        # No result depends on a later term, so the last element may be dropped at any point.
        moves = sorted(move for node in inner if (move := _move(node)))
        if moves in ([], ["drop", "prepend"], ["shift"]):
            adds = next((node for node in inner if _move(node) in ("prepend", "shift")), None)
            head = _head(adds) if adds else None
            yield ScanSteps(nodes, backwards, head, adds in before)
