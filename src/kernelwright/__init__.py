"""Makes PyTorch models faster with generated, verified Triton kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.version import VERSION as __version__

if TYPE_CHECKING:
    from kernelwright.agents.settings import LLM
    from kernelwright.decode.generator import generate
    from kernelwright.entry import optimize
    from kernelwright.optimizer.api import export, load, report
    from kernelwright.optimizer.profiling.api import profile

__all__ = [
    "LLM",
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

_MODULES = dict.fromkeys(("export", "load", "report"), "optimizer.api")
_MODULES |= {"optimize": "entry", "profile": "optimizer.profiling.api"}
_MODULES |= {"generate": "decode.generator", "LLM": "agents.settings"}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `kernelwright --help` should not.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
