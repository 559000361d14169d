"""The two operators of a packed layer. Where no kernel can run, each runs its reference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.rounding import ceil_div, rounded_up
from kernelwright.ops import settings
from kernelwright.ops.linear import reference, routes
from kernelwright.ops.linear.formats import BLOCK, FORMATS, GROUP, NVFP4
from kernelwright.ops.linear.kernels import cuda
from kernelwright.ops.linear.packed import Matrix, Outline, as_floats, plain
from kernelwright.ops.registration import registered


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float64 and settings.has_kernels(device)


def preceding(x: Tensor, gate: Tensor | None, gain: Tensor | None, epsilon: float) -> Tensor:
    if gate is not None:
        x = x * F.silu(gate)
    if gain is None:
        return x
    return F.rms_norm(x.float(), gain.shape, gain.float(), epsilon).to(x.dtype)


def plainly_quantized(
    x: Tensor,
    format: str,
    is_grouped: bool,
    rotates: bool,
    smoothing: Tensor | None,
    input_scale: Tensor | None,
    gate: Tensor | None,
    gain: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    (storage, bits), x = FORMATS[format], preceding(x, gate, gain, epsilon)
    if storage == NVFP4:
        return reference.nvfp4_activations(x, as_floats(input_scale))
    groups = ceil_div(x.shape[1], GROUP) if is_grouped else 1
    return reference.integer_activations(x, bits or 8, groups, as_floats(smoothing), rotates)


def _quantized_rows(
    x: Tensor,
    format: str,
    is_grouped: bool,
    rotates: bool,
    smoothing: Tensor | None,
    input_scale: Tensor | None,
    gate: Tensor | None,
    gain: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """A matrix's codes and scales, after a SiLU gate and an RMS norm if those are given."""
    if not len(x):
        return _empty_rows(x, format, is_grouped)
    if not has_kernels(x.device, x.dtype):
        given = is_grouped, rotates, smoothing, input_scale, gate, gain, epsilon
        codes, scales = plainly_quantized(x, format, *given)
        return codes.contiguous(), scales.contiguous()
    storage, bits = FORMATS[format]
    with settings.current(x.device):
        return cuda.quantize(
            x,
            "AS_NVFP4" if storage == NVFP4 else "BY_GROUP" if is_grouped else "BY_TOKEN",
            bits or 8,
            settings.target_of(x.device),
            gate=gate,
            gain=gain,
            epsilon=epsilon,
            smoothing=smoothing,
            rotates=rotates,
            fixed_scale=input_scale,
        )


def _empty_rows(x: Tensor, format: str, is_grouped: bool, *_: object) -> tuple[Tensor, Tensor]:
    (tokens, columns), is_float = x.shape, FORMATS[format].storage == NVFP4
    width = rounded_up(columns, BLOCK if is_float else GROUP)
    codes = x.new_empty(tokens, width, dtype=x.dtype if is_float else torch.int8)
    return codes, x.new_empty(tokens, width // GROUP if is_grouped else 1, dtype=torch.float32)


def _packed_product(
    x: Tensor,
    x_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    records: Tensor,
    offsets: Tensor | None,
    group_scales: Tensor | None,
    row_scales: Tensor | None,
    layout: str,
    rows: int,
    columns: int,
    record_bytes: int,
    values_dtype: str,
    is_4_bit: bool,
    choice: str,
) -> Tensor:
    """``is_4_bit`` tells of the activations. An empty ``choice`` is the default one."""
    held = getattr(torch, values_dtype, None)  # as a type, a run in float64 would widen it
    outline = layout, rows, columns, record_bytes, held, group_scales is not None
    matrix = Matrix(*outline, records, offsets, group_scales, row_scales)
    if not len(x):
        return x.new_empty(0, rows, dtype=dtype)
    if not has_kernels(x.device, dtype):
        within = torch.promote_types(dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            return reference.product(x, x_scales, plain(matrix), bias, within).to(dtype)
    target = settings.target_of(x.device)
    given = Outline(*outline), len(x), dtype, is_4_bit, target
    with settings.current(x.device):
        chosen = settings.choice_named(choice) if choice else routes.choices(*given)[0]
        bias = None if bias is None else bias.contiguous()
        return routes.multiply(x, x_scales, matrix, bias, dtype, chosen, target)


def _empty_product(
    x: Tensor, x_scales: object, bias: object, dtype: torch.dtype, *given: object
) -> Tensor:
    _records, _offsets, _group_scales, _row_scales, _layout, rows, *_ = given
    return x.new_empty(x.shape[0], rows, dtype=dtype)  # type: ignore[call-overload]


quantized_rows = registered("quantized_rows", _quantized_rows, _empty_rows)
packed_product = registered("packed_product", _packed_product, _empty_product)
