import json
import os
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch

import kernelwright as kw
from kernelwright.cli.main import app
from kernelwright.decode import ReSET
from kernelwright.decode.stepping import Steps
from tests.decode.tokenizing import byte_level, saved, speaking_source

PROMPT = "the größer cat"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), speaking_source())


@pytest.fixture
def run(capfd, folder):
    """In this process, but with real descriptors: the text is streamed to one."""

    def invoke(command, *arguments, device="cpu"):
        with pytest.raises(SystemExit) as ended:
            app([command, str(folder), *map(str, arguments), "--device", str(device)])
        return ended.value.code, *capfd.readouterr()

    return invoke


def test_stdout_gets_only_the_text_and_gets_it_as_it_comes(run, folder, capfd, monkeypatch):
    text = kw.generate(folder, PROMPT, max_new_tokens=8, device="cpu").text
    early, next_token = [], Steps.next_token

    def chattering(steps):
        early.append(capfd.readouterr().out)
        print("chatter")
        return next_token(steps)

    monkeypatch.setattr(Steps, "next_token", chattering)
    status, out, err = run("generate", "--prompt", PROMPT, "--max-new-tokens", 8)
    assert (status, "".join(early) + out) == (0, text + "\n") and any(early)
    assert "8 new at" in err and "chatter" in err


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        (
            "--chat --temperature 2 --top-k 9 --repetition-penalty 0.5",
            {"chat": True, "temperature": 2, "top_k": 9, "repetition_penalty": 0.5},
        ),
        (
            "--system hat --reset 9 --reset-low 0.8 --top-p 0.7 --min-p 0.3 --weights int8",
            {"system": "hat", "reset": ReSET(threshold=9, low=0.8), "top_p": 0.7, "min_p": 0.3}
            | {"weights": "int8"},
        ),
    ],
)
def test_flags_are_the_keywords(run, folder, tmp_path, flags, keywords):
    (path := tmp_path / "prompt.txt").write_text(PROMPT, "utf-8-sig")
    shared = "--prompt-file", path, "--seed", 3, "--max-new-tokens", 10, "--json"
    status, out, _ = run("generate", *shared, *flags.split())
    made = kw.generate(folder, PROMPT, seed=3, max_new_tokens=10, device="cpu", **keywords)
    found = json.loads(out)
    times = {name: found[name] for name in ("prefill_seconds", "ms_per_token")}
    assert (status, found) == (0, asdict(made) | times)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "either --prompt or --prompt-file"),
        (["--prompt", "a", "--prompt-file", "a"], "either --prompt or --prompt-file"),
        (["--prompt-file", "absent"], "cannot read absent"),
        (["--prompt-file", "latin"], "not UTF-8"),
        (["--prompt", "a", "--reset-low", 0.5], "needs --reset"),
        (["--prompt", "a", "--context", 9, "--max-new-tokens", 9], "exceed the context of 9"),
        (["--prompt", "a", "--stop", "a", "--stop", ""], "each stop"),
        (["--prompt", "a", "--stop-token", 3, "--stop-token", 999], "stop_tokens"),
    ],
)
def test_bad_input_exits_with_2(run, tmp_path, monkeypatch, arguments, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin").write_text(PROMPT, "latin-1")
    status, out, err = run("generate", *arguments)
    assert (status, out) == (2, "") and named in err


def test_ctrl_c_ends_quietly(run, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Steps, "next_token", interrupted)
    assert run("generate", "--prompt", PROMPT)[:2] == (130, "")


def test_a_closed_pipe_ends_the_text(folder, capfd, monkeypatch):
    for name in ("stdout", "stderr"):  # Typer wraps them when a pipe breaks
        monkeypatch.setattr(sys, name, getattr(sys, name))
    reader, writer = os.pipe()
    os.dup2(writer, 1)  # until capfd restores it
    os.close(reader)
    os.close(writer)
    with pytest.raises(SystemExit) as ended:
        app(["generate", str(folder), "--prompt", PROMPT, "--device", "cpu"])
    assert ended.value.code == 1 and "new at" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [("prompts.txt", "the cat\r\n\r\n a hat"), ("prompts.jsonl", '"the cat"\n\n" a hat"\n')],
)
def test_the_threshold_is_a_percentile_of_raw_entropies(run, tmp_path, device, name, content):
    (path := tmp_path / name).write_text(content)
    on_card = device.type == "cuda"
    flags = "--percentile 60 --max-new-tokens 6 --temperature 0.5 --seed 4 --json"
    flags += " --weights bf16" * on_card
    status, out, _ = run("calibrate-reset", "--prompts", path, *flags.split(), device=device)
    source, entropies = speaking_source(), []
    source = source.to(device, torch.bfloat16) if on_card else source
    for seed, text in enumerate(("the cat", " a hat"), 4):
        prompt = byte_level().encode(text)
        tokens = kw.generate(source, prompt, max_new_tokens=6, temperature=0.5, seed=seed).tokens
        logits = source(torch.tensor([prompt + tokens], device=device)).logits[0, -7:-1]
        entropies += torch.distributions.Categorical(logits=logits.float()).entropy().tolist()
    found, tolerance = json.loads(out), 0.1 if on_card else 1e-4
    assert (status, found["tokens"], found["prompts"]) == (0, 12, 2)
    expected = np.percentile(entropies, [60, *map(int, found["quantiles"])])
    figures = [found["threshold"], *found["quantiles"].values()]
    assert figures == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("content", "flags", "named"),
    [
        ("\n", [], "holds no prompt"),
        ('"a"\nthe cat', [], "line 2: not JSON"),
        ('"a"\n{"prompt": "a"}', [], "line 2: the prompt must be"),
        ('"a"', ["--percentile", 101], "percentile"),
    ],
)
def test_bad_prompts_exit_with_2(run, tmp_path, content, flags, named):
    (path := tmp_path / "prompts.jsonl").write_text(content)
    status, out, _ = run("calibrate-reset", "--prompts", path, *flags, "--json")
    assert status == 2 and named in json.loads(out)["error"]
