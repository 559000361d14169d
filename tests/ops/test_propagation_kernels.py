"""The scan's kernels: emulated on the CPU, where every copy is checked, and on a card."""

import itertools
import os
import random
import re
from types import SimpleNamespace

import pytest
import torch

from kernelwright.base.target import Target
from kernelwright.ops.propagation import plans
from kernelwright.ops.propagation.kernels import cuda
from kernelwright.ops.propagation.layouts import laid_out
from kernelwright.runtime import build
from tests.ops.propagation_support import assert_right, drawn, kernels_on, scanned

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
SEEDS = int(os.environ.get("KERNELWRIGHT_TEST_SEEDS", 16))


def check(tensors, chunk=None, multiprocessors=1):
    """Returns the arguments of the two launches."""
    before = [each.clone() for each in tensors]
    with kernels_on(tensors[0].device, multiprocessors) as launch:
        results = scanned(tensors, chunk)
    assert launch.call_count == 2
    assert_right(results, tensors, chunk)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
    return [call.args for call in launch.call_args_list]


@pytest.mark.parametrize("chunk", [None, 3])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(("last", "shared_gates"), [(True, False), (True, True), (False, False)])
def test_ordinary_maps_are_read_in_place(device, dtype, last, shared_gates, chunk):
    shape = (1, 24, 7, 10) if last else (1, 3, 19, 40)
    tensors = drawn(shape, dtype, device, last, shared_gates, shared_x=True)
    for variant, *_, given in check(tensors, chunk):
        assert variant.is_planar != last
        assert [each.data_ptr() for each in given[:3]] == [each.data_ptr() for each in tensors[:3]]


def test_float16(device):
    check(drawn((1, 16, 9, 6), F16, device, shared_gates=True), 4)


@pytest.mark.parametrize("sides", [(1, 1), (1, 8), (8, 1), (2, 2)])
@pytest.mark.parametrize("last", [True, False])
def test_maps_of_one_line(device, sides, last):
    check(drawn((2, 4, *sides), F32, device, last))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_scans(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    width = draw.choice([draw.randint(1, 20), 8 * draw.randint(1, 5)])
    shape = draw.randint(1, 2), draw.choice([1, 2, 3, 8, 12]), draw.randint(1, 20), width
    flags = [draw.random() < 0.5 for _ in range(3)]
    tensors = drawn(shape, draw.choice([F32, BF16]), device, *flags)
    tensors = [
        laid_out(t, draw.random() < 0.5, t.dtype) if draw.random() < 0.2 else t for t in tensors
    ]
    check(tensors, draw.choice([None, None, 1, 2, 5, 8, 16]), draw.choice([1, 132]))


@pytest.mark.parametrize("last", [True, False])
def test_blocks_share_a_chunked_scan(device, last):
    for _, problem, *_ in check(drawn((1, 4, 21, 56), F32, device, last), 6, 132):
        assert problem.spans > 1


def test_slices_of_a_linear_layers_output_and_misaligned_maps(device):
    heads = torch.randn(2, 5, 6, 8 + 32 + 13 + 3, device=device).bfloat16().movedim(-1, 1)
    x, scale, gates = heads[:, :8], heads[:, 8:40].unflatten(1, (4, 8)), heads[:, 41:53]
    gates, ones = gates.unflatten(1, (4, 3, 1)), heads.new_ones(()).expand(scale.shape)
    for *_, given in check([x, gates, scale, ones]):
        assert given[2].data_ptr() == scale.data_ptr()
    check([heads[:, 1:9], gates, scale, ones])


@pytest.mark.parametrize(("last", "shared_gates"), [(True, False), (True, True), (False, False)])
def test_gates_that_are_shut_open_or_under_the_floor(device, last, shared_gates):
    tensors = drawn((1, 4, 6, 8), F32, device, last, shared_gates)
    levels = torch.tensor([-torch.inf, -200, -18, -17, 0, 30, 200, torch.inf], device=device)
    tensors[1] += levels[torch.randint(8, (6, 8))]
    check(tensors)


@pytest.mark.parametrize("last", [True, False])
def test_nan_stays_in_its_cone_and_chunk(device, last):
    x, gates, *_ = tensors = drawn((1, 4, 8, 8), F32, device, last)
    x[:, :, 0, 2, 1] = gates[:, 0, 0, :, 0] = gates[:, 0, :, :, :, 4] = torch.nan
    with kernels_on(device):
        h, *gradients = scanned(tensors, 4)
    rows, columns = torch.meshgrid(torch.arange(8), torch.arange(8), indexing="ij")
    assert h[0, 0, 0].isnan().cpu().equal(((rows - 2).abs() <= columns - 1) & (columns < 4))
    assert not h[:, :, 1:].isnan().any()
    assert not any(each[..., 1:, :, :].isnan().any() for each in gradients)


def test_a_line_too_long_for_a_block_is_left_to_the_reference_with_a_warning(device):
    tensors = drawn((1, 2, 1, 513), F32, device)
    with kernels_on(device) as launch, pytest.warns(UserWarning, match="line of 513 pixels"):
        results = scanned(tensors, None)
    assert not launch.called
    assert_right(results, tensors, None)


@pytest.mark.parametrize(("card", "longest"), [("sm_80", 512), ("sm_90", 512), ("sm_86", 320)])
def test_the_documented_lines_fit_and_blocks_cover_the_scan(card, longest):
    target = Target.named(card)
    flags = [False, True]
    for dtype, side, chunk, *rest in itertools.product(
        [F32, BF16], [7, longest], [7, 512], flags, flags
    ):
        scan = plans.Scan(1, 80, side, 3, dtype, min(chunk, side), *rest)
        variant, problem, warps = plans.plan_of(scan, False, target, plans.TUNING)
        assert variant.shared_bytes(warps) <= target.shared_bytes
        assert problem.slab * side <= 32 * warps <= cuda.MOST_THREADS
        assert problem.slabs * problem.slab * 16 >= 80 * dtype.itemsize
        assert problem.span * problem.spans >= side


@pytest.mark.parametrize(("side", "channels"), [(3, 8), (3, 16), (3, 24), (3, 40), (300, 16)])
def test_slabs_of_any_width_share_the_copies_of_their_gates(device, side, channels):
    check(drawn((1, channels, side, 3), BF16, device, shared_gates=True))


@pytest.mark.parametrize(
    ("card", "channels", "siblings"), [("sm_90", 64, 2), ("sm_90", 96, 1), ("sm_80", 64, 1)]
)
def test_blocks_pair_up_only_in_whole_clusters(card, channels, siblings):
    scan = plans.Scan(32, channels, 128, 128, BF16, 128, True, False)
    variant, _, warps = plans.plan_of(scan, False, target := Target.named(card), plans.TUNING)
    code = build.disassembly(cuda._kernel(variant, warps, target.capability).binary())
    assert (variant.siblings, "UCGABAR" in code) == (siblings, siblings > 1)


def test_few_maps_are_cut_into_slabs_of_one_sector():
    def slab_bytes(batch):
        scan = plans.Scan(batch, 64, 64, 64, BF16, 64, True, False)
        return 16 * plans.plan_of(scan, False, Target.named("sm_90"), plans.TUNING).problem.slab

    assert [slab_bytes(batch) for batch in (1, 16, 64)] == [32, 64, 128]


@pytest.mark.parametrize(("is_planar", "capability"), [(False, 90), (True, 80)])
def test_the_backward_kernels_compile_to_wide_copies_without_spills(is_planar, capability):
    scan = plans.Scan(32, 64, 128, 128, BF16, 128, False, True)
    variant, _, warps = plans.plan_of(
        scan, is_planar, Target.named(f"sm_{capability}"), plans.TUNING
    )
    binary = cuda._kernel(variant, warps, capability).binary()
    compiled = SimpleNamespace(asm={"cubin": binary}, metadata=SimpleNamespace(shared=0))
    assert build.resources(compiled).spilled_bytes == 0
    code = build.disassembly(binary)
    assert re.search(r"LDGSTS\S*\.128 ", code) and "STG.E.128" in code


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize(
    ("shape", "shared_gates", "chunk"),
    [
        ((4, 64, 128, 128), True, None),
        ((8, 72, 37, 64), False, None),
        ((2, 16, 200, 256), False, 7),
        ((1, 8, 512, 512), True, None),
    ],
)
def test_real_sizes(shape, shared_gates, chunk, last, dtype):
    check(drawn(shape, dtype, "cuda", last, shared_gates, shared_x=shared_gates), chunk)


@pytest.mark.gpu
@pytest.mark.parametrize("last", [True, False])
def test_offsets_beyond_32_bits(last):
    tensors = drawn((1, 64, 128, 128), BF16, "cuda", last, shared_gates=True)
    repeated = [each.expand(520, *each.shape[1:]) for each in tensors]
    repeated[2] = laid_out(repeated[2], last, BF16)
    results = scanned(repeated, None)
    assert results[0].numel() > 2**31
    assert_right([each[-1:] for each in results], tensors, None)
