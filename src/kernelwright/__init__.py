"""Makes PyTorch models faster with generated, verified Triton kernels."""

from typing import TYPE_CHECKING, Any

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.version import VERSION as __version__

if TYPE_CHECKING:
    from kernelwright.decode.generator import generate
    from kernelwright.optimizer.api import export, load, optimize, report
    from kernelwright.optimizer.profiling.api import profile

__all__ = [
    "BadInput",
    "KernelwrightError",
    "__version__",
    "export",
    "generate",
    "load",
    "optimize",
    "profile",
    "report",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `kernelwright --help` should not.
    if name in ("export", "load", "optimize", "report"):
        from kernelwright.optimizer import api

        return getattr(api, name)
    if name == "profile":
        from kernelwright.optimizer.profiling.api import profile

        return profile
    if name == "generate":
        from kernelwright.decode.generator import generate

        return generate
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
