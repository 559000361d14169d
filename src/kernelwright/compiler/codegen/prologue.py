"""Writes a convolution's prologue: the maps that its image goes through as it is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass

from kernelwright.compiler.codegen.writer import (
    Buffer,
    Writer,
    all_of,
    digit_of,
    times,
)
from kernelwright.compiler.graph.ir import Convolution, Map, Operand, Term, Value, ancestry


@dataclass(frozen=True)
class Pixels:
    """Elements of the image. The expressions broadcast against one another."""

    positions: Mapping[int, str]  # per axis of the image
    inside: Mapping[int, str]  # for those axes along which a position may lie outside it
    present: str  # which elements were loaded, or "" if all were


def apply_prologue(
    writer: Writer, anchor: Convolution, inputs: Mapping[str, Buffer], loaded: str, pixels: Pixels
) -> str:
    """The value to convolve, in the anchor's dtype. Padding is zero after the maps, not before."""
    assert anchor.prologue
    layout = zip(anchor.image.shape, anchor.image.strides, strict=True)
    own = {Term(axis, 1, size, stride) for axis, (size, stride) in enumerate(layout) if size > 1}
    known: dict[Value, str] = {}
    for value in ancestry([anchor.prologue]):
        if isinstance(value, Map):
            expression = value.expression.format(*(known[arg] for arg in value.args))
        else:
            assert isinstance(value, Operand)
            buffer = inputs[value.tensor]
            is_image = value.tensor == anchor.rows and set(value.terms) == own
            expression = loaded if is_image else _load(writer, buffer, value, pixels)
            expression += ".to(tl.float32)" * (buffer.spec.dtype in ("float16", "bfloat16"))
        known[value] = writer.let(value.name, expression)
    result = known[anchor.prologue]
    if pixels.present:
        result = f"tl.where({pixels.present}, {result}, 0.0)"
    return writer.let("pixels", f"{result}.to(tl.{anchor.output.dtype})")


def _load(writer: Writer, buffer: Buffer, operand: Operand, pixels: Pixels) -> str:
    offsets = [
        times(digit_of(pixels.positions[t.axis], t.grain, t.count if t.wraps else None), t.stride)
        for t in operand.terms
    ]
    mask = all_of(pixels.inside.get(term.axis, "") for term in operand.terms)
    return writer.load(buffer, offsets, mask)
