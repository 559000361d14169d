"""Small models, and a pair of an optimized module and its eager copy."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

import kernelwright as kw

BATCH, WIDTH, HIDDEN = 16, 48, 72


def rows(batch=BATCH, width=WIDTH):
    return torch.randn(batch, width)


def images():
    return torch.randn(2, 4, 8, 8)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, HIDDEN), nn.LayerNorm(HIDDEN)
        self.gain = 1.5

    def features(self, x):
        return self.norm(torch.relu(self.linear(x))) * self.gain

    def forward(self, x, shift=None, limit=4.0):
        return self.features(x if shift is None else x - shift).clamp(-limit, limit)


class ConvBn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return nn.functional.silu(self.bn(self.conv(x)))


@dataclass
class Pair:
    fast: nn.Module
    eager: nn.Module

    @classmethod
    def of(cls, model, *inputs, **options):
        eager = copy.deepcopy(model)
        with torch.enable_grad():  # as in an ordinary script
            fast = kw.optimize(model, inputs, **{"force": True, "backward": False} | options)
        report = kw.report(fast)
        assert any(region["schedule"] for region in report["regions"]), report["rejected"]
        return cls(fast, eager)

    def planned(self, *args, **kwargs):
        assert self._call(args, kwargs) == []

    def falls_back(self, reason, *args, **kwargs):
        [counted] = self._call(args, kwargs)
        assert reason in counted

    def _call(self, args, kwargs):
        """Compares with eager, and returns the reasons that the call was counted under."""
        before = kw.report(self.fast)["calls"]
        results = []
        for module in (self.fast, self.eager):
            torch.manual_seed(1)
            results.append(module(*args, **kwargs))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, equal_nan=True)
        after = kw.report(self.fast)["calls"]
        reasons = [r for r, n in after["fallbacks"].items() if n > before["fallbacks"].get(r, 0)]
        assert after["planned"] - before["planned"] + len(reasons) == 1
        return reasons

    def both(self, action):
        action(self.fast)
        action(self.eager)


class Residual(nn.Module):
    """Enough convolutions for the whole graph to go channels-last."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Conv2d(4, width, 3, padding=1)
        self.inner = nn.Sequential(
            *(nn.Conv2d(width, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)),
        )
        self.down, self.head = nn.Conv2d(width, width, 3, 2, 1), nn.Linear(16 * width, 5)
        for norm in (self.inner[1], self.inner[4]):
            norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        h = self.stem(x).relu()
        h = self.down((h + self.inner(h)).relu())
        return self.head(h.view(h.shape[0], -1)), h


class Encoder(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.score, self.pool = nn.Linear(width, 3), nn.Linear(width, 4)

    def forward(self, ids, mask):
        h = self.embed(ids)
        h = self.norm(h + self.down(nn.functional.gelu(self.up(h)))) * mask[..., None]
        return self.score(h).softmax(1), self.pool(h.mean(1)).tanh()


def tokens(batch, length):
    return torch.randint(50, (batch, length)), torch.rand(batch, length)


def generated(fast):
    """The operations of each region that runs on generated kernels, in any of the plans."""
    report = kw.report(fast)
    regions = [region for each in (report, *report["others"]) for region in each["regions"]]
    return [region["operations"] for region in regions if region["schedule"]]
