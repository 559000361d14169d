"""The ways to multiply by a packed weight: the search space, and which way is taken by default."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.rounding import ceil_div
from kernelwright.base.target import Target
from kernelwright.ops.linear.formats import GROUP, INT4, INT8, NVFP4
from kernelwright.ops.linear.kernels import cuda, hopper, tiled
from kernelwright.ops.linear.packed import (
    BITMAP,
    DENSE,
    THREE_LAYERS,
    Matrix,
    Outline,
    as_floats,
    sparse_values,
)
from kernelwright.ops.settings import Choice
from kernelwright.runtime.cuda_kernel import CUDA_CAPABILITY

STREAM, TILED, EXPANDED, HOPPER = range(4)  # the knob "route"
NATIVE_INT4 = range(80, 90)  # later cards emulate the instruction
# Streaming reads the weight again for every 32 tokens. Near these, another route catches up.
MOST_STREAMED = {INT8: 32, INT4: 128, NVFP4: 128, BITMAP: 64, THREE_LAYERS: 64}
# Tokens, rows, warps, stages, and programs that stay on a multiprocessor; the largest tiles first.
_TILES = [(128, 128, 4, 3, 2), (128, 128, 4, 3, 0), (64, 128, 4, 4, 0), (64, 64, 4, 5, 0)]
_TILES += [(64, 32, 4, 6, 0)]
_MOST_GROUPED_TOKENS = 64  # of a tile, whose sums are held as integers and as floats


def _streams(matrix: Outline, tokens: int, is_4_bit: bool, target: Target) -> list[Choice]:
    held = next((size for size in (8, 16) if tokens <= size), 32)
    blocks = matrix.bands * ceil_div(tokens, held)
    # From a sweep on an H100: the fastest has about the most warps that fit the card in one wave.
    crowding = blocks / target.multiprocessors
    counts = (16, 8, 4) if crowding <= 1 else (8, 16, 4) if crowding <= 3 else (4, 8, 16)
    shares_tokens = crowding * held > 100  # two bands then spare more loads than they cost warps
    native = int(is_4_bit and matrix.layout == INT4 and target.capability in NATIVE_INT4)
    found = [
        {"route": STREAM, "tokens": held, "bands": bands, "warps": warps, "stages": stages}
        | {"native": native}
        for stages, warps, bands in itertools.product(
            (2, 3), (8, 4) if held == 32 else counts, (2, 1) if shares_tokens else (1, 2)
        )
    ]
    return [c for c in found if c["warps"] * cuda.warp_bytes(matrix, c) <= target.shared_bytes]


def _tilings(matrix: Outline, tokens: int, dtype: torch.dtype, target: Target) -> list[Choice]:
    def cost(choice: Choice) -> float:
        """Whole waves of tiles. A small tile loads more for each product."""
        height = choice.get("tokens", hopper.TILE_TOKENS)
        width, cluster = choice.get("rows", hopper.TILE_ROWS), choice.get("cluster", 1)
        tiles = ceil_div(tokens, cluster * height) * cluster * ceil_div(matrix.rows, width)
        return ceil_div(tiles, target.multiprocessors) * (height * width + 48 * (height + width))

    knobs = ("route", "tokens", "rows", "warps", "stages", "resident")
    found = [dict(zip(knobs, (TILED, *tile), strict=True)) for tile in _TILES]
    found = [each for each in found if tiled.shared_bytes(each, dtype) <= target.shared_bytes]
    if matrix.is_grouped:
        found = [each for each in found if each["tokens"] <= _MOST_GROUPED_TOKENS]
    elif target.capability == CUDA_CAPABILITY and dtype.itemsize == 2:
        found += [{"route": HOPPER, "cluster": blocks} for blocks in (2, 1)]
    return sorted(found, key=cost)


@functools.lru_cache(maxsize=4096)
def choices(
    matrix: Outline, tokens: int, dtype: torch.dtype, is_4_bit: bool, target: Target
) -> list[Choice]:
    """The default comes first. ``dtype`` is the result's, and ``is_4_bit`` of the activations."""
    is_integer, others = matrix.layout in (INT8, INT4), [{"route": EXPANDED}]
    if is_integer:
        # Scaling each group costs more than int8 saves. Rotated inputs might overflow float16.
        expands = matrix.is_grouped and dtype == torch.bfloat16
        others = others * expands + _tilings(matrix, tokens, dtype, target)
    elif matrix.layout == DENSE or dtype.itemsize != 2 or matrix.dtype not in (None, dtype):
        return others
    streams, most = _streams(matrix, tokens, is_4_bit, target), MOST_STREAMED[matrix.layout]
    if tokens <= most or any(each["native"] for each in streams):
        return streams + others[:2]
    return others + streams[:2] * (tokens <= 4 * most)


def explained(matrix: Outline, choice: Choice, tokens: int) -> str:
    if matrix.layout == DENSE:
        return "the dense library, since too few weights are zero"
    if choice["route"] == STREAM:
        native = ", on INT4 tensor cores (compiled for this card, but never timed on one)"
        return f"the streaming {matrix.layout} kernel" + native * choice["native"]
    if choice["route"] in (TILED, HOPPER):
        return "the tiled int8 kernel" + ", after widening the codes" * (matrix.layout == INT4)
    is_many = tokens > MOST_STREAMED[matrix.layout]
    why = f"is faster for {tokens} tokens" if is_many else "alone takes inputs of this type"
    return f"the dense library, which {why}; the weight is expanded for each call"


def multiply(
    x: Tensor,
    x_scales: Tensor | None,
    matrix: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    choice: Choice,
    target: Target,
) -> Tensor:
    """Of a matrix of activations, as ``quantized`` leaves them."""
    if choice["route"] == STREAM:
        return cuda.stream(x, x_scales, matrix, bias, dtype, choice, target)
    if choice["route"] in (TILED, HOPPER):
        is_narrow = matrix.layout == INT4
        codes = cuda.expand(matrix, torch.int8, target) if is_narrow else matrix.records
        codes = codes.view(torch.int8).view(-1, matrix.steps * GROUP)
        scales = as_floats(matrix.group_scales if matrix.is_grouped else matrix.row_scales)
        assert x_scales is not None and scales is not None
        kernel = hopper if choice["route"] == HOPPER else tiled
        return kernel.int8_product(
            x, x_scales, codes, scales, bias, matrix.rows, dtype, choice, target
        )
    if x_scales is not None:
        groups = x.unflatten(1, (x_scales.shape[1], -1))
        x = torch.mul(
            groups, x_scales[..., None], out=torch.empty_like(groups, dtype=dtype)
        ).flatten(1)
    is_dense = matrix.layout == DENSE
    dense = (
        sparse_values(matrix) if is_dense else cuda.expand(matrix, matrix.dtype or dtype, target)
    )
    columns = x.shape[1]  # a rotation fills the padding
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, dense[: matrix.rows, :columns].to(dtype), bias)
