"""The PyTorch flags that decide precision and library speed, as a value."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

_MKL_FUNCTIONS = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "tanh", "sqrt", "trunc"),
    *("exp", "log", "log2", "log10", "erf", "erfc", "erfinv"),
)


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
        _choose_vector_kernels()


@functools.cache
def _choose_vector_kernels() -> None:
    """If several threads make MKL's first call, one may get a kernel that is 4,000 ulps off.

    See pytorch/pytorch#188792. A single element is computed by a single thread.
    """
    for dtype in (torch.float32, torch.float64):
        one = torch.ones(1, dtype=dtype, device="cpu")
        for name in _MKL_FUNCTIONS:
            getattr(one, name)()


@contextmanager
def cudnn_autotuning_off() -> Iterator[None]:
    """For runs that are not timed, where trying every cuDNN engine would be wasted."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def allow_tf32_in_templates() -> Callable[[], None]:
    """Max-autotune's own convolutions heed a flag that no other switch sets. Returns the undoing.

    Every kind of operation inherits that flag, so it is only set where all have TF32 already.
    """
    cudnn: Any = torch.backends.cudnn
    before, kinds = cudnn.fp32_precision, (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    if before == "tf32" or any(kind.fp32_precision != "tf32" for kind in kinds):
        return lambda: None
    cudnn.fp32_precision = "tf32"
    return functools.partial(setattr, cudnn, "fp32_precision", before)
