"""Convolutions with a halo, in CUDA C++: emulated on the CPU, and compiled on an sm_90 card."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen import writer
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.runtime.build import compile_kernel, resources
from tests.compiler.emulation import emulated_on
from tests.compiler.random_regions import RandomModel
from tests.support import STRICT, TF32, check, region_of, run, sites_of

SEEDS = int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", "10"))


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
    positions = rng.choice([64, 128, 256])
    return Schedule(
        (positions, rng.choice([8, 16, 32]), rng.choice([8, 16, 32])),
        warps=rng.choice([4, 8, 8, 16]),
        pipeline=rng.choice([2, 3]),
        merge=merge,
        split=rng.random() < 0.3,
        recompute=rng.random() < 0.4,
        persistent=rng.choice([0, 1, 2]),
        halo=rng.choice([8, 8, 16, 16, 64, positions]),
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
