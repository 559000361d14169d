"""Small stand-ins for the models and files that the docs assume."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn


def shrink(path, changes):
    text = Path(path).read_text(encoding="utf-8")
    for old, new in changes.items():
        assert old in text, (path, old)
        text = text.replace(old, new)
    Path(path).write_text(text, encoding="utf-8")


def problem(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy("examples/conv_block.py", path)


def candidate(path):
    """A right one for ``problem``."""
    source = Path(problem(path)).read_text(encoding="utf-8")
    Path(path).write_text(f"{source}\n\nclass ModelNew(Model):\n    pass\n", encoding="utf-8")


def model_and_inputs(device):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU()).to(device).eval()
    return {"model": model, "example_inputs": (torch.randn(2, 4, 12, 12, device=device),)}


def checkpoint(*folders, **changes):
    """A tiny Llama. In a folder with a model's name, it is found before the hub is asked."""
    pytest.importorskip("transformers")
    from tests.decode.tokenizing import saved, speaking_source

    sizes = {"intermediate_size": 128, "max_position_embeddings": 512}
    source = speaking_source(dtype=torch.bfloat16, **sizes | changes)
    for folder in folders:
        saved(folder, source)
    return source


def tokenizer():
    from tests.decode.tokenizing import byte_level

    return byte_level()


def scene_file(path):
    from tests.apps.test_scenes import columns_of, drawn, ply

    Path(path).write_bytes(ply(vertex=columns_of(drawn())))


def bundle_file(path):
    from benchmarks.solvers.scenes import drawn_bundle

    drawn_bundle(4, 30).write(Path(path))


def writer():
    """The example configs' model, with so little work that a step takes a moment."""
    for library in ("bm25s", "peft", "tensorboard", "trl"):
        pytest.importorskip(library)
    from tests.training.support import save_model

    save_model("HuggingFaceTB/SmolLM2-135M-Instruct", max_position_embeddings=8192)
    short = {"reply_tokens = 768": "reply_tokens = 4"}
    shrink("examples/training/data.toml", {"single = 60": "single = 2", "= 600": "= 16"})
    shrink("examples/training/sft.toml", {"steps = 80": "steps = 1"})
    shrink("examples/training/evaluate.toml", short)
    shrink("examples/training/musacoder.toml", short)


def json_in(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))
