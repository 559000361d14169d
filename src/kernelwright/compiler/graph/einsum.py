"""Writes ``einsum`` out as matrix products, which regions can start from.

PyTorch copies each factor into one batch of matrices. Here the batch keeps its dimensions, so that
a kernel reads the factors where they lie.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph.builder import FLOATS, arguments, tensor_of
from kernelwright.compiler.graph.nodes import NewNodes

aten = torch.ops.aten
# Inductor unrolls a shorter sum into the kernel beside it, while a tile would be mostly padding.
LEAST_DEPTH = 8
Labels = list[str]


@dataclass(frozen=True)
class _Factor:
    node: Node
    labels: Labels  # one for each dimension; none has size 1


def expand_einsums(graph: Graph, claimed: Collection[Node]) -> list[str]:
    """Rewrites the graph. Returns a line for each that stays."""
    skipped = []
    for node in graph.find_nodes(op="call_function", target=aten.einsum.default):
        if node not in claimed:
            try:
                _expand(node)
            except Unsupported as reason:
                skipped.append(f"einsum: {reason}")
    return skipped


def _expand(node: Node) -> None:
    given, result = arguments(node), tensor_of(node)
    tensors = [tensor_of(source) for source in given.tensors]
    if len(tensors) < 2:
        raise Unsupported("it has no product")
    kinds = {(each.dtype, each.device) for each in tensors}
    if result.dtype not in FLOATS or kinds != {(result.dtype, result.device)}:
        raise Unsupported("operands of different dtypes or devices")
    terms, wanted = _parse(given.equation, [each.dim() for each in tensors])
    # Where a label has size 1 it broadcasts, which is the same as being absent.
    shapes = [
        {label: size for label, size in zip(term, each.shape, strict=True) if size > 1}
        for term, each in zip(terms, tensors, strict=True)
    ]
    sizes = {label: size for shape in shapes for label, size in shape.items()}
    wanted = [label for label in wanted if label in sizes]
    new = NewNodes(node.graph)
    writer = _Writer(new, sizes)
    with node.graph.inserting_before(node), torch.autocast(result.device.type, enabled=False):
        factors = [
            _Factor(new.reshaped(source, [*shape.values()]), [*shape])
            for source, shape in zip(given.tensors, shapes, strict=True)
        ]
        # In PyTorch's order, which decides the cost and the rounding.
        path = given.path or [0, 1] * (len(factors) - 1)
        for pair in zip(path[::2], path[1::2], strict=True):
            right, left = (factors.pop(at) for at in sorted(pair, reverse=True))
            later = {*wanted, *(label for factor in factors for label in factor.labels)}
            factors.insert(len(factors) if given.path else 0, writer.product(left, right, later))
        last = writer.arranged(factors[0], [[label] for label in wanted])
        last = new.laid_out(last, result)
    node.target, node.args, node.kwargs = aten.alias.default, (last,), {}  # sites may refer to it


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. PyTorch has accepted the equation."""
    sources, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")

    def spelt(term: str, dots: int) -> Labels:
        before, _, after = term.partition(".")
        return [*before, *(str(at) for at in range(-dots, 0) if "." in term), *after]

    written = sources.split(",")
    dots = [rank - len(term.replace(".", "")) for term, rank in zip(written, ranks, strict=True)]
    terms = list(map(spelt, written, dots))
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported("a diagonal")
    if not arrow:
        counts = Counter(filter(str.isalpha, sources))
        result = "." + "".join(sorted(label for label, count in counts.items() if count == 1))
    return terms, spelt(result, max(dots))


@dataclass(frozen=True)
class _Writer:
    new: NewNodes
    sizes: Mapping[str, int]

    def arranged(self, factor: _Factor, groups: Sequence[Labels]) -> Node:
        """With a dimension for each group, of the labels that it has."""
        own = [[label for label in group if label in factor.labels] for group in groups]
        order = [factor.labels.index(label) for group in own for label in group]
        return self.new.reshaped(self.new.permuted(factor.node, order), [*map(self.count, own)])

    def count(self, labels: Labels) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def summed(self, factor: _Factor, kept: Collection[str]) -> _Factor:
        if not (dims := [at for at, label in enumerate(factor.labels) if label not in kept]):
            return factor
        total = self.new(aten.sum.dim_IntList, factor.node, dims)
        return _Factor(total, [label for label in factor.labels if label in kept])

    def product(self, left: _Factor, right: _Factor, later: set[str]) -> _Factor:
        left = self.summed(left, {*later, *right.labels})
        right = self.summed(right, {*later, *left.labels})
        shared = [label for label in left.labels if label in right.labels]
        depth = [label for label in shared if label not in later]
        rows, columns = ([x for x in side.labels if x not in shared] for side in (left, right))
        # Sixteen-bit terms would be rounded before they are added.
        is_short = self.count(depth) < LEAST_DEPTH and tensor_of(left.node).dtype == torch.float32
        if not depth or is_short:
            labels = [*left.labels, *columns]
            sides = (self.arranged(side, [[label] for label in labels]) for side in (left, right))
            return self.summed(_Factor(self.new(aten.mul.Tensor, *sides), labels), later)
        batch = [label for label in shared if label in later]
        batches = [[label] for label in batch]
        first = self.arranged(left, [*batches, rows, depth])
        second = self.arranged(right, [*batches, depth, columns])
        matrices, labels = self.new(aten.matmul.default, first, second), [*batch, *rows, *columns]
        return _Factor(self.new.reshaped(matrices, [self.sizes[x] for x in labels]), labels)
