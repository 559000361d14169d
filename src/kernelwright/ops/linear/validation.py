"""Checks a weight that came from outside, since kernels trust its shapes and its content."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.rounding import rounded_up
from kernelwright.base.tensors import dtype_name, is_strided
from kernelwright.ops.linear.formats import (
    BLOCK,
    FORMATS,
    GROUP,
    INT4,
    INT8,
    MOST_COLUMNS,
    SPARSE,
    format_named,
)
from kernelwright.ops.linear.weights import FLOATS, TENSORS, Weight


class _Field(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[tuple[int, ...], ...] | None  # None if the content decides
    optional: bool = False


def _fields(weight: Weight) -> dict[str, _Field]:
    rows, columns = weight.rows, weight.columns
    single, byte = (torch.float32,), (torch.uint8,)
    smoothing = _Field(single, ((columns,),), optional=True)
    if weight.storage == SPARSE:
        codes = _Field(byte, ((rows, rounded_up(columns, 8) // 8),))
        return {"codes": codes, "values": _Field(FLOATS[:2], None)}
    if weight.storage == INT8:
        codes = _Field((torch.int8,), ((rows, columns),))
        return {"codes": codes, "scales": _Field(single, ((rows, 1),)), "smoothing": smoothing}
    width = rounded_up(columns, GROUP if weight.storage == INT4 else BLOCK)
    codes = _Field(byte, ((rows, width // 2),))
    if weight.storage == INT4:
        scales = _Field((torch.bfloat16,), ((rows, width // GROUP), (rows, 1)))
        return {"codes": codes, "scales": scales, "smoothing": smoothing}
    fields = {
        "codes": codes,
        "scales": _Field((torch.float8_e4m3fn,), ((rows, width // BLOCK),)),
        "outer_scales": _Field(single, ((rows,),)),
    }
    if FORMATS[weight.format].activation_bits:
        fields["input_scale"] = _Field(single, ((1,),), optional=True)
    return fields


def check_weight(weight: Weight) -> None:
    storage, columns = format_named(weight.format).storage, weight.columns
    if type(columns) is not int or not 0 < columns <= MOST_COLUMNS:
        raise BadInput(f"a weight may have 1 to {MOST_COLUMNS} columns, not {columns!r}")
    if not isinstance(weight.codes, Tensor) or weight.codes.dim() != 2 or not weight.rows:
        raise BadInput("codes must be a matrix with at least one row")
    if not isinstance(weight.rotated, bool) or (weight.rotated and storage != INT4):
        raise BadInput(f"{weight.format} cannot have rotated={weight.rotated!r}")
    fields = _fields(weight)
    for name in TENSORS:
        tensor, field = getattr(weight, name), fields.get(name)
        if tensor is None:
            if field and not field.optional:
                raise BadInput(f"{weight.format} needs {name}")
        elif field is None:
            raise BadInput(f"{weight.format} has no {name}")
        else:
            _check_field(name, tensor, field, weight.codes.device)
    _check_content(weight)


def _check_field(name: str, tensor: Tensor, field: _Field, device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.is_meta or not is_strided(tensor):
        raise BadInput(f"{name} must be a dense tensor that holds values")
    if tensor.dtype not in field.dtypes:
        wanted = " or ".join(map(dtype_name, field.dtypes))
        raise BadInput(f"{name} must be {wanted}, not {dtype_name(tensor.dtype)}")
    if field.shapes and tensor.shape not in field.shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(field.shapes))
        raise BadInput(f"{name} must have the shape {wanted}, not {list(tensor.shape)}")
    if tensor.device != device:
        raise BadInput(f"{name} is on {tensor.device}, and codes on {device}")


def _check_content(weight: Weight) -> None:
    if weight.scales is not None:
        scales = weight.scales.float()
        if not scales.isfinite().all() or scales.signbit().any():
            raise BadInput("scales must be finite and not negative")
    for name in ("outer_scales", "input_scale", "smoothing"):
        factors = getattr(weight, name)
        if factors is not None and not (factors.isfinite() & (factors > 0)).all():
            raise BadInput(f"{name} must be finite and positive")
    if weight.values is not None:
        count = sum(int((weight.codes & 1 << bit).count_nonzero()) for bit in range(8))
        if weight.values.shape != (count,):
            found = list(weight.values.shape)
            raise BadInput(f"codes mark {count} values, but values has the shape {found}")
        if not weight.values.isfinite().all():
            raise BadInput("values holds a NaN or an infinity")
    if weight.storage != INT8 and not weight.rotated:  # a rotation fills the padding
        bits = 1 if weight.storage == SPARSE else 4
        byte, used_bits = divmod(weight.columns * bits, 8)
        padding = weight.codes[:, byte:]
        if (padding[:, :1] >> used_bits).any() or padding[:, 1:].any():
            raise BadInput(f"codes must be zero after the last of {weight.columns} columns")
