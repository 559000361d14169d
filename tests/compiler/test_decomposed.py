"""Forward and backward graphs as AOTAutograd gives them, with Inductor's decompositions."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from kernelwright.compiler.graph.builder import operation
from kernelwright.compiler.graph.capture import AtenGraph, tidy
from kernelwright.compiler.graph.regions import find_regions
from tests.support import STRICT, check, check_graph

aten = torch.ops.aten


def decomposed(function, inputs, **options):
    """The graph, its sites, and the operations outside them that are more than views."""
    traced = make_fx(function, select_decomp_table(), tracing_mode="fake")(*inputs)
    graph = traced.graph
    for node in graph.find_nodes(
        op="call_function", target=torch.ops.prims.convert_element_type.default
    ):
        node.target, node.kwargs = aten._to_copy.default, {"dtype": node.args[1]}
        node.args = node.args[:1]
    graph.eliminate_dead_code()
    tidy(graph)
    sites, _ = find_regions(AtenGraph(graph, inputs[0].device), STRICT, **options)
    inside = {node for site in sites for node in site.nodes}
    left = [n for n in graph.nodes if operation(n) and n not in inside and "scalar" not in n.meta]
    return graph, sites, [operation(node) for node in left if not node.target.is_view]


def randn(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_decomposed_batch_norm_leaves_no_kernel_behind(dtype, device):
    def function(x, weight, mean, var, gain, bias):
        h = F.conv2d(F.batch_norm(x, mean, var, gain, bias).relu(), weight, padding=1)
        return F.gelu(F.batch_norm(h, mean.detach(), var.detach(), gain, bias))

    x, weight, mean, var, gain, bias = randn(device, (2, 4, 4, 4), (4, 4, 3, 3), *[4] * 4)
    given = [tensor.to(dtype) for tensor in (x, weight, mean, var.abs() + 0.5, gain, bias)]
    graph, [site], left = decomposed(function, given)
    assert left == []
    assert "running_var" in site.region.inputs
    values = dict(zip(graph.find_nodes(op="placeholder"), given, strict=True))
    check(site.region, tuple(values[node] for node in site.inputs), "tile(32,16,32) unpacked")


@pytest.mark.parametrize("steps", ["tile(32,16,32)", "tile(32,16,32) unpacked"])
def test_a_decomposed_group_norm_is_applied_as_the_image_is_read(steps, device):
    def function(x, weight, gain, bias):
        groups = x.view(2, 2, 4, 16)
        var, mean = torch.var_mean(groups, (2, 3), correction=0, keepdim=True)
        normed = ((groups - mean) * (var + 1e-5).rsqrt()).view_as(x)
        return F.conv2d(F.silu(normed * gain.view(8, 1, 1) + bias.view(8, 1, 1)), weight, padding=1)

    given = randn(device, (2, 8, 4, 4), (4, 8, 3, 3), 8, 8)
    graph, sites, left = decomposed(function, given)
    assert left == ["var_mean"]
    check_graph(graph, given, sites, steps)


def test_a_cast_that_the_statistics_read_too_is_repeated_in_the_prologue(device):
    def function(x, weight):
        wide = x.float()
        var, mean = torch.var_mean(wide, (0, 2, 3), correction=0, keepdim=True)
        return F.conv2d(((wide - mean) * (var + 1e-5).rsqrt()).bfloat16().relu(), weight)

    given = [tensor.bfloat16() for tensor in randn(device, (2, 8, 4, 4), (4, 8, 1, 1))]
    _, [site], left = decomposed(function, given)
    assert left == ["_to_copy", "var_mean"]
    assert site.region.inputs[site.region.computation.anchor.rows].dtype == "bfloat16"
    values = [torch.rand_like(spec.empty(device)) + 0.5 for spec in site.region.inputs.values()]
    check(site.region, tuple(values), "tile(32,16,16) unpacked")


def test_the_gradients_of_an_mlp_fuse_into_its_products(device):
    def loss(x, first, bias, second, other_bias, gain):
        h = F.relu(F.linear(F.gelu(F.linear(x, first, bias)), second, other_bias))
        return F.linear(F.layer_norm(h, (8,), gain), second.t()).tanh()

    def step(*given):
        *inputs, gradient = given
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(loss(*inputs), inputs, gradient)

    given = randn(device, (6, 8), (12, 8), 12, (8, 12), 8, 8, (6, 12))
    graph, sites, left = decomposed(step, given, reorder=True)
    assert "sum" not in left
    assert "sum" in decomposed(step, given)[2]
    check_graph(graph, given, sites)


def test_a_mask_is_an_output_and_a_constant_is_a_literal(device):
    def function(x, weight):
        h = x @ weight
        return h <= 0, torch.where(h <= 0, aten.full([], 2.0, device=device), h).sum(0)

    given = randn(device, (5, 4), (4, 3))
    graph, [site], _ = decomposed(function, given)
    assert len(site.inputs) == 2
    assert [spec.dtype for spec in site.region.outputs] == ["bool", "float32"]
    check_graph(graph, given, [site])


@pytest.mark.parametrize("seed", range(5))
def test_tangled_graphs_stay_in_an_order_that_can_run(seed, device):
    def function(x, weight):
        rng, values = random.Random(seed), [x, x @ weight]
        steps = [
            lambda a, _: (a @ weight).tanh(),
            lambda a, _: a.cumsum(0),
            lambda a, _: a.t(),
            lambda a, _: a.sigmoid(),
            lambda a, b: a * b.mean(1, keepdim=True),
            torch.add,
        ]
        for _ in range(14):
            values.append(rng.choice(steps)(*rng.choices(values[-5:], k=2)))
        return *rng.sample(values[1:], 3), values[-1]

    given = randn(device, (4, 4), (4, 4))
    graph, sites, _ = decomposed(function, given, reorder=True)
    check_graph(graph, given, sites)
