"""The probe's reasoning, on simulated units."""

import random

import pytest
import torch

from kernelwright.measure.hardware import verdicts
from kernelwright.measure.hardware.accumulators import accumulation, input_precision
from kernelwright.measure.hardware.formats import FORMATS
from kernelwright.measure.hardware.gate import WrongResult
from kernelwright.measure.hardware.layouts import reconstruct
from tests.measure.simulated import ROUNDINGS, adder, cut, unit_with


def test_a_truncating_accumulator_of_13_bits_is_found_behind_its_promotion_and_a_narrow_output():
    unit = adder(13, "toward zero", block=32, promotes=128)

    def product(left, right):
        factors = (each.to(torch.float8_e4m3fn).double() for each in (left, right))
        return unit(*factors).bfloat16().double()

    assert accumulation(product, 1024, 30) == {
        "accumulator bits": 13,
        "alignment bits": 13,
        "accumulator rounding": "toward zero",
        "promoted after": 128,
        "promoted bits": 23,
    }


@pytest.mark.parametrize("seed", range(20))
def test_random_adders_are_found_out(seed):
    rng = random.Random(seed)
    bits, rounding, block = rng.randint(5, 25), rng.choice([*ROUNDINGS]), rng.choice([1, 4, 16])
    extra = rng.randint(2, 4) * (block > 1)
    assert accumulation(adder(bits, rounding, block, extra), 64, 30) == {
        "accumulator bits": bits,
        "alignment bits": bits + extra,
        "accumulator rounding": rounding,
    }


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_unit_that_cuts_its_factors_is_found_out(rounding):
    found = input_precision(lambda left, right: cut(left, 10, rounding) @ right.T, 8, 23)
    assert found == {"input bits": 10, "input rounding": rounding}


def test_whole_factors_have_no_rounding():
    assert input_precision(lambda left, right: left @ right.T, 8, 7) == {"input bits": 7}


@pytest.mark.parametrize("factor", [0, 2, torch.nan])
def test_a_broken_product_gives_no_width(factor):
    with pytest.raises(WrongResult, match="any unit can hold"):
        accumulation(lambda left, right: factor * left @ right.T, 16, 30)


def shuffled(shape):
    m, n, k = shape
    return [torch.randperm(size) for size in (m * k, n * k, m * n)]


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_is_found_but_for_the_names_of_its_rows_columns_and_steps(seed):
    torch.manual_seed(seed)
    _, n, k = shape = tuple(random.Random(seed).choices([2, 4, 8, 16], k=3))
    hidden = shuffled(shape)
    layout = reconstruct(unit := unit_with(shape, *hidden), shape)
    for found, true, width in zip((layout.a, layout.b, layout.c), hidden, (k, k, n), strict=True):
        for ours, theirs in ((found // width, true // width), (found % width, true % width)):
            assert torch.equal(ours[:, None] == ours, theirs[:, None] == theirs)
    left, right = torch.randn(19, 37).double(), torch.randn(5, 37).double()
    torch.testing.assert_close(layout.product(unit, left, right), left @ right.T)


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        (lambda unit, a, b: unit(a, b) * torch.nan, "neither 0 nor 1"),
        (lambda unit, a, b: unit(a, b) * (torch.arange(16) != 3), "each pair"),
        (lambda unit, a, b: unit(a[..., [1, *range(1, 16)]], b), "slots of A"),
        (lambda unit, a, b: unit(a.abs(), b), "product through"),
    ],
)
def test_a_flawed_unit_gives_no_layout(flaw, reason):
    unit = unit_with((4, 4, 4), *shuffled((4, 4, 4)))
    with pytest.raises(WrongResult, match=reason):
        reconstruct(lambda a, b: flaw(unit, a, b), (4, 4, 4))


@pytest.mark.parametrize(
    ("dtype", "over_float16", "over_loop", "code", "expected"),
    [
        ("float8_e4m3fn", 1.9, 20, "QGMMA.64x256x32.F32.E4M3.E4M3 R24, gdesc[UR4]", "accelerated"),
        ("float8_e4m3fn", 0.94, 9, "F2FP.F16.E4M3.UNPACK_B; HMMA.16816.F32 R4", "emulated"),
        ("float8_e4m3fn", 0.94, 9, "QMMA.16832.F32.E4M3.E4M3 R4", "inconclusive"),
        ("float8_e4m3fn", 1.9, 20, "HMMA.16816.F32 R4", "inconclusive"),
        ("int4", 0.05, 0.5, "IMMA.16832.S8.S8 R4", "emulated"),
        ("tf32", 0.5, 1.0, "HMMA.1688.F32.TF32 R4", "inconclusive"),
        ("float64", 0.09, 2.0, "DMMA.16x8x8 R4", "accelerated"),
        ("float32", 0.06, 0.7, "HFMA2.MMA R1; FFMA R4", "plain"),
        ("float32", 0.06, 3.0, "FFMA R4", "inconclusive"),
    ],
)
def test_a_verdict_needs_all_three_signals(dtype, over_float16, over_loop, code, expected):
    signals = [
        verdicts.against_float16(FORMATS[dtype], over_float16),
        verdicts.against_multiply_adds(over_loop),
        verdicts.in_machine_code(FORMATS[dtype], code),
    ]
    assert verdicts.verdict(signals) == expected


@pytest.mark.parametrize(
    ("ratio", "features", "expected"),
    [
        (4.0, {"amx_bf16"}, "accelerated"),
        (0.3, {"avx2"}, "emulated"),
        (0.3, {"amx_bf16"}, "inconclusive"),
    ],
)
def test_a_cpu_is_judged_by_its_rate_and_its_features(ratio, features, expected):
    assert verdicts.verdict(verdicts.cpu_signals(FORMATS["bfloat16"], ratio, features)) == expected
