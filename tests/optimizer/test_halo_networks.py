"""Halo kernels inside whole networks. Only an sm_90 card gets them."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import kernelwright as kw
from kernelwright.optimizer import pipeline
from kernelwright.search import guided

pytestmark = pytest.mark.gpu
TF32_ERROR = 2e-3  # relative, of a whole tensor


@pytest.fixture(autouse=True)
def halos_first(private_state, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    torch.backends.cudnn.allow_tf32 = True
    promising, plans = guided.GuidedProposer._promising, pipeline._measured_plans

    def reordered(*given):
        return sorted(promising(*given), key=lambda schedule: not schedule.halo)

    def channels_first(*given):
        return [plan for plan in plans(*given) if "channels last" not in plan.name]

    monkeypatch.setattr(guided.GuidedProposer, "_promising", reordered)
    monkeypatch.setattr(pipeline, "_measured_plans", channels_first)


class Branches(nn.Module):
    """Both branches read the channels-first input, and write into one concatenation."""

    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Conv2d(8, 32, 3, padding=1), nn.Conv2d(8, 24, 5, padding=2)
        self.down = nn.Conv2d(56, 16, 3, 2)

    def forward(self, x):
        return self.down(torch.cat([self.narrow(x).tanh(), self.wide(x).sigmoid()], 1))


def images(batch=16):
    return torch.randn(batch, 8, 90, 126, device="cuda")


def optimized(**options):
    model = Branches().cuda()
    exact = copy.deepcopy(model).double()
    fast = kw.optimize(model, images(), budget=0, force=True, **{"backward": False} | options)
    return fast, exact


def halos(fast):
    return sum("halo" in (region["schedule"] or "") for region in kw.report(fast)["regions"])


def assert_near(found, exact):
    assert (found - exact).norm() < TF32_ERROR * exact.norm()


def assert_planned(fast, exact, x):
    before = kw.report(fast)["calls"]["planned"]
    assert_near(fast(x), exact(x.double()))
    assert kw.report(fast)["calls"] == {"planned": before + 1, "fallbacks": {}}


def test_a_network_with_halos_is_a_drop_in(tmp_path):
    fast, exact = optimized()
    assert halos(fast) >= 2, kw.report(fast)
    x = images()
    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for given in (x, images(), unaligned):
        assert_planned(fast, exact, given)
    for module in (fast, exact):
        module.wide.weight.data.mul_(-2)
    assert_planned(fast, exact, x)

    inputs = [images() for _ in range(6)]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(torch.no_grad()(fast.__call__), inputs))
    for given, result in zip(inputs, results, strict=True):
        assert_near(result, exact(given.double()))
    assert not kw.report(fast)["calls"]["fallbacks"]

    plain = Branches().cuda()
    plain.load_state_dict(fast.state_dict())
    assert_planned(kw.load(kw.export(fast, tmp_path), plain), exact, x)
    assert_planned(pickle.loads(pickle.dumps(fast)), exact, x)


def test_a_frozen_network_runs_with_halos():
    fast, exact = optimized(frozen=True)
    assert halos(fast) >= 2, kw.report(fast)
    for _ in range(3):
        assert_planned(fast, exact, images())


def test_a_range_of_sizes_gets_kernels_without_halos():
    fast, exact = optimized(shapes=range(9, 17))
    assert any(region["schedule"] for region in kw.report(fast)["regions"]) and not halos(fast)
    for batch in (9, 13, 16):
        assert_planned(fast, exact, images(batch))


def test_a_network_with_halos_trains():
    with torch.enable_grad():
        fast, exact = optimized(backward=True)
        assert halos(fast) >= 2, kw.report(fast)
        for _ in range(3):
            x = images()
            found = torch.autograd.grad(fast(x).square().mean(), [*fast.parameters()])
            wanted = torch.autograd.grad(exact(x.double()).square().mean(), [*exact.parameters()])
            for pair in zip(found, wanted, strict=True):
                assert_near(*pair)
    assert kw.report(fast)["calls"] == {"planned": 3, "fallbacks": {}}
