"""The patterns that start with a linear layer: gates, losses, chains and siblings."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.graph.regions import find_regions
from kernelwright.compiler.patterns import feedforward
from kernelwright.search.candidates import Proposer, candidate_named
from kernelwright.search.samples import random_inputs
from kernelwright.search.trials import describe_region
from kernelwright.search.unmeasured import excess, shrunk
from kernelwright.search.work import region_work
from tests.compiler.patterns_support import (
    H100,
    check,
    compiled_for_h100,
    favourite,
    optimized_kinds,
    pattern_of,
    patterns_of,
)
from tests.support import STRICT, TF32, run

SMALL_TILES = "rows(16) columns(16) depth(16) warps(4) pipeline(2) pack(0)"


def tensors(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def geglu(x, weight, bias):
    up, gate = F.linear(x, weight, bias).chunk(2, -1)
    return up * F.gelu(gate)


def sliced(x, weight, scale):
    both = x @ weight
    return both[..., 19:].sigmoid() * both[..., :19] * scale


GATES = {
    "two layers": (swiglu, (3, 7, 20), (19, 20), (19, 20)),
    "chunked": (geglu, (21, 20), (38, 20), (38,)),
    "sliced": (sliced, (3, 7, 20), (20, 38), (3, 1, 1)),
    "glu of one row": (lambda x, w: F.glu(F.linear(x, w)), (5,), (2, 5)),
}


@pytest.mark.parametrize("form", GATES)
def test_gates_are_right(form, device):
    function, *shapes = GATES[form]
    inputs = tensors(*shapes, device=device)
    if form != "glu of one row":
        inputs[0] = inputs[0].transpose(0, 1).contiguous().transpose(0, 1)
        inputs[0][1].fill_(math.nan)
    region, given = pattern_of(function, inputs, TF32)
    assert region.kind == "gated" and len(region.graph.nodes) > 3
    check(region, given, SMALL_TILES.replace("pack(0)", f"pack({int(form == 'sliced')})"), TF32)


def shifted(x, weight, target):
    logits = F.linear(x, weight).float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, 37), target[:, 1:].reshape(-1))


def capped(x, weight, target):
    logits = torch.tanh(F.linear(x, weight, weight[:, 0]) / 3) * 3
    return F.cross_entropy(logits.mT, target, reduction="none")


def in_two_steps(x, weight, target):
    logs = F.linear(x, weight).log_softmax(-1).flatten(0, 1)
    return F.nll_loss(logs, target.clamp(min=0).flatten(), ignore_index=0, reduction="sum")


def loss_inputs(device="cpu", dtype=torch.float32):
    target = torch.randint(37, (3, 7), device=device)
    target[1, 2:4], target[2, 6] = -100, 36
    return [*tensors((3, 7, 20), (37, 20), device=device, dtype=dtype), target]


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("function", [shifted, capped, in_two_steps])
def test_losses_are_right(function, device):
    inputs = loss_inputs(device, torch.bfloat16 if function is shifted else torch.float32)
    inputs[0][1, 2, 0] = math.nan  # in an ignored row
    if function is capped:
        inputs[0][0, 0, 0] = math.nan
    region, given = pattern_of(function, inputs)
    check(region, given, SMALL_TILES)


def test_infinite_logits_and_stray_targets_do_what_they_do_in_eager():
    def masked(x, weight, target, mask):
        return F.cross_entropy((x @ weight.T + mask).mT, target, reduction="none")

    inputs, mask = loss_inputs(), torch.zeros(3, 7, 37)
    mask[0, 0, :32], mask[0, 1], mask[0, 2, 5], mask[2, 6, 36] = (
        -math.inf,
        -math.inf,
        math.inf,
        -math.inf,
    )
    inputs[2][0, 0] = 33
    region, given = pattern_of(masked, [*inputs, mask])
    program = check(region, given, SMALL_TILES)
    given[2][2, 2] = 37
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(program, given)


def mlp(x, first, second, third):
    hidden = F.linear(x, first, first[:, 0]).sigmoid()
    return F.linear(torch.log(hidden.flatten(0, 1) @ second.abs()), third).relu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_chains_are_right(dtype, device):
    inputs = tensors((3, 7, 40), (40, 40), (40, 5), (1, 5), device=device, dtype=dtype)
    inputs[0][1, 1, 1] = math.inf
    region, given = pattern_of(mlp, inputs)  # the logarithm makes -inf of the padding
    assert len(region.layers) == 3
    check(region, given, "rows(16) columns(32) warps(4)")


def widening(x, up, bias, down):
    return x + F.linear(x, up, bias).square().log() @ down


@pytest.mark.parametrize(("dtype", "settings"), [(torch.float32, TF32), (torch.float16, STRICT)])
def test_a_wide_hidden_layer_is_used_up_in_slices(dtype, settings, device, monkeypatch):
    monkeypatch.setattr(feedforward, "LEAST_ROWS", 1)
    inputs = tensors((3, 7, 40), (270, 40), (270,), (270, 40), device=device, dtype=dtype)
    inputs[0][1, 1, 1] = math.nan
    region, given = pattern_of(widening, inputs, settings)  # the padding's logarithm is -inf
    assert region.kind == "feedforward"
    check(region, given, "rows(16) hidden(128) warps(4) pipeline(2)", settings)


@pytest.mark.parametrize(
    ("rows", "width", "settings", "is_found"),
    [
        (8192, 96, TF32, True),
        (8192, 96, STRICT, False),
        (512, 96, TF32, False),
        (8192, 384, TF32, False),
    ],
)
def test_a_feedforward_needs_many_narrow_rows_and_tensor_cores(rows, width, settings, is_found):
    inputs = tensors((rows, width), (4 * width, width), (4 * width,), (4 * width, width))
    _, sites = patterns_of(widening, inputs, settings)
    assert len(sites) == is_found
    for site in sites:
        assert "wgmma" in compiled_for_h100(favourite(site.region).program)["layers"]


def projections(x, query, key, value, bias):
    queries = (F.linear(x, query, bias) * 0.5).unflatten(-1, (2, 19)).softmax(-1)
    keys = (x @ key).relu()
    return queries, keys, F.linear(x, value) + queries[..., 0, :5]


@pytest.mark.parametrize(("dtype", "pack"), [(torch.float32, 1), (torch.bfloat16, 0)])
def test_siblings_are_right(dtype, pack, device):
    inputs = tensors((3, 7, 20), (38, 20), (20, 16), (5, 20), (38,), device=device, dtype=dtype)
    inputs[0][1, 1, 1] = math.nan
    region, given = pattern_of(projections, inputs, TF32)
    assert region.operations == ["siblings", "linear", "mul", "matmul", "relu", "linear"]
    check(region, given, SMALL_TILES.replace("pack(0)", f"pack({pack})"), TF32)


def test_siblings_run_before_the_first_use_of_any(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            shapes = (38, 20), (20, 16), (5, 20), (38,)
            self.weights = nn.ParameterList(tensors(*shapes))

        def forward(self, x):
            return projections(x, *[self.weights[at] for at in range(4)])

    assert optimized_kinds(Model().to(device), torch.randn(7, 20, device=device)) == ["siblings"]


@pytest.mark.parametrize("seed", range(2))
def test_moving_siblings_together_keeps_every_site_runnable(seed):
    def tangle(*inputs):
        rng, values = random.Random(seed), [*inputs]
        for _ in range(60):
            x, other = rng.choice(values[-3:]), rng.choice(values)
            forms = [
                F.linear(x, rng.choice(inputs)),
                F.linear(x, rng.choice(inputs)) * other,
                x @ other,
                x.softmax(0),
            ]
            values.append(rng.choice(forms).tanh())
        return tuple(values[len(inputs) :])

    inputs = [each / 3 for each in tensors(*[(8, 8)] * 6)]
    aten, sites = patterns_of(tangle, inputs)
    assert any(site.region.kind == "siblings" for site in sites)
    sites += find_regions(aten, STRICT, [node for site in sites for node in site.nodes])[0]
    ready = {node: site.nodes[-1] for site in sites for node in site.nodes}
    for node in aten.graph.nodes:
        runs = ready.get(node, node)
        assert all(ready.get(source, source) <= runs for source in node.all_input_nodes)
    torch.testing.assert_close(torch.fx.GraphModule({}, aten.graph)(*inputs), tangle(*inputs))


NEAR_MISSES = {
    "a sibling as the other's weight": lambda x, w, t: ((y := x @ w), x @ y),
    "a sibling with a later weight": lambda x, w, t: ((y := x @ w), x @ (w * y.sum())),
    "gates of other inputs": lambda x, w, t: F.linear(x, w).relu() * F.linear(x + 1, w),
    "a gate that is returned": lambda x, w, t: ((g := F.linear(x, w)) * (x @ w), g),
    "a transposed gate": lambda x, w, t: F.linear(x, w).T * (x @ w),
    "a gate that is the other's bias": lambda x, w, t: torch.addmm((x @ w).relu(), x, w),
    "halves of the rows": lambda x, w, t: torch.mul(*(x @ w).chunk(2, 0)),
    "interleaved halves": lambda x, w, t: (y := x @ w)[:, ::2] * y[:, 1::2],
    "logits that are returned": lambda x, w, t: (F.cross_entropy(y := x @ w, t), y),
    "classes along the rows": lambda x, w, t: F.cross_entropy((x @ w).T, t),
    "a softmax along the rows": lambda x, w, t: F.nll_loss((x @ w).log_softmax(0), t),
    "smoothed labels": lambda x, w, t: F.cross_entropy(x @ w, t, label_smoothing=0.1),
    "soft targets": lambda x, w, t: F.cross_entropy(x @ w, x),
    "a hidden layer that is returned": lambda x, w, t: ((h := (x @ w).relu()) @ w, h),
    "a norm between layers": lambda x, w, t: F.layer_norm(x @ w, (8,)) @ w,
    "a hidden layer as the weight": lambda x, w, t: w @ (x @ w).relu(),
    "a wide layer": lambda x, w, t: (x @ w.repeat(1, 64)).relu() @ w.repeat(64, 1),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses_do_not_match(case):
    inputs = [*tensors((8, 8), (8, 8)), torch.zeros(8, dtype=torch.int64)]
    assert patterns_of(NEAR_MISSES[case], inputs)[1] == []


def test_patterns_and_ordinary_regions_share_no_node():
    def block(x, w):
        return (swiglu((x @ w).softmax(-1), w, w + 1) @ w).softmax(-1)

    aten, [gated] = patterns_of(block, tensors((8, 8), (8, 8)))
    sites, skipped = find_regions(aten, STRICT, gated.nodes)
    sites.append(gated)
    nodes = [node for site in sites for node in site.nodes]
    assert (len(sites), len(set(nodes)), skipped) == (3, len(nodes), [])


def language_model_loss(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float().view(2048, 5027), target)


@pytest.mark.parametrize(
    ("function", "shapes", "kernel"),
    [
        (swiglu, [(2048, 1024), (2816, 1024), (2816, 1024)], "products"),
        (projections, [(512, 768), (38, 768), (768, 768), (5, 768), (38,)], "products"),
        (language_model_loss, [(2048, 768), (5027, 768), (2048,)], "logits"),
        (mlp, [(64, 512, 100), (128, 100), (128, 84), (10, 84)], "layers"),
    ],
)
def test_large_ones_compile_for_an_h100_and_can_be_searched(function, shapes, kernel):
    inputs = [torch.empty(s, dtype=torch.int64 if s == (2048,) else torch.bfloat16) for s in shapes]
    region = patterns_of(function, inputs)[1][0].region
    assert "wgmma" in compiled_for_h100(favourite(region).program)[kernel]
    assert region_work(region)["bfloat16"] >= 2 * inputs[0].numel() * shapes[1][0]

    proposer, names = Proposer(region, H100), []
    while candidate := proposer.propose({}, names[0] if names else None):
        assert candidate_named(region, candidate.name) == candidate
        names.append(candidate.name)
    assert len(set(names)) == len(names) == len(region.choices(H100)) > 3
    with pytest.raises(IllegalSchedule):
        candidate_named(region, "tile(16,16,16)")

    if function is language_model_loss:
        small, cpu = shrunk(region, STRICT), torch.device("cpu")
        assert excess(small) < 1 < excess(region)
        check(small, random_inputs(describe_region(small, cpu, STRICT), cpu), names[0])


def test_a_whole_model_runs_all_three(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 10), nn.LayerNorm(10))
            self.gate_up, self.head = nn.Linear(10, 14), nn.Linear(7, 11)

        def forward(self, x, target):
            gate, up = self.gate_up(self.mlp(x)).chunk(2, -1)
            return F.cross_entropy(self.head(F.silu(gate) * up), target, reduction="none")

    x, target = torch.randn(5, 6, device=device), torch.randint(11, (5,), device=device)
    assert sorted(optimized_kinds(Model().to(device), x, target)) == ["chain", "gated", "loss"]
