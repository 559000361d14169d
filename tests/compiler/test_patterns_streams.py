"""Pools, scans and norms, which no product precedes."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernelwright.compiler import patterns
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.patterns import find_streams
from kernelwright.compiler.patterns.pattern import choice_name
from kernelwright.search.unmeasured import excess, shrunk
from tests.compiler.patterns_support import (
    H100,
    check,
    compiled_for_h100,
    favourite,
    optimized_kinds,
)
from tests.support import STRICT, Function, sites_of, values_of


def streams_of(function, inputs, any_size=True):
    aten = to_aten(Function(function), inputs)
    return aten, find_streams(aten, any_size=any_size)


def stream_of(function, inputs):
    """The function's one stream, which must reach to its end, and that stream's inputs."""
    aten, [site] = streams_of(function, inputs)
    assert site.outputs == tuple(aten.graph.output_node().all_input_nodes)
    values = values_of(aten, inputs)
    return site.region, tuple(values[node] for node in site.inputs)


def drawn_pool(draw):
    rank = draw.choice([1, 2, 2, 3])
    sizes = [draw.randint(1, 4 if rank == 3 else 6) for _ in range(rank)]
    options = {
        "stride": [draw.randint(1, 5) for _ in sizes],
        "padding": [draw.randint(0, size // 2) for size in sizes],
        "ceil_mode": draw.random() < 0.5,
    }
    if (kind := draw.choice(["max", "avg"])) == "max":
        options["dilation"] = [draw.randint(1, 2) for _ in sizes]
    else:
        options["count_include_pad"] = draw.random() < 0.5
        options |= {"divisor_override": 7} if rank > 1 and draw.random() < 0.2 else {}
    shape = [*draw.choice([(3,), (2, 3), (1, 1)]), *(2 * n + draw.randint(0, 7) for n in sizes)]
    if rank == 1 and draw.random() < 0.5:
        shape[-1] = 125 * options["stride"][0]
    return lambda x: getattr(F, f"{kind}_pool{rank}d")(x, sizes, **options), shape


@pytest.mark.parametrize("seed", range(16))
def test_drawn_pools_are_right(seed, device):
    draw = random.Random(seed)
    function, shape = drawn_pool(draw)
    x = torch.randn(shape, device=device) - 2  # padding with zeros would show in a maximum
    x.view(-1)[[1, -1]] = torch.tensor([math.nan, -math.inf], device=device)
    region, inputs = stream_of(function, (x,))
    knobs = {"strip": draw.choice([1, 2, 4]), "spread": seed % 2, "warps": 4}
    check(region, inputs, choice_name(knobs))


SCANS = {
    "sum": lambda x, mask: x.cumsum(-1),
    "product": lambda x, mask: (1 + x / 20).cumprod(2),
    "masked": lambda x, mask: (mask * x).cumsum(-1) / 3 - x,
    "backwards": lambda x, mask: x.flip(-1).cumsum(-1).flip(-1),
    "backwards product": lambda x, mask: (x / 20).exp().flip(2).cumprod(2).flip(2) * mask[0, 0],
    "exclusive": lambda x, mask: torch.cat([mask[..., :1] * 3.0, x[..., :-1].cumsum(2)], 2),
    "exclusive by padding": lambda x, mask: F.pad((x * mask).cumsum(-1), (1, -1), value=2.0) - x,
    "transmittance": lambda x, mask: (
        x * torch.cat([torch.ones_like(x[..., :1]), 1 - x / 20], -1).cumprod(-1)[..., :-1]
    ),
    "seeded backwards": lambda x, mask: (
        F.pad((x * mask).flip(-1)[..., :-1], (1, 0), value=2.0).cumsum(-1).flip(-1)
    ),
}


@pytest.mark.parametrize("name", SCANS)
def test_scans_are_right(name, device):
    x = torch.randn(2, 2, 600, device=device)
    x[0, 0, 300], x[0, 1, 255] = math.nan, math.inf
    check(*stream_of(SCANS[name], (x, torch.rand_like(x) < 0.5)), "block(256) warps(1)")


DROPS = [
    lambda x: x[..., :-1],
    lambda x: F.pad(x, (0, -1)),
    lambda x: x[..., 1:],
]
ADDITIONS = [
    lambda x: F.pad(x, (1, 0), value=0.5),
    lambda x: torch.cat([torch.arange(len(x))[:, None] + 3.0, x], -1),
    lambda x: torch.cat([x.amax(-1, True), x], -1),
    lambda x: torch.cat([x, torch.full((len(x), 1), 3.0)], -1),
    lambda x: F.pad(x, (1, 0), mode="replicate"),
]
OTHER_MOVES = [lambda x: x.flip(-1), lambda x: x[:-1], lambda x: F.pad(x, (1, -1, 1, -1))]


@pytest.mark.parametrize("seed", range(3))
def test_scans_between_drawn_moves_are_right(seed):
    draw, orders = random.Random(seed), []
    for _ in range(16):
        moves = [
            *map(draw.choice, (DROPS, ADDITIONS)),
            *draw.sample(OTHER_MOVES, draw.randint(0, 1)),
        ]
        orders.append(draw.sample([*moves, lambda x: x.cumsum(-1)], len(moves) + 1))

    def function(x):
        return [functools.reduce(lambda y, step: step(y), order, x * 2) for order in orders]

    inputs = (torch.randn(4, 11),)
    aten, sites = streams_of(function, inputs)
    values = values_of(aten, inputs)
    assert any(site.region.head is not None for site in sites)
    for site in sites:
        check(site.region, tuple(values[node] for node in site.inputs), "block(8) warps(1)")


def test_a_running_product_survives_a_part_that_overflows(device):
    x = torch.ones(2, 512, device=device)
    x[:, 0], x[:, 256:258] = 1e-30, 1e30
    region, inputs = stream_of(lambda x: x.cumprod(1), (x,))
    check(region, inputs, "block(256) warps(1)")


def written_layer_norm(x, weight):
    return (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt()


NORMS = {
    "softmax": lambda x, weight: (x * 0.5 + weight).softmax(-1),
    "log_softmax": lambda x, weight: x.log_softmax(-1),
    "layer": lambda x, weight: F.layer_norm(x + 100, weight.shape, weight, weight),
    "group": lambda x, weight: F.silu(F.group_norm(x, 2, weight[:, 0], weight[:, 1])),
    "instance": lambda x, weight: F.instance_norm(x),
    "rms": lambda x, weight: F.rms_norm(x, (300,), weight[0]),
    "l1": lambda x, weight: x / x.abs().mean(-1, True),
    "l2 of all": lambda x, weight: x / x.norm(),
    "range": lambda x, weight: (x - x.amin(-1, True)) / (x.amax(-1, True) - x.amin(-1, True)),
    "written": written_layer_norm,
}


@pytest.mark.parametrize("name", NORMS)
def test_long_rows_are_right(name, device):
    x, weight = torch.randn(2, 4, 300, device=device), torch.randn(4, 300, device=device)
    check(*stream_of(NORMS[name], (x, weight)), f"chunk(128) warps(4) lead({len(name) % 3})")


@pytest.mark.parametrize("name", ["softmax", "layer", "range"])
def test_long_rows_keep_what_is_not_finite(name, device):
    x, weight = torch.randn(4, 4, 300, device=device), torch.randn(4, 300, device=device)
    x[0, 0, :200], x[0, 1], x[1, 0, 7] = -math.inf, -math.inf, math.inf
    x.view(torch.int32)[2, 0] = -1  # the NaN that marks an empty slot
    check(*stream_of(NORMS[name], (x, weight)), "chunk(128) warps(4) lead(0)")


def channel_norm(x, weight):
    centred = x - x.mean(1, True)
    return centred / (centred.square().mean(1, True) + 1e-6).sqrt() * weight[:, :1, :1]


STRIDED = {
    "softmax": lambda x, weight: (x + weight).softmax(1),
    "log_softmax of the first": lambda x, weight: x.log_softmax(0),
    "two rounds": channel_norm,
    "normalize": lambda x, weight: F.normalize(x, dim=2),
    "two dimensions": lambda x, weight: (x + 100) / (x + 100).std((1, 2), keepdim=True),
    "range": lambda x, weight: (x - x.amin(1, True)) / x.amax(1).unsqueeze(1),
}


@pytest.mark.parametrize("name", STRIDED)
def test_strided_rows_are_right(name, device):
    x, weight = torch.randn(3, 5, 4, 21, device=device), torch.randn(5, 4, 21, device=device)
    x[0, :, 0, 0], x[1, 2, 1, 1], x[2, 4, 3, 20] = -math.inf, math.inf, math.nan
    region, inputs = stream_of(STRIDED[name], (x, weight))
    assert region.kind == "strided_rows"
    check(region, inputs, "width(16) warps(1)")


STEPS = [
    lambda x, earlier, other: x * other.flatten()[: x.shape[-1]],
    lambda x, earlier, other: x + other.reshape(x.shape)[..., :1],
    lambda x, earlier, other: x - earlier.reshape(x.shape),
    lambda x, earlier, other: torch.where(other.reshape(x.shape) > 0, x, 0.5),
    lambda x, earlier, other: x.tanh(),
    lambda x, earlier, other: x.reshape(-1, 4, 6),
    lambda x, earlier, other: x.reshape(2, -1),
    lambda x, earlier, other: x.mT.contiguous(),
    lambda x, earlier, other: x.flip(-1),
    lambda x, earlier, other: x.cumsum(-1),
    lambda x, earlier, other: x.flip(-1).cumsum(-1).flip(-1),
    lambda x, earlier, other: x.softmax(-1),
    lambda x, earlier, other: x - x.mean((-1, -2), True),
    lambda x, earlier, other: x - earlier.reshape(x.shape).amax(-1, True),
    lambda x, earlier, other: x * x.logsumexp(-1).unsqueeze(-1),
    lambda x, earlier, other: x + x.sum(0),
    lambda x, earlier, other: x.softmax(1),
    lambda x, earlier, other: x + x.reshape(-1, 2).sum(-1).mean(),
]


@pytest.mark.parametrize("seed", range(12))
def test_every_stream_of_a_drawn_graph_is_right(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(STEPS), draw.randint(0, at)) for at in range(6)]

    def function(x, other):
        values = [x]
        for step, earlier in steps:
            values.append(step(values[-1], values[earlier], other))
        return values[-1].softmax(-1)

    inputs = torch.randn(2, 3, 4, 4), torch.randn(96)
    aten, sites = streams_of(function, inputs)
    values = values_of(aten, inputs)
    nodes = [node for site in sites for node in site.nodes]
    assert nodes and len(nodes) == len(set(nodes))
    for site in sites:
        knobs = {
            "scan": "block(8) warps(1)",
            "long_rows": "chunk(8) warps(1) lead(1)",
            "strided_rows": "width(8) warps(1)",
        }
        check(site.region, tuple(values[node] for node in site.inputs), knobs[site.region.kind])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_streams_take_16_bits(dtype, device):
    x = torch.randn(2, 3, 300, device=device, dtype=dtype)
    for function in (
        lambda x: x.cumsum(-1),
        lambda x: x.float().softmax(-1).to(dtype),
        lambda x: F.avg_pool1d(x, 3, 2, 1),
        lambda x: x.softmax(1),
    ):
        check(*stream_of(function, (x,)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumsum(1),
        lambda x: x.cumsum(-1, dtype=torch.float64),
        lambda x: (x > 0).cumsum(-1),
        lambda x: x - x.mean((0, 2), True),
        lambda x: x.sum(-1),
        lambda x: x.mT.softmax(-1),
        lambda x: (x / (total := x.sum(-1, True)), total),
        lambda x: F.max_pool1d(x, 2, return_indices=True),
        lambda x: F.avg_pool1d(x[..., ::2], 2),
    ],
)
def test_what_is_no_stream(function):
    assert not streams_of(function, (torch.randn(2, 6, 8),))[1]


def test_a_stream_stops_where_it_must():
    def operations(function):
        return [site.region.operations for site in streams_of(function, (torch.randn(6, 8),))[1]]

    assert operations(lambda x: x.flip(-1).cumsum(-1)) == [["scan", "cumsum"]]
    assert operations(lambda x: x.flip(0).cumsum(-1).flip(0)) == [["scan", "cumsum"]]
    assert operations(lambda x: x.softmax(-1).softmax(-1)) == [["long_rows", "softmax"]] * 2
    assert operations(lambda x: ((y := x.exp()).cumsum(-1), y)) == [["scan", "cumsum"]]


def test_a_stream_keeps_what_another_site_reads():
    def function(x, weight):
        doubled = x.softmax(-1) * 2
        return x @ weight + doubled, doubled

    aten, sites, _ = sites_of(function, (torch.randn(16, 16), torch.randn(16, 16)))
    hidden = {node for site in find_streams(aten, sites, any_size=True) for node in site.nodes[:-1]}
    assert sites and hidden.isdisjoint(sites[0].inputs)


LARGE = {
    "pool": (lambda x: F.max_pool2d(x, 3, 2, 1), (8, 2**11, 512, 512)),
    "scan": (lambda x: x.cumprod(-1), (2**17, 2**15)),
    "long_rows": (lambda x: F.layer_norm(x, x.shape[1:]), (2**15, 2**17 + 1)),
    "strided_rows": (lambda x: x.softmax(1), (2**7, 150, 2**18)),
}


@pytest.mark.parametrize("kind", LARGE)
def test_large_streams_compile_with_64_bit_offsets(kind):
    function, shape = LARGE[kind]
    _, [site] = streams_of(function, (torch.empty(shape, device="meta"),), any_size=False)
    program = favourite(site.region).program
    assert site.region.kind == kind and "tl.int64" in program.kernels[0].source
    compiled_for_h100(program)


def test_small_tensors_are_left_to_inductor_and_large_ones_shrink():
    function = LARGE["pool"][0]
    assert not streams_of(function, (torch.empty(8, 8, 64, 64),), any_size=False)[1]
    _, [site] = streams_of(function, (torch.empty(8, 8, 512, 512),), any_size=False)
    assert site.region.choices(H100) and excess(shrunk(site.region, STRICT)) < 1


def test_streams_reach_the_optimized_model(monkeypatch):
    monkeypatch.setattr(patterns, "LEAST_STREAM_BYTES", 0)
    model = nn.Sequential(nn.MaxPool1d(3, 1, 1), nn.Softmax(-1))
    assert sorted(optimized_kinds(model, torch.randn(1, 1, 2**14))) == ["long_rows", "pool"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["softmax", "group"])
def test_long_rows_wait_for_each_other_on_a_full_card(name):
    x, weight = torch.randn(8, 4, 500_001, device="cuda"), torch.randn(4, 500_001, device="cuda")
    region, inputs = stream_of(NORMS[name], (x, weight))
    for choice in (*region.choices(H100)[:2], {"chunk": 4096, "warps": 4, "lead": 0}):
        check(region, inputs, choice_name(choice))
