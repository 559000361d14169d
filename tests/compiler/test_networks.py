"""The regions that convolutional networks are made of."""

import pytest
import torch
import torch.nn.functional as F
import triton
from torch import fx

from kernelwright.base.target import Target
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.runtime.build import compile_kernel, resources
from kernelwright.search.candidates import Proposer, library_candidates
from tests.support import check, check_graph, region_of, run, sites_of


def tensors(device, *shapes, dtype=torch.bfloat16):
    """Channels-last where they have four dimensions, and positive where they have one."""
    made = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    made = [t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t for t in made]
    return [t.abs() + 0.5 if t.dim() == 1 else t for t in made]


def roles(program):
    return [kernel.name.removeprefix(f"{program.name}_") for kernel in program.kernels]


def first_proposal(region):
    return Schedule.parse(Proposer(region, Target.named("sm_90")).propose({}, None).name)


def squeezed(h, mean, var):
    h = F.hardswish(F.batch_norm(h, mean, var))
    return h, h.mean((2, 3), keepdim=True)


def normed(h, weight, bias):
    return F.layer_norm(h.permute(0, 2, 3, 1), (24,), weight, bias)


@pytest.mark.parametrize(("size", "stride", "tail"), [(5, 2, squeezed), (7, 1, normed)])
def test_a_depthwise_convolution_is_one_kernel_of_wide_loads(size, stride, tail, device):
    def function(x, weight, *rest):
        return tail(F.conv2d(x, weight, None, stride, size // 2, groups=24), *rest)

    given = tensors(device, (8, 24, 7, 7), (24, 1, size, size), (24,), (24,))
    region, inputs = region_of(function, given)
    assert first_proposal(region).direct
    assert library_candidates(region)
    program = check(region, inputs, "tile(128,32,16) merge(1,4) direct")
    assert roles(program) == ["direct"]
    compiled = compile_kernel(program.kernels[0], 90)
    assert "ld.global.v4" in compiled.asm["ptx"]
    assert "mma" not in compiled.asm["ptx"]
    assert resources(compiled).spilled_bytes == 0


@pytest.mark.parametrize("tail", [F.silu, F.instance_norm, lambda h: F.max_pool2d(h, 2)])
def test_a_channels_first_depthwise_convolution_goes_down_its_planes(tail, device):
    def function(x, weight):
        return tail(F.conv2d(x, weight, None, 1, (1, 2), groups=len(weight)))

    large, _ = region_of(function, (torch.empty(8, 32, 256, 256), torch.empty(32, 1, 3, 5)))
    favourite = first_proposal(large)
    assert favourite.tile[1] == 1 and favourite.merge[0] > 1 == favourite.merge[1]
    given = [t.contiguous() for t in tensors(device, (2, 3, 11, 21), (3, 1, 3, 5))]
    program = check(*region_of(function, given), "tile(512,1,16) pipeline(8) merge(4,1) direct")
    if tail is F.silu:
        assert resources(compile_kernel(program.kernels[0], 90)).shared_bytes == 0


def test_a_mean_over_several_tiles_ends_in_the_kernel_that_merges_them(device):
    def function(x, weight, *rest):
        return squeezed(F.conv2d(x, weight, groups=8), *rest)

    region, inputs = region_of(function, tensors(device, (2, 8, 9, 9), (8, 1, 3, 3), (8,), (8,)))
    assert roles(check(region, inputs, "tile(16,8,16) direct")) == ["direct", "combine"]


@pytest.mark.parametrize(
    ("filters", "options", "steps"),
    [
        ((24, 16, 1, 1), {}, ""),
        ((24, 16, 1, 1), {"stride": 2}, ""),
        ((24, 16, 3, 3), {"padding": 1}, "unpacked"),
        ((32, 8, 3, 3), {"padding": 1, "stride": 2, "groups": 2}, "unpacked"),
    ],
)
def test_a_channels_last_convolution_packs_nothing(filters, options, steps, device):
    given = tensors(device, (2, 16, 6, 6), filters)
    region, inputs = region_of(lambda x, w: F.conv2d(x, w, **options).relu(), given)
    assert len(generate(region, first_proposal(region)).kernels) == 1
    program = check(region, inputs, f"tile(64,32,32) {steps}")
    assert roles(program) == ["product"]
    ptx = compile_kernel(program.kernels[0], 90).asm["ptx"]
    assert "ld.global.b16" not in ptx
    assert "mma" in ptx


@pytest.mark.parametrize(
    "steps", ["", "unpacked", "merge(1,2)", "merge(1,2) unpacked", "direct merge(1,2)"]
)
def test_padding_is_zero_after_the_prologue(steps, device):
    def function(x, weight, mean, var):
        return F.conv2d(F.batch_norm(x, mean, var).sigmoid(), weight, padding=1, groups=groups)

    groups = 8 if "direct" in steps else 1
    given = tensors(device, (2, 8, 4, 4), (8, 8 // groups, 3, 3), (8,), (8,), dtype=torch.float32)
    region, inputs = region_of(function, given)
    assert region.operations[1:] == ["sigmoid", "conv2d"]
    for kernel in check(region, inputs, f"tile(32,16,32) {steps}").kernels:
        compile_kernel(kernel, 90)


def test_an_activation_stays_with_a_norm_that_no_region_computes():
    def function(x, weight):
        return F.conv2d(F.silu(F.group_norm(x, 2)), weight)

    _, [site], _ = sites_of(function, tensors("cpu", (2, 8, 4, 4), (8, 8, 3, 3)))
    assert site.region.operations == ["conv2d"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["group", "batch"])
def test_a_split_norm_leaves_only_its_statistics_outside(kind, dtype, device):
    def function(x, weight, gain, bias, mean, var):
        x = x + 3
        if kind == "group":
            return F.conv2d(F.silu(F.group_norm(x, 2, gain, bias)), weight, padding=1)
        return F.conv2d(F.batch_norm(x, mean, var, gain, bias, True, 0.3).relu(), weight, padding=1)

    given = tensors(device, (2, 8, 4, 4), (4, 8, 3, 3), *[(8,)] * 4, dtype=dtype)
    aten, [site], _ = sites_of(function, given, split_norms=True)
    assert {"rsqrt", "sub", "conv2d"} <= set(site.region.operations)
    assert site.region.computation.anchor.image.dtype == site.region.outputs[0].dtype

    ours, theirs = ([tensor.clone() for tensor in given] for _ in range(2))
    runner = fx.Interpreter(fx.GraphModule({}, aten.graph), garbage_collect_values=False)
    [got] = runner.run(*ours)
    check(site.region, tuple(runner.env[node] for node in site.inputs), "tile(32,16,32)")
    if dtype == torch.float32:
        torch.testing.assert_close([got, *ours], [function(*theirs), *theirs], rtol=1e-4, atol=1e-4)


def test_squeeze_and_excitation_scales_the_image_as_the_next_product_loads_it(device):
    def function(x, gate, weight):
        return F.conv2d(x * F.conv2d(x.mean((2, 3), keepdim=True), gate).sigmoid(), weight)

    given = tensors(device, (2, 8, 3, 3), (8, 8, 1, 1), (4, 8, 1, 1), dtype=torch.float32)
    aten, sites, _ = sites_of(function, given)
    assert [s.region.operations for s in sites] == [["conv2d", "sigmoid"], ["mul", "conv2d"]]
    check_graph(aten.graph, given, sites, "tile(32,16,16) unpacked")


@pytest.mark.parametrize("reorder", [False, True])
@pytest.mark.parametrize("shortcut_first", [False, True])
def test_a_residual_add_fuses_when_the_shortcut_is_a_convolution(shortcut_first, reorder, device):
    def function(x, main, shortcut, mean, var):
        branches = [F.batch_norm(F.conv2d(x, w, stride=2), mean, var) for w in (main, shortcut)]
        return torch.add(*branches[:: -1 if shortcut_first else 1]).relu()

    shapes = ((1, 8, 4, 4), (8, 8, 1, 1), (8, 8, 1, 1), (8,), (8,))
    given = tensors(device, *shapes, dtype=torch.float32)
    aten, sites, _ = sites_of(function, given, reorder=reorder)
    covered = {node for site in sites for node in site.nodes}
    assert all(node in covered for node in aten.graph.nodes if node.op == "call_function")
    check_graph(aten.graph, given, sites)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_results_are_written_straight_into_their_concatenation(layout, device):
    def function(x, first, second):
        normalised = F.group_norm(F.conv2d(x, second, padding=1), 2)
        return torch.cat([F.conv2d(x, first).relu(), x, normalised], 1)

    given = tensors(device, (2, 4, 4, 4), (8, 4, 1, 1), (6, 4, 3, 3), dtype=torch.float32)
    given = [tensor.contiguous(memory_format=layout) for tensor in given]
    assert not any(site.destination for site in sites_of(function, given)[1])
    _, sites, _ = sites_of(function, given, concatenate=True)
    expected = function(*given)
    whole = torch.full_like(expected, torch.nan, memory_format=torch.contiguous_format)
    whole = whole.as_strided(whole.shape, sites[0].destination.spec.strides)
    whole[:, 8:12] = given[0]
    for site, weight in zip(sites, (given[2], given[1]), strict=True):
        where, inputs = site.destination, (given[0], weight)
        program = check(site.region, inputs, "tile(16,16,16) split")
        part = whole.narrow(where.dim, where.start, where.spec.shape[where.dim])
        assert run(program, inputs, out=part)[where.output] is part
        with pytest.raises(ValueError, match="not the slice"):
            run(program, inputs, out=part.clone())
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-4)


def test_a_slice_that_is_unaligned_or_has_other_readers_gets_no_destination():
    def function(x, weight):
        first, second = F.conv2d(x, weight), F.conv2d(x, weight).relu()
        return torch.cat([first, second], 1), first

    given = tensors("cpu", (2, 4, 4, 4), (3, 4, 1, 1))
    _, sites, _ = sites_of(function, given, concatenate=True)
    assert [site.destination for site in sites] == [None, None]


@pytest.mark.parametrize("steps", ["tile(64,32,32)", "tile(64,32,16) swap parts(2)"])
def test_an_operand_and_a_result_in_another_layout_move_in_wide_vectors(steps, device):
    def function(x, weight, other):
        return (F.conv2d(x, weight) + other).contiguous()

    x, weight, other = tensors(device, (2, 32, 8, 8), (32, 32, 1, 1), (2, 32, 8, 8))
    program = check(*region_of(function, (x, weight, other.contiguous())), steps)
    ptx = compile_kernel(program.kernels[-1], 90).asm["ptx"]
    assert "st.global.v4" in ptx
    assert not any(f"{access}.global.b16" in ptx for access in ("ld", "st"))


def test_a_stem_changes_the_layout_as_it_packs_and_pools_in_wide_vectors(device):
    def function(x, weight):
        x = x.contiguous(memory_format=torch.channels_last)
        return F.max_pool2d(F.conv2d(x, weight, None, 2, 3), 3, 2, 1)

    x, weight = (t.contiguous() for t in tensors(device, (2, 3, 20, 20), (16, 3, 7, 7)))
    region, inputs = region_of(function, (x, weight))
    assert region.inputs[region.computation.anchor.rows].strides == x.stride()
    program = check(region, inputs, "tile(64,16,32)")
    assert roles(program) == ["pack_filter", "pack_image", "product", "sweep"]
    assert "ld.global.b16" not in compile_kernel(program.kernels[-1], 90).asm["ptx"]


def test_branches_share_one_copy_of_their_input():
    def function(x, weight):
        images = [x.contiguous(memory_format=torch.channels_last) for _ in range(2)]
        return *(F.conv2d(image, weight) for image in images), x + 1, x + 1

    given = [t.contiguous() for t in tensors("cpu", (2, 8, 4, 4), (8, 8, 1, 1))]
    aten, [first, second], _ = sites_of(function, given)
    assert first.inputs == second.inputs
    assert len(aten.graph.output_node().all_input_nodes) == 4


@pytest.mark.parametrize("tile", ["tile(16,128,16)", "tile(8,256,16)"])
@pytest.mark.parametrize("packing", ["pack_weight", ""])
def test_a_wide_depthwise_tile_passes_nothing_through_shared_memory(tile, packing, device):
    given = tensors(device, (1, 256, 4, 4), (256, 1, 3, 3))
    region, inputs = region_of(lambda x, w: F.conv2d(x, w, None, 1, 1, groups=256), given)
    *packers, kernel = check(region, inputs, f"{tile} warps(4) {packing} direct").kernels
    assert len(packers) == (1 if packing else 0)
    if not packing and triton.__version__.startswith("3.6."):
        pytest.xfail("Triton 3.6 gives strided weights a layout of their own")
    assert resources(compile_kernel(kernel, 90)).shared_bytes == 0


@pytest.mark.parametrize(("rows", "columns"), [(3, 20), (16, 20), (3, 32), (16, 32)])
def test_lanes_past_the_end_of_a_factor_load_nothing(rows, columns, device):
    region, inputs = region_of(F.linear, tensors(device, (rows, 32), (columns, 32)))
    [kernel] = check(region, inputs, "tile(16,32,16)").kernels
    loads = [line for line in kernel.source.splitlines() if "tl.load" in line]
    assert ["mask=" in load for load in loads] == [rows < 16, columns < 32]


def test_a_time_embedding_joins_the_convolution_that_it_shifts(device):
    def function(x, time, weight, filters):
        shift = F.linear(time, weight)[:, :, None, None]
        return F.conv2d(x, filters) + shift

    given = tensors(device, (2, 8, 4, 4), (2, 6), (4, 6), (4, 8, 1, 1), dtype=torch.float32)
    aten, sites, _ = sites_of(function, given)
    assert [site.region.operations[-2:] for site in sites] == [["linear"], ["conv2d", "add"]]
    check_graph(aten.graph, given, sites)
