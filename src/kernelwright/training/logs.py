"""A run's figures, for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from torch.utils.tensorboard import SummaryWriter

from kernelwright.base.files import writing_to
from kernelwright.training.folder import LOGS, RunFolder, step_of


class Logs:
    """Steps that a killed run took after its checkpoint are hidden, since they are taken again."""

    def __init__(self, folder: RunFolder, checkpoint: Path | None) -> None:
        self._writer: Any = None
        if folder.team.rank == 0:
            stale = step_of(checkpoint) + 1 if checkpoint else 0
            with writing_to(folder.path):
                self._writer = SummaryWriter(folder.path / LOGS, purge_step=stale)

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        if self._writer:
            for name, value in figures.items():
                self._writer.add_scalar(name, value, step)
            self._writer.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()
