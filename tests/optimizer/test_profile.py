"""Profiles of real runs. What only a card's events can show is in test_profile_kernels.py."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import kernelwright as kw
from kernelwright.base.settings import Settings
from kernelwright.measure.timer import difference
from kernelwright.optimizer.profiling import rows, timing
from kernelwright.optimizer.profiling.ledger import Ledger


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Measuring the ceilings for each empty store would take longer than all else."""
    rates = {"bandwidth": 1e13, "launch": 1e9, "graph launch": 1e9}
    monkeypatch.setattr(rows, "ceiling", lambda name, _: rates.get(name, 1e16))
    monkeypatch.setattr(timing, "MOST_ROUNDS", 6)


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.register_buffer if torch.is_tensor(part) else self.add_module)(name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def network():
    return nn.Sequential(
        nn.Conv2d(8, 16, 3, bias=False),
        nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Dropout()),
        nn.Flatten(),
        nn.Linear(16 * 36, 32),
    )


def by_name(profile):
    return {row["name"]: row for row in profile["modules"]}


def kinds(profile):
    return {finding["kind"]: finding for finding in profile["findings"]}


def assert_consistent(profile):
    split = profile["split"]
    parts = [split[f"{part}_ms"] for part in ("floor", "launch", "inefficiency")]
    assert min(parts) >= 0 and sum(parts) == pytest.approx(split["total_ms"])
    times = [row["ms"] for row in profile["kernels"]]
    assert times == sorted(times, reverse=True)
    for total in (profile["modules"][0]["ms"], sum(profile["groups"].values()), sum(times)):
        assert total == pytest.approx(profile["coverage"]["kernels_ms"])
    gains = [each["ms"] for each in profile["opportunities"]]
    assert gains == sorted(gains, reverse=True)
    assert "uncounted" not in kinds(profile)


@pytest.mark.parametrize("backward", [False, True])
def test_modules_get_their_own_work(device, backward):
    model, x = network().to(device), torch.randn(4, 8, 8, 8, device=device)
    profile = kw.profile(model, x, backward=backward)
    assert_consistent(profile)
    modules, convolution, linear = by_name(profile), 2 * 4 * 16 * 36 * 72, 2 * 4 * 576 * 32
    assert list(modules) == [name for name, _ in model.named_modules()]
    # The input needs no gradient, so the convolution's backward pass is one product.
    assert modules["0"]["flops"] == pytest.approx(convolution * (1 + backward), abs=4)
    assert modules["3"]["flops"] == pytest.approx(linear * (1 + 2 * backward), abs=4)
    assert modules["1"]["ms"] == pytest.approx(sum(modules[f"1.{i}"]["ms"] for i in range(3)))
    assert (modules["2"]["calls"], modules["2"]["kernels"]) == (1, 0)
    phases = {row["phase"] for row in profile["kernels"] if row["module"] == "1.0"}
    assert phases == ({"forward", "backward"} if backward else {"forward"})
    assert ("graphed" in profile["times_ms"]) == (device.type == "cuda")
    assert profile["summary"] in str(profile)


def test_shared_modules_containers_keywords_and_dicts():
    shared = nn.Linear(8, 8, bias=False)
    blocks = nn.ModuleList([nn.Sequential(shared), nn.Sequential(shared)])
    model = Custom(lambda m, *, x: {"y": m.blocks[1](m.blocks[0](x))}, blocks=blocks)
    modules = by_name(kw.profile(model, {"x": torch.randn(4, 8)}))
    flops = {name: row["flops"] for name, row in modules.items()}
    assert flops == {"": 1024, "blocks": 1024, "blocks.0": 512, "blocks.0.0": 1024, "blocks.1": 512}
    assert modules["blocks.0.0"]["calls"] == 2


@pytest.mark.parametrize("raises", [False, True])
def test_the_users_things_stay_theirs(device, raises):
    def forward(model, x):
        model.net[3].weight.data.add_(random.random())
        result = model.net(x.mul_(0.5))
        return 1 / 0 if raises else result

    model, x = Custom(forward, net=network()).to(device), torch.randn(4, 8, 8, 8, device=device)
    model.net[3].bias.grad = torch.ones(32, device=device)
    model.net.register_forward_hook(lambda *_: None)

    def state():
        card = [torch.cuda.get_rng_state(device)] if x.is_cuda else []
        tensors = [x, *model.state_dict().values(), model.net[3].bias.grad, torch.get_rng_state()]
        return (
            [tensor.tolist() for tensor in tensors + card],
            [(sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()],
            [parameter.grad is None for parameter in model.parameters()],
            (random.getstate(), Settings.current(), torch.is_grad_enabled()),
        )

    before = state()
    if raises:
        with pytest.raises(kw.BadInput, match="ZeroDivisionError"):
            kw.profile(model, x, backward=True)
    else:
        assert_consistent(kw.profile(model, x, backward=True))
    assert state() == before


def test_bad_input_is_refused_before_the_model_runs(tmp_path):
    model, x = Custom(lambda *_: pytest.fail("it ran")), torch.ones(1)
    (tmp_path / "file").touch()
    (tmp_path / "trace.json").mkdir()
    for out in (tmp_path / "file" / "out", tmp_path, 3):
        with pytest.raises(kw.BadInput, match="folder"):
            kw.profile(model, x, out=out)
    with pytest.raises(kw.BadInput, match="Module"):
        kw.profile(torch.sin, x)
    with pytest.raises(kw.BadInput, match=r"^backward is asked for"):
        kw.profile(nn.ReLU(), x, backward=True)


def counted(function, *inputs):
    with Ledger(Settings(), inputs) as ledger:
        function(*inputs)
    return [work for works in ledger.calls.values() for work in works]


X, ROWS = torch.ones(10, 20), torch.tensor([1, 2])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x.T[2:].unsqueeze_(0), torch.empty(99), x.unsafe_split(2)), 0),
        (lambda x: x + X[:, :1].expand(10, 20), 800 + 40 + 800),
        (lambda x: x * x, 800 + 800),
        (lambda x: x.mul_(1), 800 + 800),
        (lambda x: torch.empty(10, 20).copy_(x), 800 + 800),
        (lambda x: torch.neg(x, out=torch.empty(10, 20)), 800 + 800),
        (torch.zeros_like, 800),
        (lambda x: F.embedding(ROWS, x), 16 + 160 + 160),
        (lambda x: x.index_copy_(0, ROWS, X[:2]), 16 + 160 + 160 + 160),
    ],
)
def test_bytes(function, expected):
    assert sum(work.bytes for work in counted(function, X.clone())) == expected


def attention(causal):
    query, key = torch.ones(2, 4, 8, 16), torch.ones(2, 2, 8, 16)
    return F.scaled_dot_product_attention(query, key, key, is_causal=causal, enable_gqa=True)


BYTES = torch.ones(32, 32, dtype=torch.int8)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: X @ X[0], 2 * 200),
        (torch.inference_mode()(lambda: F.linear(X, X)), 2 * 200 * 10),
        (lambda: torch._int_mm(BYTES, BYTES), 2 * 32**3),
        (lambda: nn.Conv1d(4, 6, 3, groups=2)(torch.ones(1, 4, 7)), 2 * 30 * 6),
        (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2)(torch.ones(1, 4, 7)), 2 * 28 * 18),
        (lambda: attention(False), 4 * 8 * 64 * 16),
        (lambda: attention(True), 4 * 8 * 36 * 16),
        (lambda: nn.LSTM(20, 8, bias=False)(X), 2 * 10 * 32 * 28),
        (lambda: nn.GRU(20, 8)(X), 2 * 10 * 24 * 28),
    ],
)
def test_flops(function, expected):
    assert sum(work.flops for work in counted(function)) == expected


WEIGHT, SCALES = torch.randn(20, 20), torch.rand(20, 1)
CODES = torch.arange(400).view(20, 20).to(torch.uint8)
MASK, ORDER = CODES % 2, torch.arange(20, dtype=torch.int32)
NARROW, PACKED, EIGHT_BITS = CODES.to(torch.int8), CODES[:10].clone(), WEIGHT.to(torch.float8_e5m2)


def unpacked():
    return torch.cat([PACKED & 15, PACKED >> 4])


@pytest.mark.parametrize(
    ("weight", "stored"),
    [
        (lambda: NARROW.float() * SCALES, "int8"),
        (lambda: (unpacked() - 8.0) * SCALES, "uint8"),
        (lambda: WEIGHT[0, :16][unpacked().long()], "uint8"),
        (EIGHT_BITS.float, "float8_e5m2"),
        (lambda: WEIGHT * MASK, None),
        (MASK.float, None),
        (lambda: (CODES > 3).float(), None),
        (lambda: WEIGHT[ORDER], None),
        (lambda: ORDER[:, None] * SCALES.T, None),
    ],
)
def test_dequantizing_is_found_by_dataflow(weight, stored):
    works = counted(lambda x: F.linear(x, weight()), X)
    assert [work.widened for work in works if work.flops] == [stored]


def test_an_image_in_bytes_is_no_quantized_weight():
    assert not any(work.widened for work in counted(lambda x: x.float() @ WEIGHT, CODES))


def test_findings_name_their_modules(device):
    quantized = Custom(lambda m, x: F.linear(x, m.codes.float() / 9), codes=NARROW)
    turned = Custom(lambda _, x: x.T.contiguous())
    model = nn.Sequential(quantized, turned, nn.Linear(10, 4)).to(device)
    found = kinds(kw.profile(model, X.to(device)))
    assert found["dequantized"]["modules"] == ["0"] and "int8" in found["dequantized"]["message"]
    assert found["layout_conversion"]["modules"] == ["1"]


def test_work_within_a_branch_is_counted():
    def forward(model, x):
        return torch.cond(x.sum() > 0, lambda x: model.layer(x), lambda x: -model.layer(x), (x,))

    profile = kw.profile(Custom(forward, layer=nn.Linear(20, 4)), X)
    assert profile["work"]["flops"] == {"float32": 1600} and profile["modules"][0]["flops"] == 1600


def test_a_tensor_subclass_is_seen_through():
    pair = TwoTensor(WEIGHT, WEIGHT.clone())
    [row] = kw.profile(Custom(lambda _, x: x @ pair), X)["kernels"]
    assert (row["name"], row["calls"], row["flops"]) == ("aten::mm", 2, 2 * 8000)


def test_a_fast_path_stays_fast():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    [row] = kw.profile(nn.Sequential(layer), torch.randn(1, 4, 8))["kernels"]
    assert (row["name"], row["flops"]) == ("aten::_transformer_encoder_layer_fwd", 4096 + 512)


@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_code_is_what_is_profiled(in_place):
    def backend(graph, _):
        return lambda *inputs: (X.cos(), graph(*inputs))[1]

    model = nn.Sequential(Custom(lambda m, x: m.norm(x @ x.T), norm=nn.BatchNorm1d(10)))
    if in_place:
        model[0].compile(backend=backend)
    profile = kw.profile(model if in_place else torch.compile(model, backend=backend), X)
    assert_consistent(profile)
    flops = {row["name"]: row["flops"] for row in profile["kernels"]}
    assert (flops["aten::mm"], flops["aten::cos"], flops["compiled code"]) == (4000, None, None)
    assert model[0].norm.num_batches_tracked == 0


def test_an_optimized_module_runs_its_plan_and_keeps_its_counts(device):
    model, x = nn.Sequential(nn.Linear(20, 16), nn.ReLU()).eval().to(device), X.to(device)
    fast = kw.optimize(model, x, budget=0, force=True)
    profile = kw.profile(fast, x)
    assert_consistent(profile)
    assert profile["work"]["flops"] == {"float32": 6400} and "fallback" not in kinds(profile)
    assert profile["kernels"] and all(r["operator"] != "aten::relu" for r in profile["kernels"])
    assert "inputs differ" in kinds(kw.profile(fast, x[:2]))["fallback"]["message"]
    assert kw.report(fast)["calls"] == {"planned": 0, "fallbacks": {}}


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "frozen"), [(2, False), (2, True), (8192, False)])
def test_generated_kernels_have_their_regions_work(batch, frozen):
    """The small ones are likely to run from a CUDA graph, and the large one without."""

    def twice(self, x):
        return self.layer(self.layer(x).relu()).relu()

    model = Custom(twice, layer=nn.Conv2d(16, 16, 3, padding=1)).eval().cuda()
    x = torch.randn(batch, 16, 24, 24, device="cuda")
    profile = kw.profile(kw.optimize(model, x, budget=5, force=True, frozen=frozen), x)
    ours = [row for row in profile["kernels"] if row["flops"]]
    assert all(row["operator"].startswith("kernelwright::conv2d") for row in ours)
    assert all(row["floor_ms"] > 0 and row["bound"] for row in ours)
    flops = sum(profile["work"]["flops"].values())
    assert sum(row["flops"] for row in ours) == pytest.approx(flops, abs=4)
    least = 2 * 4 * (2 * x.numel() + sum(p.numel() for p in model.parameters()))
    assert sum(row["bytes"] for row in ours) == pytest.approx(least, abs=4)


def test_the_files(tmp_path, device):
    model, x = network().to(device), torch.randn(4, 8, 8, 8, device=device)
    profile = kw.profile(model, x, backward=True, out=tmp_path / "out")
    assert json.loads((tmp_path / "out" / "profile.json").read_text()) == profile
    assert "BatchNorm2d" in (tmp_path / "out" / "report.html").read_text()
    events = json.loads((tmp_path / "out" / "trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event["ph"] == "X" and event["pid"] == 1]
    assert names.count("1.0: BatchNorm2d") == 2 and {"forward", "backward"} <= set(names)
    assert names.count("Sequential") == 2


def test_the_bootstrap_pairs_the_rounds():
    drift = [float(each) for each in range(10, 40)]
    exact = difference([each + 2 for each in drift], drift)
    assert (exact.low, exact.median, exact.high) == (2, 2, 2)
    noisy = difference(drift, [1.0] * 30)
    assert noisy.low < noisy.median == 23.5 < noisy.high and noisy == difference(drift, [1.0] * 30)


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda _: torch.cuda.synchronize()])
def test_a_model_that_waits_gets_an_estimate(wait):
    x = torch.randn(64, 64, device="cuda")
    profile = kw.profile(Custom(lambda _, x: (wait(x), x @ x)), x)
    assert_consistent(profile)
    assert profile["split"]["launch_method"].startswith("estimated")
    assert "test_profile.py" in (method := profile["split"]["launch_method"]) or "synchr" in method
    assert torch.cuda.get_sync_debug_mode() == 0
    assert "graphed" in kw.profile(nn.Dropout(), x)["times_ms"]


@pytest.mark.gpu
def test_a_failed_capture_leaves_the_card_usable(monkeypatch):
    monkeypatch.setattr(timing, "_obstacle_to_capture", lambda _: None)
    x = torch.randn(64, 64, device="cuda")
    profile = kw.profile(Custom(lambda _, x: x * x.sum().item()), x)
    assert "graphed" not in profile["times_ms"] and profile["kernels"]
    assert "graphed" in kw.profile(nn.Dropout(), x)["times_ms"]
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved


@pytest.mark.gpu
def test_tensor_cores_and_layouts_on_a_card():
    model, x = nn.Linear(1024, 1024).cuda(), torch.randn(1024, 1024, device="cuda")
    assert "TF32 is off" in kinds(kw.profile(model, x))["idle_tensor_cores"]["message"]
    model, x = nn.Conv2d(64, 64, 3).cuda().half(), torch.randn(8, 64, 56, 56).cuda().half()
    profile = kw.profile(model, x)
    assert profile["tensor_core_share"] > 0 and "layout_conversion" in kinds(profile)


@pytest.mark.parametrize(("elements", "releases"), [(2**10, 0), (2**19, 2)])
def test_a_cpu_counts_the_freeing_of_large_tensors_as_work(elements, releases):
    profile = kw.profile(nn.Sequential(nn.ReLU(), nn.Tanh()), torch.randn(elements))
    rows = [row for row in profile["kernels"] if row["name"] == "freeing memory"]
    assert sum(row["calls"] for row in rows) == releases
