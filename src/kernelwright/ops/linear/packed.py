"""A weight in the layout that kernels read. It is never saved, so it is free to change."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.rounding import ceil_div, rounded_up
from kernelwright.ops.linear import quantized_layouts, sparse_layouts
from kernelwright.ops.linear.bands import BAND, UNIT, in_chunks
from kernelwright.ops.linear.formats import BLOCK, GROUP, INT4, INT8, NVFP4
from kernelwright.ops.linear.weights import Weight, quantize

BITMAP, THREE_LAYERS, DENSE = "bitmap", "three_layers", "dense"  # layouts of a sparse weight
_SPARSE_LAYOUTS = {
    BITMAP: (sparse_layouts.bitmap_records, sparse_layouts.bitmap_from_records),
    THREE_LAYERS: (sparse_layouts.three_layer_records, sparse_layouts.three_layers_from_records),
}
DECODING_BYTES = 1.1  # that an H200's memory delivers while the bitmap's kernel decodes one weight
DECODING_MARGIN = 1.25  # that is for one token and a large matrix; others gain less
# Of a record. INT4's scales lie apart, and join it in shared memory.
CODE_BYTES = {INT8: BAND * GROUP, INT4: BAND * GROUP // 2, NVFP4: quantized_layouts.NVFP4_BYTES}
GROUP_SCALE_BYTES = 2 * BAND
RECORD_ROUNDING = 256  # bytes; a kernel is compiled for each size of the fullest record


@dataclass(frozen=True)
class Outline:
    """What the choice of a kernel depends on."""

    layout: str
    rows: int
    columns: int
    record_bytes: int  # of the fullest
    dtype: torch.dtype | None  # of sparse values
    is_grouped: bool

    @property
    def bands(self) -> int:
        return ceil_div(self.rows, BAND)

    @property
    def step_columns(self) -> int:
        return GROUP if self.layout in (INT8, INT4) else sparse_layouts.COLUMNS

    @property
    def steps(self) -> int:
        return ceil_div(self.columns, self.step_columns)

    @property
    def padded_columns(self) -> int:
        return self.steps * self.step_columns


@dataclass(frozen=True)
class Matrix(Outline):
    """What a product needs of a weight. Floats are held as integers, which no cast changes."""

    records: Tensor  # uint8
    offsets: Tensor | None = None  # int32: in units, where each record begins and the last ends
    group_scales: Tensor | None = None  # bfloat16, by group and padded row
    row_scales: Tensor | None = None  # float32


@dataclass(frozen=True)
class Inputs:
    """How a weight wants its activations. Smoothing and the scale are float32, as integers."""

    format: str
    is_grouped: bool
    rotated: bool
    smoothing: Tensor | None
    input_scale: Tensor | None


def _as_integers(floats: Tensor | None) -> Tensor | None:
    if floats is None:
        return None
    own = floats.clone(memory_format=torch.contiguous_format)
    return own.view(torch.int16 if floats.itemsize == 2 else torch.int32)


def as_floats(integers: Tensor | None) -> Tensor | None:
    if integers is None:
        return None
    return integers.view(torch.bfloat16 if integers.dtype == torch.int16 else torch.float32)


def packed(weight: Weight, layout: str | None = None) -> tuple[Matrix, Inputs]:
    """A sparse weight gets the ``layout`` that should be fastest, unless one is given.

    That is never the three layers, which only the benchmark asks for.
    """
    extras = _as_integers(weight.smoothing), _as_integers(weight.input_scale)
    matrix = _quantized(weight) if weight.values is None else _sparse(weight.dequantized(), layout)
    return matrix, Inputs(weight.format, matrix.is_grouped, weight.rotated, *extras)


def quantized_outline(storage: str, rows: int, columns: int, is_grouped: bool) -> Outline:
    size = CODE_BYTES[storage] + GROUP_SCALE_BYTES * is_grouped
    return Outline(storage, rows, columns, size, None, is_grouped)


def _quantized(weight: Weight) -> Matrix:
    codes, scales, columns = weight.codes, weight.scales, weight.columns
    assert scales is not None
    is_grouped, missing = weight.storage == INT4 and weight.groups > 1, -weight.rows % BAND
    outline = vars(quantized_outline(weight.storage, weight.rows, columns, is_grouped))
    if weight.storage == NVFP4:
        [records] = in_chunks(quantized_layouts.nvfp4_records, codes, scales, columns=columns)
        return Matrix(**outline, records=records, row_scales=_as_integers(weight.outer_scales))
    if weight.storage == INT8:
        records = F.pad(codes, (0, -columns % GROUP, 0, missing)).view(torch.uint8).flatten()
    else:
        [records] = in_chunks(quantized_layouts.int4_records, codes, columns=columns)
    if is_grouped:
        by_group = _as_integers(F.pad(scales.T, (0, missing)))
        return Matrix(**outline, records=records, group_scales=by_group)
    return Matrix(**outline, records=records, row_scales=_as_integers(scales.float().flatten()))


def _sparse(dense: Tensor, layout: str | None) -> Matrix:
    rows, columns = dense.shape
    if layout is None:
        return min((_sparse(dense, each) for each in (DENSE, BITMAP)), key=_cost)
    if layout == DENSE:
        return Matrix(
            DENSE, rows, columns, 0, dense.dtype, False, dense.view(torch.uint8).flatten()
        )
    records, units = in_chunks(_SPARSE_LAYOUTS[layout][0], dense.view(torch.int16), columns=columns)
    fullest = rounded_up((int(units.max()) + 1) * UNIT, RECORD_ROUNDING)  # loads may overshoot
    offsets = F.pad(units.cumsum(0), (1, 0)).int()
    return Matrix(layout, rows, columns, fullest, dense.dtype, False, records, offsets)


def _cost(matrix: Matrix) -> float:
    """In bytes. Reading and decoding overlap, but not wholly."""
    if matrix.layout == DENSE:
        return matrix.records.numel()
    decoding = DECODING_BYTES * matrix.rows * matrix.columns
    return DECODING_MARGIN * (matrix.records.numel() ** 3 + decoding**3) ** (1 / 3)


def sparse_values(matrix: Matrix) -> Tensor:
    assert matrix.dtype is not None
    if matrix.offsets is None:
        return matrix.records.view(matrix.dtype).view(matrix.rows, matrix.columns)
    unpack, by_band = _SPARSE_LAYOUTS[matrix.layout][1], matrix.offsets[:-1].view(matrix.bands, -1)
    [bits] = in_chunks(
        lambda offsets: unpack(matrix.records, offsets), by_band, columns=matrix.columns, rows=1
    )
    return bits[: matrix.rows, : matrix.columns].view(matrix.dtype)


def plain(matrix: Matrix) -> Weight:
    """With nothing said of the activations."""
    layout, rows, columns = matrix.layout, matrix.rows, matrix.columns
    if matrix.dtype:
        return quantize(sparse_values(matrix), "sparse")
    bands, row_scales = matrix.records.view(matrix.bands, -1), as_floats(matrix.row_scales)
    if layout == NVFP4:
        codes, scales = in_chunks(
            quantized_layouts.nvfp4_from_records, bands, columns=columns, rows=1
        )
        blocks = ceil_div(columns, BLOCK)
        cut = codes[:rows, : blocks * BLOCK // 2].contiguous(), scales[:rows, :blocks].contiguous()
        return Weight("nvfp4", columns, *cut, row_scales)
    by_group = as_floats(matrix.group_scales)
    scales = row_scales[:, None] if by_group is None else by_group.T[:rows].contiguous()  # type: ignore[index]
    if layout == INT8:
        codes = bands.view(torch.int8).view(-1, matrix.padded_columns)
        return Weight("int8", columns, codes[:rows, :columns].contiguous(), scales)
    [codes] = in_chunks(quantized_layouts.int4_from_records, bands, columns=columns, rows=1)
    return Weight("w4a8", columns, codes[:rows], scales.bfloat16())


def unpacked(matrix: Matrix, inputs: Inputs) -> Weight:
    return replace(
        plain(matrix),
        format=inputs.format,
        rotated=inputs.rotated,
        smoothing=as_floats(inputs.smoothing),
        input_scale=as_floats(inputs.input_scale),
    )
