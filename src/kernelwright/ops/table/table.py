"""The table that users hold."""

import math
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kernelwright.base.errors import BadInput, describe
from kernelwright.base.files import path_of
from kernelwright.base.target import device_or_current
from kernelwright.base.tensors import dtype_name, is_strided
from kernelwright.ops.settings import has_kernels
from kernelwright.ops.table import files
from kernelwright.ops.table.layout import MOST_ROW_BYTES, Contents, Layout, starts_and_lengths
from kernelwright.ops.table.operators import OutOfRange, check_index, gather_rows
from kernelwright.ops.table.packing import packed
from kernelwright.ops.table.pinned import host_bytes

Device = torch.device | str | None
Indices = Tensor | np.ndarray[Any, Any] | Sequence[int] | slice | int


def _check_rows(rows: Tensor) -> None:
    if not isinstance(rows, Tensor):
        raise BadInput(f"a table is made from a tensor, not a {type(rows).__name__}")
    if not is_strided(rows) or rows.is_quantized or rows.is_meta:
        raise BadInput("a table needs plain values, not a sparse, nested, quantized or meta tensor")
    if not rows.dim():
        raise BadInput("a table needs at least one dimension, for its rows")
    if (size := math.prod(rows.shape[1:]) * rows.itemsize) > MOST_ROW_BYTES:
        raise BadInput(f"a row has {size:,} bytes, and may have {MOST_ROW_BYTES:,}; use more rows")


def _as_tensor(indices: object) -> Tensor:
    if isinstance(indices, list | range | np.ndarray):
        try:
            values = np.array(indices)  # a copy, since an array may be read-only or run backwards
            indices = torch.from_numpy(values if values.size else values.astype(np.int64))
        except (TypeError, ValueError) as error:
            raise BadInput(f"indices must be int32 or int64: {describe(error)}") from error
    if not isinstance(indices, Tensor):
        kind = type(indices).__name__
        raise BadInput(f"a table takes a tensor, array, list, slice or int of rows, not a {kind}")
    if indices.dtype not in (torch.int32, torch.int64):
        raise BadInput(f"indices must be int32 or int64, not {dtype_name(indices.dtype)}")
    if indices.layout != torch.strided or indices.is_nested or indices.is_meta:
        raise BadInput("indices must be plain values, not a sparse, nested or meta tensor")
    return indices


class PackedTable:
    """A lossless, read-only copy of ``rows`` in pinned host memory, for ``device`` to gather from.

    ``table[indices]`` has the very bits of ``rows[indices]``, on ``device``. That is by default the
    card of ``rows``, else the current card, else the CPU. ``compress=False`` only pins them.
    """

    def __init__(self, rows: Tensor, *, device: Device = None, compress: bool = True) -> None:
        _check_rows(rows)
        there = device_or_current(rows.device if device is None and rows.is_cuda else device)
        self._hold(*packed(rows, there, compress))

    def _hold(self, layout: Layout, contents: Contents) -> None:
        self._layout, self._contents = layout, contents
        self._strayed = contents.masks.new_zeros(1)
        lengths = starts_and_lengths(contents.directory)[1]
        self._longest = int(lengths.max()) if lengths.numel() else 0
        if self._strayed.is_cuda:  # any stream may gather from now on
            torch.cuda.current_stream(self.device).synchronize()

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: Device = None) -> Self:
        """Reads what ``save`` wrote, on any device. A damaged file raises ``BadInput``."""
        table = cls.__new__(cls)
        table._hold(*files.read(path_of(path), device_or_current(device)))
        return table

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces the file at once, or not at all."""
        files.write(path_of(path), self._layout, self._contents)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __getstate__(self) -> tuple[Layout, Contents]:
        return self._layout, self._contents

    def __setstate__(self, state: tuple[Layout, Contents]) -> None:
        layout, contents = state
        records = host_bytes(len(contents.records), contents.masks.device).copy_(contents.records)
        self._hold(layout, contents._replace(records=records))

    def __len__(self) -> int:
        return self._layout.shape[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._layout.dtype

    @property
    def device(self) -> torch.device:
        """Where gathered rows arrive."""
        return self._strayed.device

    @property
    def nbytes(self) -> int:
        """All that it holds: the records on the host, and their directory and masks."""
        return self._contents.nbytes

    @property
    def ratio(self) -> float:
        """The tensor's bytes over ``nbytes``."""
        return len(self) * self._layout.row_bytes / self.nbytes if self.nbytes else 1.0

    @property
    def route(self) -> str:
        """What a gather runs, and why."""
        rows = "packed rows"
        if not self._layout.piece_words:
            rows = "plain rows, since packing was off or would save nothing"
        if has_kernels(self.device):
            return f"the kernel, on {rows}"
        return f"the reference, since {self.device} is no card of sm_80 or later, on {rows}"

    def __repr__(self) -> str:
        about = f"{dtype_name(self.dtype)}{list(self.shape)}"
        return f"PackedTable({about}, device={self.device}, ratio={self.ratio:.2f})"

    def __getitem__(self, indices: Indices) -> Tensor:
        """The host waits for indices that are on the card, to check them, but not for the rows."""
        if isinstance(indices, int | np.integer) and not isinstance(indices, bool):
            check_index(int(indices), len(self))
            row = int(indices) % len(self)
            return self[row : row + 1][0]
        if isinstance(indices, slice):
            return self._gathered(self._sliced(indices), checks=False)
        return self._gathered(_as_tensor(indices), checks=True)

    def _sliced(self, bounds: slice) -> Tensor:
        try:
            rows = range(len(self))[bounds]
        except (TypeError, ValueError) as error:
            raise BadInput(f"cannot take the rows {bounds}: {error}") from error
        if len(rows) < 2:  # torch refuses a range that runs against its step, or a huge step
            return torch.full((len(rows),), rows.start, device=self.device)
        return torch.arange(rows.start, rows.stop, rows.step, device=self.device)

    def _gathered(self, indices: Tensor, checks: bool) -> Tensor:
        layout, (records, directory, masks) = self._layout, self._contents
        rows = gather_rows(
            *(indices.flatten(), self._strayed, list(layout.shape), layout.dtype, layout.stride),
            *(layout.piece_words, records, directory, masks, self._longest, checks),
        )
        return rows if indices.dim() == 1 else rows.view((*indices.shape, *layout.shape[1:]))

    def check(self) -> None:
        """Raises if a CUDA graph's replay met an index out of range, since the last ``check``.

        A replay cannot raise, so it gives zeros for such a row. This waits for the whole card.
        """
        if self._strayed.is_cuda:
            torch.cuda.synchronize(self.device)
        if self._strayed.item():
            with torch.inference_mode():  # in which the table may have been made
                self._strayed.zero_()
            raise OutOfRange(f"a CUDA graph met an index out of range for {len(self)} rows")
