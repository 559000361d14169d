"""Launches the int8 product of hopper.cuh."""

import functools

import torch
from torch import Tensor

from kernelwright.base.rounding import ceil_div, rounded_up
from kernelwright.base.target import Target
from kernelwright.ops.linear.formats import GROUP
from kernelwright.ops.linear.kernels.cuda import TYPES, headers
from kernelwright.ops.settings import Choice, aligned
from kernelwright.runtime import driver
from kernelwright.runtime.cuda_kernel import CUDA_CAPABILITY, CudaKernel

TILE_TOKENS, TILE_ROWS, WARPS = 128, 256, 9
SHARED_BYTES = 4 * (TILE_TOKENS + TILE_ROWS) * GROUP + 2**15 + 8 * TILE_ROWS + 64
NAME = "kernelwright_int8_tiles"


@functools.cache
def kernel_for(dtype: torch.dtype, blocks: int) -> CudaKernel:
    maps = "".join(f"const __grid_constant__ TensorMap {name}, " for name in ("out", "x", "weight"))
    entry = f"""
extern "C" __global__ void __cluster_dims__({blocks}) __launch_bounds__({32 * WARPS}, 1) {NAME}(
    {maps}const float* x_scales, const float* row_scales, const char* bias,
    long long tokens, long long rows, long long steps) {{
    multiply_tiles<{TYPES[dtype]}, {blocks}>(
        out, x, weight, x_scales, row_scales, bias, tokens, rows, steps);
}}
"""
    source = headers("instructions.cuh", "stream.cuh", "hopper.cuh") + entry
    return CudaKernel(NAME, SHARED_BYTES, source, CUDA_CAPABILITY)


def int8_product(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    rows: int,
    dtype: torch.dtype,
    choice: Choice,
    target: Target,
) -> Tensor:
    """As that of ``tiled``, for a 16-bit result and a scale for each row."""
    x, out = aligned(x), x.new_empty(len(x), rounded_up(rows, 8), dtype=dtype)
    blocks = choice["cluster"]
    tiles = ceil_div(len(x), blocks * TILE_TOKENS) * ceil_div(rows, TILE_ROWS)
    boxes = (out, 16), (x, TILE_TOKENS), (weight, TILE_ROWS // blocks)
    kernel_for(dtype, blocks)[blocks * min(tiles, target.multiprocessors // blocks),](
        *(driver.tensor_map(*box) for box in boxes),
        *(x_scales, scales, bias, len(x), rows, x.shape[1] // GROUP),
        num_warps=WARPS,
        overlaps=True,
    )
    return out[:, :rows].contiguous()
