"""Loads by the tensor memory accelerator, and persistent programs."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.files import import_source
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.optimizer.plan import Guards, Operator, Plan
from kernelwright.optimizer.render import render
from kernelwright.runtime.build import compile_kernel
from tests.support import STRICT, TF32, check, region_of, run

SEEDS = int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", "8"))
TAILS = [F.relu, lambda y: y.softmax(1), lambda y: y.mean(-1), lambda y: y - y.amax()]


def random_convolution(rng, draw):
    rank, transposed, groups = rng.randint(1, 3), rng.random() < 0.4, rng.choice([1, 1, 2])
    space = [rng.randint(5, [40, 12, 6][rank - 1]) for _ in range(rank)]
    sizes, channels = [rng.randint(1, 3) for _ in space], rng.choice([16, 32])
    stride = [rng.choice([1, 2] if transposed else [1, 1, 1, 2]) for _ in space]
    padding = [rng.randint(0, 1) for _ in space]
    settings = stride, padding, [rng.choice([1, 1, 2]) for _ in space], transposed, [0] * rank
    x = draw(rng.randint(1, 2), *space, channels * groups).movedim(-1, 1)
    shape = (channels * groups, 24 // groups) if transposed else (24, channels)
    inputs = x if rng.random() < 0.7 else x.contiguous(), draw(*shape, *sizes) / 8
    merge = f"merge({','.join(map(str, stride))})" * (transposed and rng.random() < 0.4)
    steps = [merge, "unpacked" * rng.randint(0, 1)]
    return lambda x, w: torch.convolution(x, w, None, *settings, groups), inputs, steps


def random_product(rng, draw):
    batch, depth = [3][: rng.randint(0, 1)], rng.choice([24, 40, 64])
    x = draw(*batch, rng.randint(17, 70), depth + 8)[..., :depth]
    weight = draw(*batch[: rng.randint(0, 1)], rng.randint(17, 50), depth) / 8
    steps = [step for step in ("pack_input", "pack_weight") if rng.random() < 0.3]
    return lambda x, w: x @ w.mT, (x, weight), steps


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_products_with_boxes_and_persistent_programs(seed, device):
    rng = random.Random(seed)
    dtype, settings = rng.choice(
        [(torch.float32, TF32), (torch.float32, STRICT), (torch.bfloat16, TF32)]
    )
    for _ in range(20):
        anchor, inputs, steps = (random_convolution if seed % 3 else random_product)(
            rng, lambda *shape: torch.randn(shape, dtype=dtype, device=device)
        )
        tail = rng.choice(TAILS)
        region, inputs = region_of(lambda x, w, f=anchor, g=tail: g(f(x, w)), inputs, settings)
        steps += [f"tile({rng.choice([16, 64])},{rng.choice([16, 32, 128])},16)"]
        steps += ["swap" * rng.randint(0, 1), "triple" * (settings == STRICT)]
        steps += [
            rng.choice(
                ["tma", "tma resident(2)", "tma parts(2)", "tma persistent(2)", "persistent(3)"]
            )
        ]
        try:
            program = generate(region, Schedule.parse(" ".join(steps)))
        except IllegalSchedule:
            continue
        check(region, inputs, " ".join(steps), settings)
        code = "".join(compile_kernel(kernel, 90).asm["ptx"] for kernel in program.kernels)
        assert ("cp.async.bulk.tensor" in code) == ("tma" in steps[-1])
        return
    pytest.fail("no schedule fits")


def test_a_padded_image_is_read_in_place_without_masks(device):
    x = torch.randn(2, 9, 9, 32, dtype=torch.bfloat16, device=device).permute(0, 3, 1, 2)
    weight = torch.randn(16, 3, 3, 32, dtype=torch.bfloat16, device=device).permute(0, 3, 1, 2)
    region, inputs = region_of(lambda x, w: F.conv2d(x, w, padding=1), (x, weight))
    [kernel] = check(region, inputs, "tile(64,16,32) unpacked tma").kernels
    assert "tl.load" not in kernel.source


def test_an_input_that_starts_anywhere_is_copied_first(device):
    x, weight = (torch.randn(32 * 32 + 1, device=device)[1:].view(32, 32) for _ in range(2))
    region, inputs = region_of(F.linear, (x, weight))
    [got] = run(generate(region, Schedule.parse("tma")), inputs)
    torch.testing.assert_close(got, F.linear(x.double(), weight.double()).float())


@pytest.mark.parametrize(
    ("depth", "text", "reason"),
    [(33, "tma", "aligned box"), (32, "persistent(132)", "too few tiles")],
)
def test_what_does_not_fit_is_refused(depth, text, reason):
    region, _ = region_of(F.linear, (torch.randn(32, depth), torch.randn(32, depth)))
    with pytest.raises(IllegalSchedule, match=reason):
        generate(region, Schedule.parse(text))


def rounding_layer(device):
    x = torch.randn(64, 32, device=device)
    x[3, 5], x[4, 6] = torch.nan, torch.inf
    region, inputs = region_of(F.linear, (x, torch.eye(32, device=device)), TF32)
    return region, inputs, generate(region, Schedule.parse("tile(64,32,32) tma"))


@pytest.mark.gpu
@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (9,), reason="needs sm_90"
)
def test_a_box_is_rounded_to_the_nearest_tf32():
    _, (x, weight), program = rounding_layer("cuda")
    [got] = run(program, (x, weight))
    assert got[3].isnan().all() and got[4, 6] == torch.inf
    # Truncating would be off by up to twice this.
    assert 2**-12 < ((got - x).abs() / x.abs())[5:].max() <= 2**-11


def test_an_export_holds_what_rounds_its_boxes():
    region, _, program = rounding_layer("cpu")
    [kernel] = program.kernels
    assert "round_tf32" not in kernel.source and program.launcher.count("rounding_to_tf32(") == 2
    operator = Operator(program, tuple(region.inputs.values()), tuple(region.outputs), False)
    code = import_source(render([Plan("boxes", Guards("cuda", ""), operators=(operator,))]))
    boxes = TensorDescriptor.from_tensor(torch.empty(32, 32), [32, 32])
    assert code.rounding_to_tf32(boxes).round_f32_to_tf32
