"""Generated kernels against float64: interpreted on the CPU, and compiled on a GPU."""

import math
import os
import random
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen import writer
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.runtime.build import compile_kernel, resources
from tests.compiler.random_regions import RandomModel, random_schedule
from tests.support import STRICT, TF32, check, region_of, run, sites_of

SEEDS = int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", "24"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_regions_with_random_schedules(seed, device):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
    settings = rng.choice([STRICT, TF32])
    while True:
        model = RandomModel(rng, device, dtype, network=seed % 2)
        _, sites, _ = sites_of(model, model.inputs, settings)
        if not sites[0].stopped_by:
            break
    region, inputs = region_of(model, model.inputs, settings)
    for _ in range(20):
        schedule = random_schedule(rng, region.computation.anchor)
        if region.computation.is_strict and not schedule.direct:
            schedule = replace(schedule, triple=seed % 4 < 2)
        try:
            program = generate(region, schedule)
        except IllegalSchedule:
            continue
        used = (resources(compile_kernel(kernel, 90)) for kernel in program.kernels)
        if device.type == "cpu" or all(each.shared_bytes < 100_000 for each in used):
            check(region, inputs, schedule, settings)
            return
    pytest.fail(f"no schedule fits {region.operations}")


@pytest.mark.parametrize(("scale", "kept"), [(1e6, "float32"), (1e-9, "float32"), (None, None)])
def test_a_value_waits_in_16_bits_only_if_eager_narrows_it(scale, kept, device):
    def function(x, weight):
        h = F.conv2d(x, weight).float()
        if scale is None:
            return (h / h.abs().mean((2, 3), keepdim=True)).half()
        wide = h * scale
        return (wide / (h.abs().mean((2, 3), keepdim=True) * scale)).half()

    region, inputs = region_of(function, [each.half() for each in convolution(device)])
    launcher = check(region, inputs, "tile(16,16,16) split").launcher
    buffer = re.search(r"kept = .*torch\.(\w+)", launcher)
    assert (buffer and buffer[1]) == kept


@pytest.mark.parametrize("compare", [torch.eq, torch.ge])
def test_a_value_that_waited_in_16_bits_still_equals_its_extreme(compare, device):
    def function(x, weight):
        h = F.conv2d(x, weight)
        return torch.where(compare(h, h.amax((2, 3), keepdim=True)), h, 0)

    region, inputs = region_of(function, [each.half() for each in convolution(device)])
    [peaks] = run(generate(region, Schedule.parse("tile(16,16,16) split")), inputs)
    assert peaks.flatten(2).any(2).all()


def convolution(device, transposed=False):
    shape = (4, 6, 3, 3) if transposed else (6, 4, 3, 3)
    return torch.randn(2, 4, 10, 10, device=device), torch.randn(shape, device=device) / 6


TAILS = {
    "relu": F.relu,
    "clamp": lambda h: h.clamp(-1, 1),
    "gelu": F.gelu,
    "mish": F.mish,
    "softplus": F.softplus,
    "min": lambda h: h.amin(1),
    "softmax": lambda h: h.softmax(1),
    "logsumexp": lambda h: h.logsumexp((2, 3)),
    "max_pool": lambda h: F.max_pool2d(h, 2),
    "group_norm": lambda h: F.group_norm(h, 2),
}


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("tail", TAILS)
def test_nan_and_infinity_land_where_eager_puts_them(tail, value, device):
    x, weight = convolution(device)
    x[0, 1, 4, 5] = value
    region, inputs = region_of(lambda x, w: TAILS[tail](F.conv2d(x, w)), (x, weight), TF32)
    check(region, inputs, "tile(64,16,32)", TF32)


@pytest.mark.parametrize("transposed", [False, True])
def test_merged_outputs_do_not_spread_nan_to_their_neighbours(transposed, device):
    x, weight = convolution(device, transposed)
    x[1, 2, 4, 4] = math.nan
    function = (lambda x, w: F.conv_transpose2d(x, w, stride=2)) if transposed else F.conv2d
    region, inputs = region_of(function, (x, weight))
    [got] = run(generate(region, Schedule.parse("tile(64,32,16) merge(2,2)")), inputs)
    assert got.isnan().sum() == 6 * 3 * 3


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_merged_outputs_of_an_image_in_place_keep_nan_and_infinity_to_themselves(seed, device):
    rng, transposed = random.Random(seed), seed % 3 > 0
    dtype, settings = rng.choice(
        [(torch.float32, TF32), (torch.float32, STRICT), (torch.half, TF32)]
    )
    stride = [rng.choice([1, 2]), rng.choice([2, 3, 5] if transposed else [1, 2])]
    groups, dilation = rng.choice([1, 2]), [1, rng.choice([1, 2])]
    shape = (8, 4 // groups, 3, 3) if transposed else (4, 8 // groups, 3, 3)
    x, weight = (torch.randn(each, device=device, dtype=dtype) for each in ((2, 8, 5, 9), shape))
    x = x.contiguous(memory_format=torch.channels_last) if rng.random() < 0.5 else x
    x[0, 1, 2, 0], x[1, 6, 4, 8] = math.nan, math.inf

    def function(x, weight):
        x = x * 2 + 1 if seed % 2 else x
        return torch.convolution(
            x, weight, None, stride, [1, 1], dilation, transposed, [0, 0], groups
        )

    region, inputs = region_of(function, (x, weight), settings)
    schedule = Schedule(
        (32, 32, 16),
        swap=rng.random() < 0.5,
        merge=tuple(stride) if transposed else (1, 2),
        unpacked=True,
        triple=region.computation.is_strict and rng.random() < 0.5,
    )
    program = generate(region, schedule)
    assert not any("pack_image" in kernel.name for kernel in program.kernels)
    [got], expected = run(program, inputs), function(x.cpu().double(), weight.cpu().double())
    torch.testing.assert_close(got.cpu().double(), expected, rtol=0.01, atol=0.05, equal_nan=True)
    for kernel in program.kernels:
        compile_kernel(kernel, 90)


def test_batch_norm_in_training_updates_its_statistics(device):
    def function(x, weight, mean, var):
        return F.batch_norm(F.conv2d(x, weight), mean, var, training=True, momentum=0.3)

    given = (*convolution(device), torch.randn(6, device=device), torch.rand(6, device=device))
    region, inputs = region_of(function, given)
    assert len(region.outputs) == 3
    check(region, inputs, "tile(32,16,16)")


@pytest.mark.parametrize("tail", [lambda h: h, F.gelu, lambda h: F.layer_norm(h, (21,))])
def test_programs_share_a_depth_that_they_do_not_divide(tail, device):
    given = [torch.randn(shape, device=device) for shape in ((19, 150), (21, 150))]
    region, inputs = region_of(lambda x, weight: tail(F.linear(x, weight)), given)
    product, sweep = check(region, inputs, "tile(16,16,16) parts(4) overlap").kernels
    assert product.options["launch_pdl"] and sweep.options["launch_pdl"]
    with pytest.raises(IllegalSchedule, match="too short"):
        generate(region, Schedule.parse("tile(16,16,64) parts(4)"))


def test_norm_statistics_survive_a_large_mean(device):
    def function(x, weight):
        return F.instance_norm(F.conv2d(x, weight) + 300.0)

    check(*region_of(function, convolution(device)), "tile(16,16,16) split")


def test_recomputing_stores_no_intermediate(device):
    def function(x, weight):
        return F.max_pool2d(F.group_norm(F.conv2d(x, weight), 2), 2)

    region, inputs = region_of(function, convolution(device))
    assert "kept" in check(region, inputs, "tile(16,16,16) split").launcher
    assert "kept" not in check(region, inputs, "tile(16,16,16) split recompute").launcher


def test_an_operand_that_brings_back_a_reduced_axis_stays_in_the_product(device):
    def function(x, weight, gain):
        h = F.linear(x, weight)
        return h * (gain * (h * h).mean(1, keepdim=True).rsqrt())

    given = [torch.randn(shape, device=device) for shape in ((20, 16), (24, 16), (24,))]
    assert len(check(*region_of(function, given), "tile(32,32,16)").kernels) == 1


@pytest.mark.parametrize("shape", [(20, 40), (7, 1, 1), (3, 2, 1, 40), (1, 24, 1, 1)])
def test_an_operand_that_adds_axes_does_not_repeat_the_product(shape, device):
    def function(x, weight, other):
        return (F.linear(x, weight).amin(1, keepdim=True) + other).tanh()

    given = [torch.randn(each, device=device) for each in ((20, 16), (24, 16), shape)]
    product, sweep = check(*region_of(function, given), "tile(32,32,16)").kernels
    assert "tanh" in sweep.source
    assert "tanh" not in product.source


def test_tf32_factors_are_rounded_and_not_truncated(device):
    # Truncation would lose 2**-11 or so from every positive factor.
    x, weight = (torch.rand(64, 256, device=device) + 1 for _ in range(2))
    region, inputs = region_of(F.linear, (x, weight), TF32)
    [got] = run(generate(region, Schedule()), inputs)
    bias = (got.double() / F.linear(x.double(), weight.double()) - 1).mean()
    assert abs(bias) < 3e-5


@pytest.mark.parametrize("transposed", [False, True])
def test_the_64_bit_form_is_right(transposed, device, monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_32_BIT_REACH", 0)

    def function(x, weight):
        h = F.conv_transpose2d(x, weight, stride=2) if transposed else F.conv2d(x, weight)
        return F.avg_pool2d(F.group_norm(h, 3), 3, 2)

    program = check(*region_of(function, convolution(device, transposed)), "tile(32,16,16) split")
    assert all("int64" in kernel.source for kernel in program.kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("anchor", ["conv", "linear"])
def test_tensors_past_two_to_the_31_elements(anchor):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free memory")
    half = {"device": "cuda", "dtype": torch.float16}
    if anchor == "conv":
        x, weight = torch.randn(130, 16, 1024, 1024, **half), torch.randn(16, 16, 3, 3, **half) / 12
        function, schedule = lambda x, w: F.conv2d(x, w, padding=1).relu(), "tile(128,16,64)"
    else:
        x, weight = torch.randn(130, 2**18, 64, **half), torch.randn(64, 64, **half) / 8
        function, schedule = lambda x, w: F.linear(x, w).relu(), "tile(128,64,64)"
    _, [site], _ = sites_of(function, (x, weight))
    [got] = generate(site.region, Schedule.parse(schedule)).load()(x, weight)
    assert min(x.numel(), got.numel()) > 2**31
    for sample in (0, 127, 128, 129):
        expected = function(x[sample, None].float(), weight.float())
        torch.testing.assert_close(got[sample, None].float(), expected, atol=4e-3, rtol=1e-3)


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_without_a_card_and_use_tensor_cores(capability):
    region, _ = region_of(lambda x, w: F.conv2d(x, w).softmax(1), convolution("cpu"), TF32)
    [product] = (k for k in generate(region, Schedule()).kernels if k.name.endswith("product"))
    compiled = compile_kernel(product, capability)
    assert "mma" in compiled.asm["ptx"]
    assert resources(compiled).spilled_bytes == 0


def test_strict_float32_never_uses_tf32():
    region, _ = region_of(F.conv2d, convolution("cpu"), STRICT)
    kernels = generate(region, Schedule()).kernels
    assert not any("tf32" in compile_kernel(kernel, 90).asm["ptx"] for kernel in kernels)


@pytest.mark.parametrize("function", [F.softplus, F.logsigmoid, F.mish, torch.tanh, torch.sigmoid])
def test_activations_keep_their_relative_accuracy_near_zero_and_in_the_tails(function, device):
    x = torch.linspace(-12, 12, 64 * 16, device=device).view(64, 16)
    region, inputs = region_of(lambda x, w: function(x @ w), (x, torch.eye(16, device=device)))
    [got] = run(generate(region, Schedule()), inputs)
    torch.testing.assert_close(got.double(), function(x.double()), rtol=2e-6, atol=0)
