"""Packing a weight, and multiplying by it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.tensors import dtype_name
from kernelwright.ops import settings
from kernelwright.ops.linear import routes
from kernelwright.ops.linear.formats import FORMATS, NVFP4
from kernelwright.ops.linear.operators import (
    has_kernels,
    packed_product,
    plainly_quantized,
    preceding,
    quantized_rows,
)
from kernelwright.ops.linear.packed import Inputs, Matrix, Outline, packed
from kernelwright.ops.linear.weights import FLOATS, quantize


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """What ``pack`` returns. ``F.linear`` takes it too."""

    _matrix: Matrix
    _inputs: Inputs

    def __repr__(self) -> str:
        return f"PackedWeight({self._inputs.format}, {self._matrix.rows} x {self._matrix.columns})"

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return packed_linear(*args, **kwargs or {}) if function is F.linear else NotImplemented

    def route(self, tokens: int, dtype: torch.dtype = torch.bfloat16) -> str:
        """What runs a call with this many rows of input, and why if it is no kernel of ours."""
        matrix, device = self._matrix, self._matrix.records.device
        if not has_kernels(device, dtype):
            return "the plain reference, since the kernels need sm_80 or later, and no float64"
        outline = Outline(*(getattr(matrix, name) for name in Outline.__match_args__))
        given = tokens, dtype, _is_4_bit(self._inputs), settings.target_of(device)
        return routes.explained(outline, routes.choices(outline, *given)[0], tokens)


class QuantizedInput(NamedTuple):
    """What ``quantize_input`` returns."""

    codes: Tensor
    scales: Tensor | None
    shape: torch.Size
    dtype: torch.dtype
    made_for: Inputs


def pack(
    weight: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    smoothing: Tensor | None = None,
    rotate: bool | None = None,
) -> PackedWeight:
    """A copy of a linear layer's weight in another format, on the same device.

    Args:
        weight: Outputs by inputs.
        format: ``"int8"``, ``"nvfp4"``, ``"nvfp4-a4"``, ``"w4a8"``, ``"w4a4"`` or ``"sparse"``.
        group_size: For w4a8 and w4a4: 128, the default, or -1 for a scale for each row.
        smoothing: For int8, w4a8 and w4a4: a factor for each input, which divides the weight.
        rotate: For w4a8 and w4a4: False leaves out the Hadamard rotation.
    """
    plain = quantize(weight, format, group_size=group_size, smoothing=smoothing, rotate=rotate)
    return PackedWeight(*packed(plain))


def _is_4_bit(inputs: Inputs) -> bool:
    return FORMATS[inputs.format].activation_bits == 4


def _check(name: str, given: Tensor, shape: tuple[int, ...], like: Tensor) -> None:
    if not isinstance(given, Tensor):
        raise BadInput(f"{name} must be a tensor, not {type(given).__name__}")
    if given.shape != shape or given.dtype not in (*FLOATS, torch.float64):
        wanted = f"floats of the shape {list(shape)}"
        raise BadInput(f"{name} must be {wanted}, not {given.dtype} of {list(given.shape)}")
    if given.device != like.device:
        raise BadInput(f"{name} is on {given.device}, and the weight on {like.device}")


def check_is_packed(weight: PackedWeight) -> None:
    if not isinstance(weight, PackedWeight):
        raise BadInput(f"the weight must be what pack returns, not a {type(weight).__name__}")


def quantize_input(
    x: Tensor,
    weight: PackedWeight,
    *,
    gate: Tensor | None = None,
    gain: Tensor | None = None,
    eps: float = 1e-6,
) -> QuantizedInput:
    """Quantizes ``x`` once for this weight and others like it, in one kernel with what precedes it.

    With ``gate``, ``x * silu(gate)`` is quantized. With ``gain``, its RMS norm with ``eps`` is.
    """
    check_is_packed(weight)
    matrix, inputs = weight._matrix, weight._inputs
    _check("the input", x, (*getattr(x, "shape", ())[:-1], matrix.columns), matrix.records)
    x = settings.as_autocast_would(x)
    if gate is not None:
        _check("gate", gate, x.shape, matrix.records)
        gate = gate.reshape(-1, matrix.columns).to(x.dtype)
    if gain is not None:
        _check("gain", gain, (matrix.columns,), matrix.records)
        if not 0 <= eps < 1e30:
            raise BadInput(f"eps must be a small number from 0 up, not {eps!r}")
        gain = gain.to(x.dtype)
    rows, (storage, bits) = x.reshape(-1, matrix.columns), FORMATS[inputs.format]
    if bits is None:
        return QuantizedInput(preceding(rows, gate, gain, eps), None, x.shape, x.dtype, inputs)
    # Inductor fuses plain arithmetic into whichever norm or activation precedes it.
    is_fused = torch.compiler.is_compiling() and storage != NVFP4 and not inputs.rotated
    how = inputs.format, inputs.is_grouped, inputs.rotated, inputs.smoothing, inputs.input_scale
    quantizer: Any = plainly_quantized if is_fused else quantized_rows
    codes, scales = quantizer(rows, *how, gate, gain, float(eps))
    return QuantizedInput(codes, scales, x.shape, x.dtype, inputs)


def _is_alike(one: Inputs, other: Inputs) -> bool:
    flags = [(each.format, each.is_grouped, each.rotated) for each in (one, other)]
    factors = one.smoothing is other.smoothing and one.input_scale is other.input_scale
    return flags[0] == flags[1] and factors


def packed_linear(
    input: Tensor | QuantizedInput, weight: PackedWeight, bias: Tensor | None = None
) -> Tensor:
    """As ``F.linear``, for inference. The result has the input's type."""
    check_is_packed(weight)
    x = input if isinstance(input, QuantizedInput) else quantize_input(input, weight)
    return multiplied(x, weight, bias)


def multiplied(
    x: QuantizedInput, weight: PackedWeight, bias: Tensor | None, choice: str = ""
) -> Tensor:
    matrix = weight._matrix
    fits = x.shape[-1] == matrix.columns and x.codes.device == matrix.records.device
    if not (fits and _is_alike(x.made_for, weight._inputs)):
        raise BadInput("the input was quantized for a weight of another size, format or smoothing")
    if bias is not None:
        _check("the bias", bias, (matrix.rows,), matrix.records)
        bias = bias.to(x.dtype)
    tensors = matrix.records, matrix.offsets, matrix.group_scales, matrix.row_scales
    held = dtype_name(matrix.dtype) if matrix.dtype else ""
    sizes = matrix.layout, matrix.rows, matrix.columns, matrix.record_bytes, held
    y = packed_product(
        x.codes, x.scales, bias, x.dtype, *tensors, *sizes, _is_4_bit(x.made_for), choice
    )
    return y.view(*x.shape[:-1], matrix.rows)
