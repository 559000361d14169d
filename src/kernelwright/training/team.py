"""The processes that Accelerate has launched.

Each runs the same recipe from the same seeds, so their states agree without being exchanged.
Only sampling and gradients are divided among them, and only the first one judges and writes.
"""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kernelwright.base.errors import KernelwrightError
from kernelwright.base.target import resolve_device

Item = TypeVar("Item")
Result = TypeVar("Result")
PATIENCE = timedelta(days=1)  # the others wait while the first has a whole batch judged


class Team:
    def __init__(self, device: str | None) -> None:
        self.device, self.rank, self.size = resolve_device(device), 0, 1
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from accelerate import PartialState

            state = PartialState(cpu=self.device.type == "cpu", timeout=PATIENCE)
            self.rank, self.size = state.process_index, state.num_processes
            self.device = resolve_device(str(state.device))
            # Waiting in NCCL would keep the cards busy while the judge times on them.
            self._host: Any = dist.new_group(backend="gloo", timeout=PATIENCE)

    def first(self, work: Callable[[], Result]) -> Result:
        """The first process does it. All get its result, or its error."""
        if self.size == 1:
            return work()
        box: list[Any] = [None, None]
        if self.rank == 0:
            try:
                box[0] = work()
            except KernelwrightError as error:
                box[1] = error
        dist.broadcast_object_list(box, 0, self._host)
        if box[1]:
            raise box[1]
        return box[0]

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Neighbours stay together, since they have tokens in common."""
        start, end = (len(items) * rank // self.size for rank in (self.rank, self.rank + 1))
        return items[start:end]

    def divided(
        self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Each process works on its share, and all get every result, in order."""
        parts: list[Any] = [work(self.share(items))] * self.size
        if self.size > 1:
            dist.all_gather_object(parts, parts[0], self._host)
        return [*chain(*parts)]

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor
