"""Any convolution, plain or transposed, as a dense product over cells of outputs.

Along each axis, output ``cell * size + r - shift`` reads inputs ``cell * advance + offset``, with
offsets that depend on ``r`` alone. Either each ``r`` is a *phase* with its own, shorter list of
offsets, or all are *merged* into extra output channels that share one list.
"""

import functools
import math
from dataclasses import dataclass

from kernelwright.compiler.graph.ir import Computation, Convolution, Reduce, Slide
from kernelwright.compiler.schedule.schedule import Schedule


@dataclass(frozen=True)
class Cells:
    slide: Slide
    size: int
    merged: bool
    shift: int
    count: int
    advance: int
    step: int  # between offsets
    starts: tuple[int, ...]  # the first offset; one entry per phase, or one in all if merged
    taps: tuple[int, ...]  # how many offsets; likewise
    has_gaps: bool  # some merged outputs do not use some offsets, and get a zero weight there

    @property
    def lowest(self) -> int:
        """The lowest input position read. The packed input begins here."""
        return min(start for start, taps in zip(self.starts, self.taps, strict=True) if taps)

    @property
    def reach(self) -> int:
        """Input positions from the lowest read to the highest."""
        pairs = zip(self.starts, self.taps, strict=True)
        highest = max(start + (taps - 1) * self.step for start, taps in pairs if taps)
        return (self.count - 1) * self.advance + highest - self.lowest + 1


def taps_of(slide: Slide, transposed: bool, r: int) -> list[tuple[int, int]]:
    """The taps behind a cell's output ``r``, each with the offset of its input."""
    reaches = enumerate(tap * slide.dilation - slide.padding for tap in range(slide.size))
    if not transposed:
        return [(tap, r * slide.stride + reach) for tap, reach in reaches]
    return [(tap, (r - by) // slide.stride) for tap, by in reaches if (r - by) % slide.stride == 0]


def _offsets(slide: Slide, transposed: bool, r: int) -> list[int]:
    return sorted(offset for _, offset in taps_of(slide, transposed, r))


@functools.lru_cache(1024)
def _cells(slide: Slide, transposed: bool, outputs: int, merge: int, shift: int) -> Cells:
    size = merge if merge > 1 or not transposed else slide.stride
    lists = [_offsets(slide, transposed, r - shift) for r in range(size)]
    groups = [sorted({offset for offsets in lists for offset in offsets})] if merge > 1 else lists
    step = math.gcd(*(offset - group[0] for group in groups for offset in group)) or 1
    taps = tuple((group[-1] - group[0]) // step + 1 if group else 0 for group in groups)
    return Cells(
        slide=slide,
        size=size,
        merged=merge > 1,
        shift=shift,
        count=-(-(outputs + shift) // size),
        advance=size // slide.stride if transposed else size * slide.stride,
        step=step,
        starts=tuple(group[0] if group else 0 for group in groups),
        taps=taps,
        has_gaps=merge > 1 and any(len(offsets) < taps[0] for offsets in lists),
    )


def trailing_merges(anchor: Convolution) -> list[tuple[int, ...]]:
    """None, along the last axis, the last two, and so on: all phases, or else pairs of outputs."""
    steps = [s.stride if anchor.transposed and s.stride > 1 else 2 for s in anchor.slides.values()]
    return [(), *((*[1] * first, *steps[first:]) for first in reversed(range(len(steps))))]


def cells_of(computation: Computation, schedule: Schedule) -> dict[int, Cells]:
    """Per spatial axis. Empty for a matrix product; only one if it is direct."""
    anchor = computation.anchor
    if not isinstance(anchor, Convolution):
        return {}
    reductions = [value for value in computation.values if isinstance(value, Reduce)]
    cells = {}
    for position, (axis, slide) in enumerate(anchor.slides.items()):
        merge = schedule.merge[position] if schedule.merge else 1
        # A shift can line merged outputs up on the same inputs. Windows and rows that are to be
        # reduced within a tile must start where a cell does, which rules it out.
        pinned = any(
            axis in r.limits and (len(r.limits) == 1 or r.spans[axis].count > 1) for r in reductions
        ) or any(v.spans[axis].grain > 1 for v in computation.values)
        pinned |= bool(schedule.halo)  # which gives each output its own taps
        shifts = range(slide.stride if anchor.transposed and merge > 1 and not pinned else 1)
        outputs = anchor.spans[axis].count
        options = [_cells(slide, anchor.transposed, outputs, merge, shift) for shift in shifts]
        cells[axis] = min(options, key=lambda option: sum(option.taps) * option.count)
    if schedule.direct:
        axis = max(cells, key=lambda axis: (cells[axis].merged, axis))
        return {axis: cells[axis]}
    return cells
