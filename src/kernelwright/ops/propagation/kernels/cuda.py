"""Builds and launches the templates in ``scan.cuh``."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelwright.base.rounding import ceil_div
from kernelwright.ops.linear.kernels.cuda import TYPES
from kernelwright.ops.propagation.layouts import VECTOR_BYTES, Sizes
from kernelwright.ops.templates import headers_beside, instructions
from kernelwright.runtime.cuda_kernel import CudaKernel

MOST_THREADS = 512  # which leaves each 128 registers
VECTOR_SLOT, WORD_SLOT = 32 * VECTOR_BYTES, 32 * 4  # a warp's bytes
ZEROS_BYTES, SUM_THREADS = 4 * VECTOR_SLOT, 256
FORWARD_MAPS = ("x", "gates", "scale", "h")
BACKWARD_MAPS = (*FORWARD_MAPS, "of_h", "of_x", "of_gates", "of_scale")
STRIDES = ("batch", "direction", "gate", "channel", "row", "column")


class Variant(NamedTuple):
    """What a kernel is compiled for. ``walk.cuh`` explains the terms."""

    dtype: torch.dtype
    is_backward: bool
    is_planar: bool
    shares_gates: bool
    bursts: int
    stages: int
    whole_lines: bool
    siblings: int = 1  # blocks in a cluster
    gate_slots: int = 3  # fewer where the threads of a slab fetch shared gates together

    @property
    def stage_bytes(self) -> int:
        slot = VECTOR_SLOT * self.bursts
        inputs = (2 + self.gate_slots) * slot
        return inputs + self.is_backward * (2 * slot + self.is_planar * WORD_SLOT)

    @property
    def warp_bytes(self) -> int:
        exchanged = 2 * WORD_SLOT if self.is_planar else VECTOR_SLOT * 4 // self.dtype.itemsize
        return self.stages * self.stage_bytes + (1 + self.is_backward) * exchanged

    def shared_bytes(self, warps: int) -> int:
        return warps * self.warp_bytes + ZEROS_BYTES


class Problem(NamedTuple):
    height: int
    width: int
    channels: int
    chunk: int
    span: int
    spans: int
    slab: int
    slabs: int
    pitch: int


def _templates() -> str:
    return instructions() + headers_beside(__file__, "instructions.cuh", "walk.cuh", "scan.cuh")


@functools.cache
def _sum_kernel(dtype: torch.dtype, capability: int) -> CudaKernel:
    name = "kernelwright_sum_directions"
    source = f"""{_templates()}extern "C" __global__ void
        {name}(const char* parts, char* sums, long long inner, long long vectors) {{
            sum_directions<{TYPES[dtype]}>(parts, sums, inner, vectors);
        }}\n"""
    return CudaKernel(name, 0, source, capability)


def sum_directions(parts: Tensor, sums: Tensor, capability: int) -> None:
    """Both are dense, and laid out alike."""
    inner, vectors = parts.stride(1) * parts.itemsize // VECTOR_BYTES, sums.nbytes // VECTOR_BYTES
    kernel = _sum_kernel(parts.dtype, capability)[ceil_div(vectors, SUM_THREADS),]
    kernel(parts, sums, inner, vectors, num_warps=SUM_THREADS // 32)


@functools.cache
def _kernel(variant: Variant, warps: int, capability: int) -> CudaKernel:
    """The source does not depend on ``warps``, so maps of most sizes share a binary."""
    name = "kernelwright_line_scan" + "_backward" * variant.is_backward
    template, maps = (
        ("Backward", BACKWARD_MAPS) if variant.is_backward else ("Forward", FORWARD_MAPS)
    )
    fields = [[each, *(f"{each}_{stride}" for stride in STRIDES)] for each in maps]
    parameters = [f"char* {', long long '.join(each)}" for each in fields]
    parameters += [f"long long {each}" for each in (*Problem._fields, "zeros")]
    tensors = ", ".join(f"{{{', '.join(each)}}}" for each in fields)
    problem = ", ".join(f"(int){each}" for each in Problem._fields)
    numbers = {
        key: getattr(variant, key) for key in (*Variant._fields[2:], "stage_bytes", "warp_bytes")
    }
    constants = ", ".join(f"{key.upper()} = {number:d}" for key, number in numbers.items())
    cluster = f"__cluster_dims__({variant.siblings}, 1, 1)" * (variant.siblings > 1)
    source = f"""{_templates()}struct Settings {{
            static constexpr Type TYPE = {TYPES[variant.dtype]};
            static constexpr int {constants};
        }};
        extern "C" __global__ void {cluster} __launch_bounds__({MOST_THREADS}, 1)
        {name}({", ".join(parameters)}) {{
            scan<Settings, {template}>({{{tensors}}}, {{{problem}}}, zeros);
        }}\n"""
    return CudaKernel(name, variant.shared_bytes(warps), source, capability)


@functools.lru_cache(maxsize=1024)
def _in_bytes(strides: Sizes, itemsize: int, channels: int) -> Sizes:
    """As ``STRIDES`` names them."""
    steps = [stride * itemsize for stride in strides]
    if channels == 1:  # shared gates
        steps[-3] = 0
    return *steps[:2], *[0] * (len(STRIDES) - len(steps)), *steps[2:]


def launch(
    variant: Variant, problem: Problem, warps: int, capability: int, tensors: Sequence[Tensor]
) -> None:
    """``tensors`` are those of ``FORWARD_MAPS`` or ``BACKWARD_MAPS``."""
    blocks = tensors[0].shape[:2].numel() * problem.spans * problem.slabs
    given: list[Tensor | int] = []
    for maps in tensors:
        given += maps, *_in_bytes(maps.stride(), maps.itemsize, maps.shape[-3])
    _kernel(variant, warps, capability)[blocks,](
        *given, *problem, warps * variant.warp_bytes, num_warps=warps
    )
