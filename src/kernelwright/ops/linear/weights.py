"""A weight in its plain, row-major form: what files hold, and what references read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.ops.linear import codes as numbers
from kernelwright.ops.linear.formats import (
    BLOCK,
    FORMATS,
    GROUP,
    INT4,
    INT8,
    MOST_COLUMNS,
    NVFP4,
    SPARSE,
    format_named,
)

PER_CHANNEL = -1  # as a group's size
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
CLIPPING = (1.0, 0.95, 0.9, 0.85, 0.8, 0.74, 0.67, 0.6, 0.5)  # of INT4's unclipped scale
TENSORS = ("codes", "scales", "outer_scales", "values", "input_scale", "smoothing")  # of a Weight


@dataclass(frozen=True)
class Weight:
    """Of N rows and K columns. P is K, padded with zeros to whole groups or blocks.

    | Storage | ``codes``           | ``scales``                     | Others                   |
    | int8    | int8 [N, K]         | float32 [N, 1]                 |                          |
    | int4    | uint8 [N, P / 2]    | bfloat16 [N, 1] or [N, P / 128] |                         |
    | nvfp4   | uint8 [N, P / 2]    | float8_e4m3fn [N, P / 16]      | ``outer_scales``         |
    | sparse  | uint8 [N, P / 8]    |                                | ``values``               |
    """

    format: str
    columns: int
    codes: Tensor  # if sparse, a bit for each column that is not zero, the first one lowest
    scales: Tensor | None = None
    outer_scales: Tensor | None = None  # float32 [N]; matrices that were stacked keep their own
    values: Tensor | None = None  # 16-bit, row by row
    input_scale: Tensor | None = None  # float32 [1]; without it NVFP4 finds one for each token
    smoothing: Tensor | None = None  # float32 [K]: inputs are multiplied by it, weights divided
    rotated: bool = False  # after smoothing, and in INT4 only

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def storage(self) -> str:
        return FORMATS[self.format].storage

    @property
    def groups(self) -> int:
        """Of a row of integers, in the weight and in the activations alike."""
        return 1 if self.scales is None else self.scales.shape[1]

    def integers(self) -> Tensor:
        if self.storage == INT8:
            return self.codes
        return numbers.signed_nibbles(numbers.one_to_a_byte(self.codes))

    def kept(self) -> Tensor:
        """Where a sparse weight is not zero."""
        bits = torch.arange(8, dtype=torch.uint8, device=self.codes.device)
        return (self.codes[..., None] >> bits & 1).bool().flatten(1)[:, : self.columns]

    def dequantized(self) -> Tensor:
        """As it is stored: smoothed, rotated and padded. In float32, unless it is sparse."""
        if self.values is not None:
            kept = self.kept()
            return self.values.new_zeros(kept.shape).masked_scatter_(kept, self.values)
        assert self.scales is not None
        is_float = self.storage == NVFP4
        whole = (
            numbers.e2m1_values(numbers.one_to_a_byte(self.codes)) if is_float else self.integers()
        )
        scaled = whole.unflatten(1, (self.groups, -1)) * self.scales.float()[..., None]
        outer = 1 if self.outer_scales is None else self.outer_scales[:, None]
        return scaled.flatten(1) * outer


def quantize(
    dense: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    smoothing: Tensor | None = None,
    rotate: bool | None = None,
) -> Weight:
    """INT4 has groups of 128 unless ``group_size`` is -1, and is rotated unless told not to."""
    storage = format_named(format).storage
    _check(dense, storage, group_size, smoothing, rotate)
    dense, columns = dense.detach(), dense.shape[1]
    if storage == SPARSE:
        return _sparse(dense)
    values = dense.float()
    if smoothing is not None:
        smoothing = smoothing.detach().to(dense.device, torch.float32, copy=True)
        values = values / smoothing
    if storage == INT8:
        return Weight(format, columns, *numbers.to_integers(values, 8, 1), smoothing=smoothing)
    if storage == NVFP4:
        largest = numbers.LARGEST_E2M1 * numbers.LARGEST_E4M3
        outer = numbers.scale_for(values.abs().max(), largest).repeat(len(dense))
        blocks, scales = numbers.to_nvfp4(numbers.padded(values, BLOCK), outer)
        codes = numbers.two_to_a_byte(numbers.e2m1_codes(blocks.flatten(1)))
        return Weight(format, columns, codes, scales, outer)
    rotate = rotate is not False
    values = numbers.rotated(values) if rotate else numbers.padded(values, GROUP)
    codes, scales = _int4(values, 1 if group_size == PER_CHANNEL else values.shape[1] // GROUP)
    return Weight(format, columns, codes, scales, smoothing=smoothing, rotated=rotate)


def _int4_scales(grouped: Tensor) -> Tensor:
    """Those with the least squared error. Clipping a group's peaks refines all its other values."""
    least, most = grouped.aminmax(dim=-1, keepdim=True)
    unclipped = numbers.scale_for(torch.maximum(most * (1 / 7), least * (-1 / 8)), 1)
    best, best_error = unclipped.bfloat16(), torch.full_like(unclipped, torch.inf)
    for factor in CLIPPING:
        scales = (unclipped * factor).bfloat16()
        exact = grouped / scales
        missed = exact.round().clamp_(-8, 7).sub_(exact)
        error = torch.linalg.vector_norm(missed, dim=-1, keepdim=True) * scales
        best, best_error = torch.where(error < best_error, scales, best), error.minimum(best_error)
    return best


def _int4(values: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    grouped = values.unflatten(1, (groups, -1))
    scales = _int4_scales(grouped)
    integers = (grouped / scales).round().clamp(-8, 7).to(torch.int8)
    return numbers.two_to_a_byte(integers.flatten(1)), scales.squeeze(-1)


def _sparse(dense: Tensor) -> Weight:
    kept = dense != 0
    bits = torch.arange(8, dtype=torch.uint8, device=dense.device)
    octets = numbers.padded(kept.to(torch.uint8), 8).unflatten(1, (-1, 8)) << bits
    return Weight(SPARSE, dense.shape[1], octets.sum(-1, dtype=torch.uint8), values=dense[kept])


def check_options(storage: str, group_size: int | None, rotate: bool | None) -> None:
    if storage != INT4 and (group_size is not None or rotate):
        raise BadInput("group_size and rotate are for w4a8 and w4a4")
    if group_size not in (None, GROUP, PER_CHANNEL):
        raise BadInput(f"group_size must be {GROUP}, or -1 for whole rows, not {group_size!r}")
    if not isinstance(rotate, bool | None):
        raise BadInput(f"rotate must be True, False or None, not {rotate!r}")


def _check(
    dense: Tensor,
    storage: str,
    group_size: int | None,
    smoothing: Tensor | None,
    rotate: bool | None,
) -> None:
    if not isinstance(dense, Tensor) or dense.dim() != 2 or not dense.numel():
        found = list(dense.shape) if isinstance(dense, Tensor) else type(dense).__name__
        raise BadInput(f"a weight must be a matrix with rows and columns, not {found}")
    allowed = FLOATS[:2] if storage == SPARSE else FLOATS
    if dense.dtype not in allowed:
        raise BadInput(f"{storage} takes {' or '.join(map(str, allowed))}, not {dense.dtype}")
    if dense.is_meta or dense.layout != torch.strided:
        raise BadInput("a weight must be a dense tensor that holds values")
    if dense.shape[1] > MOST_COLUMNS:
        raise BadInput(f"a weight may have up to {MOST_COLUMNS} columns, not {dense.shape[1]}")
    if not dense.isfinite().all():
        raise BadInput("the weight holds a NaN or an infinity")
    check_options(storage, group_size, rotate)
    if smoothing is None:
        return
    if storage not in (INT8, INT4):
        raise BadInput("smoothing is for int8, w4a8 and w4a4")
    is_vector = isinstance(smoothing, Tensor) and smoothing.shape == dense.shape[1:]
    if not (is_vector and (smoothing.isfinite() & (smoothing > 0)).all()):
        raise BadInput(
            f"smoothing must hold {dense.shape[1]} positive factors, one for each column"
        )
