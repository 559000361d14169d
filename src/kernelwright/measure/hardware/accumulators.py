"""How a route adds: the bits that it keeps, and how it drops the others.

A small term is added to a large one, which is then subtracted again. What is left shows whether
the small term was kept, however narrow the output's type is.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from kernelwright.measure.hardware.gate import WrongResult

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # left @ right.T, all in float64
Sum = Mapping[int, float]  # its terms, by their places along the depth
Findings = dict[str, int | str]

DEPTH = 1024  # long enough for a library to have moved its partial sums to a wider accumulator
TOP = 2.0**14  # its factors fit e4m3, and it fits float16
LARGE = 1.5 * TOP  # so that a term of either sign leaves the exponent alone
_NUDGES = (0.75, -0.75, 0.25, -0.25)  # in units of the last bit that is kept
_ROUNDINGS: dict[tuple[float, ...], str] = {
    (1, -1, 0, 0): "to nearest",
    (0, 0, 0, 0): "toward zero",
    (1, 0, 1, 0): "up",
    (0, -1, 0, -1): "down",
}


def _totals(product: Product, depth: int, sums: Sequence[Sum]) -> list[float]:
    """Each term is split into two factors of like size, since a narrow type could not hold it."""
    left, right = torch.zeros(2, len(sums), depth, dtype=torch.float64)
    for row, terms in enumerate(sums):
        for place, term in terms.items():
            root = 2.0 ** (math.floor(math.log2(abs(term))) // 2)
            left[row, place], right[row, place] = term / root, root
    return product(left, right).diagonal().tolist()


def _leading_matches(got: Sequence[float], exact: Sequence[float]) -> int:
    if got[0] != exact[0]:
        raise WrongResult(f"a sum that any unit can hold gave {got[0]}, not {exact[0]}")
    return next((at for at, value in enumerate(got) if value != exact[at]), len(exact))


def _kept_bits(product: Product, depth: int, places: Sequence[int], most: int) -> int:
    """``places`` are those of the large term, the small one and the large one's opposite."""
    small = [TOP / 2**bit for bit in range(1, most + 1)]
    sums = [dict(zip(places, (LARGE, each, -LARGE), strict=True)) for each in small]
    return _leading_matches(_totals(product, depth, sums), small)


def _rounding(remainders: Sequence[float], unit: float) -> str:
    return _ROUNDINGS.get(tuple(each / unit for each in remainders), "inconclusive")


def accumulation(product: Product, depth: int, most_bits: int) -> Findings:
    """Fraction bits are counted up to ``most_bits``."""
    last = depth - 1
    distances = [2**power for power in range(last.bit_length())]
    kept = {at: _kept_bits(product, depth, (0, at, last), most_bits) for at in distances}
    narrowest = min(kept, key=kept.__getitem__)
    bits = kept[narrowest]
    unit, signs = TOP / 2**bits, [math.copysign(1, nudge) for nudge in _NUDGES]
    nudged = [
        {0: sign * LARGE, narrowest: nudge * unit, last: -sign * LARGE}
        for nudge, sign in zip(_NUDGES, signs, strict=True)
    ]
    # Neighbours meet in one adder, before its result is cut to the accumulator's width.
    orders = itertools.permutations(range(3))
    findings: Findings = {
        "accumulator bits": bits,
        "alignment bits": min(_kept_bits(product, depth, order, most_bits) for order in orders),
        "accumulator rounding": _rounding(_totals(product, depth, nudged), unit),
    }
    if wider := [*itertools.takewhile(lambda at: kept[at] > bits, reversed(distances))]:
        findings |= {"promoted after": wider[-1], "promoted bits": min(kept[at] for at in wider)}
    return findings


def input_precision(product: Product, depth: int, stored_bits: int) -> Findings:
    """How many of a factor's fraction bits reach the multiplier."""

    def times_one(values: Sequence[float]) -> list[float]:
        left, right = torch.zeros(2, len(values), depth, dtype=torch.float64)
        left[:, 0], right[:, 0] = torch.tensor(values, dtype=torch.float64), 1
        return product(left, right).diagonal().tolist()

    values = [1 + 2.0**-bit for bit in range(1, stored_bits + 1)]
    bits = _leading_matches(times_one(values), values)
    if bits + 2 > stored_bits:  # a quarter of the last bit cannot be written
        return {"input bits": bits}
    unit = 2.0**-bits
    got = times_one([math.copysign(1, nudge) + nudge * unit for nudge in _NUDGES])
    remainders = [value - math.copysign(1, value) for value in got]
    return {"input bits": bits, "input rounding": _rounding(remainders, unit)}
