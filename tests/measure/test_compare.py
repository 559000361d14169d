import math

import pytest
import torch

from kernelwright.measure import compare as comparing
from kernelwright.measure.compare import compare


@pytest.fixture
def exact():
    return torch.randn(64, 100, dtype=torch.float64)


def test_another_order_of_summation_passes():
    a, b = torch.randn(32, 512), torch.randn(512, 32)
    assert compare(a.flip(1) @ b.flip(0), a @ b, a.double() @ b.double()).failure is None


@pytest.mark.parametrize("chunk", [2**26, 7])
def test_one_wrong_element_fails_and_is_located(exact, chunk, monkeypatch):
    monkeypatch.setattr(comparing, "CHUNK_ELEMENTS", chunk)
    got = exact.float()
    got[40, 93] += 1e-3
    assert "[40, 93]" in compare(got, exact.float(), exact).failure


def test_a_narrower_type_fails(exact):
    assert compare(exact.bfloat16().float(), exact.half().float(), exact).failure


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (math.nan, 1.0),
        (1.0, math.nan),
        (math.inf, -math.inf),
        (0.0, math.inf),
        (math.inf, math.nan),
    ],
)
def test_non_finite_values_must_agree(exact, ours, theirs):
    exact[3, 4] = theirs
    got = exact.float()
    assert compare(got, exact.float(), exact).failure is None
    got[3, 4] = ours
    assert "[3, 4]" in compare(got, exact.float(), exact).failure


@pytest.mark.parametrize("chunk", [2**26, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("beyond", [1e40, -1e200])
def test_an_overflow_hides_no_error_beside_it(exact, beyond, dtype, chunk, monkeypatch):
    monkeypatch.setattr(comparing, "CHUNK_ELEMENTS", chunk)
    exact[3, 4] = beyond
    got = exact.to(dtype)
    assert compare(got, exact.to(dtype), exact).failure is None
    got[40, 3] += 1
    assert compare(got, exact.to(dtype), exact).index == [40, 3]


def test_shape_and_dtype_must_agree(exact):
    assert "shape" in compare(exact.float()[:1], exact.float(), exact).failure
    assert "dtype" in compare(exact, exact.float(), exact).failure


def test_integers_are_exact():
    reference = torch.arange(10)
    assert compare(reference.clone(), reference, reference).failure is None
    assert compare(reference.clamp(max=8), reference, reference).failure


@pytest.mark.parametrize("chunk", [2**26, 700])
@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_fill_value_hides_no_error_beside_it(exact, fill, chunk, monkeypatch):
    monkeypatch.setattr(comparing, "CHUNK_ELEMENTS", chunk)
    exact += torch.full_like(exact, fill).triu(1)
    got = exact.float().nextafter(torch.zeros(()))
    assert compare(got, exact.float(), exact).failure is None
    got[40, 3] += 1e-3
    assert compare(got, exact.float(), exact).index == [40, 3]


def test_large_values_that_are_no_fill_set_the_scale():
    points = torch.randn(64, 256) * 64
    squares = points.square().sum(1)
    expanded = squares[:, None] + squares - 2 * points @ points.T
    direct, exact = ((p[:, None] - p).square().sum(2) for p in (points, points.double()))
    assert expanded.diagonal().abs().max() > 0.01
    assert compare(expanded, direct, exact).failure is None
