"""What counts as one program, for the split and for keeping benchmarks out."""

import re
from collections.abc import Iterable

from kernelwright.compiler.graph.lowering import ALIASES, PERMUTES, RESHAPES

_NO_WORK = {*ALIASES, *PERMUTES, *RESHAPES, "clone", "expand", "scalar_tensor"}


def program_of(operations: Iterable[str]) -> str:
    """Sizes, constants and order do not count, so a held-out program is no variant of another."""
    return " ".join(sorted(name.strip("_") for name in operations if name not in _NO_WORK))


def program_in(reference: str) -> str:
    """Of a region in plain PyTorch. A recurrence is an operator of our own, and no ATen call."""
    return program_of(re.findall(r"\b(?:aten|kernelwright)\.(\w+)\.", reference)) or "other"
