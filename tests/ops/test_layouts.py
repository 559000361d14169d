"""Every layout holds its weight exactly."""

import random

import pytest
import torch

from kernelwright.ops.linear import bands
from kernelwright.ops.linear.formats import LOSSY
from kernelwright.ops.linear.packed import BITMAP, DENSE, THREE_LAYERS, packed, unpacked
from kernelwright.ops.linear.weights import TENSORS, quantize
from tests.ops.linear_support import drawn


def assert_same(one, other):
    assert (one.format, one.columns, one.rotated) == (other.format, other.columns, other.rotated)
    for name in TENSORS:
        a, b = getattr(one, name), getattr(other, name)
        assert a is b is None or (a.dtype == b.dtype and torch.equal(a.float(), b.float())), name


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(bands, "CHUNK", 10_000)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format", LOSSY)
def test_quantized_round_trip(format, seed):
    draw = random.Random(seed)
    dense = drawn(draw.randint(1, 100), draw.randint(1, 400), "cpu")
    keywords = {"group_size": draw.choice([128, -1])} if format[0] == "w" else {}
    weight = quantize(dense, format, **keywords)
    assert_same(unpacked(*packed(weight)), weight)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("layout", [BITMAP, THREE_LAYERS, DENSE])
def test_sparse_round_trip(device, layout, seed):
    draw = random.Random(seed)
    rows, columns = draw.randint(1, 100), draw.randint(1, 400)
    uneven = [torch.rand(rows, 1), torch.rand(columns), torch.arange(columns) // 4 % 2]
    zeros = [0.0, 0.3, 0.5, 0.7, 0.95, 1.0, *uneven][seed % 9]
    weight = quantize(drawn(rows, columns, device, zeros=zeros), "sparse")
    assert_same(unpacked(*packed(weight, layout)), weight)


def test_most_of_the_surplus_fills_slots():
    matrix, _ = packed(quantize(drawn(128, 1024, "cpu", zeros=0.5), "sparse"), THREE_LAYERS)
    listed = matrix.records.view(torch.int32)[matrix.offsets[:-1] * 4 + 640].sum()
    assert 0 < listed < 0.2 * 0.375 / 4 * 128 * 1024  # a quartet's mean surplus is 0.375


@pytest.mark.parametrize(("zeros", "layout"), [(0.0, DENSE), (0.5, BITMAP), (0.9, BITMAP)])
def test_the_layout_follows_the_density(zeros, layout):
    assert packed(quantize(drawn(64, 512, "cpu", zeros=zeros), "sparse"))[0].layout == layout
