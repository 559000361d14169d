"""A route that multiplies whole matrices, and how it is timed."""

from abc import ABC, abstractmethod

import torch

from kernelwright.measure.hardware.accumulators import DEPTH
from kernelwright.measure.hardware.formats import Format
from kernelwright.measure.hardware.gate import Operands, check, samples_of
from kernelwright.measure.hardware.readings import Timing
from kernelwright.measure.timer import time_span

CARD_SIDE, CPU_SIDE, SLOW_CPU_SIDE = 4096, 1024, 256
SLOW_MS = 2.0  # for the smallest product. Many CPUs emulate the narrow types.
EXACT_TERMS = 128  # every sum of so many signs fits even bfloat16


class SquareProduct(ABC):
    """Computes ``left @ right.T``. All experiments use one shape, and so meet one kernel."""

    compiler = Timing.compiler

    def __init__(self, format: Format, device: torch.device) -> None:
        self.format, self.device = format, device
        self.dtypes = format.storage, format.storage, format.accumulator  # left, right and out
        self.side = CARD_SIDE if device.type == "cuda" else SLOW_CPU_SIDE

    @property
    def depth(self) -> int:
        return min(self.side, DEPTH)

    @abstractmethod
    def multiply(self, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None: ...

    def _zeros(self) -> list[torch.Tensor]:
        shape = self.side, self.side
        return [torch.zeros(shape, dtype=dtype, device=self.device) for dtype in self.dtypes]

    def _is_quick(self) -> bool:
        buffers = self._zeros()
        spans = (time_span(tuple, lambda: self.multiply(*buffers), self.device) for _ in range(3))
        return min(spans) < SLOW_MS

    def timing(self) -> Timing:
        if self.side == SLOW_CPU_SIDE and self._is_quick():
            self.side = CPU_SIDE
        side, operands = self.side, Operands(self.device)
        left, right, out = self._zeros()
        left.copy_(operands.signs(side, side))
        right.copy_(operands.signs(side, side, EXACT_TERMS))

        def run() -> None:
            self.multiply(left, right, out)

        check(run, out, lambda: operands.is_product(out, left, right))
        for factor in (left, right):
            factor.copy_(self.format.busy(operands, side, side))
        shape = f"{side}x{side}x{side}"
        return Timing(2 * side**3, samples_of(run, self.device), shape, self.compiler)

    def product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """Of smaller matrices in float64, which are padded with zeros."""
        *factors, out = self._zeros()
        for factor, given in zip(factors, (left, right), strict=True):
            factor[: len(given), : given.shape[1]] = given.to(self.device).to(factor.dtype)
        self.multiply(factors[0], factors[1], out)
        return out[: len(left), : len(right)].double().cpu()
