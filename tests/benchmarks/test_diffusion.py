"""The 3D study's sampler, and the logic of the figures around it."""

import json
import math

import pytest
import torch

from benchmarks import bias_gelu, diffusion, unet3d
from benchmarks.page import RESULTS
from benchmarks.request import Request
from examples.diffusion3d import study
from kernelwright import KernelwrightError
from kernelwright.judge.problem import Problem

PROVENANCE = {"device": "card", "software": {}, "commit": "abc", "budget_seconds": 1}


def test_sampling_with_a_perfect_model_ends_at_its_volume():
    wanted, steps = torch.rand(1, 1, 4, 4, 4, dtype=torch.float64) - 0.5, 50
    noises = []

    def perfect(given, time):
        first, now = ((at / steps + 0.008) / 1.008 * math.pi / 2 for at in (0, int(time) + 1))
        signal = (math.cos(now) / math.cos(first)) ** 2
        noises.append((given[:, :1] - signal**0.5 * wanted) / (1 - signal) ** 0.5)
        return noises[-1]

    masks = torch.zeros(1, 2, 4, 4, 4, dtype=torch.float64)
    first, again = (list(study.sampled(perfect, masks, steps)) for _ in range(2))
    torch.testing.assert_close(first[-1], wanted)
    assert all(map(torch.equal, first, again))
    assert torch.stack(noises).std() == pytest.approx(1, abs=0.1)


def test_the_error_is_followed_through_the_run():
    exact = [torch.ones(4, dtype=torch.float64)] * 3
    row = study.errors("ours", (torch.ones(4) + off for off in (0.125, 0.5, 0.25)), exact)
    assert [*row.values()] == ["ours", 0.125, 0.5, 0.25, 0.25]


def test_a_run_that_left_the_plan_gives_no_figure(monkeypatch):
    monkeypatch.setattr(diffusion, "study", lambda *_: {"fallbacks": {"TF32 is off": 1}})
    with pytest.raises(KernelwrightError, match="TF32 is off"):
        diffusion.measure(Request())


def test_the_network_is_written_at_each_size():
    sides = [Problem.load(each.written()).module.SIZE["side"] for each in unet3d.NETWORKS]
    assert sides == [128, 64]


def test_the_u_net_races_the_best_mode_of_either_layout():
    samples = {"eager, channels first": [9.0], "torch.compile, channels last": [6.0]}
    optimized = dict.fromkeys(("plan", "rewrites", "speedup_parts", "peak_bytes"))
    optimized |= {"problem": "U-Net_64", "verified": True, "floor_ms": 1.0, "speedup": 2.25}
    row = unet3d.row_of(optimized, samples | {"kernelwright": [4.0]})
    assert (row["best_peer"], row["speedup"]) == ("torch.compile, channels last", 1.5)
    page = unet3d.section([{"rows": [row], "value": 1.5, "target": 1.3, **PROVENANCE}])
    assert "| torch.compile, channels last | 6.00 (best peer) |" in page


def test_the_recorded_products_are_the_cases_and_give_the_figure():
    result = json.loads((RESULTS / "bias-gelu.json").read_bytes())
    assert len(result["rows"]) == len(bias_gelu.CASES)
    assert bias_gelu.summary(result["rows"])["value"] == pytest.approx(result["value"])
