"""The command on .pt2 files and model names. Checkpoints are tiny, local and made here."""

import inspect
import json
import socket
import zipfile
from pathlib import Path

import pytest
import timm
import torch
import transformers
from torch import nn

from kernelwright import BadInput
from kernelwright.base.files import import_file
from kernelwright.judge.problem import Problem
from kernelwright.optimizer import bench, problems
from kernelwright.optimizer.job import Options
from kernelwright.optimizer.named import Example
from kernelwright.optimizer.sources import model_named, resolve_source
from tests.cli.test_commands import PROBLEM, invoke

CPU = torch.device("cpu")
ODD_NAME = 'it\'s {a} "name"\n'
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
LAYERS |= {"num_attention_heads": 2}
WORDS = {"vocab_size": 32, "max_position_embeddings": 12}
IMAGES = {"image_size": 8, "patch_size": 4}
WHISPER = {"d_model": 8, "num_mel_bins": 4, "max_source_positions": 5, "max_target_positions": 6}
WHISPER |= {f"{s}coder_{n}": 1 for s in ("en", "de") for n in ("layers", "attention_heads")}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    looked_up = []

    def refuse(host, *_, **__):
        looked_up.append(host)
        raise OSError("offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield
    torch.compiler.reset()
    assert not looked_up


def exported(source, *flags):
    status, report = invoke("optimize", source, "--out", "out", "--force", *flags)
    assert status == 0, report
    assert any(region["schedule"] for region in report["regions"]), report["rejected"]
    return import_file(Path("out/model_new.py").absolute(), "exported"), report


def refusal(source, *flags):
    status, printed = invoke("optimize", source, "--out", "out", *flags)
    assert status == 2
    assert not Path("out").exists()
    return printed["error"]


@pytest.mark.parametrize("command", ["optimize", "bench"])
def test_flags_reach_the_options(monkeypatch, tmp_path, command):
    seen = []

    def stop(*given):
        seen.extend(value for value in given if isinstance(value, Options))
        raise BadInput("seen")

    monkeypatch.setattr(problems, "optimize_problem", stop)
    monkeypatch.setattr(bench, "Bench", stop)
    (tmp_path / "a.py").write_text(PROBLEM, encoding="utf-8")
    flags = "--precision", "bf16", "--frozen", "--shapes", "1,8"
    for more in (flags, ["--backward"]):
        invoke(command, "a.py" if command == "optimize" else ".", "--out", "out", *more)
    assert seen == [Options(precision="bf16", frozen=True, shapes="1,8"), Options(backward=True)]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 8)

    def forward(self, x, *, scale):
        return {"y": self.linear(x).relu().float() * scale}


@pytest.fixture
def program():
    return torch.export.export(Scaled(), (torch.randn(4, 16),), {"scale": torch.randn(8)})


def rewrite(path, suffix, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content) if name.endswith(suffix) else content)


def test_a_saved_program_gives_a_working_export(program, tmp_path):
    torch.export.save(program, tmp_path / "saved.pt2")
    path = (tmp_path / "saved.pt2").rename(tmp_path / f"{ODD_NAME}.pt2")
    code, report = exported(path.name)
    new, x, scale = code.ModelNew(), torch.randn(4, 16), torch.randn(8)
    torch.testing.assert_close(new(x, scale=scale), program.module()(x, scale=scale))
    assert (new.dispatchers[0].planned_calls, report["model"]) == (1, ODD_NAME)


def test_a_program_that_cannot_be_used_is_explained(program, tmp_path):
    path = tmp_path / "model.pt2"
    assert "No such file" in refusal(path)
    torch.save(Scaled().state_dict(), path)
    assert "holds no program" in refusal(path)
    torch.export.save(program, path)
    whole = path.read_bytes()
    assert "are for a model name" in refusal(path, "--batch", 2)
    assert "a .pt2 file has none" in refusal(path, "--format", "kernels")
    rewrite(path, "/model.json", lambda text: text.replace(b'"cpu"', b'"cuda"'))
    assert "was exported on cuda" in refusal(path)
    path.write_bytes(whole[: len(whole) // 2])
    assert "is damaged" in refusal(path)
    weight = program.state_dict["linear.weight"].detach().numpy().tobytes()
    path.write_bytes(whole.replace(weight, weight[::-1]))
    assert "does not match its checksum" in refusal(path)
    program.example_inputs = None
    torch.export.save(program, path)
    assert "holds no example inputs" in refusal(path)


def test_a_timm_checkpoint_gives_a_working_export(tmp_path):
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_classes": 5}
    model = timm.create_model("test_vit", **sizes).eval()
    timm.models._hub.save_for_hf(model, tmp_path / "vit", model_args=sizes, safe_serialization=True)
    code, _ = exported("vit", "--batch", 2, "--length", 16)
    new, x = code.ModelNew(), torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(new.state_dict(), model.state_dict())
    torch.testing.assert_close(new(x), model(x))
    assert new.dispatchers[0].planned_calls == 1


def test_a_transformers_checkpoint_gives_a_working_export(tmp_path):
    config = transformers.GPT2Config(**LAYERS, **WORDS, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path / ODD_NAME)
    code, _ = exported(f"transformers:{ODD_NAME}", "--batch", 2, "--length", 8)
    new, inputs = code.ModelNew(), code.get_inputs()
    inputs["attention_mask"][0, 3:] = 0
    torch.testing.assert_close(new(**inputs).logits, model(**inputs).logits)
    assert new.dispatchers[0].planned_calls == 1
    assert inspect.signature(new.forward) == inspect.signature(model.forward)
    assert len(new(**inputs, output_hidden_states=True).hidden_states) == 2
    prompt = {"inputs": inputs["input_ids"][:1, :3], "max_new_tokens": 2, "pad_token_id": 0}
    assert torch.equal(new.generate(**prompt), model.generate(**prompt))


@pytest.mark.parametrize(
    ("kind", "settings", "shapes"),
    [
        (
            "BertForMaskedLM",
            LAYERS | WORDS,
            {"input_ids": (12,), "token_type_ids": (12,), "attention_mask": (12,)},
        ),
        ("ViTForImageClassification", LAYERS | IMAGES, {"pixel_values": (3, 8, 8)}),
        (
            "WhisperForConditionalGeneration",
            WHISPER | {"vocab_size": 32, "pad_token_id": 0},
            {"input_features": (4, 10), "decoder_input_ids": (6,)},
        ),
        (
            "Wav2Vec2ForCTC",
            LAYERS | {"conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 2},
            {"input_values": (16000,)},
        ),
        (
            "T5ForConditionalGeneration",
            {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 32},
            {"input_ids": (128,), "attention_mask": (128,), "decoder_input_ids": (128,)},
        ),
        (
            "CLIPModel",
            {"text_config": LAYERS | WORDS, "vision_config": LAYERS | IMAGES},
            {"input_ids": (12,), "attention_mask": (12,), "pixel_values": (3, 8, 8)},
        ),
    ],
)
def test_inputs_follow_the_configuration(tmp_path, kind, settings, shapes):
    architecture = getattr(transformers, kind)
    architecture.config_class(**settings, architectures=[kind]).save_pretrained(tmp_path / "m")
    source = resolve_source("m", CPU, Example(2, dtype="bfloat16", random_weights=True))
    model, inputs = Problem.load(source.problem).build(CPU)
    assert isinstance(model, architecture)
    assert (model.training, model.dtype) == (False, torch.bfloat16)
    assert {name: x.shape for name, x in inputs.items()} == {n: (2, *s) for n, s in shapes.items()}
    assert model(**inputs)[0].isfinite().all()


def test_a_checkpoint_that_cannot_be_used_is_explained_and_its_code_is_not_run(tmp_path):
    transformers.BertConfig(**LAYERS, **WORDS).save_pretrained(tmp_path / "m")
    assert "has 12 positions" in refusal("m", "--length", 13)
    assert "model.safetensors" in refusal("m")
    (tmp_path / "m" / "own.py").write_text("open('ran', 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "m" / "config.json").write_text(json.dumps(own))
    assert "custom code" in refusal("m")
    assert not (tmp_path / "ran").exists()
    assert "timm has no model" in refusal("timm:resnet51x")
    assert "use the command bench" in refusal(".")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("resnet50", ("timm", "resnet50")),
        ("timm/resnet18.a1_in1k", ("timm", "resnet18.a1_in1k")),
        ("gpt2", ("transformers", "gpt2")),
        ("bert-base-uncased", ("transformers", "bert-base-uncased")),
        ("Qwen/Qwen2.5-0.5B", ("transformers", "Qwen/Qwen2.5-0.5B")),
        ("transformers:distilgpt2", ("transformers", "distilgpt2")),
    ],
)
def test_names_are_recognised(text, named):
    assert model_named(text) == named


@pytest.mark.parametrize(
    "text",
    [
        *("resnet50.py", "resnet50.yp", "exmaples/block.py", "exmaples/block.pt", "block"),
        *("examples/blok", "./owner/name", "a/b/c", "/no/such", "bert", "resnet18"),
    ],
)
def test_a_mistyped_path_is_a_missing_file(tmp_path, text):
    (tmp_path / "examples").mkdir()
    for name in ("bert.py", "resnet18.py"):
        (tmp_path / name).touch()
    assert "No such file" in refusal(text)
