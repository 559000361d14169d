"""A chunk's product: the vendor's, or ours, shaped to leave room for a collective's blocks."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.rounding import ceil_div
from kernelwright.base.target import RESERVED_BYTES, Target
from kernelwright.ops.settings import aligned, target_of
from kernelwright.overlap.setting import TILE_ROWS, Setting

# From [parts, rows, inputs] into [parts, rows, outputs], which it returns. Parts may lie apart.
Product = Callable[[Tensor, Tensor], Tensor]
# For other cards Triton lays out shared memory in other ways, so the shaping would miss.
CAPABILITY = 90
DEPTH = 64  # of one stage
BARRIER_BYTES = 8  # for each stage
BAND_OF_TILES = 8  # rows of tiles that run together, and so share the weight in L2


class Tile(NamedTuple):
    columns: int
    warps: int
    stages: int

    @property
    def shared_bytes(self) -> int:
        """The stages of both factors, and the half of the result that is on its way out."""
        stage = 2 * (TILE_ROWS + self.columns) * DEPTH + BARRIER_BYTES
        return self.stages * stage + TILE_ROWS * self.columns


TILES = {"128x256": Tile(256, 8, 4), "128x128": Tile(128, 4, 3)}


def resident_blocks(shared_bytes: int, target: Target) -> int:
    return (target.shared_bytes + RESERVED_BYTES) // (shared_bytes + RESERVED_BYTES)


def shaped(setting: Setting, target: Target) -> Tile:
    """The shared memory that keeps further blocks away is put to use, as further stages."""
    if setting.spare >= target.multiprocessors:
        raise BadInput(f"cannot spare {setting.spare} of {target.multiprocessors} multiprocessors")
    tile, most = TILES[setting.gemm], 1 if setting.spare else setting.resident or math.inf
    while resident_blocks(tile.shared_bytes, target) > most:
        tile = tile._replace(stages=tile.stages + 1)
    return tile


def programs_for(tiles: int, spare: int, target: Target) -> int:
    """A block for each tile, whose end lets an urgent block in. Or else a grid that persists."""
    if not spare:
        return tiles
    waves = ceil_div(tiles, target.multiprocessors - spare)
    return ceil_div(tiles, waves)  # more would not end sooner


def refusal(weight: Tensor) -> str | None:
    """Why our GEMM cannot take this weight."""
    if target_of(weight.device).capability != CAPABILITY:
        return f"our GEMM needs an sm_{CAPABILITY} card"
    if weight.itemsize != 2:
        return f"our GEMM takes bfloat16 and float16, not {weight.dtype}"
    if any(size % 8 or not size for size in weight.shape):
        return f"our GEMM needs sizes that are multiples of 8, not {list(weight.shape)}"
    return None


def _vendor(weight: Tensor, bias: Tensor | None, x: Tensor, out: Tensor) -> Tensor:
    if len(x) == 1 or (x.is_contiguous() and out.is_contiguous()):
        rows, into = x.flatten(0, 1), out.flatten(0, 1)
        if bias is None:
            torch.mm(rows, weight.T, out=into)
        else:
            torch.addmm(bias, rows, weight.T, out=into)
    elif bias is None:
        torch.bmm(x, weight.T.expand(len(x), -1, -1), out=out)
    else:
        torch.baddbmm(bias, x, weight.T.expand(len(x), -1, -1), out=out)
    return out


def _describable(x: Tensor) -> Tensor:
    """Copied only if the tensor memory accelerator could not read it in place."""
    *outer, inner = x.stride()
    if inner == 1 and x.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in outer):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def product_with(weight: Tensor, bias: Tensor | None, setting: Setting) -> Product:
    if setting.gemm == "vendor":
        return partial(_vendor, weight, bias)
    if reason := refusal(weight):
        raise BadInput(reason)
    from triton.tools.tensor_descriptor import TensorDescriptor

    from kernelwright.overlap.kernels import kernelwright_shaped_product

    target, described = target_of(weight.device), TensorDescriptor.from_tensor
    tile, (outputs, inputs) = shaped(setting, target), weight.shape
    factor = described(_describable(weight), [tile.columns, DEPTH])
    offsets = None if bias is None else aligned(bias)

    def multiply(x: Tensor, out: Tensor) -> Tensor:
        parts, rows, _ = x.shape
        if tiles := parts * ceil_div(rows, TILE_ROWS) * ceil_div(outputs, tile.columns):
            kernelwright_shaped_product[(programs_for(tiles, setting.spare, target),)](
                described(out, [1, TILE_ROWS, tile.columns // 2]),
                described(_describable(x), [1, TILE_ROWS, DEPTH]),
                *(factor, offsets, parts, rows, outputs, ceil_div(inputs, DEPTH)),
                *(TILE_ROWS, tile.columns, DEPTH, BAND_OF_TILES),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
        return out

    return multiply
