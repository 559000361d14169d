import pytest
import torch

from benchmarks.library import linear
from kernelwright import KernelwrightError
from kernelwright.ops.linear import reference
from kernelwright.ops.linear.weights import quantize

ORIGIN = {"name": "figure", "device": "a card", "software": {"torch": "2"}, "commit": "0" * 40}


@pytest.fixture
def small(monkeypatch):
    for name, value in {"SHAPES": [(256, 512)], "ROTATED_BYTES": 1, "ROUNDS": 2}.items():
        monkeypatch.setattr(linear, name, value)


def test_the_value_is_over_the_peer(small, monkeypatch):
    def timed(calls, device, rounds):
        return [4.0 if torch.is_tensor(calls[0].keywords["weight"]) else 2.0]

    monkeypatch.setattr(linear, "time_replays", timed)
    result = linear.measured(linear.FIGURES["sparse-linear-70"], torch.device("cpu")) | ORIGIN
    assert result["value"] == pytest.approx(2) and len(result["rows"]) == 3
    assert "2.00x the speed of bf16 (target 1.5x)" in "\n".join(linear.section([result]))
    assert float((linear.pruned(8, 500, 0.7, "cpu") == 0).float().mean()) == pytest.approx(0.7)


@pytest.mark.gpu
@pytest.mark.parametrize("name", linear.FIGURES)
def test_every_contender_computes_the_layer(small, name):
    figure = linear.FIGURES[name]
    [row] = linear.measured(figure._replace(tokens=figure.tokens[:1]), torch.device("cuda:0"))[
        "rows"
    ]
    assert max(row["errors"].values()) < 0.2 and "kernel" in row["route"]


def test_a_wrong_result_gives_no_figure():
    dense, x = linear.pruned(8, 128, 0, "cpu"), torch.randn(2, 128).bfloat16()
    weight = quantize(dense, "nvfp4")
    right = reference.linear(x, weight).bfloat16()
    assert 0.03 < linear.checked_error("ours", right, x, dense, weight) < 0.2
    with pytest.raises(KernelwrightError, match="needs every row"):
        linear.checked_error("ours", right * 1.03, x, dense, weight)
