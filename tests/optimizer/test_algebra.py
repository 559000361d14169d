"""Plans with algebra: chosen on time, reported, live, and dropped when they fail."""

from unittest import mock

import pytest
import torch
from torch import nn

import kernelwright as kw
from kernelwright.compiler.algebra import means
from tests.optimizer.models import Pair


class Pooled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm1d(width)

    def forward(self, x):
        return self.norm(self.conv(x).mean((2, 3)) * 4).tanh()


def test_algebra_alone_can_win_and_its_share_is_reported(device, tmp_path):
    side = 512 if device.type == "cuda" else 96
    model, x = Pooled(64).to(device).eval(), torch.randn(4, 64, side, side, device=device)
    fast = kw.optimize(model, x, budget=0)
    report = kw.report(fast)
    assert report["rewrites"] == ["mean is taken before conv2d"]
    assert report["verified"] and report["may_differ_at_infinity"]
    assert report["speedup_parts"]["algebra_alone"] > 1
    assert "infinite" in str(report) and "algebra alone" in str(report)
    loaded = kw.load(kw.export(fast, tmp_path), model)
    model.conv.weight.mul_(-2)
    for module in (fast, loaded):
        torch.testing.assert_close(module(x), model(x), rtol=1e-3, atol=1e-3)
        assert kw.report(module)["calls"]["fallbacks"] == {}


def test_kernels_run_the_rewritten_graph_and_buffers_are_updated(device):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.MaxPool2d(2))
    nn.init.normal_(model[1].weight)
    x = torch.randn(2, 4, 10, 10, device=device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        pair = Pair.of(model.to(device), x, budget=0)
        assert kw.report(pair.fast)["rewrites"] or device.type == "cuda"  # there the faster wins
        pair.planned(x)
    torch.testing.assert_close(pair.fast.state_dict(), pair.eager.state_dict())


def test_algebra_can_be_turned_off():
    pair = Pair.of(Pooled(4).eval(), x := torch.randn(2, 4, 12, 12), algebra=False)
    report = kw.report(pair.fast)
    assert (report["rewrites"], report["may_differ_at_infinity"]) == ([], False)
    x[0, 0, 5, 5] = torch.inf
    pair.planned(x)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_wrong_rewrite_is_dropped_for_the_graph_as_written(frozen):
    model, x = Pooled(4).eval(), torch.randn(2, 4, 12, 12)
    assert kw.report(Pair.of(model, x, frozen=frozen).fast)["rewrites"]
    with mock.patch.object(means, "_terms", return_value=1.01):
        pair = Pair.of(model, x, frozen=frozen)
    report = kw.report(pair.fast)
    assert (report["rewrites"], [*report["rejected"]]) == ([], ["generated kernels and algebra"])
    pair.planned(x)
