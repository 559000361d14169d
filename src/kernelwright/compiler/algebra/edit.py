"""One application of a rule: new nodes that stand beside the old until they prove cheaper."""

import heapq
import operator
from collections.abc import Iterable

from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph.builder import operation, tensor_of
from kernelwright.compiler.graph.nodes import NewNodes

DEEPEST = 32  # operations that a reduction may move past


def is_only_used_once(node: Node) -> bool:
    """Work that others need too would not be saved."""
    return node.op == "call_function" and len(node.users) == 1


def producer(node: Node) -> Node:
    """The operation behind a value, which may be the first of several results."""
    is_first = node.target is operator.getitem and node.args[1] == 0
    return node.all_input_nodes[0] if is_first else node


class Edit(NewNodes):
    def __init__(self, root: Node) -> None:
        super().__init__(root.graph)
        self.root = root
        self.replaced: dict[Node, Node] = {}
        self.needed: list[Node] = []  # of the new nodes, once it is finished
        self.spared: list[Node] = []  # the old ones that nothing would need then, users first
        self.verb = ""  # what the rule does, for the report
        self.passed: list[str] = []  # the operations that it does that to

    def passes(self, node: Node) -> None:
        name = operation(producer(node)).strip("_")
        self.passed.append("batch_norm" if "batch_norm" in name else name)

    def description(self) -> str:
        return f"{self.verb} {', '.join(dict.fromkeys(self.passed))}".strip()

    def finish(self, result: Node) -> None:
        wanted = tensor_of(self.root)
        self.replaced[self.root] = self.laid_out(self.cast(result, wanted.dtype), wanted)
        if any(user <= self.root for old in self.replaced for user in old.users):
            raise Unsupported("a value is used before its replacement exists")
        self.needed = self._needed()
        self.spared = self._spared()

    def _needed(self) -> list[Node]:
        wanted = set(self.replaced.values())
        for node in reversed(self.made):
            if node in wanted:
                wanted.update(node.all_input_nodes)
        return [node for node in self.made if node in wanted]

    def _spared(self) -> list[Node]:
        dead = {*self.made}.difference(self.needed)
        waiting, spared = [*map(_Latest, self.replaced)], []
        heapq.heapify(waiting)
        while waiting:
            node = heapq.heappop(waiting).node
            is_unused = node in self.replaced or dead.issuperset(node.users)
            is_kept = node.op != "call_function" or node in self.replaced.values()
            if is_unused and not is_kept and node not in dead:
                dead.add(node)
                spared.append(node)
                for source in node.all_input_nodes:
                    heapq.heappush(waiting, _Latest(source))
        return spared

    def commit(self) -> None:
        for old, new in self.replaced.items():
            old.replace_all_uses_with(new)
        self._erase([*self.spared, *{*self.made}.difference(self.needed)])

    def undo(self) -> None:
        self._erase(self.made)

    def _erase(self, nodes: Iterable[Node]) -> None:
        for node in sorted(nodes, reverse=True):
            self.graph.erase_node(node)


class _Latest:
    """Turns a heap around, so that a node is looked at after all of its users."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __lt__(self, other: "_Latest") -> bool:
        return bool(other.node < self.node)
