"""The PyTorch flags that decide precision and library speed, as a value."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Settings:
    matmul_tf32: bool = False
    conv_tf32: bool = False
    cudnn_benchmark: bool = False

    @classmethod
    def current(cls) -> "Settings":
        return cls(
            torch.backends.cuda.matmul.fp32_precision == "tf32",
            torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
            torch.backends.cudnn.benchmark,
        )

    def apply(self) -> None:
        """Set the flags for good. Only for processes of our own, never the user's."""
        # The older switches set both generations of flags; Inductor still reads the older ones.
        torch.backends.cuda.matmul.allow_tf32 = self.matmul_tf32
        torch.backends.cudnn.allow_tf32 = self.conv_tf32
        torch.backends.cudnn.benchmark = self.cudnn_benchmark


@contextmanager
def cudnn_autotuning_off() -> Iterator[None]:
    """For runs that are not timed, where trying every cuDNN engine would be wasted."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
