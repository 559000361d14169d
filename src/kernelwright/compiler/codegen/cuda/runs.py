"""Cuts a tile of a result into runs that are contiguous in memory.

A store that fills only part of a 32-byte sector costs several times a whole one. Accumulators give
little else unless rows are aligned, so a tile can pass through shared memory and leave as runs.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelwright.compiler.graph.ir import Term
from kernelwright.compiler.schedule.halo import Bit
from kernelwright.compiler.schedule.tile import Dim

SHORTEST_RUN = 24  # elements; shorter ones are mostly edges


@dataclass(frozen=True)
class Runs:
    dims: tuple[Dim, ...]  # that lie along a run
    slowest: Term  # the last of their axes, along which a run may end early
    block: int  # steps along that one
    within: tuple[Bit, ...]  # that number the runs of a batch
    batches: tuple[Bit, ...]

    @property
    def longest(self) -> int:
        return self.block * self.slowest.stride

    @property
    def pitch(self) -> int:
        return _pitch(self.longest)


def _pitch(longest: int) -> int:
    """With room to start as it does in memory, and so that four runs meet in no bank."""
    return -(-(longest + 3 - 8) // 32) * 32 + 8


def _candidates(
    terms: Sequence[Term], dims: Sequence[Dim], bits: dict[Dim, list[Bit]], room: int
) -> Iterator[Runs]:
    along, length = list[Dim](), 1
    for term in sorted(terms, key=lambda term: term.stride):
        own = [dim for dim in dims if dim.digits[0].axis == term.axis]
        own.sort(key=lambda dim: dim.digits[0].grain)
        is_alone = sum(other.axis == term.axis for other in terms) == 1 and not term.wraps
        has_gaps = any(a.tiles > 1 and b.block > 1 for a, b in itertools.combinations(own, 2))
        is_cut = own and own[0].digits[0].grain == term.grain
        if term.stride != length or has_gaps or not (is_alone and is_cut):
            return
        along += own
        block = min(1 << sum(len(bits[dim]) for dim in own), term.count)
        others = [bit for dim in dims if dim not in along for bit in bits[dim]]
        others.sort(key=lambda bit: (not bit.of_thread, bit.weight))
        fitting = (room // _pitch(block * length)).bit_length() - 1
        # All threads write at once, so only registers can wait for a later batch.
        if fitting < 0 or any(bit.of_thread for bit in others[fitting:]):
            return
        yield Runs(tuple(along), term, block, tuple(others[:fitting]), tuple(others[fitting:]))
        if block < term.count:
            return
        length *= term.count


def runs_of(
    terms: Sequence[Term], dims: Sequence[Dim], bits: dict[Dim, list[Bit]], room: int
) -> Runs | None:
    """The longest whose batches fit in ``room`` elements. The result varies along ``dims``."""
    options = [*_candidates(terms, dims, bits, room)]  # each is longer than the last
    return options[-1] if options and options[-1].longest >= SHORTEST_RUN else None
