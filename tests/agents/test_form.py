import random

import pytest
import torch

from kernelwright.agents import form, prompts
from kernelwright.agents.settings import LANGUAGES, LLM, as_llm
from kernelwright.base.errors import BadInput
from kernelwright.runtime.interpreter import interpreted
from tests.agents.support import CPP_KERNEL

RUN = "def run(x):\n    return x\n"


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (f"```python\n{RUN}```", RUN),
        (f"First\r\n```py\r\n{RUN}```\r\nand use it so:\r\n```\r\nrun(x)\r\n```", RUN),
        (f"<think>```python\n{RUN}```</think>I give up.", None),
        (f"```python\n# old\n{RUN}```\nBetter:\n```python\n{RUN}```", RUN),
        (f"````\n'''\n```\n'''\n{RUN}````", f"'''\n```\n'''\n{RUN}"),
        (f"```python\n{RUN}", None),
        ("", None),
    ],
)
def test_the_code_in_a_reply(reply, code):
    assert form.code_in(reply) == code


def test_many_open_fences_are_read_in_one_pass():
    assert form.code_in("```python\n" * 100_000) is None


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def run(:", "SyntaxError"),
        ("x = " + "(" * 999, "SyntaxError"),
        ("x = 1", "no function run"),
        ("import os\n" + RUN, "may be imported"),
        ("from torch import os\n" + RUN, "os is not allowed"),
        ("from . import x\n" + RUN, "may be imported"),
        ("key = open('f')\n" + RUN, "open is not allowed"),
        ("x = ().__class__\n" + RUN, "__class__"),
        ("def run(x):\n    global kept\n", "one call to the next"),
        ("@triton.autotune([], [])\n" + RUN, "declare PARAMETERS"),
        ("PARAMETERS = dict(A=[1])\n" + RUN, "must be a literal"),
        ("PARAMETERS = {'A': [1]}\n" + RUN, "line like A = 64"),
        ("A = 1\nPARAMETERS = {'A': [1.5]}\n" + RUN, "list of integers"),
        ("A = (-\n1)\nPARAMETERS = {'A': [1]}\n" + RUN, "line like A = 64"),
        (f"A = 1\nPARAMETERS = {{'A': {[*range(5000)]}}}\n" + RUN, "combinations"),
        ("#" * 300_000, "characters"),
    ],
    ids=lambda each: each[:24],
)
def test_a_flaw_of_form_is_named(source, reason):
    with pytest.raises(form.BadForm, match=reason):
        form.declared(source)


def test_only_the_declared_numbers_change():
    source = "µ = 'é'; A = -1; B: int = 20  # A = -1\nPARAMETERS = {'A': [3], 'B': [5, 20]}\n" + RUN
    own, ranges = form.declared(source)
    assert form.choices_of(ranges) == [own, {"A": -1, "B": 5}, {"A": 3, "B": 20}, {"A": 3, "B": 5}]
    changed = form.with_values(source, {"A": 1000, "B": 5})
    assert changed == source.replace("A = -1; B: int = 20", "A = 1000; B: int = 5")


def test_comments_do_not_make_another_kernel():
    assert form.fingerprint(f"# faster\n\n{RUN}") == form.fingerprint(RUN)
    assert form.fingerprint(RUN.replace("return x", "return -x")) != form.fingerprint(RUN)


def test_any_text_stays_text_in_a_program():
    draw, pieces = random.Random(0), ["'''", '"""', "\\", "'", "{x}", "\t", "µ", "\x0c", "#", "%s"]
    for _ in range(40):
        text = "".join(draw.choices(pieces, k=4))
        source = f"def run():\n    return {text!r}\n# {text}" + draw.choice(["", "\n"])
        assert form.as_program("region", source).renamed("other").load()() == text
        assert form.code_in(prompts.fenced(f"{source}\n#```")).startswith(source)


def test_a_written_program_takes_a_lone_tensor_for_a_tuple():
    x = torch.randn(9, 200)
    [y] = form.as_program("region", CPP_KERNEL.replace("(y,)", "y")).load()(x, x)
    torch.testing.assert_close(y, torch.relu(x * x + 1))


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_guides_examples_are_right(language, device):
    source = form.code_in(prompts.rules(language, 90))
    assert form.declared(source)[1] and form.language_of(source) == language
    run, x = form.as_program("example", source).load(), torch.randn(3000)
    if language == "cuda" and device.type == "cpu":
        assert run.__globals__[f"{run.__name__}_module"].kernel.binary()
        return
    run = interpreted(run) if device.type == "cpu" else run
    [y] = run(x if language == "cpp" else x.to(device))
    torch.testing.assert_close(y.cpu(), torch.relu(x + 1))


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"url": None}, "OPENAI_BASE_URL"),
        ({"url": "localhost:8000"}, "must be like"),
        ({"url": "http://me:secret@localhost/v1"}, "no login"),
        ({"url": "http://localhost:port/v1"}, "must be like"),
        ({"preset": "fast"}, "preset must be"),
        ({"language": "rust"}, "language must be"),
        ({"rounds": 0}, "rounds must be"),
        ({"max_cost": 1.0}, "needs prices"),
        ({"prices": (1, float("nan"))}, "from 0 up"),
        ({"prices": 3}, "two numbers"),
    ],
)
def test_bad_settings_are_named(monkeypatch, keywords, reason):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with pytest.raises(BadInput, match=reason) as raised:
        LLM("model", **{"url": "http://127.0.0.1:1/v1"} | keywords)
    assert "secret" not in str(raised.value)


def test_a_name_alone_takes_the_address_from_the_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    assert as_llm("model") == LLM("model", "http://127.0.0.1:1/v1")
    with pytest.raises(BadInput, match="not a bool"):
        as_llm(True)
