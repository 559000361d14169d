from dataclasses import replace

import pytest
import torch

from kernelwright.base.errors import BadInput
from kernelwright.ops.linear.formats import FORMATS
from kernelwright.ops.linear.validation import check_weight
from kernelwright.ops.linear.weights import quantize


def weight_of(format, columns=203, **options):
    return quantize(torch.randn(5, columns).relu().bfloat16(), format, **options)


def first_set(tensor, value):
    changed = tensor.float()
    changed.view(-1)[0] = value
    return changed.to(tensor.dtype)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("columns", [1, 128, 203])
def test_what_quantize_makes_is_valid_and_near_the_original(format, columns):
    dense = torch.randn(5, columns).bfloat16()
    dense[2] = 0
    weight = quantize(dense, format, rotate=False)
    check_weight(weight)
    assert (weight.dequantized()[:, :columns] - dense).norm() <= 0.15 * dense.norm()


@pytest.mark.parametrize(
    ("format", "field", "change", "message"),
    [
        ("int8", "format", lambda _: "int3", "format must be one of"),
        ("int8", "columns", lambda _: 0, "1 to 65536 columns"),
        ("int8", "columns", lambda _: 204, r"codes must have the shape \[5, 204\]"),
        ("int8", "codes", lambda codes: codes[0], "codes must be a matrix"),
        ("int8", "codes", lambda codes: codes.byte(), "codes must be int8, not uint8"),
        ("int8", "scales", lambda _: None, "int8 needs scales"),
        ("int8", "scales", lambda scales: scales[:, 0], "scales must have the shape"),
        ("int8", "scales", lambda scales: scales.to("meta"), "holds values"),
        ("int8", "scales", lambda scales: first_set(scales, -1), "not negative"),
        ("int8", "smoothing", lambda _: torch.zeros(203), "smoothing must be finite and positive"),
        ("int8", "rotated", lambda _: True, "int8 cannot have rotated=True"),
        ("w4a8", "scales", lambda scales: scales.repeat(1, 2), r"\[5, 2\] or \[5, 1\]"),
        ("w4a8", "scales", lambda scales: first_set(scales, torch.inf), "finite"),
        ("w4a8", "rotated", lambda _: False, "zero after the last"),
        ("nvfp4", "scales", lambda scales: first_set(scales, torch.nan), "finite"),
        ("nvfp4", "outer_scales", lambda outer: first_set(outer, 0), "positive"),
        ("nvfp4", "input_scale", lambda _: torch.ones(1), "nvfp4 has no input_scale"),
        ("nvfp4-a4", "input_scale", lambda _: torch.ones(()), "must have the shape"),
        ("sparse", "values", lambda values: values[1:], "codes mark"),
        ("sparse", "values", lambda values: values.float(), "bfloat16 or float16"),
        ("sparse", "values", lambda values: first_set(values, torch.nan), "NaN"),
    ],
)
def test_a_damaged_weight_is_refused(format, field, change, message):
    weight = weight_of(format)
    with pytest.raises(BadInput, match=message):
        check_weight(replace(weight, **{field: change(getattr(weight, field))}))


def test_a_sparse_bit_in_the_padding_is_refused():
    weight = quantize(torch.ones(2, 11).bfloat16(), "sparse")
    with pytest.raises(BadInput, match="zero after the last of 10 columns"):
        check_weight(replace(weight, columns=10))


@pytest.mark.parametrize(("group_size", "most"), [(128, 0.104), (-1, 0.112)])
def test_int4_clips_for_less_error_than_plain_rounding(group_size, most):
    dense = torch.randn(64, 1024)  # with a scale of a seventh of the peak: 0.117 and 0.142
    weight = quantize(dense, "w4a8", group_size=group_size, rotate=False)
    assert (weight.dequantized() - dense).norm() < most * dense.norm()
    assert (weight.integers().min(), weight.integers().max()) == (-8, 7)
