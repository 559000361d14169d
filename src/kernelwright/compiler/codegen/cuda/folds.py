"""Finishes reductions across the threads of a warp group.

Shuffles and shared memory queue behind the other group's products, so each exchange takes long.
Reductions that do not need each other therefore make theirs together.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelwright.compiler.codegen.cuda.registers import GROUP, SCRATCH, WARP, Registers, number_of
from kernelwright.compiler.codegen.tail import combined
from kernelwright.compiler.codegen.writer import times, total
from kernelwright.compiler.schedule.halo import SCRATCH_UNITS, UNIT_BYTES, Bit

SCRATCH_BYTES = SCRATCH_UNITS * UNIT_BYTES


class Fold(NamedTuple):
    """A reduction whose registers have been folded."""

    kind: str
    result: str  # the element of an array that belongs to a register
    kept: list[Bit]
    folded: list[Bit]

    @property
    def lanes(self) -> list[Bit]:
        return [bit for bit in self.folded if bit.of_thread and bit.weight < WARP]

    @property
    def warps(self) -> list[Bit]:
        return [bit for bit in self.folded if bit.of_thread and bit.weight >= WARP]

    @property
    def result_bytes(self) -> int:
        """In the scratch, where each warp leaves its own."""
        return 4 << len(self.warps)

    @property
    def scratch_bytes(self) -> int:
        return self.result_bytes << len(self.kept)

    def cut(self) -> tuple[list[Bit], list[Bit]]:
        """The kept bits that fit the scratch, and those that take batches."""
        # Lanes come first, so that they meet in no bank.
        ordered = sorted(self.kept, key=lambda bit: (not bit.of_thread, bit.weight))
        fitting = (SCRATCH_BYTES // self.result_bytes).bit_length() - 1
        return ordered[:fitting], ordered[fitting:]


def fold_threads(registers: Registers, folds: Sequence[Fold]) -> None:
    """Every thread ends with the results that it took part in."""
    for bit in sorted({bit for fold in folds for bit in fold.lanes}):
        for kind, result, kept, _ in (fold for fold in folds if bit in fold.lanes):
            with registers.each(kept):
                other = f"shuffle_xor({result}, {bit.weight})"
                registers.writer.assign(result, combined(kind, result, other))
    for sharing in _sharing_the_scratch([fold for fold in folds if fold.warps]):
        _fold_warps(registers, sharing)


def _sharing_the_scratch(folds: Sequence[Fold]) -> Iterator[dict[int, Fold]]:
    """By where each starts. One that needs batches is alone."""
    placed, used = dict[int, Fold](), 0
    for fold in sorted(folds, key=lambda fold: -fold.scratch_bytes):
        if placed and used + fold.scratch_bytes > SCRATCH_BYTES:
            yield placed
            placed, used = {}, 0
        placed[used] = fold
        used += fold.scratch_bytes
    if placed:
        yield placed


def _fold_warps(registers: Registers, placed: dict[int, Fold]) -> None:
    writer = registers.writer

    def first(start: int, fold: Fold) -> str:
        return total([SCRATCH, times(number_of(fold.cut()[0]), fold.result_bytes), start])

    with registers.each(placed[0].cut()[1], "batch"):
        for start, fold in placed.items():
            with registers.each(fold.cut()[0], start="batch"):
                address = total([first(start, fold), times(number_of(fold.warps), 4)])
                is_first = registers.is_first([*fold.kept, *fold.warps])
                writer.call(f"store_shared({address}, {fold.result})", is_first)
        writer.call(f"sync_group({GROUP})")
        for start, fold in placed.items():
            with registers.each(fold.cut()[0], start="batch"):
                at = writer.let("at", first(start, fold))
                writer.assign(fold.result, f"load_shared({at})")
                for offset in range(4, fold.result_bytes, 4):
                    other = f"load_shared({at} + {offset})"
                    writer.assign(fold.result, combined(fold.kind, fold.result, other))
        writer.call(f"sync_group({GROUP})")
