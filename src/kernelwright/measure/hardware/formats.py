"""The number formats that products are tried in."""

from dataclasses import dataclass

import torch

from kernelwright.measure.hardware.gate import Operands


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    storage: torch.dtype
    ptx: str

    @property
    def accumulator(self) -> torch.dtype:
        if not self.storage.is_floating_point:
            return torch.int32
        return torch.float64 if self.bits == 64 else torch.float32

    def busy(self, operands: Operands, *shape: int) -> torch.Tensor:
        """Values that use every bit. Simpler ones draw less power, and so run at higher clocks."""
        if self.storage.is_floating_point:
            return operands.normal(*shape).double() / 3
        return operands.integers(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1, *shape)


FORMATS = {
    each.name: each
    for each in (
        Format("float64", 64, torch.float64, "f64"),
        Format("float32", 32, torch.float32, "f32"),
        Format("tf32", 32, torch.float32, "tf32"),
        Format("bfloat16", 16, torch.bfloat16, "bf16"),
        Format("float16", 16, torch.float16, "f16"),
        Format("float8_e4m3fn", 8, torch.float8_e4m3fn, "e4m3"),
        Format("float8_e5m2", 8, torch.float8_e5m2, "e5m2"),
        Format("int8", 8, torch.int8, "s8"),
        Format("int4", 4, torch.int8, "s4"),
    )
}
