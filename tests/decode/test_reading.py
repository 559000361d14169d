"""What is read from a model of transformers computes as it does, and the rest is refused."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import kernelwright as kw
from kernelwright import ops
from kernelwright.decode import Generator, loading, plain
from kernelwright.decode.choosing import engine_for
from kernelwright.decode.loading import prepared
from tests.decode.support import FAMILIES, tiny_source

TOKENS = [(7 * at * at + 3) % 101 for at in range(45)]  # longer than every window


@torch.no_grad()
def logits_of(source, tokens=TOKENS):
    return source(torch.tensor([tokens], device=source.device)).logits[0].float()


def error_of(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_agrees_with_transformers(family, device):
    dtype, tolerance = (torch.bfloat16, 0.05) if device.type == "cuda" else (torch.float32, 1e-5)
    source = tiny_source(family, device, dtype, eos_token_id=None)
    forced = engine_for(prepared(source), 64).forced(TOKENS, 6)
    assert error_of(forced, logits_of(source)[-6:]) < tolerance

    prompt = TOKENS[:15]
    tokens = kw.generate(source, prompt, max_new_tokens=16).tokens
    if device.type == "cpu":
        expected = source.generate(torch.tensor([prompt]), max_new_tokens=16)
        assert prompt + tokens == expected[0].tolist()
    else:  # where rounding may turn a near tie
        logits = logits_of(source, prompt + tokens)[-17:-1]
        assert (logits.amax(1) - logits[range(16), tokens]).max() < 0.25


def converted(format, source=None, **options):
    source = source or tiny_source(hidden_size=128, intermediate_size=128)
    ops.convert(source, format, min_weights=0, **options)
    return source


@pytest.mark.parametrize("format", ["int8", "nvfp4"])
def test_a_converted_model_has_the_weights_that_asking_for_them_gives(format, device):
    source = tiny_source("qwen2", device, torch.bfloat16, hidden_size=128, eos_token_id=None)
    dense, asked = logits_of(source)[-4:], prepared(source, format)
    assert torch.equal(logits_of(source)[-4:], dense)
    model = prepared(converted(format, source))
    assert model.shape == asked.shape and model.shape.weights == format
    given = torch.tensor(TOKENS, device=device)
    found, expected = (plain.logits_of(each, given, torch.float32, 4) for each in (model, asked))
    assert torch.equal(found, expected)
    assert 1e-3 < error_of(found, dense) < {"int8": 0.15, "nvfp4": 0.8}[format]
    [token] = kw.generate(source, TOKENS, max_new_tokens=1).tokens
    assert found[-1].max() - found[-1, token] < 0.25


def test_a_converted_head_is_read():
    assert prepared(converted("nvfp4", head=True)).shape.head_weights == "nvfp4"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_type", "gemma"),
        ("hidden_act", "gelu"),
        ("layer_types", ["full_attention", "chunked_attention"]),
        ("is_causal", False),
        ("head_dim", 256),
        ("hidden_size", 68),
        ("intermediate_size", 100),
        ("num_key_value_heads", 3),
    ],
)
def test_a_configuration_is_refused_by_name(name, value):
    source = tiny_source()
    setattr(source.config, name, value)
    with pytest.raises(kw.BadInput, match=name):
        Generator(source)


def in_layer(name, change):
    def spoil(source):
        layer = source.model.layers[1]
        layer.set_submodule(name, change(layer.get_submodule(name)))

    return spoil


def with_rope(**changes):
    return lambda source: source.config.rope_parameters.update(changes)


def with_attribute(path, name, value):
    return lambda source: setattr(source.get_submodule(path), name, value)


def with_patched_forward(source):
    mlp = source.model.layers[1].mlp
    mlp.forward = lambda x: 1.01 * type(mlp).forward(mlp, x)


class Adapted(nn.Linear):
    pass


SPOILT = {
    "rope_type 'dynamic'": with_rope(rope_type="dynamic"),
    "partial_rotary_factor": with_rope(partial_rotary_factor=0.5),
    "part of each head": with_attribute("model.rotary_emb", "inv_freq", torch.ones(4)),
    "weights in float64": lambda source: source.double(),
    "has no model.norm": lambda source: delattr(source.model, "norm"),
    "up_proj, which is offloaded": in_layer("mlp.up_proj", lambda part: part.to("meta")),
    "up_proj in float16": in_layer("mlp.up_proj", lambda part: part.half()),
    "up_proj of the shape": in_layer("mlp.up_proj", lambda _: nn.Linear(64, 96, bias=False)),
    "up_proj, a Adapted": in_layer("mlp.up_proj", lambda _: Adapted(64, 104)),
    "input_layernorm, a LayerNorm": in_layer("input_layernorm", lambda _: nn.LayerNorm(64)),
    "up_proj, whose size": in_layer(
        "mlp.up_proj", lambda _: ops.PackedLinear(ops.pack(torch.ones(96, 64), "int8"), None)
    ),
    "several formats": lambda source: converted("int8", source, skip="mlp"),
    "attention's scaling": with_attribute("model.layers.0.self_attn", "scaling", 1.0),
    "norm's epsilon": with_attribute("model.norm", "variance_epsilon", 0.1),
    "parameter model.sinks": with_attribute("model", "sinks", nn.Parameter(torch.ones(4))),
    "hook on lm_head": lambda source: source.lm_head.register_forward_hook(lambda *_: None),
    "hook on the model": lambda source: source.register_forward_pre_hook(lambda *_: None),
    "patched": with_patched_forward,
}


@pytest.mark.parametrize("named", SPOILT)
def test_a_changed_model_is_refused_by_name(named):
    SPOILT[named](source := tiny_source())
    with pytest.raises(kw.BadInput, match=named):
        Generator(source)


@pytest.mark.parametrize(
    ("make", "options", "named"),
    [
        (lambda: converted("w4a8"), {}, "in w4a8"),
        (lambda: converted("int8"), {"weights": "nvfp4"}, "already in int8"),
        (lambda: tiny_source().model, {}, "has no model.embed_tokens"),
        (lambda: nn.Linear(2, 2), {}, "model_type None"),
        (lambda: "./absent/model", {}, "is not a folder"),
        (lambda: 7, {}, "not a int"),
        (tiny_source, {"weights": "int4"}, "one of bf16, int8, nvfp4"),
        (tiny_source, {"weights": "bf16"}, "cast it"),
        (tiny_source, {"runtime": "eager"}, "runtime must be"),
        (tiny_source, {"context": 257}, "max_position_embeddings"),
        (tiny_source, {"device": "tpu"}, "tpu"),
        (tiny_source, {"tokenizer": "gpt2"}, "tokenizer must be"),
    ],
)
def test_an_argument_is_refused_by_name(make, options, named):
    with pytest.raises(kw.BadInput, match=named):
        Generator(make(), **options)


def test_smoothing_is_refused():
    source = tiny_source()
    packed = ops.pack(source.lm_head.weight.detach(), "int8", smoothing=torch.full((64,), 2.0))
    source.lm_head = ops.PackedLinear(packed, None)
    with pytest.raises(kw.BadInput, match="without smoothing"):
        Generator(source)


def test_float32_is_refused_on_a_card_before_any_weight_is_read():
    with pytest.raises(kw.BadInput, match="does not support float32"):
        loading.load_source(transformers.LlamaConfig(dtype="float32"), torch.device("cuda"))


@pytest.mark.gpu
def test_a_model_is_not_moved():
    with pytest.raises(kw.BadInput, match="move it to cuda"):
        Generator(tiny_source(), device="cuda")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(kw.KernelwrightError, match=r"kernelwright\[models\]"):
        Generator("folder")


def without_a_key(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def configured(**changes):
    def spoil(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return spoil


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (without_a_key, "lacks model.norm.weight"),
        (configured(quantization_config={"quant_method": "awq"}), "quantization_config"),
        (configured(model_type="gpt2"), "model_type 'gpt2'"),
        (configured(intermediate_size=96), "loading"),
        (lambda folder: (folder / "config.json").unlink(), "reading the configuration"),
        (lambda folder: (folder / "config.json").write_text("{"), "reading the configuration"),
        (lambda folder: (folder / "generation_config.json").write_text("{"), "generation_config"),
        (lambda folder: (folder / "model.safetensors").unlink(), "loading"),
        (lambda folder: (folder / "model.safetensors").write_text("cut short"), "loading"),
    ],
)
def test_a_broken_folder_is_refused(tmp_path, spoil, named):
    tiny_source().save_pretrained(tmp_path)
    spoil(tmp_path)
    with pytest.raises(kw.BadInput, match=named):
        kw.generate(tmp_path, [1, 2], device="cpu")
