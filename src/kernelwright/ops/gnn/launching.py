"""What the launchers share: where kernels run, their tiles, and the results of cut rows."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelwright.base.rounding import ceil_div, padded
from kernelwright.ops import settings
from kernelwright.ops.gnn.adjacency import Adjacency
from kernelwright.ops.gnn.kernels.pieces import merge

KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)
PARTS_AT_ONCE, MERGED_COLUMNS = 8, 64
INTERPRETED_ROWS = 64  # there a step costs the same whatever its size


class _Cpu:
    """Not for each thread, since Dynamo reads it and autograd has threads of its own."""

    runs_kernels = False


@contextlib.contextmanager
def kernels_on_cpu() -> Iterator[None]:
    """Within it, CPU tensors go to the kernels, in Triton's interpreter."""
    before, _Cpu.runs_kernels = _Cpu.runs_kernels, True
    try:
        yield
    finally:
        _Cpu.runs_kernels = before


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_recent(device: torch.device) -> bool:
    return settings.has_kernels(device)


def has_kernels(x: Tensor) -> bool:
    on_device = _is_recent(x.device) if x.is_cuda else x.is_cpu and _Cpu.runs_kernels
    return on_device and x.dtype in KERNEL_TYPES


class Tiling(NamedTuple):
    """All rows take one band of columns before the next, so a narrow band may stay in L2."""

    warps: int
    unrolled: int
    band_bytes: int

    def constants(self, x: Tensor, row_elements: int) -> dict[str, Any]:
        """With fewer rows than threads, each thread reads its own row's neighbours."""
        elements = self.warps * 32 * 16 // x.itemsize  # one wide load by each thread
        rows = min(max(elements // row_elements, 1), 16 * self.warps)
        launch = {"UNROLLED": self.unrolled, "num_warps": self.warps, "num_stages": 1}
        return launch | {"ROWS": INTERPRETED_ROWS if x.is_cpu else rows}


class Result:
    """A tensor for every row, beside one in float32 for the pieces of those that are cut."""

    def __init__(self, whole: Tensor, adjacency: Adjacency) -> None:
        self.whole, self.adjacency = whole, adjacency
        self.partial = whole.new_empty(adjacency.slots, *whole.shape[1:], dtype=torch.float32)
        self.both = self.whole, self.partial

    def merged(
        self, how: str = "sum", extra: "Result | None" = None, needed: Tensor | None = None
    ) -> Tensor:
        """``how`` is sum, min, max, softmax, or blocks: a softmax whose rows may have no edges."""
        shape = self.whole.shape[1:]
        heads, depth = shape if how in ("softmax", "blocks") else (1, shape.numel())
        columns, merges = min(padded(depth, 1), MERGED_COLUMNS), self.adjacency.merges
        if len(merges):
            merge[len(merges), heads * ceil_div(depth, columns)](
                *(*self.both, *(extra.both if extra else (None, None)), merges, needed),
                *(how, heads, depth, columns, PARTS_AT_ONCE),
                num_warps=1,
            )
        return self.whole
