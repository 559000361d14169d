"""Batch-1 decoding of Llama-family models, near the memory floor."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelwright.decode.generator import Generator
    from kernelwright.decode.sampling.processor import ReSETLogitsProcessor
    from kernelwright.decode.sampling.settings import ReSET
    from kernelwright.decode.stream import Generation

__all__ = ["Generation", "Generator", "ReSET", "ReSETLogitsProcessor"]

_MODULES = {
    "Generation": "stream",
    "Generator": "generator",
    "ReSET": "sampling.settings",
    "ReSETLogitsProcessor": "sampling.processor",
}


def __getattr__(name: str) -> Any:
    # The schedules and kernels below this package need no transformers, which is an extra.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
