"""A factor's tile as a box, which the tensor memory accelerator copies by itself.

It needs no pointers and no masks: whatever lies outside the factor reads as zero.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelwright.compiler.codegen.factors import Factor
from kernelwright.compiler.codegen.indexing import Indexer
from kernelwright.compiler.codegen.writer import Descriptor, Writer, times, total
from kernelwright.compiler.graph.printer import as_tuple
from kernelwright.compiler.schedule.tile import Dim

MOST_EDGES, LONGEST_EDGE = 5, 256


@dataclass(frozen=True)
class Edge:
    """One dimension of the factor."""

    size: int
    stride: int
    block: int = 1
    start: str = "0"
    axis: int | None = None  # of the image, if a filter's taps move along it


@dataclass(frozen=True)
class Box:
    factor: Factor
    edges: tuple[Edge, ...]  # without the depth, which comes last
    depth: int
    rounds: bool = False  # to TF32, on the way

    def load(
        self, writer: Writer, first: str, size: int, taps: Mapping[int, str], low: bool = False
    ) -> str:
        """A matrix with a row for each lane. ``taps`` adds to the starts, by axis."""
        edges = [*self.edges, Edge(self.depth, 1, size, first)]
        if self.factor.to_low_part:
            edges.insert(0, Edge(2, self.factor.to_low_part, 1, str(int(low))))
        shape, strides, block = zip(*((e.size, e.stride, e.block) for e in edges), strict=True)
        boxes = writer.descriptor(
            Descriptor(self.factor.buffer, shape, strides, block, self.rounds)
        )
        starts = (total([edge.start, taps.get(edge.axis or 0, 0)]) for edge in edges)
        narrowed = (f"tl.cast({start}, tl.int32)" if writer.wide else start for start in starts)
        loaded, lanes = f"{boxes}.load([{', '.join(narrowed)}])", math.prod(block[:-1])
        return loaded if len(edges) == 2 else f"tl.reshape({loaded}, {as_tuple([lanes, size])})"


def box_of(
    factor: Factor, indexer: Indexer, lanes: Sequence[Dim], slides: Mapping[int, Edge], depth: int
) -> Box | None:
    """None if the ``lanes`` form no box in the factor. ``slides`` are an image's spatial axes."""
    weights, _, irregular = indexer.weights(factor.terms)
    moving = [d for d in indexer.tile.dims if d in lanes or any(map(weights.get, d.digits))]
    edges, untouched = [], dict(slides)
    for dim in [*(dim for dim in moving if dim not in lanes), *lanes]:
        if not dim.digits or not all(map(weights.get, dim.digits)):
            return None
        if any(weights[a] != weights[b] * b.count for a, b in itertools.pairwise(dim.digits)):
            return None
        size, stride, axis = dim.size, weights[dim.digits[-1]], None
        if slides.keys() & {digit.axis for digit in dim.digits}:
            slide = untouched.pop(dim.digits[0].axis, None)
            if len(dim.digits) > 1 or slide is None or slide.stride != stride:
                return None
            size, axis = slide.size, slide.axis
        edges.append(Edge(size, stride, dim.block, times(indexer.numbers[dim], dim.block), axis))
    edges[:0] = untouched.values()
    spec, vector = factor.buffer.spec, factor.buffer.widest_vector
    is_aligned = all(edge.stride and edge.stride % vector == 0 for edge in edges)
    is_expanded = any(n > 1 and not s for n, s in zip(spec.shape, spec.strides, strict=True))
    fits = len(edges) + bool(factor.to_low_part) < MOST_EDGES
    fits &= all(edge.block <= LONGEST_EDGE for edge in edges)
    if irregular or is_expanded or not (factor.stride == 1 and is_aligned and fits):
        return None
    return Box(factor, tuple(edges), depth)
