"""Each operation of a tail against PyTorch, at the values where its definition has corners."""

import math

import pytest
import torch
import torch.nn.functional as F

from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.runtime.build import compile_kernel
from tests.support import check, region_of, run, sites_of

SIZES = [0.0, 1e-3, 0.49999997, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 7.25, 2.0**23 + 1, 1e30, math.inf]
CORNERS = [*SIZES, *(-size for size in SIZES[1:]), math.nan]


def fused(function, x, *others):
    """The kernels' result for ``function`` behind a product that passes ``x`` on unchanged."""
    one = x.new_ones(1, 1)
    region, inputs = region_of(
        lambda x, w, *rest: function(x @ w, *rest), (x[:, None], one, *others)
    )
    program = generate(region, Schedule.parse("tile(32,16,16)"))
    for kernel in program.kernels:
        compile_kernel(kernel, 90)
    [got] = run(program, inputs)
    return got


POINTWISE = {
    "sign": torch.sign,
    "round": torch.round,
    "trunc": torch.trunc,
    "frac": torch.frac,
    "log10": torch.log10,
    "softshrink": F.softshrink,
    "nan_to_num": torch.nan_to_num,
    "nan_to_num with values": lambda h: h.nan_to_num(-1.0, 0.0, -5.0),
    "isnan": torch.isnan,
    "isinf": torch.isinf,
    "isfinite": torch.isfinite,
    "constants": lambda h: torch.where(h > 0, torch.full_like(h, 3), torch.ones_like(h)),
    "zeros_like": lambda h: torch.max(h, torch.zeros_like(h)),
    "synonyms": lambda h: torch.special.expit(h.negative().absolute()) * h.less(1),
    "odd power": lambda h: h**-3,
    "fractional power": lambda h: h**1.25,
    "power of a number": lambda h: 0.5**h,
}


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_operations_at_their_corners(name, device):
    x = torch.tensor(CORNERS, device=device)
    got, expected = fused(POINTWISE[name], x), POINTWISE[name](x[:, None])
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-37, equal_nan=True)


def test_a_power_of_two_tensors_at_every_pair_of_corners(device):
    x = torch.tensor(CORNERS, device=device)
    got, expected = fused(torch.pow, x, x), (x[:, None].double() ** x.double()).float()
    torch.testing.assert_close(got, expected, rtol=2e-5, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_lerp_is_exact_at_both_ends(weight, device):
    x, end = torch.randn(20, device=device) * 1e4, torch.randn(20, 1, device=device)
    got = fused(lambda h, end: torch.lerp(h, end, weight), x, end)
    assert torch.equal(got, end if weight else x[:, None])


def test_a_guard_against_overflow_sees_float16_overflow(device):
    x = torch.tensor([1.0, 1000.0, -1000.0], dtype=torch.float16, device=device)
    assert fused(lambda h: (h * 100).nan_to_num(), x).flatten().tolist() == [100, 65504, -65504]
    assert fused(lambda h: (h * 100).isinf(), x).flatten().tolist() == [False, True, True]


TAILS = {
    "normalize": lambda h, _: F.normalize(h),
    "norm of order 1": lambda h, _: h.norm(1, dim=(2, 3)),
    "norm of order infinity": lambda h, _: torch.linalg.norm(h, math.inf, dim=1, keepdim=True),
    "rms_norm": lambda h, other: F.rms_norm(h * 3e-4, (8,), other),
    "var_mean": lambda h, _: torch.var_mean(h, 1),
    "std_mean": lambda h, _: torch.std_mean(h, (2, 3), correction=0),
    "unused indices": lambda h, _: F.max_pool2d(h, 2, return_indices=True)[0],
    "expanded gate": lambda h, _: h * h.mean((2, 3), True).sigmoid().expand_as(h),
    "borrowed type": lambda h, other: h.half() * other.type_as(h.half()),
    "lerp": lambda h, other: torch.lerp(h, h.tan().tanh(), other),
    "dropout in evaluation": lambda h, _: F.dropout(h, training=False).relu(),
}


def convolution(device):
    shapes = (2, 4, 10, 10), (6, 4, 3, 3), (8,)
    return [torch.randn(shape, device=device) / 3 for shape in shapes]


@pytest.mark.parametrize("name", TAILS)
def test_tails_fuse_to_their_end(name, device):
    def function(x, weight, other):
        return TAILS[name](F.conv2d(x, weight), other)

    check(*region_of(function, convolution(device)), "tile(32,16,16)")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_instance_norm_updates_its_running_statistics(dtype, device):
    def function(x, weight, mean, var):
        return F.instance_norm(F.conv2d(x, weight), mean, var, momentum=0.3).relu()

    x, weight, _ = convolution(device)
    given = [t.to(dtype) for t in (x, weight, *torch.rand(2, 6, device=device))]
    aten, [site], _ = sites_of(function, given)
    assert (len(site.outputs), site.stopped_by) == (3, None)
    ours, theirs = ([t.clone() for t in given] for _ in range(2))
    torch.fx.GraphModule({}, aten.graph)(*ours)
    function(*theirs)
    torch.testing.assert_close(ours, theirs, rtol=4 * torch.finfo(dtype).eps, atol=1e-6)
    check(*region_of(function, given), "tile(32,16,16)")


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (lambda h: torch.linalg.norm(h, 1, dim=(2, 3)), "a matrix norm"),
        (lambda h: h.norm(3, dim=1), "order 3"),
        (lambda h: h.round(decimals=2), "round"),
        (lambda h: F.max_pool2d(h, 2, return_indices=True), "indices"),
        (lambda h: h.mean(1, True).expand_as(h).relu().sum(1), "expand"),
    ],
)
def test_lookalikes_are_left_to_pytorch(tail, reason):
    _, [site], _ = sites_of(lambda x, w, _: tail(F.conv2d(x, w)), convolution("cpu"))
    assert reason in site.stopped_by


def test_an_expansion_that_decides_the_dtype_is_kept():
    def function(x, scalar):
        return x * scalar.expand_as(x)

    inputs = torch.ones(3, dtype=torch.float16), torch.tensor(2.0)
    aten, _, _ = sites_of(function, inputs)
    [got] = torch.fx.GraphModule({}, aten.graph)(*inputs)
    assert got.dtype == torch.float32
