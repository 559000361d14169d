"""Strict float32 as three products in TF32."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import Target
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.space import starting_points
from kernelwright.runtime.build import compile_kernel
from kernelwright.search.candidates import Proposer
from tests.support import TF32, region_of, run

PACKS = ["", "pack_input", "pack_weight swap", "pack_input pack_weight resident(2)"]


@pytest.fixture(autouse=True)
def tensor_cores_truncate():
    """The interpreter would multiply in float32, so that a missing part could not show."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot

    def truncating(builder, a, b, *rest):
        a, b = (
            TensorHandle((x.data.view("int32") & -0x2000).view("float32"), x.dtype) for x in (a, b)
        )
        return dot(builder, a, b, *rest)

    with mock.patch.object(InterpreterBuilder, "create_dot", truncating):
        yield


def product(x, weight, steps):
    region, inputs = region_of(F.linear, (x, weight))
    return run(generate(region, Schedule.parse(f"tile(64,32,32) {steps}")), inputs)[0]


@pytest.mark.parametrize("steps", PACKS)
@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_its_error_is_that_of_float32(steps, draw, device):
    # On a card, a resident factor must fit in shared memory.
    depth = 100 if "resident" in steps and device.type == "cuda" else 500
    x, weight = draw(70, depth, device=device), draw(40, depth, device=device)
    exact = F.linear(x.double(), weight.double())
    error = (product(x, weight, f"triple {steps}") - exact).norm() / exact.norm()
    assert error < 5e-7  # one pass in TF32 has 3e-4


@pytest.mark.gpu
@pytest.mark.parametrize("steps", PACKS[:3])
def test_its_results_do_not_all_shrink(steps):
    x, weight = torch.randn(512, 2048, device="cuda"), torch.randn(512, 2048, device="cuda")
    exact = F.linear(x.double(), weight.double())
    error = product(x, weight, f"triple {steps}") - exact
    assert abs((error * exact).sum() / exact.square().sum()) < 2**-24


@pytest.mark.parametrize("steps", PACKS)
def test_picking_values_of_23_bits_is_exact(steps, device):
    x = torch.randint(-(2**23), 2**23, (70, 40), device=device).float()
    assert torch.equal(product(x, torch.eye(40, device=device), f"triple {steps}"), x)


@pytest.mark.parametrize("steps", PACKS)
def test_infinity_keeps_its_sign_and_the_largest_value_stays_finite(steps, device):
    x, weight = torch.randn(4, 40, device=device), torch.rand(40, 40, device=device) - 0.5
    x[:, 3] = torch.tensor([math.inf, -math.inf, math.nan, torch.finfo(torch.float32).min])
    weight[0, 3] = 0
    exact = F.linear(x.double(), weight.double()).float()
    got = product(x, weight, f"triple {steps}")
    torch.testing.assert_close(got, exact, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("steps", PACKS)
def test_factors_of_any_bits_come_through(steps, device):
    draws = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (200,), generator=draws).int()
    edges = [0x7F7FE000, 0x7F7FEFFF, 0x7F7FF000, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FC00000]
    edges += [0x7FFFFFFF] * (device.type == "cuda")  # a card's own NaN, which would carry
    bits[: len(edges)] = torch.tensor(edges)
    x, weight = torch.zeros(400, 40, device=device), torch.ones(40, 40, device=device) / 2
    x[:, 5] = torch.cat([bits, bits ^ -(2**31)]).view(torch.float32)
    got = product(x, weight, f"triple {steps}")
    torch.testing.assert_close(got[:, 0], x[:, 5] / 2, rtol=2**-21, atol=1e-37, equal_nan=True)


def test_it_is_not_offered_for_a_sum_that_float32_does_better():
    region, _ = region_of(F.linear, (torch.empty(1024, 64), torch.empty(1024, 64)))
    assert not any(schedule.triple for schedule in starting_points(region.computation))


def test_it_is_the_first_choice_for_a_large_strict_product_and_illegal_elsewhere():
    inputs = torch.empty(1024, 2048), torch.empty(2048, 2048)
    strict, rounded = region_of(F.linear, inputs)[0], region_of(F.linear, inputs, TF32)[0]
    first = Proposer(strict, Target.named("sm_90")).propose({}, None)
    assert "triple" in first.name
    assert "wgmma" in compile_kernel(first.program.kernels[-1], 90).asm["ptx"]
    with pytest.raises(IllegalSchedule, match="strict float32"):
        generate(rounded, Schedule.parse(first.name))
