"""Exact attention against float64: interpreted on the CPU, and for real on a card."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.target import Target
from kernelwright.measure.compare import compare
from kernelwright.measure.timer import captured, peak_memory
from kernelwright.ops import Attention, attention_route, attention_traffic, exact_attention
from kernelwright.ops.attention import dense, reference, routes
from kernelwright.ops.attention.problems import Dense
from kernelwright.runtime.interpreter import interpreting

HALF, BFLOAT, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
CAUSAL = {"is_causal": True}
CACHED = {"is_causal": True, "bottom_right": True}


def tensors(device, dtype, queries, keys, heads=(2, 1), depth=32, width=None, batch=1):
    shapes = (heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, width or depth)
    return [torch.randn(batch, *shape).to(device, dtype) for shape in shapes]


def pytorch(q, k, v, mask=None, is_causal=False, bottom_right=False, scale=None):
    """PyTorch's unfused formula, which gives zeros for a hidden row."""
    queries, keys = q.shape[-2], k.shape[-2]
    bias = torch.zeros(queries, keys, dtype=torch.promote_types(q.dtype, SINGLE), device=q.device)
    if mask is not None:
        bias = bias + mask if mask.is_floating_point() else bias.where(mask, -torch.inf)
    if is_causal:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        bias = bias.where(seen.tril(keys - queries if bottom_right else 0), -torch.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        wide = (x.to(bias.dtype) for x in (q, k, v))
        out = F.scaled_dot_product_attention(*wide, bias, scale=scale, enable_gqa=q.dim() > 2)
    return out.to(q.dtype)


def failure(got, q, k, v, mask=None, **options):
    exact = pytorch(q.double(), k.double(), v.double(), mask, **options)
    return compare(got, pytorch(q, k, v, mask, **options), exact).failure


def check(q, k, v, mask=None, **options):
    for force in (True, False):
        got = exact_attention(q, k, v, mask, enable_gqa=True, force=force, **options)
        assert failure(got, q, k, v, mask, **options) is None
    return exact_attention(q, k, v, mask, enable_gqa=True, force=True, **options)


@pytest.fixture(autouse=True)
def fresh_memory_holds_nan(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *sizes, **keywords):
        tensor = new_empty(self, *sizes, **keywords)
        is_real = type(tensor) is torch.Tensor and tensor.is_floating_point()
        return tensor.fill_(torch.nan) if is_real else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT, SINGLE, DOUBLE])
def test_every_dtype_with_grouped_heads_of_an_odd_size(device, dtype):
    check(*tensors(device, dtype, 19, 70, (6, 2), depth=20, width=12), **CACHED)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (130, 200, {}),
        (200, 130, CAUSAL),
        (130, 300, CAUSAL),
        (130, 300, CACHED),
        (300, 130, CACHED),
    ],
)
@pytest.mark.parametrize("scale", [None, -0.3], ids=["tma", "general"])
def test_alignments_of_the_diagonal(device, queries, keys, options, scale):
    check(*tensors(device, BFLOAT, queries, keys, (1, 1), 40, 24), scale=scale, **options)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "depth"), [(140, 200, (1, 1), 128), (3, 600, (4, 1), 64)]
)
def test_every_choice(device, queries, keys, heads, depth):
    q, k, v = tensors(device, HALF, queries, keys, heads, depth)
    problem = Dense.of(q, k, v, **CACHED)
    for choice in dense.choices(problem, routes.target_of(device)):
        with interpreting() if device.type == "cpu" else contextlib.nullcontext():
            got = dense.launch(problem, choice, q, k, v, None, depth**-0.5)
        assert failure(got, q, k, v, **CACHED) is None, choice


def test_sections_of_heads_cover_every_tile(device, monkeypatch):
    monkeypatch.setattr(dense, "SECTION_BYTES", 2 * 130 * 32 * 2)  # two of the three samples
    check(*tensors(device, HALF, 130, 130, depth=16, batch=3), **CAUSAL)


@pytest.mark.parametrize("shape", [(2, 4, 9, 70), (2, 1, 1, 70), (4, 9, 1), (9, 70), (70,)])
@pytest.mark.parametrize("dtype", [torch.bool, HALF, SINGLE])
def test_masks_broadcast(device, shape, dtype):
    hidden = torch.rand(shape) < 0.3
    mask = ~hidden if dtype == torch.bool else torch.randn(shape).masked_fill(hidden, -torch.inf)
    check(*tensors(device, HALF, 9, 70, (4, 2), batch=2), mask.to(device, dtype), **CACHED)


@pytest.mark.parametrize("dtype", [BFLOAT, SINGLE, DOUBLE])
def test_split_keys_with_hidden_rows_hidden_splits_and_a_huge_fill(device, dtype):
    q, k, v = tensors(device, dtype, 4, 780)
    mask = torch.zeros(4, 780, dtype=dtype, device=device)
    mask[0], mask[1, :700], mask[2] = -torch.inf, -torch.inf, torch.finfo(dtype).min
    assert dense.choices(Dense.of(q, k, v), routes.target_of(device))[0]["splits"] == 3
    assert not check(q, k, v, mask)[:, :, 0].any()


@pytest.mark.parametrize("queries", [5, 130])
def test_strided_views_are_read_in_place_and_left_alone(device, queries):
    fused = torch.randn(2, queries, 3, 2, 32).to(device, HALF)
    before = fused.clone()
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    assert check(q, k, v, **CAUSAL).transpose(1, 2).is_contiguous()
    check(q[:1, :1, :, ::2], k[:1, :1, :, 1:17], v[:1, :1].mT.contiguous().mT)
    assert torch.equal(fused, before)


@pytest.mark.parametrize("outer", [(), (3,), (2, 2, 1)])
def test_other_ranks(device, outer):
    check(*(torch.randn(*outer, 5, 8, device=device) for _ in range(3)), **CAUSAL)


def test_one_batch_of_keys_serves_all_queries(device):
    q, k, v = tensors(device, SINGLE, 3, 9, batch=2)
    check(q, k[:1], v[:1])


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize(("queries", "keys"), [(130, 130), (4, 520)])
def test_large_scores_and_nan(device, queries, keys):
    q, k, v = tensors(device, BFLOAT, queries, keys, (1, 1))
    q[0, 0, 2, 0] = torch.nan
    got = exact_attention(q * 30, k * 30, v, force=True)
    assert failure(got, q * 30, k * 30, v) is None
    assert got[0, 0, :, 0].isnan().nonzero().tolist() == [[2]]


def test_no_keys_give_zeros_and_no_queries_nothing(device):
    assert exact_attention(*tensors(device, HALF, 3, 0), force=True).count_nonzero() == 0
    assert exact_attention(*tensors(device, HALF, 0, 3), force=True).shape == (1, 2, 0, 32)


def test_the_reference_in_chunks(monkeypatch):
    monkeypatch.setattr(reference, "MOST_SCORES", 100)
    given = *tensors("cpu", DOUBLE, 7, 20), torch.rand(7, 20) < 0.5
    assert failure(exact_attention(*given, **CACHED), *given, **CACHED) is None


def test_autocast_narrows_as_pytorch_does(device):
    q, k, v = tensors(device, SINGLE, 5, 9)
    with torch.autocast(device.type, BFLOAT):
        got = exact_attention(q, k, v.bfloat16())
    assert failure(got, q.bfloat16(), k.bfloat16(), v.bfloat16()) is None


@pytest.mark.parametrize(
    ("dtype", "queries", "options", "name", "reason"),
    [
        (BFLOAT, 512, CAUSAL, "library", "fused kernel"),
        (BFLOAT, 1, CACHED, "library", "fused kernel"),
        (BFLOAT, 8, CACHED, "kernel", "top left"),
        (BFLOAT, 8, {"mask": torch.ones(1, 1, 1, 512).bool()}, "kernel", "hides entirely"),
        (SINGLE, 512, {}, "kernel", "grouped heads"),
        (DOUBLE, 512, {}, "kernel", "float64"),
    ],
)
def test_routes_on_a_card(monkeypatch, dtype, queries, options, name, reason):
    monkeypatch.setattr(routes, "target_of", lambda _: Target.named("sm_90"))
    problem = Dense.of(*tensors("cpu", dtype, queries, 512), **options)
    route = routes.dense_route(problem, torch.device("cuda"), force=False)
    assert route.name == name and reason in route.reason
    assert routes.dense_route(problem, torch.device("cuda"), force=True) == ("kernel", "forced")


def test_routes_on_the_cpu():
    given = tensors("cpu", HALF, 4, 4)
    assert attention_route(*given) == ("reference", "the tensors are on the CPU")
    assert attention_route(*given, force=True).name == "kernel"
    with pytest.raises(BadInput, match="up to 256"):
        exact_attention(*tensors("cpu", HALF, 4, 4, depth=264), force=True)


def test_traffic():
    q = torch.empty(1, 1, 1024, 128, dtype=BFLOAT, device="meta")
    one = 1024 * 128 * 2
    full = attention_traffic(q, q, q)
    assert (full.compulsory, full.materialized) == (4 * one, 4 * one + 4 * 1024 * 1024 * 2)
    q = q.expand(1, 32, -1, -1)
    full, causal = attention_traffic(q, q, q), attention_traffic(q, q, q, is_causal=True)
    assert full.tiled == 32 * (2 + 2 * 8) * one  # eight tiles of queries each read all keys
    assert causal.tiled == 32 * (2 + 2 * 4.5) * one
    assert str(full).splitlines()[1].split() == ["tiled", "151.0", "MB", "4.5x"]
    decode = attention_traffic(q[:, :4, :1], q[:, :1], q[:, :1])
    assert decode.compulsory < decode.tiled < 1.1 * decode.compulsory


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.ones(1, 2, 6, 16)}, "head size"),
        ({"value": torch.ones(1, 2, 5, 8)}, "heads and length"),
        ({"key": torch.ones(3, 2, 6, 8)}, "does not broadcast"),
        ({"key": torch.ones(2, 6, 8)}, "equally many dimensions"),
        ({"query": torch.ones(1, 4, 4, 8)}, "enable_gqa"),
        ({"query": torch.ones(1, 3, 4, 8), "enable_gqa": True}, "not a multiple"),
        ({"query": torch.ones(1, 2, 4, 8).long()}, "not int64"),
        ({"value": torch.ones(1, 2, 6, 8).half()}, "value must be float32"),
        ({"key": torch.ones(1, 2, 6, 8, device="meta")}, "key is on meta"),
        ({"key": None}, "takes tensors"),
        ({"attn_mask": torch.ones(4, 5)}, "does not broadcast"),
        ({"attn_mask": torch.ones(4, 6).long()}, "attn_mask must be bool or float32"),
        ({"dropout_p": 0.1}, "dropout_p"),
        ({"bottom_right": True}, "needs is_causal"),
        ({"scale": float("nan")}, "finite"),
    ],
)
def test_bad_input(change, message):
    given = dict(
        zip(("query", "key", "value"), tensors("cpu", SINGLE, 4, 6, (2, 2), 8), strict=True)
    )
    with pytest.raises(BadInput, match=message):
        exact_attention(**given | change)


def test_the_operator_passes_opcheck(device):
    q, k, v = tensors(device, HALF, 4, 6)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    for force in (False, True):
        arguments = q, k, v, None, True, False, None, force
        checks = torch.library.opcheck(torch.ops.kernelwright.exact_attention, arguments)
        assert set(checks.values()) == {"SUCCESS"}


def test_the_module_compiles_whole_and_refuses_a_backward_pass(device):
    module = Attention(enable_gqa=True, force=True, **CACHED)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    for run, keys in (module, 9), (compiled, 9), (compiled, 21):
        q, k, v = tensors(device, SINGLE, 5, keys, (4, 2))
        mask = torch.rand(keys, device=device) < 0.8
        got = run(q.requires_grad_(), k, v, mask)
        assert failure(got.detach(), q.detach(), k, v, mask, **CACHED) is None
        with pytest.raises(KernelwrightError, match="no backward pass"):
            got.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "depth"), [(1, 128), (1500, 64), (1500, 128), (1500, 256)])
def test_a_cuda_graph_follows_its_inputs(queries, depth):
    device, results = torch.device("cuda:0"), []
    q, k, v = tensors(device, BFLOAT, queries, 3000, (16, 4), depth, batch=2)
    module = Attention(enable_gqa=True, force=True, **CACHED)
    graph = captured([lambda: results.append(module(q, k, v))], device)
    q.normal_()
    graph.replay()
    assert failure(results[-1], q, k, v, **CACHED) is None


@pytest.mark.gpu
def test_float64_takes_linear_memory():
    q, k, v = tensors("cuda:0", DOUBLE, 8192, 8192, (2, 2), 64)
    assert peak_memory(lambda: exact_attention(q, k, v), q.device) == q.nbytes
    assert failure(exact_attention(q, k, v), q, k, v) is None


@pytest.mark.parametrize("force", [False, True])
def test_a_nan_in_a_masked_key_spreads_as_in_pytorch(device, force):
    q, k, v = (torch.randn(1, 2, tokens, 16, device=device) for tokens in (3, 20, 20))
    k[0, 0, 5], mask = torch.nan, torch.arange(20, device=device)[None] != 5
    got = exact_attention(q, k, v, mask, force=force)
    assert got[0, 0].isnan().all() and got[0, 1].isfinite().all()
    assert torch.equal(got.isnan(), F.scaled_dot_product_attention(q, k, v, mask).isnan())
