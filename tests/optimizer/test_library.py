"""The planner offers the library's layers: sparse ones unasked, and lossy ones by precision."""

import pytest
import torch
from torch import nn

import kernelwright as kw
from kernelwright import ops
from kernelwright.ops import planned
from kernelwright.ops.linear.flat import flat_bytes, outline_of
from kernelwright.ops.linear.formats import FORMATS
from tests.ops.linear_support import drawn


def mlp(device, width=256, zeros=0.0):
    model = nn.Sequential(
        nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width, False)
    )
    with torch.no_grad():
        model[0].weight *= torch.rand_like(model[0].weight) >= zeros
    return model.to(device, torch.bfloat16).eval(), drawn(4, width, device)


def on_the_library(fast):
    regions = kw.report(fast)["regions"]
    return [r["operations"] for r in regions if r["runs_on"] == "Kernelwright's library"]


@pytest.mark.parametrize("columns", [100, 300])
@pytest.mark.parametrize("format", FORMATS)
def test_a_flat_weight_is_the_packed_one(device, format, columns):
    dense, x = drawn(40, columns, device, zeros=0.6), drawn(3, columns, device)
    flat = planned.pack_flat(dense, format)
    assert len(flat) == flat_bytes(outline_of(format, 40, columns, x.dtype))
    expected = ops.packed_linear(x, ops.pack(dense, format))
    torch.testing.assert_close(planned.flat_linear(x, flat, None, format, 40, ""), expected)


@pytest.mark.parametrize("format", ["int8", "nvfp4"])
def test_a_lossy_plan_is_proven_and_tells_its_change(device, format, tmp_path):
    model, x = mlp(device)
    fast = kw.optimize(model, x, precision=format, frozen=True, force=True, budget=0)
    report = kw.report(fast)
    assert report["verified"] and on_the_library(fast) == [[format, "linear"]] * 2
    with torch.no_grad():
        change = float((fast(x) - model(x)).float().norm() / model(x).float().norm())
        assert report["quantized"]["output_change"] == pytest.approx(change, rel=0.2)
        assert f"{format} weights change the output by" in str(report)
        model[2].weight.neg_()  # its version counter moves, so it is packed again
        assert (fast(x) - model(x)).norm() < 2 * change * model(x).norm()
        assert torch.equal(kw.load(kw.export(fast, tmp_path), model)(x), fast(x))


def test_a_fault_smaller_than_the_formats_own_error_is_caught(monkeypatch):
    right = planned.flat_linear
    monkeypatch.setattr(planned, "flat_linear", lambda *given: right(*given) * 1.04)
    fast = kw.optimize(*mlp("cpu"), precision="nvfp4", frozen=True, force=True, budget=0)
    assert kw.report(fast)["quantized"] is None and not on_the_library(fast)
    assert any("error" in reason for reason in kw.report(fast)["rejected"].values())


def test_only_a_pruned_layer_becomes_sparse_and_nothing_lossy(device):
    fast = kw.optimize(*mlp(device, zeros=0.6), frozen=True, force=True, budget=0)
    assert on_the_library(fast) == [["sparse", "linear"]]
    assert kw.report(fast)["verified"] and kw.report(fast)["quantized"] is None


def test_live_weights_are_not_quantized():
    fast = kw.optimize(*mlp("cpu", 32), precision="int8", force=True, budget=0)
    assert not on_the_library(fast) and "int8 needs frozen=True" in str(kw.report(fast))


@pytest.mark.parametrize("format", ["w4a8", "sparse"])
def test_a_model_with_packed_layers_can_be_optimized(device, format):
    model, x = mlp(device, 64, zeros=0.6)
    model[0] = ops.PackedLinear(ops.pack(model[0].weight, format), model[0].bias)
    report = kw.report(kw.optimize(model, x, force=True, budget=0))
    assert report["verified"] and report["regions"][0]["runs_on"] == "generated kernels"


class Cached(nn.Module):
    def forward(self, q, k, v, mask):
        return nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize(("keys", "is_proposed"), [(1100, True), (64, False)])
def test_a_long_cache_gets_the_librarys_attention(device, keys, is_proposed):
    q, k, v = (torch.randn(1, *s, 16).to(device) for s in ((4, 2), (2, keys), (2, keys)))
    mask = torch.rand(1, 1, 2, keys, device=device) < 0.7
    fast = kw.optimize(Cached().eval(), (q, k, v, mask), force=True, budget=0)
    assert kw.report(fast)["verified"] and bool(on_the_library(fast)) == is_proposed


@pytest.mark.gpu
def test_the_tuner_times_a_layer_with_its_weight_packed_once():
    fast = kw.optimize(*mlp("cuda", 4096), precision="nvfp4", frozen=True, force=True, budget=10)
    regions = kw.report(fast)["regions"]
    assert len(on_the_library(fast)) == 2 and all(region["trials"] for region in regions)
