"""No timing counts unless the same call, on the same buffers, has given an exact result."""

from collections.abc import Callable

import torch

from kernelwright.base.errors import KernelwrightError
from kernelwright.measure.timer import Call, time_calls

ROUNDS = 7


class WrongResult(KernelwrightError):
    """An experiment's output is not what arithmetic says."""


def check(run: Call, out: torch.Tensor, is_right: Callable[[], bool]) -> None:
    """What ``run`` leaves unwritten is NaN, or an integer that no result reaches."""
    out.fill_(torch.nan if out.is_floating_point() else torch.iinfo(out.dtype).min)
    run()
    if not is_right():
        raise WrongResult("the checksum failed: the output differs from the exact reference")


def samples_of(run: Call, device: torch.device) -> list[float]:
    return time_calls({"probe": run}, device, ROUNDS)["probe"]


class Operands:
    """Random tensors in float32, from a generator that is not the user's."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(0)

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return self._empty(*shape).random_(low, high + 1, generator=self.generator)

    def normal(self, *shape: int) -> torch.Tensor:
        return self._empty(*shape).normal_(generator=self.generator)

    def signs(self, rows: int, depth: int, terms: int | None = None) -> torch.Tensor:
        """Each row has 1 or -1 in about ``terms`` places, which bounds a product's sums."""
        gap = max(depth // (terms or depth), 1)
        places = torch.arange(depth, device=self.device) % gap
        is_kept = places == self.integers(0, gap - 1, rows, 1)
        return (2 * self.integers(0, 1, rows, depth) - 1) * is_kept

    def is_product(self, out: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> bool:
        """Whether ``out`` is ``left @ right.T``, by a weighted sum of each row (Freivalds).

        On integers float64 makes no error, and it needs no second matrix product.
        """
        weights = self.integers(1, 2**16, len(right)).double()
        return torch.equal(out.double() @ weights, left.double() @ (weights @ right.double()))
