"""The user's matrix as blocks of rows on the device. One that would not fit there is streamed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array
from torch import Tensor

from kernelwright.apps.arrays import Matrix, as_tensor, is_dense_and_real, refusals_as_bad_input
from kernelwright.base.errors import BadInput
from kernelwright.base.tensors import dtype_name
from kernelwright.ops.mixture.values import Frame

BLOCK_ROWS, BLOCK_BYTES = 2**20, 2**29
STAGED_BYTES = 2**28  # each of two pinned buffers, and of two on the card
RESIDENT_SHARE = 0.5  # of the card's free memory


def as_matrix(given: Any, least_rows: int = 1) -> Matrix:
    """Arrays, memory maps and tensors are neither copied nor read."""
    if not isinstance(given, Tensor):
        with refusals_as_bad_input():
            return check_array(given, ensure_all_finite=False, ensure_min_samples=least_rows)
    if not is_dense_and_real(given):
        raise BadInput("the data must be a dense tensor of real numbers")
    if given.dim() != 2 or len(given) < least_rows or not given.shape[1]:
        least = f"at least {least_rows} samples and one feature"
        raise BadInput(f"the data must be a matrix with {least}, not of shape {[*given.shape]}")
    return given.detach()


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Rows:
    """Checked to be finite. Narrow floats are widened to float32, and integers to float64."""

    def __init__(self, source: Matrix, device: torch.device, dtype: torch.dtype | None = None):
        head = as_tensor(source[:1])
        is_narrow = head.is_floating_point() and head.itemsize <= 4
        self.dtype = dtype or (torch.float32 if is_narrow else torch.float64)
        self.source, self.device = source, device
        self.count, self.depth = len(source), head.shape[1]
        self.row_bytes = self.depth * self.dtype.itemsize
        self.is_streamed = head.is_cpu and device.type == "cuda"
        if self.is_streamed and self.count * self.row_bytes <= self._room():
            self._upload()
        self.low, self.high, self.mean = self._survey()
        self.frame = Frame.around(self.mean, self.low, self.high)

    def _room(self) -> float:
        return RESIDENT_SHARE * _free_bytes(self.device)

    def _upload(self) -> None:
        if self.count * self.row_bytes <= STAGED_BYTES:
            whole = self._moved(self.source)
        else:
            whole = torch.empty(self.count, self.depth, dtype=self.dtype, device=self.device)
            for some, block in self.blocks():
                whole[some] = block
        self.source, self.is_streamed = whole, False

    def _survey(self) -> tuple[Tensor, Tensor, Tensor]:
        low, high, mean = torch.tensor(
            [[torch.inf], [-torch.inf], [0.0]], dtype=self.dtype, device=self.device
        )
        for _, block in self.blocks():
            least, most = block.aminmax(dim=0)
            low, high = low.minimum(least), high.maximum(most)
            mean = mean.double() + block.mean(0).double() * (len(block) / self.count)
        if not (low.isfinite() & high.isfinite()).all():
            self._refuse_non_finite()
        # The sum may have overflowed, and a constant feature's mean must be that very constant.
        return low, high, mean.nan_to_num().clamp(low, high).to(self.dtype)

    def _refuse_non_finite(self) -> None:
        for some, block in self.blocks():
            worst, place = (~block.isfinite()).flatten().max(0)
            if worst:
                row, column = divmod(int(place), self.depth)
                too_large = f"infinity, or a value too large for {dtype_name(self.dtype)},"
                what = "NaN" if block[row, column].isnan() else too_large
                raise BadInput(f"the data has {what} in row {some.start + row}, column {column}")

    def _slices(self, most_bytes: int) -> list[slice]:
        size = min(max(most_bytes // self.row_bytes, 1), BLOCK_ROWS)
        return [slice(first, min(first + size, self.count)) for first in range(0, self.count, size)]

    def _moved(self, rows: Matrix) -> Tensor:
        return as_tensor(rows).to(self.device, self.dtype).contiguous()

    def taken(self, places: np.ndarray) -> Tensor:
        return self._moved(self.source[places])

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Each with its place. Work on one must be queued before the next is asked for."""
        if self.is_streamed:
            return self._streamed(self._slices(STAGED_BYTES))
        return ((some, self._moved(self.source[some])) for some in self._slices(BLOCK_BYTES))

    def _streamed(self, slices: list[slice]) -> Iterator[tuple[slice, Tensor]]:
        working, copying = torch.cuda.current_stream(self.device), torch.cuda.Stream(self.device)
        lanes = [_Lane((slices[0].stop, self.depth), self.dtype, self.device) for _ in range(2)]
        copying.wait_stream(working)  # whose queued work may still use the lanes' memory
        try:
            coming = lanes[0].sent(as_tensor(self.source[slices[0]]), copying)
            for at, some in enumerate(slices):
                lane, block = lanes[at % 2], coming
                if at + 1 < len(slices):
                    following = as_tensor(self.source[slices[at + 1]])
                    coming = lanes[1 - at % 2].sent(following, copying)
                working.wait_event(lane.arrived)
                yield some, block
                lane.used.record(working)
        finally:
            working.wait_stream(copying)  # before the lanes' memory is used again


class _Lane:
    """A pinned buffer and its twin on the card. One is filled while the other lane is worked on."""

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
        self.pinned = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        self.on_card = torch.empty(shape, dtype=dtype, device=device)
        self.arrived, self.used = torch.cuda.Event(), torch.cuda.Event()

    def sent(self, rows: Tensor, stream: torch.cuda.Stream) -> Tensor:
        if not (rows.dtype == self.pinned.dtype and rows.is_contiguous() and rows.is_pinned()):
            self.arrived.synchronize()
            rows = self.pinned[: len(rows)].copy_(rows)
        stream.wait_event(self.used)
        with torch.cuda.stream(stream):
            block = self.on_card[: len(rows)].copy_(rows, non_blocking=True)
        self.arrived.record(stream)
        return block
