"""What every benchmark is given, and what it must give back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.errors import BadInput, KernelwrightError

Result = dict[str, Any]  # at least ``value`` and ``rows``


class FailedRow(KernelwrightError):
    def __str__(self) -> str:
        return f"a figure needs every row: {super().__str__()}"


@dataclass(frozen=True)
class Request:
    """The command's flags. None leaves the choice to the benchmark."""

    device: str = "cuda"
    kernelbench: Path | None = None
    budget: float = 60.0
    jobs: int | None = None
    timeout: float | None = None
    count: int | None = None
    only: tuple[str, ...] = ()  # patterns for the names of the rows to work on
    rest_from: Path | None = None  # a result, for the rows that ``only`` leaves out
    data: Path | None = None  # a folder with real inputs

    def card(self, benchmark: str) -> torch.device:
        if (device := torch.device(self.device)).type != "cuda":
            raise BadInput(f"{benchmark} is measured on a GPU")
        return device

    def require_cpu(self, benchmark: str) -> None:
        if self.device != "cpu":
            raise BadInput(f"{benchmark} runs on the CPU; give --device cpu")

    def includes(self, problem: str) -> bool:
        return not self.only or any(fnmatchcase(problem, pattern) for pattern in self.only)


def require_every_row(rows: Sequence[Mapping[str, Any]]) -> None:
    lines = [f"{row['problem']}: {row['summary']}" for row in rows if row["status"] == "failed"]
    if pending := [row["problem"] for row in rows if row["status"] == "pending"]:
        lines.append(f"{len(pending)} of {len(rows)} not reached: {', '.join(pending)}")
    if lines:
        raise FailedRow("".join(f"\n{line}" for line in lines))
