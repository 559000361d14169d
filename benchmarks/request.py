"""What every benchmark is given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]  # at least ``value`` and ``rows``


@dataclass(frozen=True)
class Request:
    """The command's flags. None leaves the choice to the benchmark."""

    device: str = "cuda"
    kernelbench: Path | None = None
    budget: float = 60.0
    jobs: int | None = None
    timeout: float | None = None
    count: int | None = None
