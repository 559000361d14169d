"""The loops over boxes, turns and weights, which all roles of a halo kernel go through alike."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from kernelwright.compiler.codegen.cuda.writer import CudaWriter
from kernelwright.compiler.codegen.writer import digit_of, times, total
from kernelwright.compiler.schedule.halo import (
    Halo,
    Product,
)
from kernelwright.compiler.schedule.tile import Tile


def digits_by_axis(number: str, counts: dict[int, int]) -> dict[int, str]:
    """The first is the fastest."""
    belows = itertools.accumulate(counts.values(), int.__mul__, initial=1)
    pairs = zip(counts.items(), belows, strict=False)
    return {axis: digit_of(number, below, count) for (axis, count), below in pairs}


class Loops:
    def __init__(self, writer: CudaWriter, halo: Halo, tile: Tile) -> None:
        self.writer, self.halo, self.axes = writer, halo, halo.anchor.axes
        self.boxes = halo.boxes(tile)

    def each_box(self) -> AbstractContextManager[None]:
        steps = f"box < {math.prod(self.boxes.values())}; box += gridDim.x"
        return self.writer.block(f"ROLLED for (index box = blockIdx.x; {steps})")

    def corner(self) -> dict[int, str]:
        """The box's first cell, and its place in the batch."""
        return {
            axis: self.writer.let(f"{self.axes[axis]}_box", times(n, self.halo.box.get(axis, 1)))
            for axis, n in digits_by_axis("box", self.boxes).items()
        }

    def each_phase(self) -> Iterator[list[Product]]:
        """Yields within the branch of a turn that has this phase."""
        count = len(self.halo.products)
        for phase, products in enumerate(self.halo.products):
            test = f"if (turn % {count} == {phase})" * (phase < count - 1)
            with self.writer.block("else " * (phase > 0) + test) if count > 1 else nullcontext():
                yield products

    @property
    def column(self) -> str:
        return digit_of("turn", len(self.halo.products), self.halo.columns)

    def pieces(self, products: Sequence[Product]) -> list[list[int]]:
        """The taps that share a stage of the weights."""
        taps = sorted({each.tap for each in products})
        size = self.halo.piece_taps if self.halo.streams else len(taps)
        return [taps[first : first + size] for first in range(0, len(taps), size)]

    def first_tap(self) -> str:
        """Of the turn's chunk, among all of the packed filter's."""
        chunk = total([times(self.column, self.halo.chunks), "chunk"])
        return self.writer.let("first_tap", times(chunk, self.halo.taps * self.halo.slices))
