"""Regions whose first axis is shorter at run time: which tensors follow it, and if that is safe.

Kernels keep the tiles of the static length. Their masks, clamps and grids use the run-time one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.ir import (
    UNIFORM,
    Computation,
    Matmul,
    Reduce,
    Term,
    Window,
)

LENGTH = "length"  # the name of the run-time length, in launchers and in kernels


@dataclass(frozen=True)
class Lengths:
    """The multiples of ``unit`` up to ``longest``."""

    longest: int
    unit: int

    def scaled(self, count: int) -> str:
        """The run-time value of a count that is proportional to the length."""
        common = math.gcd(count, self.longest)
        divisor, factor = self.longest // common, count // common
        return LENGTH + f" // {divisor}" * (divisor > 1) + f" * {factor}" * (factor > 1)


def follows_length(terms: Sequence[Term]) -> bool:
    return any(term.axis == 0 and not term.wraps for term in terms)


def lengths_of(computation: Computation) -> Lengths:
    """Raises IllegalSchedule unless every prefix of the first axis can be computed by itself."""
    anchor = computation.anchor
    longest, rows = anchor.output.shape[0], computation.inputs[anchor.rows]
    if len(rows.shape) != anchor.rank or rows.shape[0] != longest or anchor.rank < 2:
        raise IllegalSchedule("the first axis is not the first dimension of the activations")
    if anchor.rows == anchor.columns or (isinstance(anchor, Matmul) and anchor.column_strides[0]):
        raise IllegalSchedule("the weights vary along the first axis")
    units = [1]
    tensors = [(result.spec, result.terms) for result in computation.results]
    tensors += [(computation.inputs[each.tensor], each.terms) for each in computation.operands]
    for value in computation.values:
        span = value.spans[0]
        reduced = isinstance(value, Reduce) and 0 in value.limits and span == UNIFORM
        slides = isinstance(value, Window) and 0 in value.slides
        if reduced or slides or span.extent not in (0, longest):
            raise IllegalSchedule("a reduction or a window spans the axis that varies")
        units.append(span.grain or 1)
    for spec, terms in tensors:
        if follows_length(terms):
            if not _leads(spec, terms):
                raise IllegalSchedule("the axis that varies is not outermost in every tensor")
            units.append(longest // math.gcd(longest, spec.shape[0]))
    return Lengths(longest, math.lcm(*units))


def _leads(spec: TensorSpec, terms: Sequence[Term]) -> bool:
    """Whether a shorter axis makes the tensor's first dimension shorter, and changes no stride."""
    top = max(terms, key=lambda term: term.stride)
    whole = spec.shape[0] > 1 and top.count * top.stride == spec.shape[0] * spec.strides[0]
    return whole and follows_length([top])
