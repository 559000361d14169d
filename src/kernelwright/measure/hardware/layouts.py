"""Which element of a matrix each slot of a warp's registers holds, found with one-hot operands.

The instruction computes C = A @ B.T, where A is m by k and B is n by k. It has no names for its
rows, columns and steps of the depth, so they are numbered in the order of their first slots.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from kernelwright.measure.hardware.gate import Operands, WrongResult

# A's and B's slots as [warps, steps, slots], to C's as [warps, slots], summed over the steps.
Unit = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Shape = tuple[int, int, int]  # m, n and k


@dataclass(frozen=True)
class Layout:
    """For each slot, the index of its element in the flattened matrix."""

    shape: Shape
    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor

    def product(self, unit: Unit, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """``left @ right.T`` of any sizes, with a warp for each tile."""
        m, n, k = self.shape
        a, b = _tiles(left, m, k)[..., self.a], _tiles(right, n, k)[..., self.b]
        slots = unit(a.repeat_interleave(len(b), 0), b.repeat(len(a), 1, 1))
        tiles = slots[:, self.c.argsort()].view(len(a), len(b), m, n)
        return tiles.transpose(1, 2).reshape(len(a) * m, -1)[: len(left), : len(right)]


def _tiles(matrix: torch.Tensor, rows: int, depth: int) -> torch.Tensor:
    padded = F.pad(matrix, (0, -matrix.shape[1] % depth, 0, -len(matrix) % rows))
    return padded.unfold(0, rows, rows).unfold(1, depth, depth).flatten(2)


def _meetings(unit: Unit, shape: Shape) -> tuple[torch.Tensor, ...]:
    """The slots of A, B and C of every multiplication that the instruction does.

    One slot of B holds a one. A's slots hold their own numbers, a bit at a time, which any type
    can. So C spells out which of them were multiplied by that one.
    """
    m, n, k = shape
    numbers, one_hot = torch.arange(1, m * k + 1), torch.eye(n * k)[:, None]
    met = torch.zeros(n * k, m * n, dtype=torch.int64)
    for bit in range((m * k).bit_length()):
        lit = unit((numbers >> bit & 1).float().expand(n * k, 1, -1), one_hot)
        if not ((lit == 0) | (lit == 1)).all():
            raise WrongResult("a product of one-hot operands is neither 0 nor 1")
        met += lit.long() << bit
    b, c = met.nonzero(as_tuple=True)
    if len(b) != m * n * k or met.max() > m * k:
        raise WrongResult("the instruction does not multiply each pair of elements once")
    return met[b, c] - 1, b, c


def _numbered(slots: torch.Tensor, partners: torch.Tensor) -> torch.Tensor:
    """For each multiplication, a number that all slots with the same first partner share."""
    first = torch.zeros(int(slots.max()) + 1, dtype=torch.int64)
    first.scatter_reduce_(0, slots, partners, "amin", include_self=False)
    return first[slots].unique(return_inverse=True)[1]


def _bijection(name: str, slots: torch.Tensor, elements: torch.Tensor, size: int) -> torch.Tensor:
    held, places = torch.stack([slots, elements]).unique(dim=1)
    if not all(torch.equal(each.sort().values, torch.arange(size)) for each in (held, places)):
        raise WrongResult(f"the slots of {name} do not map one to one onto its elements")
    return places


def reconstruct(unit: Unit, shape: Shape) -> Layout:
    """Raises WrongResult unless the layout is a bijection, and multiplies real matrices."""
    m, n, k = shape
    a, b, c = _meetings(unit, shape)
    row, column, step = _numbered(a, c), _numbered(b, c), _numbered(a, b)
    layout = Layout(
        shape,
        _bijection("A", a, row * k + step, m * k),
        _bijection("B", b, column * k + step, n * k),
        _bijection("C", c, row * n + column, m * n),
    )
    operands = Operands(torch.device("cpu"))
    left, right = (operands.integers(-3, 3, rows, 3 * k).double() for rows in (2 * m, 3 * n))
    if not torch.equal(layout.product(unit, left, right), left @ right.T):
        raise WrongResult("a product through the reconstructed layout is wrong")
    return layout
