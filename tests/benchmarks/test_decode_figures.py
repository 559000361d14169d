"""The decode figures' rows at toy sizes, and that their shapes are the real models'."""

import json

import pytest
import torch

from benchmarks.decode import speed
from benchmarks.figures import BENCHMARKS
from benchmarks.request import Request
from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.decode.study import race
from kernelwright.decode.study.contenders import Ours
from kernelwright.decode.study.summary import Bandwidth
from kernelwright.measure.lock import DeviceLock
from tests.decode.support import tiny_source

ORIGIN = {"device": "a card", "software": {"torch": "2"}, "commit": "0" * 40}


@pytest.fixture
def toy_rows(device, monkeypatch):
    """Only the peers that compile nothing."""
    peers = ["eager"] + ["graphed"] * (device.type == "cuda")
    monkeypatch.setattr(speed, "peers_on", lambda *_, **__: peers)
    monkeypatch.setattr(speed, "CONTEXTS", (12, 20))
    monkeypatch.setattr(race, "ROUNDS", 1)
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    source = tiny_source("llama3", device, torch.bfloat16, **sizes)
    return lambda rows_of: rows_of(source, DeviceLock(device), Bandwidth(10.0))


def result_of(name, rows):
    about = {"name": name, "target": 1.5, "model": "a toy", "bandwidth": {"measured": 10.0}}
    return json.loads(json.dumps({**about, **ORIGIN, "value": rows[0]["speedup"], "rows": rows}))


@pytest.mark.parametrize(
    ("model", "parameters"), [(speed.LLAMA, 1_235_814_400), (speed.QWEN, 7_615_616_512)]
)
def test_the_shapes_have_the_published_counts_of_parameters(model, parameters):
    source = speed.source_of(model, torch.device("meta"))
    assert (source.num_parameters(), source.dtype) == (parameters, torch.bfloat16)


def test_the_figure_is_over_the_fastest_peer(toy_rows):
    rows = toy_rows(speed.beside_peers)
    ms = {name: entry["ms"] for name, entry in rows[0]["contenders"].items()}
    fastest = min(time for name, time in ms.items() if not name.startswith("ours"))
    assert rows[0]["speedup"] == pytest.approx(fastest / ms[rows[0]["ours"]])
    page = "\n".join(speed.section([result_of("decode-1b", rows)]))
    assert f"{rows[0]['speedup']:.2f}x the speed of the fastest peer at 12 tokens" in page
    assert "| 20 | eager |" in page


def test_the_quantized_figure_is_int8_over_our_bf16(toy_rows):
    rows = toy_rows(speed.beside_bf16)
    first, entries = rows[0], rows[0]["contenders"]
    assert first["ours"].startswith("int8") and first["rival"].startswith("bf16")
    dense, int8 = entries[first["rival"]], entries[first["ours"]]
    assert first["speedup"] == pytest.approx(dense["ms"] / int8["ms"])
    assert int8["step_bytes"] < dense["step_bytes"]
    nvfp4 = [entry["ms"] for name, entry in entries.items() if name.startswith("nvfp4")]
    assert pytest.approx(dense["ms"] / first["nvfp4_speedup"]) in nvfp4
    headline = speed.headline(result_of("decode-7b-int8", rows))
    assert "our bf16" in headline and f"nvfp4 gives {first['nvfp4_speedup']:.2f}x" in headline


def test_wrong_logits_end_the_figure(toy_rows, monkeypatch):
    monkeypatch.setattr(Ours, "prefill", lambda self, tokens: self.engine.prefill(tokens[::-1]))
    with pytest.raises(KernelwrightError, match=r"ours \w+, at a context of 12: its logits"):
        toy_rows(speed.beside_peers)


@pytest.mark.parametrize("name", ["decode-1b", "decode-7b", "decode-7b-int8"])
def test_a_figure_needs_a_card(name):
    with pytest.raises(BadInput, match="on a GPU"):
        BENCHMARKS[name].measure(Request(device="cpu"))
