"""Convolutions with a halo, in CUDA C++: emulated on the CPU, and compiled on an sm_90 card."""

import math
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.files import import_source
from kernelwright.base.target import Target
from kernelwright.compiler.codegen import writer
from kernelwright.compiler.codegen.cuda.translation import expression_in_cpp
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.optimizer.plan import Guards, Operator, Plan
from kernelwright.optimizer.render import render
from kernelwright.runtime.build import compile_kernel, resources
from kernelwright.runtime.cuda_kernel import CudaKernel
from kernelwright.search.candidates import Proposer
from tests.compiler.emulation import emulated_on
from tests.compiler.random_regions import RandomModel
from tests.compiler.test_operations import CORNERS
from tests.support import STRICT, TF32, check, region_of, run, sites_of, values_of

SEEDS = int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", "5"))


@pytest.fixture(autouse=True)
def on_hopper(request):
    if "device" not in request.fixturenames:
        yield
        return
    device = request.getfixturevalue("device")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("needs sm_90")
    with emulated_on(device):
        yield


class RandomConvolution(RandomModel):
    """Large enough for several boxes and chunks, and with the usual random tails."""

    def product(self):
        return self.convolution()

    def convolution(self):
        rng, rank, transposed = self.rng, self.rng.choice([1, 2, 2, 3]), self.rng.random() < 0.4
        inputs, outputs = rng.choice([1, 3, 4, 8, 17, 24]), rng.choice([4, 6, 16, 20, 32])
        sizes = [rng.randint(1, 4 if rank < 3 else 3) for _ in range(rank)]
        options = {
            "stride": [rng.choice([1, 1, 2, 2, 3]) for _ in sizes],
            "dilation": [rng.choice([1, 1, 1, 2]) for _ in sizes],
            "padding": [rng.randint(0, size // 2) for size in sizes],
        }
        longest = {1: 200, 2: 24, 3: 10}[rank] // (2 if transposed else 1)
        spans = [step * (size - 1) for size, step in zip(sizes, options["dilation"], strict=True)]
        image = [rng.randint(4, longest) + (0 if transposed else span) for span in spans]
        x = self.tensor(rng.randint(1, 3), inputs, *image, any_layout=True)
        channels = (inputs, outputs)[:: 1 if transposed else -1]
        scale = (inputs * math.prod(sizes)) ** -0.5
        w, b = self.tensor(*channels, *sizes, scale=scale, any_layout=True), self.tensor(outputs)
        if transposed:
            options["output_padding"] = [rng.randrange(step) for step in options["stride"]]
        function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        return lambda _, __, given: function(given[x], given[w], given[b], **options)


def random_halo(rng, anchor):
    units = [slide.stride if anchor.transposed else 1 for slide in anchor.slides.values()]
    merge = tuple(rng.choice([1, unit, 2 * unit]) for unit in units) * (rng.random() < 0.7)
    positions, swap = rng.choice([128, 256]), rng.random() < 0.4
    return Schedule(
        (positions, rng.choice([8, 16, 32]), rng.choice([8, 16, 32])),
        warps=rng.choice([8, 8, 16]),
        pipeline=rng.choice([2, 3]),
        merge=merge,
        split=rng.random() < 0.3,
        recompute=rng.random() < 0.4,
        persistent=rng.choice([0, 1, 2]),
        swap=swap,
        staged=not swap and rng.random() < 0.6,
        halo=rng.choice([8, 8, 16, 16, 64, positions]),
        pack_input=rng.random() < 0.5,
    )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_regions_with_random_halos(seed, device):
    rng = random.Random(seed)
    for _ in range(20):
        model = RandomConvolution(rng, device, torch.float32)
        if sites_of(model, model.inputs, TF32)[1][0].stopped_by:
            continue
        region, inputs = region_of(model, model.inputs, TF32)
        for _ in range(30):
            schedule = random_halo(rng, region.computation.anchor)
            try:
                program = generate(region, schedule)
            except IllegalSchedule:
                continue
            assert [resources(compile_kernel(k, 90)) for k in program.kernels if k.is_cuda]
            check(region, inputs, schedule, TF32)
            return
    pytest.fail("no halo fits")


def convolution(device, shape, outputs, tail=lambda h: h, size=3, transposed=False, **options):
    rank, inputs = len(shape) - 2, shape[1]
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    channels = (inputs, outputs) if transposed else (outputs, inputs)
    weight = torch.randn(*channels, *[size] * rank, device=device) / (inputs * size**rank) ** 0.5
    given = torch.randn(shape, device=device), weight
    return region_of(lambda x, w: tail(function(x, w, **options)), given, TF32)


def normed_twice(x, scale, shift, first, second, time):
    """A block of a diffusion model. Its sigmoid is not zero where the padding must be."""
    hidden = F.conv3d(F.group_norm(x, 2, scale, shift).sigmoid(), first, padding=1)
    return F.conv3d(F.silu(F.group_norm(hidden + time, 4)), second, padding=1)


@pytest.mark.parametrize(
    "steps", ["tile(128,16,8) halo(8)", "tile(256,64,8) swap halo(16) pack_input"]
)
def test_the_image_gets_a_norm_whose_statistics_the_convolution_before_has_left(steps, device):
    shapes = (2, 6, 3, 9, 12), (6,), (6,), (12, 6, 3, 3, 3), (8, 12, 3, 3, 3), (2, 12, 1, 1, 1)
    given = [torch.randn(shape, device=device) + 0.5 for shape in shapes]
    aten, sites, _ = sites_of(normed_twice, given, TF32, split_norms=True)
    assert ["var_mean" in site.region.operations for site in sites] == [True, False]
    values = values_of(aten, given)
    for site in sites:
        assert site.region.computation.anchor.prologue
        inputs = tuple(values[node] for node in site.inputs)
        program = check(site.region, inputs, f"warps(8) persistent(2) {steps}", TF32)
        for kernel in program.kernels:  # or the tuner would prune it
            assert "16x2" not in compile_kernel(kernel, 90).asm["ptx"]


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_a_prologue_reads_other_images_and_operands_along_each_axis(convolve, device):
    shapes = (2, 5, 19, 21), (2, 5, 19, 21), (19, 1), (2, 1, 1, 21), (5, 5, 3, 3)
    given = [torch.randn(shape, device=device) for shape in shapes]
    region, inputs = region_of(
        lambda x, y, a, b, w: convolve((x * a + y).exp() - b, w, stride=(2, 1), padding=1),
        given,
        TF32,
    )
    assert region.operations[:2] == ["mul", "add"]
    check(region, inputs, "tile(128,8,8) warps(8) halo(16)", TF32)
    check(region, inputs, "tile(128,8,8) warps(8) halo(16) pack_input", TF32)


def halo_source(program):
    return "".join(kernel.source for kernel in program.kernels if kernel.is_cuda)


STREAMED = {
    "chunks": ((1, 56, 10, 24), 136, {}, "tile(128,128,16) halo(8)"),
    "phases of one chunk": (
        (2, 64, 7, 8),
        128,
        {"transposed": True, "stride": 2},
        "tile(128,128,64) pipeline(2) merge(1,2) halo(16)",
    ),
    "four groups": ((1, 40, 9, 30), 128, {"size": 4}, "tile(256,128,16) warps(16) halo(32)"),
}


@pytest.mark.parametrize("name", STREAMED)
def test_weights_that_do_not_fit_stream_through_a_ring(name, device):
    shape, outputs, options, steps = STREAMED[name]
    region, inputs = convolution(device, shape, outputs, **options)
    program = check(region, inputs, f"warps(8) persistent(1) {steps}", TF32)
    assert "filters.await_empty()" in halo_source(program)


RUNS = {
    "a part of an odd row": ((2, 3, 4, 151), {}, "halo(64)", 64),
    "pairs in a whole row": ((2, 3, 4, 128), {}, "merge(1,2) halo(64)", 126),
    "several whole rows": ((1, 3, 21, 15), {}, "tile(256,16,8) halo(16)", 8 * 13),
    "phases": ((1, 3, 9, 7), {"transposed": True, "stride": 2}, "merge(2,2) halo(8)", 16 * 15),
    "a pool": ((1, 3, 6, 120), {"tail": lambda h: F.max_pool2d(h, 2)}, "merge(2,2) halo(64)", 59),
}


@pytest.mark.parametrize("name", RUNS)
def test_staged_results_leave_as_the_longest_runs(name, device):
    shape, options, steps, length = RUNS[name]
    region, inputs = convolution(device, shape, 20, **options)
    program = check(region, inputs, f"tile(128,16,8) warps(8) persistent(2) staged {steps}", TF32)
    assert f"as runs of {length}." in halo_source(program)


SWAPPED = {
    "rows that straddle sectors": ((2, 3, 5, 132), 70, "tile(512,128,8) halo(256)", 136, True),
    "two boxes to a row": ((1, 9, 3, 148), 40, "tile(256,64,8) halo(128)", 128, True),
    "rows on sectors": ((1, 9, 4, 74), 40, "tile(256,64,8) halo(128)", 72, False),
    "odd rows": ((1, 3, 4, 67), 40, "tile(256,64,8) halo(128)", 72, False),
    "a column of eights": ((1, 3, 21, 16), 40, "tile(512,64,8) halo(16)", 128, False),
}


@pytest.mark.parametrize("name", SWAPPED)
def test_with_swap_a_product_takes_a_row_and_stores_whole_sectors(name, device):
    shape, outputs, steps, cells, delays = SWAPPED[name]
    region, inputs = convolution(device, shape, outputs)
    source = halo_source(check(region, inputs, f"warps(8) persistent(2) swap {steps}", TF32))
    assert f"add_product<{cells}>" in source and ("store_sectors" in source) == delays


@pytest.mark.parametrize("steps", ["merge(2,2)", "merge(1,2) staged"])
def test_lanes_that_have_folded_together_share_out_the_rest_of_the_tail(steps, device):
    region, inputs = convolution(device, (1, 3, 19, 36), 14, lambda h: h.logsumexp(1).tanh())
    program = check(region, inputs, f"tile(256,16,8) warps(8) halo(32) {steps}", TF32)
    assert "own_exps" in halo_source(program)


def test_reductions_that_need_no_other_cross_the_warps_together(device):
    def pooled_beside_variance(h):
        return h.mean((2, 3)) * h.amax((2, 3)) / h.var((2, 3))

    region, inputs = convolution(device, (2, 3, 19, 36), 14, pooled_beside_variance)
    program = check(region, inputs, "tile(128,16,8) warps(8) halo(16)", TF32)
    assert halo_source(program).count("sync_group(group)") == 2 * 2


def test_a_pool_that_spans_warps_is_folded_in_batches(device):
    region, inputs = convolution(device, (1, 3, 18, 34), 64, lambda h: F.max_pool2d(h, 4))
    program = check(region, inputs, "tile(512,64,8) warps(8) halo(32)", TF32)
    assert len(program.kernels) == 2
    assert re.search(r"batch < (?!1;)", halo_source(program))


@pytest.mark.parametrize(
    ("tail", "steps"),
    [
        (lambda h: F.max_pool2d(F.mish(h), 2).amin(1), "merge(1,2)"),
        (lambda h: F.group_norm(h.softmax(1), 2), "recompute split"),
    ],
)
def test_nan_and_infinity_land_where_eager_puts_them(tail, steps, device):
    """Three channels and nine taps leave a tap over, whose partner must not see them."""
    region, (x, weight) = convolution(device, (4, 3, 12, 18), 6, tail)
    x[0, 1, 4, 5], x[1, 2, 11, 17], x[2, 0, 0, 0] = math.nan, math.inf, -math.inf
    check(region, (x, weight), f"tile(128,8,8) warps(8) halo(16) {steps}", TF32)


def test_operations_in_cpp_agree_with_pytorch_at_their_corners(device):
    functions = [
        *(torch.sign, torch.round, torch.frac, torch.log10, torch.log1p, torch.expm1, torch.erf),
        *(torch.sigmoid, torch.tanh, torch.rsqrt, torch.isinf, F.softplus, F.logsigmoid, F.selu),
        *(F.hardswish, F.softshrink, F.mish, F.silu, lambda h: F.gelu(h, approximate="tanh")),
        lambda h: h.nan_to_num(-1.0, 0.0),
        lambda h: torch.where(~(h > 1) | h.isnan(), -(h * -2.0), torch.zeros_like(h)),
        lambda h: h.clamp(min=-1e-46) / 3,
    ]
    corners = torch.tensor(CORNERS, device=device).expand(1, 2, -1).clone()

    def function(x, weight, added):
        h = F.conv1d(x, weight) + added
        return [each(h) for each in functions]

    given = torch.zeros_like(corners), torch.zeros(2, 2, 1, device=device), corners
    region, inputs = region_of(function, given, TF32)
    program = generate(region, Schedule.parse("tile(128,8,8) warps(8) halo(128)"))
    assert len(program.kernels) == 2
    for got, expected in zip(run(program, inputs), function(*given), strict=True):
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("triton", "cpp"),
    [
        ("a & 7 == 0", "(a & 7) == 0"),
        ("--1.5 - -x", "-(-1.5f) - -x"),
        ("1 / 6 * (a // 2 % 3)", "1.0f / 6 * (a / 2 % 3)"),
        ('~m | (x < float("-inf"))', "!(m) | (x < __int_as_float(-0x800000))"),
        ("1e39", "__int_as_float(0x7f800000)"),
    ],
)
def test_expressions_keep_their_meaning_in_cpp(triton, cpp):
    assert expression_in_cpp(triton) == cpp


def test_the_64_bit_form_and_weights_packed_once(device, monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_32_BIT_REACH", 0)
    region, inputs = convolution(device, (2, 9, 5, 70), 6, F.instance_norm, padding=1)
    steps = "tile(128,8,8) warps(8) halo(64) staged"
    program = check(region, inputs, steps, TF32, packed_once=True)
    assert program.packed and "long long" in halo_source(program)


@pytest.mark.parametrize(
    ("tail", "steps", "reason"),
    [
        (F.relu, "unpacked", "its own way"),
        (F.relu, "swap staged", "whole rows"),
        (F.relu, "halo(512)", "halo's width"),
        (F.relu, "tile(128,16,16) halo(32)", "8 cells high"),
        (F.relu, "tile(512,128,16)", "registers"),
        (F.relu, "tile(256,16,64) pipeline(4)", "shared memory"),
        (F.relu, "merge(1,3)", "powers of two"),
        (lambda h: h.abs() ** 0.7, "", "no form in CUDA"),
        (lambda h: h.half(), "", "no form in CUDA|take no float16"),
    ],
)
def test_what_a_halo_cannot_do_is_refused_with_the_reason(tail, steps, reason):
    region, _ = convolution("cpu", (1, 64, 12, 12), 128, tail)
    with pytest.raises(IllegalSchedule, match=reason):
        generate(region, Schedule.parse(f"tile(256,16,16) warps(8) halo(16) {steps}"))


@pytest.mark.parametrize(
    ("card", "on_card", "settings", "has_halo"),
    [
        ("sm_90", True, TF32, True),
        ("sm_90", False, TF32, False),  # the interpreter cannot check it
        ("sm_100", True, TF32, False),
        ("sm_90", True, STRICT, False),
    ],
)
def test_the_search_opens_with_both_kinds_where_a_halo_can_run(card, on_card, settings, has_halo):
    given = torch.empty(64, 64, 128, 128), torch.empty(128, 64, 3, 3)
    [site] = sites_of(lambda x, w: F.conv2d(x, w).amin(1), given, settings)[1]
    proposer = Proposer(site.region, Target.named(card), on_card)
    kinds = {"halo" in proposer.propose({}, None).name for _ in range(2)}
    assert kinds == {False, has_halo}


def test_an_export_brings_what_its_cuda_kernels_need():
    region, _ = convolution("cpu", (1, 3, 12, 18), 6)
    program = generate(region, Schedule.parse("tile(128,8,8) warps(8) halo(16)"))
    operator = Operator(program, tuple(region.inputs.values()), tuple(region.outputs), False)
    text = render([Plan("halo", Guards("cuda", ""), operators=(operator,))])
    assert "import kernelwright" not in text and "from kernelwright" not in text
    # KernelBench's static checker refuses these.
    assert not re.search(r"\btry\s*:|\bimport threading", text)
    [kernel] = (kernel for kernel in program.kernels if kernel.is_cuda)
    exported = getattr(import_source(text), kernel.name)
    assert not isinstance(exported, CudaKernel)
    assert exported.binary() == kernel.load().binary()


@pytest.mark.gpu
def test_a_halo_runs_in_a_fresh_thread_on_a_side_stream_and_in_a_graph():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    region, inputs = convolution("cuda", (4, 16, 40, 70), 32)
    launcher = check(region, inputs, "tile(256,32,16) warps(8) halo(64) overlap", TF32).load()
    [expected], graph = launcher(*inputs), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor() as threads:
        assert torch.equal(threads.submit(launcher, *inputs).result()[0], expected)
    with torch.cuda.graph(graph):
        [replayed] = launcher(*inputs)
    inputs[0].mul_(2)
    graph.replay()
    assert torch.equal(replayed, 2 * expected)
