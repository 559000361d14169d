"""How a PyTorch tensor's dimensions map onto the anchor's axes, through any reshape or permute."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph.ir import UNIFORM, Span, Term, Value


@dataclass(frozen=True)
class Piece:
    """One digit of a position along an axis: ``position // grain % count``."""

    axis: int
    grain: int
    count: int


Dims = tuple[tuple[Piece, ...], ...]  # per tensor dimension, its pieces from major to minor


@dataclass(frozen=True)
class View:
    value: Value
    dims: Dims

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size_of(dim) for dim in self.dims)


def size_of(pieces: Iterable[Piece]) -> int:
    return math.prod(piece.count for piece in pieces)


def plain_dim(axis: int, span: Span) -> tuple[Piece, ...]:
    return (Piece(axis, *span),) if span.count > 1 else ()


def _joined(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    joined: list[Piece] = []
    for piece in pieces:
        if joined and (joined[-1].axis, joined[-1].grain) == (piece.axis, _top(piece)):
            piece = replace(piece, count=piece.count * joined.pop().count)
        joined.append(piece)
    return tuple(joined)


def _top(piece: Piece) -> int:
    return piece.grain * piece.count


def reshaped(dims: Dims, shape: Sequence[int]) -> Dims:
    pieces = list(_joined(piece for dim in dims for piece in dim))
    result = []
    for size in shape:
        taken = []
        while size > 1:
            piece = pieces.pop(0)
            if size % piece.count and piece.count % size:
                raise Unsupported("a reshape that cuts across axes")
            if piece.count > size:
                minor = piece.count // size
                pieces.insert(0, replace(piece, count=minor))
                piece = Piece(piece.axis, piece.grain * minor, size)
            taken.append(piece)
            size //= piece.count
        result.append(tuple(taken))
    return tuple(result)


def chain(dims: Dims, axis: int) -> list[Piece]:
    """The pieces of one axis, finest first."""
    return sorted((p for dim in dims for p in dim if p.axis == axis), key=lambda p: p.grain)


def spans_of(dims: Dims, rank: int) -> tuple[Span, ...]:
    spans = []
    for axis in range(rank):
        pieces = chain(dims, axis)
        if any(_top(fine) != coarse.grain for fine, coarse in itertools.pairwise(pieces)):
            raise Unsupported("an operation that pairs different positions of one axis")
        spans.append(Span(pieces[0].grain, size_of(pieces)) if pieces else UNIFORM)
    return tuple(spans)


def broadcast(views: Sequence[View], rank: int) -> Dims:
    """The dimensions that these give a pointwise result. Operands may enlarge the empty ones."""
    result = []
    for position in range(-rank, 0):
        options = {view.dims[position] for view in views if len(view.dims) >= -position} - {()}
        if len(options) > 1:
            raise Unsupported("an operation that pairs different axes")
        result.append(options.pop() if options else ())
    return tuple(result)


def restored(dims: Dims, shape: Sequence[int], earlier: Dims) -> Dims | None:
    """``dims`` enlarged to ``shape`` with dimensions that were reduced away since ``earlier``."""
    aligned = ((),) * len(dims) + earlier
    result = tuple(
        dim if size_of(dim) == size else old
        for dim, size, old in zip(dims, shape, aligned[len(earlier) :], strict=True)
    )
    axes = {p.axis for new, dim in zip(result, dims, strict=True) if new != dim for p in new}
    whole = all(chain(result, axis) == chain(earlier, axis) for axis in axes)
    return result if whole and list(map(size_of, result)) == list(shape) else None


def extended(dims: Dims, shape: Sequence[int], spare: Sequence[int], taken: set[int]) -> Dims:
    """``dims`` enlarged to ``shape`` along spare axes, slow ones for leading dimensions."""
    result, free = list(dims), [axis for axis in spare if axis not in taken]
    for position, size in enumerate(shape):
        if size_of(dims[position]) == size:
            continue
        if not free:
            raise Unsupported(f"operands that add more than {len(spare)} axes")
        is_leading = any(dims[position:])
        axis = next((axis for axis in free if is_leading or axis in spare[2:]), free[-1])
        free.remove(axis)
        result[position] = (Piece(axis, 1, size),)
    return tuple(result)


def terms_of(
    dims: Dims, shape: Sequence[int], strides: Sequence[int], frame: Dims | None = None
) -> tuple[Term, ...]:
    """Offsets into a tensor that broadcasts against ``dims``, which are a part of ``frame``."""
    terms = []
    for dim, size, stride in zip(dims[::-1], shape[::-1], strides[::-1], strict=False):
        for piece in reversed(dim if size > 1 and stride else ()):
            wraps = _top(piece) != _top(chain(frame or dims, piece.axis)[-1])
            terms.append(Term(piece.axis, piece.grain, piece.count, stride, wraps))
            stride *= piece.count
    joined: list[Term] = []
    for term in sorted(terms, key=lambda term: (term.axis, -term.grain)):
        above = (term.axis, term.grain * term.count, term.stride * term.count)
        if joined and (joined[-1].axis, joined[-1].grain, joined[-1].stride) == above:
            major = joined.pop()
            term = replace(term, count=term.count * major.count, wraps=major.wraps)
        joined.append(term)
    return tuple(sorted(joined, key=lambda term: -term.stride))
