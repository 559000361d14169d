"""The IR of a region: one matrix product or convolution, and the values computed from it.

Every value lives on the axes of the anchor's output. Pooling and grouping make no new axis; they
make a value *coarser* along one. So a 2x2 pool, a group norm's statistics and a sum over channels
are the same operation, and reshapes vanish. A few spare axes, along which the anchor is uniform,
take the dimensions that an operand adds.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kernelwright.base.tensors import TensorSpec


class Span(NamedTuple):
    """How a value covers an axis: ``count`` elements, each for ``grain`` of the anchor's."""

    grain: int
    count: int  # type: ignore[assignment]

    @property
    def extent(self) -> int:
        return self.grain * self.count


UNIFORM = Span(0, 1)  # the value does not vary along the axis
# The last axes of every anchor. The first two are slower in memory than its own, the others faster.
SPARE_AXES = ("p", "q", "u", "v")


@dataclass(frozen=True)
class Term:
    """One summand of a memory offset: ``position // grain * stride``.

    If it ``wraps``, the quotient is taken modulo ``count``.
    """

    axis: int
    grain: int
    count: int
    stride: int
    wraps: bool = False


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    spans: tuple[Span, ...]
    args: tuple["Value", ...]
    # An overlapping pool renumbers its axes, and so starts a new space. Operands fit any.
    space: int | None

    @property
    def numel(self) -> int:
        return math.prod(span.count for span in self.spans)


@dataclass(frozen=True, eq=False)
class Operand(Value):
    """An input of the region, broadcast over the axes."""

    tensor: str
    terms: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Map(Value):
    """A pointwise operation: a Triton expression with ``{0}``, ``{1}``... for the arguments."""

    expression: str
    boolean: bool = False


# `squares` is the sum of squared deviations and follows a `sum`. `exps` is the sum of
# exp(x - peak) and follows a `max`. The reduction that they follow is their second argument.
ReduceKind = Literal["sum", "max", "min", "squares", "exps"]


@dataclass(frozen=True, eq=False)
class Reduce(Value):
    kind: ReduceKind
    limits: dict[int, int]  # per reduced axis, the anchor positions that take part
    length: int  # elements behind each result

    def covers(self, axis: int, grain: int) -> bool:
        """Whether steps of ``grain`` along ``axis`` stay within one result."""
        if axis not in self.limits or grain < self.args[0].spans[axis].grain:
            return False
        return self.spans[axis] == UNIFORM or grain < self.spans[axis].grain


@dataclass(frozen=True)
class Slide:
    """A window's movement along one axis."""

    size: int
    stride: int
    padding: int
    dilation: int


@dataclass(frozen=True, eq=False)
class Window(Value):
    """A pool whose windows overlap, leave gaps or hang over the edge."""

    kind: Literal["max", "sum", "mean", "mean_with_padding"]
    slides: dict[int, Slide]


@dataclass(frozen=True, eq=False)
class Anchor(Value):
    """The product of ``rows`` (the activations) and ``columns`` (the weights)."""

    axes: tuple[str, ...]
    output: TensorSpec
    rows: str
    columns: str
    depth: int  # products behind each output element, at most

    @property
    def rank(self) -> int:
        """Of the output, and so without the spare axes."""
        return len(self.output.shape)

    @property
    def memory_order(self) -> list[int]:
        """The axes from the slowest to the fastest in the output."""
        own = sorted(range(self.rank), key=lambda axis: -self.output.strides[axis])
        spare = range(self.rank, len(self.axes))
        return [*spare[:2], *own, *spare[2:]]


@dataclass(frozen=True, eq=False)
class Convolution(Anchor):
    """Its axes are the batch, the channels, and then one per slide."""

    slides: dict[int, Slide]
    transposed: bool
    image: TensorSpec  # with a batch dimension, even if the user's has none
    weight: TensorSpec
    groups: int
    # What is convolved, if not ``rows`` itself: maps of it and other operands, on the image's axes.
    prologue: Value | None

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.image.shape[1] == self.output.shape[1]


@dataclass(frozen=True, eq=False)
class Matmul(Anchor):
    # A stride per axis, 0 where the operand is broadcast, and last the stride along the depth.
    row_strides: tuple[int, ...]
    column_strides: tuple[int, ...]

    @property
    def has_contiguous_depth(self) -> tuple[bool, bool]:
        """For the rows, and for the columns."""
        return self.row_strides[-1] == 1, self.column_strides[-1] == 1


@dataclass(frozen=True)
class Result:
    value: Value
    spec: TensorSpec
    terms: tuple[Term, ...]


@dataclass(frozen=True)
class Computation:
    """All that the generator knows of a region."""

    anchor: Anchor
    inputs: dict[str, TensorSpec]
    results: tuple[Result, ...]
    tf32: bool
    of_anchors_type: frozenset[Value]  # those that eager holds in it too

    @functools.cached_property
    def values(self) -> list[Value]:
        return ancestry(result.value for result in self.results)

    @property
    def is_strict(self) -> bool:
        """Whether it multiplies in float32, which tensor cores cannot do in one pass."""
        return self.anchor.output.dtype == "float32" and not self.tf32

    @property
    def operands(self) -> list[Operand]:
        """Those of the tail and of the prologue."""
        prologue = getattr(self.anchor, "prologue", None)
        values = [*self.values, *ancestry([prologue] if prologue else [])]
        return [value for value in values if isinstance(value, Operand)]

    @functools.cached_property
    def mixes_layouts(self) -> bool:
        """Whether a result or an operand as large as the anchor has another fastest axis."""
        anchor = self.anchor
        own = [axis for axis in anchor.memory_order if anchor.spans[axis] != UNIFORM][-1:]
        places = [(result.value, result.terms) for result in self.results]
        places += [(v, v.terms) for v in self.values if isinstance(v, Operand)]
        terms = (term for value, terms in places if value.spans == anchor.spans for term in terms)
        return any(term.stride == 1 and [term.axis] != own for term in terms)

    @functools.cached_property
    def behind_a_copy(self) -> "Computation":
        """With a copy in place of the anchor among the results, so that the two can lie apart."""
        anchor = self.anchor
        copy = Map("whole", anchor.spans, (anchor,), anchor.space, "{0}")
        results = (replace(r, value=copy) if r.value is anchor else r for r in self.results)
        return replace(self, results=tuple(results))


def ancestry(
    roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """The roots and what they are computed from, arguments first. Nothing behind a ``stop``."""
    order: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded or stop(value):
            order[value] = None
        elif value not in order:
            stack.append((value, True))
            stack.extend((arg, False) for arg in reversed(value.args))
    return list(order)


def dense_terms(spans: tuple[Span, ...], order: list[int], stride: int = 1) -> tuple[Term, ...]:
    """Offsets into a buffer without gaps whose axes run from slow to fast in ``order``."""
    terms = []
    for axis in reversed(order):
        grain, count = spans[axis]
        if count > 1:
            terms.append(Term(axis, grain, count, stride))
            stride *= count
    return tuple(reversed(terms))
