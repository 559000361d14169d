"""The product of int8 matrices for many tokens, with the scales and the bias in its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelwright.base.rounding import rounded_up
from kernelwright.base.target import Target
from kernelwright.ops.linear.formats import GROUP
from kernelwright.ops.settings import Choice, aligned
from kernelwright.runtime.hazards import refused_if_miscompiled

BAND_OF_TILES = 8  # rows of tiles that run together, and so share the weight in L2


@triton.jit
def _store(out, sums, token, row, token_scales, row_scales, bias, rows, WIDTH: tl.constexpr):
    n = tl.minimum(row + tl.arange(0, WIDTH), rows - 1)
    y = sums.to(tl.float32)
    if row_scales is not None:
        y = y * token_scales[:, None] * tl.load(row_scales + n)[None, :]
    if bias is not None:
        y += tl.load(bias + n).to(tl.float32)[None, :]
    out.store([token, row], y.to(out.dtype))


@refused_if_miscompiled
@triton.jit(do_not_specialize=["tokens"])
def kernelwright_int8_product(
    out,
    x,
    weight,
    x_scales,
    row_scales,
    group_scales,
    bias,
    tokens,
    rows,
    padded_rows,
    steps,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
):
    down, across = tl.cdiv(tokens, TOKENS), tl.cdiv(rows, ROWS)
    for tile in range(tl.program_id(0), down * across, tl.num_programs(0)):
        top = tile // (BAND * across) * BAND
        height, within = tl.minimum(down - top, BAND), tile % (BAND * across)
        token, row = (top + within % height) * TOKENS, within // height * ROWS
        sums = tl.zeros((TOKENS, ROWS), tl.int32 if group_scales is None else tl.float32)
        for step in range(steps):
            a, b = x.load([token, step * DEPTH]), weight.load([row, step * DEPTH])
            if group_scales is None:
                sums = tl.dot(a, b.T, sums, out_dtype=tl.int32)
            else:
                own = tl.minimum(token + tl.arange(0, TOKENS), tokens - 1).to(tl.int64)
                n = tl.minimum(row + tl.arange(0, ROWS), rows - 1)
                of_tokens = tl.load(x_scales + own * steps + step)
                of_rows = tl.load(group_scales + step * padded_rows + n).to(tl.float32)
                group = tl.dot(a, b.T, out_dtype=tl.int32).to(tl.float32)
                sums += group * of_tokens[:, None] * of_rows[None, :]
        scales = tl.load(x_scales + tl.minimum(token + tl.arange(0, TOKENS), tokens - 1))
        # By halves, which leaves shared memory for another stage.
        left, right = tl.split(sums.reshape(TOKENS, 2, ROWS // 2).permute(0, 2, 1))
        _store(out, left, token, row, scales, row_scales, bias, rows, ROWS // 2)
        _store(out, right, token, row + ROWS // 2, scales, row_scales, bias, rows, ROWS // 2)


def shared_bytes(choice: Choice, dtype: torch.dtype) -> int:
    tokens, rows = choice["tokens"], choice["rows"]
    return choice["stages"] * (tokens + rows) * GROUP + tokens * rows // 2 * dtype.itemsize + 2048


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
    """Both factors have whole groups. ``scales`` is by row, or by group and padded row."""
    tile_tokens, tile_rows, is_grouped = choice["tokens"], choice["rows"], scales.dim() == 2
    out = x.new_empty(len(x), rounded_up(rows, 8), dtype=dtype)  # a descriptor's rows are aligned
    tiles = triton.cdiv(len(x), tile_tokens) * triton.cdiv(rows, tile_rows)
    programs = min(choice["resident"] * target.multiprocessors or tiles, tiles)
    kernelwright_int8_product[(programs,)](
        TensorDescriptor.from_tensor(out, [tile_tokens, tile_rows // 2]),
        TensorDescriptor.from_tensor(aligned(x), [tile_tokens, GROUP]),
        TensorDescriptor.from_tensor(weight, [tile_rows, GROUP]),
        x_scales,
        *((None, scales) if is_grouped else (scales, None)),
        *(bias, len(x), rows, len(weight), x.shape[1] // GROUP),
        *(tile_tokens, tile_rows, GROUP, BAND_OF_TILES),
        num_warps=choice["warps"],
        num_stages=choice["stages"],
    )
    return out[:, :rows].contiguous()
