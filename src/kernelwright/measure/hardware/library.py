"""Products by PyTorch's own operators."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from kernelwright.base.errors import Unsupported
from kernelwright.measure.hardware.formats import Format
from kernelwright.measure.hardware.products import SquareProduct
from kernelwright.measure.hardware.readings import Timing

LIBRARY, FAST_LIBRARY = "torch", "torch, fast accumulation"


@contextmanager
def _precision(tf32: bool) -> Iterator[None]:
    """The older TF32 switches are left alone, since they cannot always be read to restore them."""
    flags = (
        (torch.backends.cuda.matmul, "fp32_precision", "tf32" if tf32 else "ieee"),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation", False),
        (torch.backends.mkldnn.matmul, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
        (torch.backends.mkldnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    )
    with ExitStack() as undo:
        for owner, name, value in flags:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _ms_per_operation(timing: Timing) -> float:
    return statistics.median(timing.samples_ms) / timing.amount


class LibraryProduct(SquareProduct):
    def __init__(self, format: Format, device: torch.device, fast: bool = False) -> None:
        if format.bits < 8:
            raise Unsupported(f"PyTorch has no product of two {format.name} matrices")
        super().__init__(format, device)
        self.fast, self.one = fast, torch.ones((), dtype=torch.float32, device=device)
        self._convolves = False
        if format.bits > 8:
            self.dtypes = format.storage, format.storage, format.storage
        elif format.storage.is_floating_point:  # cuBLAS refuses two factors in e5m2
            self.dtypes = format.storage, torch.float8_e4m3fn, torch.bfloat16

    def timing(self) -> Timing:
        """On some CPUs the library of convolutions is twice as fast as that of products."""
        timings = {False: super().timing()}
        if self.device.type == "cpu" and self.format.name == "float32":
            self._convolves = True
            timings[True] = super().timing()
        self._convolves = min(timings, key=lambda way: _ms_per_operation(timings[way]))
        return timings[self._convolves]

    def multiply(self, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        if self._convolves:
            image = left.view(1, 32, -1, left.shape[1]).permute(0, 3, 1, 2)
            with _precision(False), torch.autocast("cpu", enabled=False):
                result = torch.conv2d(image, right[:, :, None, None])
            out.copy_(result.permute(0, 2, 3, 1).flatten(0, 2))
        elif self.format.bits > 8:
            with _precision(self.format.name == "tf32"):
                torch.mm(left, right.T, out=out)
        elif left.is_floating_point():
            scales = self.one, self.one
            torch._scaled_mm(
                left, right.T, *scales, out_dtype=out.dtype, use_fast_accum=self.fast, out=out
            )
        else:
            torch._int_mm(left, right.T, out=out)
