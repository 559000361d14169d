import dataclasses

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.target import Target
from kernelwright.measure.compare import compare
from kernelwright.ops.linear import codes, reference, routes
from kernelwright.ops.linear.functional import PackedWeight, pack, packed_linear, quantize_input
from kernelwright.ops.linear.kernels import cuda, hopper
from kernelwright.ops.linear.operators import preceding
from kernelwright.ops.linear.packed import BITMAP, THREE_LAYERS, packed
from kernelwright.ops.linear.weights import Weight, quantize
from kernelwright.runtime.build import disassembly
from kernelwright.runtime.cuda_kernel import CudaKernel
from tests.ops.linear_support import assert_right, drawn, kernels_on

BF16, FP16 = torch.bfloat16, torch.float16
# The format, the keywords of quantize, and the layout.
KINDS = {
    "int8": ("int8", {}, None),
    "nvfp4": ("nvfp4", {}, None),
    "nvfp4-a4": ("nvfp4-a4", {}, None),
    "w4a8": ("w4a8", {}, None),
    "w4a8 by row": ("w4a8", {"group_size": -1, "rotate": False}, None),
    "w4a4": ("w4a4", {}, None),
    "bitmap": ("sparse", {}, BITMAP),
    "three layers": ("sparse", {}, THREE_LAYERS),
}
STREAM = {"route": routes.STREAM, "tokens": 16, "warps": 4, "stages": 2, "native": 0}
STREAM |= {"bands": 2}


def weights(kind, rows, columns, device, dtype=BF16, zeros=0.5):
    format, keywords, layout = KINDS[kind]
    weight = quantize(drawn(rows, columns, device, dtype, zeros * bool(layout)), format, **keywords)
    return weight, PackedWeight(*packed(weight, layout))


def multiplied(x, ready, bias, choice, target):
    given = quantize_input(x, ready)
    return routes.multiply(given.codes, given.scales, ready._matrix, bias, x.dtype, choice, target)


@pytest.mark.parametrize("kind", KINDS)
def test_streaming_off_every_boundary(device, kind):
    weight, ready = weights(kind, 73, 1300, device)
    x, bias = drawn(19, 1300, device), drawn(1, 73, device)[0]
    with kernels_on(device) as target:
        assert_right(multiplied(x, ready, bias, STREAM, target), x, weight, bias)


@pytest.mark.parametrize("kind", ["nvfp4", "bitmap", "three layers", "w4a8"])
def test_one_token_in_float16_with_fewer_steps_than_warps(device, kind):
    weight, ready = weights(kind, 32, 256, device, FP16)
    x = drawn(1, 256, device, FP16)
    with kernels_on(device):
        assert_right(packed_linear(x, ready), x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [5, 300])
def test_every_choice_is_right_and_repeats(kind, tokens):
    device = torch.device("cuda")
    weight, ready = weights(kind, 1000, 4100, device)
    x, bias = drawn(tokens, 4100, device), drawn(1, 1000, device)[0]
    with kernels_on(device) as target:
        for choice in routes.choices(ready._matrix, tokens, BF16, False, target):
            got = multiplied(x, ready, bias, choice, target)
            assert torch.equal(got, multiplied(x, ready, bias, choice, target))
            if choice["route"] == routes.EXPANDED:
                assert_as_dense(got, x, weight, bias)
            else:
                assert_right(got, x, weight, bias)


def assert_as_dense(got, x, weight, bias):
    """The library gets the values rounded to the input's type."""
    exact = reference.linear(x, weight, bias, torch.float64)
    assert compare(got, reference.linear(x, weight, bias, x.dtype), exact).failure is None


@pytest.mark.parametrize("kind", ["nvfp4", "nvfp4-a4", "w4a8", "bitmap", "three layers"])
def test_many_tokens_go_to_the_dense_library(device, kind):
    weight, ready = weights(kind, 40, 200, device)
    x, bias = drawn(130, 200, device), drawn(1, 40, device)[0]
    with kernels_on(device):
        assert ready.route(130).startswith("the dense library, which is faster for 130 tokens")
        assert_as_dense(packed_linear(x, ready, bias), x, weight, bias)


@pytest.mark.parametrize("kind", ["nvfp4", "bitmap"])
def test_float32_inputs_are_not_narrowed(device, kind):
    weight, ready = weights(kind, 40, 100, device)
    x = drawn(2, 100, device, torch.float32)
    with kernels_on(device):
        assert "inputs of this type" in ready.route(2, x.dtype)
        assert_right(packed_linear(x, ready), x, weight)


@pytest.mark.parametrize("kind", ["int8", "w4a8", "w4a8 by row"])
def test_tiles_off_every_boundary(device, kind):
    weight, ready = weights(kind, 70, 300, device)
    x, bias = drawn(150, 300, device, FP16), drawn(1, 70, device, FP16)[0]
    with kernels_on(device):
        assert ready.route(150, FP16).startswith("the tiled int8 kernel")
        assert_right(packed_linear(x, ready, bias), x, weight, bias)


@pytest.mark.parametrize("tokens", [24, 40])
def test_int8_accumulates_to_the_bit(device, tokens):
    a, b = (
        torch.randint(-128, 128, (rows, 1024), device=device).to(torch.int8)
        for rows in (tokens, 40)
    )
    a[0], b[0] = -128, -128
    matrix, _ = packed(Weight("int8", 1024, b, torch.ones(40, 1, device=device)))
    with kernels_on(device) as target:
        choice = routes.choices(matrix, tokens, torch.float32, False, target)[0]
        ones = torch.ones(tokens, 1, device=device)
        got = routes.multiply(a, ones, matrix, None, torch.float32, choice, target)
    assert torch.equal(got.int(), torch._int_mm(a, b.T))  # float32 holds every sum up to 2**24


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("sizes", [(1, 8, 128), (300, 1001, 640), (4500, 3000, 1024)])
def test_hoppers_tiles_accumulate_to_the_bit(sizes, cluster):
    (tokens, rows, columns), target = sizes, Target.of(torch.device("cuda"))
    if target.capability != 90:
        pytest.skip("needs sm_90")
    a, b = (torch.randint(-128, 128, (n + 32, columns)).to("cuda", torch.int8) for n in sizes[:2])
    of_tokens, of_rows = (2.0 ** torch.randint(-3, 4, (n, 1), device="cuda") for n in sizes[:2])
    sums = torch._int_mm(a, b[: len(b) // 8 * 8].T)[:tokens, :rows]
    # The bias cancels most of the first token's sums, whose last bits then show.
    bias = -(sums * of_tokens * of_rows.T)[0].bfloat16()
    matrix, _ = packed(Weight("int8", columns, b[:rows], of_rows))
    choice = {"route": routes.HOPPER, "cluster": cluster}
    got = routes.multiply(a[:tokens], of_tokens, matrix, bias, BF16, choice, target)
    assert torch.equal(got, (sums * of_tokens * of_rows.T + bias).bfloat16())


def test_hoppers_tiles_keep_a_product_in_flight():
    code = disassembly(hopper.kernel_for(BF16, 2).binary())
    assert code.count("IGMMA.64x256x32.S8.S8") == 4 and "WARPGROUP.DEPBAR.LE gsb0, 0x1" in code
    assert "STL" not in code  # no register is spilled


@pytest.mark.parametrize("group_size", [128, -1])
def test_native_int4_equals_int8(device, group_size):
    ready = pack(drawn(40, 640, device), "w4a4", group_size=group_size)
    x = drawn(9, 640, device)
    with kernels_on(device) as target:
        both = [multiplied(x, ready, None, STREAM | {"native": n}, target) for n in (0, 1)]
    assert torch.equal(*both)


@pytest.mark.parametrize(
    ("card", "is_native"), [("sm_80", True), ("sm_89", True), ("sm_90", False)]
)
def test_int4_tensor_cores_are_used_where_they_exist(monkeypatch, card, is_native):
    code = []
    monkeypatch.setattr(CudaKernel, "_launch", lambda k, *_, **__: code.append(k.binary()))
    matrix, target = pack(drawn(64, 256, "cpu"), "w4a4")._matrix, Target.named(card)
    choice = routes.choices(matrix, 8, BF16, True, target)[0]
    x = torch.zeros(8, 256, dtype=torch.int8)
    routes.multiply(x, torch.ones(8, 2), matrix, None, BF16, choice, target)
    assert ("IMMA.16864.S4.S4" in disassembly(code[0])) == is_native
    assert ("never timed" in routes.explained(matrix, choice, 8)) == is_native


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_nvfp4_code_times_every_scale_is_exact(device, dtype):
    nibbles = torch.arange(16, device=device).repeat(127, 4).roll(3, 1)
    scales = torch.arange(127, dtype=torch.uint8, device=device)[:, None].repeat(1, 4)
    parts = codes.two_to_a_byte(nibbles), scales.view(torch.float8_e4m3fn)
    weight = Weight("nvfp4", 64, *parts, torch.ones(127, device=device))
    with kernels_on(device) as target:
        got = cuda.expand(packed(weight)[0], dtype, target)[:127]
    assert torch.equal(got.float(), weight.dequantized())


@pytest.mark.parametrize("layout", [BITMAP, THREE_LAYERS])
def test_any_density_expands_exactly(device, layout):
    dense = drawn(64, 2 * 64, device, zeros=torch.linspace(0, 1, 64)[:, None] ** 0.5)
    dense[:32, :64] = drawn(32, 64, device)
    with kernels_on(device) as target:
        got = cuda.expand(packed(quantize(dense, "sparse"), layout)[0], BF16, target)
    assert torch.equal(got, dense)


def test_a_warp_with_more_than_32_steps_finds_its_records(device):
    weight, ready = weights("bitmap", 8, 64 * 4 * 34, device, zeros=0.9)
    x = drawn(1, weight.columns, device)
    with kernels_on(device) as target:
        assert_right(multiplied(x, ready, None, STREAM | {"tokens": 8}, target), x, weight)


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_that_is_not_finite_spoils_its_token_alone(device, kind):
    _, ready = weights(kind, 41, 1300, device)
    x = drawn(6, 1300, device)
    x[0, 4], x[1, 7], x[2, 1299], x[3] = torch.nan, torch.nan, torch.inf, 0
    with kernels_on(device) as target:
        got = multiplied(x, ready, None, STREAM, target)
    assert got[:2].isnan().all() and not got[2].isfinite().any()
    assert not got[3].any() and got[4:].isfinite().all()


@pytest.mark.parametrize(
    ("format", "keywords", "columns", "dtype"),
    [
        ("int8", {}, 17000, BF16),
        ("int8", {"smoothing": True}, 100, torch.float32),
        ("w4a8", {"smoothing": True}, 2500, FP16),
        ("w4a4", {"group_size": -1}, 700, BF16),
        ("nvfp4-a4", {}, 1000, FP16),
        ("nvfp4-a4", {"input_scale": 1e-3}, 1000, FP16),
    ],
)
def test_activations_are_quantized_to_the_bit(device, format, keywords, columns, dtype):
    keywords = keywords | {
        "smoothing": torch.rand(columns) + 0.5 if "smoothing" in keywords else None
    }
    fixed = keywords.pop("input_scale", None)
    weight = quantize(drawn(1, columns, device), format, **keywords)
    weight = dataclasses.replace(weight, input_scale=fixed and torch.tensor([fixed], device=device))
    x = drawn(4, columns, device, dtype)
    x[1], x[2, 16:] = x[1].mul(2).round(), x[2, 16:] * 1e-5  # ties, and subnormal scales
    with kernels_on(device):
        got = quantize_input(x, PackedWeight(*packed(weight)))
    expected = reference.activations(x, weight)
    assert torch.equal(got.codes, expected[0]) and torch.equal(got.scales, expected[1])


@pytest.mark.parametrize("name", ["gate", "gain"])
def test_the_preceding_step_is_fused(device, name):
    ready, x = pack(drawn(8, 1500, device), "int8"), drawn(3, 1500, device)
    operand = {name: drawn(3, 1500, device) if name == "gate" else drawn(1, 1500, device)[0]}
    with kernels_on(device):
        fused = quantize_input(x, ready, **operand, eps=0.5)
    before = (
        x * F.silu(operand[name]) if name == "gate" else F.rms_norm(x, [1500], operand[name], 0.5)
    )
    assert torch.allclose(preceding(x, operand.get("gate"), operand.get("gain"), 0.5), before, 0.02)
    apart = reference.integer_activations(before, 8, 1, None, False)
    torch.testing.assert_close(fused.scales, apart[1], rtol=0.01, atol=0)
    assert (fused.codes - apart[0]).abs().max() <= 1
