"""Masks that a model builds only while it is traced."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import kernelwright as kw
from kernelwright.optimizer import accept
from kernelwright.optimizer.graphs import capture
from kernelwright.optimizer.job import Job
from kernelwright.runtime.edits import edited
from tests.optimizer.models import Pair


def causal(x):
    at = torch.arange(x.shape[2], device=x.device)
    return (at[None, :] <= at[:, None]).expand(x.shape[0], 1, -1, -1)


def ones(x):
    return torch.ones(6, 6, dtype=torch.bool, device=x.device)


def written_to(x):
    mask = ones(x)
    mask.view(-1)[1] = x.sum() > 0
    return mask


def repeated(x):
    return x[:, :2, None].expand(2, 2, 2, 6, 8).reshape(2, 4, 6, 8)


def interleaved(x):
    return x[:, None, :2].expand(2, 2, 2, 6, 8).reshape(2, 4, 6, 8)


def changed_afterwards(x):
    heads = repeated(x)
    heads[:, 1] *= 2
    return heads


class Attention(nn.Module):
    """Eager takes ``shortcut`` in place of the mask."""

    def __init__(self, mask, shortcut, keys=torch.clone):
        super().__init__()
        self.mask, self.shortcut, self.keys = mask, shortcut, keys

    def forward(self, x):
        keys, values = self.keys(x), self.keys(x * 2)
        if torch.compiler.is_compiling() or self.shortcut is None:
            return F.scaled_dot_product_attention(x, keys, values, self.mask(x))
        return F.scaled_dot_product_attention(x, keys, values, **self.shortcut)


def edits_of(model, *inputs):
    [graph] = capture(Job(model, (inputs, {}))).graphs.values()
    return graph.forms[-1].edits


SKIPS = {"is_causal": True}
CASES = {
    "causal": (Attention(causal, SKIPS), "causal"),
    "nothing hidden": (Attention(ones, {}), "unmasked"),
    "shared keys": (Attention(causal, SKIPS, repeated), "causal grouped"),
    "keys shared in another order": (Attention(causal, SKIPS, interleaved), "causal"),
    "repeated keys that are changed": (Attention(causal, SKIPS, changed_afterwards), "causal"),
    "eager passes it too": (Attention(causal, None), None),
    "a window": (Attention(lambda x: causal(x).triu(-2), {}), None),
    "the other triangle": (Attention(lambda x: ones(x).triu(), {}), None),
    "an added mask": (Attention(lambda x: ones(x).tril().to(x.dtype), {}), None),
    "from the input": (Attention(lambda x: causal(x) & (x[..., :6] < 99), {}), None),
    "drawn": (Attention(lambda x: torch.rand(6, 6) < 2, {}), None),
    "written to": (Attention(written_to, {}), None),
}


@pytest.mark.parametrize("name", CASES)
def test_only_a_mask_that_cannot_matter_is_dropped(name):
    (model, form), x = CASES[name], torch.randn(2, 4, 6, 8, dtype=torch.bfloat16)
    edits = edits_of(model, x)
    assert edits == ((f"attention: {form}",) if form else ())
    if form:
        fast = torch.compile(model, backend=lambda module, _: edited(module, edits))
        torch.testing.assert_close(fast(x), model(x))


def test_float32_keeps_its_repeated_keys():
    model = Attention(causal, SKIPS, repeated)
    assert edits_of(model, torch.randn(2, 4, 6, 8)) == ("attention: causal",)


@pytest.mark.parametrize("is_right", [True, False])
def test_inductor_runs_without_the_mask_unless_that_fails_verification(monkeypatch, is_right):
    """The times are made up. The wrong model hides later keys only when it is traced."""

    def measure(self, calls, rounds):
        ms = {"eager": 4, "torch.compile": 2}
        return {name: [ms.get(name, 1)] * rounds for name in calls}, dict.fromkeys(calls)

    monkeypatch.setattr(accept.Acceptance, "_measure", measure)
    model = Attention(causal, SKIPS if is_right else {})
    report = kw.report(kw.optimize(model, torch.randn(2, 4, 6, 8), budget=0))
    unmasked = "torch.compile without needless masks"
    assert report["plan"] == (unmasked if is_right else "eager")
    assert list(report["rejected"]) == ([] if is_right else [unmasked, "torch.compile"])


def llama(device, dtype, layers=2):
    config = transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        vocab_size=40,
        use_cache=False,
    )
    return transformers.LlamaModel(config).to(device, dtype), torch.randint(40, (2, 8)).to(device)


@pytest.mark.parametrize("backward", [False, True])
def test_a_llama_is_verified_without_its_mask(device, backward, tmp_path):
    layers = 2 if device.type == "cuda" else 1  # on the CPU, each takes half a minute to compile
    model, tokens = llama(device, torch.float16, layers)
    with torch.set_grad_enabled(backward):
        fast = Pair.of(model, tokens, backward=backward, budget=0).fast
        torch.testing.assert_close(fast(tokens)[0], model(tokens)[0], rtol=0.02, atol=0.02)
    assert kw.report(fast)["calls"] == {"planned": 1, "fallbacks": {}}
    kw.export(fast, tmp_path)
    plan = (tmp_path / "model_new.py").read_text().partition("# The plan")[2]
    assert (", ".join(["causal grouped"] * layers) if backward else "enable_gqa=True") in plan


def test_padding_keeps_the_mask():
    model, tokens = llama("cpu", torch.float32)
    assert edits_of(model, tokens, torch.ones_like(tokens)) == ()
