"""Where the elements of a tile lie after tensor cores have made it.

Each bit of an element's place in the tile is a bit of its register's number, or of its thread's.
So a value is an unrolled loop over registers.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from kernelwright.compiler.codegen.cuda.writer import CudaWriter
from kernelwright.compiler.codegen.indexing import Indexer
from kernelwright.compiler.codegen.writer import digit_of, times, total
from kernelwright.compiler.schedule.halo import Bit
from kernelwright.compiler.schedule.tile import Dim, Tile

# The kernel defines these before the tail.
THREAD, GROUP, SCRATCH, STAGING = "thread", "group", "scratch", "staging"
REGISTER = "r"
WARP = 32


def number_from(bits: Iterable[tuple[str, int]]) -> str:
    """From the lowest bit, each given as a variable and the bit's weight in that."""
    fields: list[tuple[str, int, int, int]] = []  # then the weight in the number, and a count
    for place, (source, weight) in enumerate(bits):
        if fields and (source, weight) == (fields[-1][0], fields[-1][1] * fields[-1][3]):
            fields[-1] = (*fields[-1][:3], 2 * fields[-1][3])
        else:
            fields.append((source, weight, 1 << place, 2))
    return total(times(digit_of(of, below, count), by) for of, below, by, count in fields)


def number_of(bits: Sequence[Bit]) -> str:
    """The number that has these bits, the lowest first."""
    return number_from((THREAD if bit.of_thread else REGISTER, bit.weight) for bit in bits)


def mask_of(bits: Iterable[Bit], of_thread: bool) -> int:
    return sum(bit.weight for bit in set(bits) if bit.of_thread == of_thread)


class Registers:
    """``bits`` says where each dimension of the tile lies, and ``numbers`` which tile it is."""

    def __init__(
        self,
        writer: CudaWriter,
        tile: Tile,
        axes: Sequence[str],
        numbers: dict[Dim, str],
        bits: dict[Dim, list[Bit]],
    ) -> None:
        self.writer, self.bits = writer, bits
        lanes = {dim: number_of(own) for dim, own in bits.items() if own}
        self.indexer = Indexer(writer, tile, axes, numbers, lanes)

    def moved(self, moves: dict[Bit, Bit]) -> "Registers":
        """The same tile, with other bits in the place of some."""
        bits = {dim: [moves.get(bit, bit) for bit in own] for dim, own in self.bits.items()}
        indexer = self.indexer
        return Registers(self.writer, indexer.tile, indexer.axes, indexer.numbers, bits)

    def bits_of(self, dims: Iterable[Dim]) -> list[Bit]:
        return [bit for dim in dims for bit in self.bits[dim]]

    @contextmanager
    def each(self, bits: Iterable[Bit], name: str = REGISTER, start: str = "") -> Iterator[None]:
        """Of those whose numbers differ from ``start`` in these bits alone."""
        mask, counter = mask_of(bits, False), "each" if start else name
        step = mask & -mask or 1
        with self.writer.loop(counter, mask + 1, True, step):
            if gaps := (1 << mask.bit_length()) - step - mask:
                self.writer.line(f"if ({counter} & {gaps}) continue;")
            if start:
                self.writer.line(f"index {name} = {start} + {counter};")
            yield

    def is_first(self, bits: Iterable[Bit]) -> str:
        """Of the threads that agree on these bits, and so hold the same."""
        others = 4 * WARP - 1 - mask_of(bits, True)
        return f"({THREAD} & {others}) == 0" if others else ""
