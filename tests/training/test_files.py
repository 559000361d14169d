"""Config files and records, as users write them."""

import json
import random
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelwright.base.errors import BadInput
from kernelwright.cli.main import app
from kernelwright.training import recipes, records
from kernelwright.training.config import RECIPES, Sft
from kernelwright.training.reading import read_config
from tests.training.support import TEST_PROGRAM

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples" / "training").rglob("*.toml"))
SFT = 'recipe = "sft"\nmodel = "a/b"\ndata = "my data"\nout = "../out"\n'
TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def test_a_config_is_read_as_people_save_it(tmp_path):
    (path := tmp_path / "my config.toml").write_bytes(
        b"\xef\xbb\xbf" + (SFT + "\nlearning_rate = 1\n").replace("\n", "\r\n").encode()
    )
    paths = {"data": tmp_path / "my data", "out": tmp_path.parent / "out"}
    assert read_config(path) == Sft(model="a/b", learning_rate=1.0, **paths)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SFT + "learnig_rate = 1", "learnig_rate is no key of the recipe sft; did you mean learn"),
        (SFT + "batch = 0", "batch must be from 1 up, not 0"),
        (SFT + "batch = true", "batch must be an integer"),
        (SFT + "warmup = nan", "warmup must be from 0 to 1"),
        (SFT + "learning_rate = inf", "learning_rate must be from"),
        (SFT + 'learning_rate = "1e-5"', "learning_rate must be a number"),
        (SFT + "format = 2", "from a newer Kernelwright"),
        (SFT + "out = 1", "is not TOML"),
        (SFT.replace("a/b", "./b"), "model must be a model's folder"),
        (SFT.replace("sft", "davinci"), "steps is missing"),
        (SFT.replace("sft", "ppo"), "recipe must be one of data, sft"),
        ('recipe = "data"\nout = "a"', "exclude is missing"),
        ('recipe = "data"\nout = "a"\nexclude = "b"', "exclude must be a list"),
        ('recipe = "data"\nout = "a"\nfamilies = ["b"]', "families must be one of pointwise"),
        ("a = " + "[" * 9999, "nested too deeply"),
        ("#" * 70_000, "larger than 64 KiB"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_config_is_refused_by_name(text, message, tmp_path):
    (path := tmp_path / "bad.toml").write_text(text)
    with pytest.raises(BadInput, match=rf"bad\.toml.*{message}"):
        read_config(path)


def test_any_value_gives_a_config_or_a_refusal(tmp_path):
    rng, path, read = random.Random(0), tmp_path / "any.toml", 0
    values = ["-1", "0", "2", "0.5", "1e400", "9" * 400, "true", '""', '"\\u0000"', '"~nobody0/a"']
    values += ['"a"', "[]", "[[1]]", '["a"]', "{a = 1}", "2027-01-01", f'"{"a" * 5000}"']
    for _ in range(600):
        recipe = rng.choice([*RECIPES.values()])
        said = {"recipe": f'"{recipe.recipe}"', "out": '"a"'}
        said |= {"exclude": "[]"} if recipe.recipe == "data" else {"model": '"a"', "data": '"a"'}
        said[rng.choice([each.name for each in fields(recipe)])] = rng.choice(values)
        path.write_text("\n".join(f"{key} = {value}" for key, value in said.items()))
        try:
            read += isinstance(read_config(path), recipe)
        except BadInput as error:
            assert "any.toml" in str(error)
    assert 20 < read < 300


@pytest.mark.parametrize(
    ("name", "record", "message"),
    [
        ("chats", {}, "messages is missing"),
        ("chats", {"messages": TURNS[:1]}, "messages must end with one of the assistant"),
        ("chats", {"messages": TURNS[1:]}, "messages.0.role must be system or user"),
        ("chats", {"messages": [TURNS[0], {"role": "assistant"}]}, "messages.1.content is missing"),
        ("chats", {"messages": [TURNS[0] | {"content": "\ud800"}]}, "messages.0.content holds"),
        ("chats", {"messages": TURNS, "weight": 0}, "weight must be a number above 0"),
        ("chats", {"messages": TURNS, "language": "go"}, "language must be one of"),
        ("chats", {"messages": TURNS, "format": 2}, "it is from a newer Kernelwright"),
        ("forecasts", {"messages": TURNS[:1], "speedup": float("nan")}, "speedup must be"),
        ("tasks", {"task": {"key": "a"}}, "task.name is missing"),
    ],
)
def test_a_bad_record_is_refused_by_line_before_a_run_starts(name, record, message, given):
    path = given["data"] / f"{name}.jsonl"
    path.write_text(f"{path.read_text().splitlines()[0]}\n\n{json.dumps(record)}\n")
    recipe = {"chats": "sft", "forecasts": "surrogate", "tasks": "evaluate"}[name]
    with pytest.raises(BadInput, match=rf"{name}\.jsonl, line 3: {message}"):
        recipes.run(RECIPES[recipe](**given))
    assert not given["out"].exists()


def test_records_are_read_as_people_save_them(data):
    readers = records.read_chats, records.read_exercises, records.read_questions
    for name, read in zip((records.CHATS, records.TASKS, records.FORECASTS), readers, strict=True):
        clean = read(path := data / name)
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
        assert read(path) == clean != []


def test_no_program_is_on_both_sides():
    chats = [records.Chat(program=str(n % 40), kind=str(n), messages=()) for n in range(120)]
    train, test = (records.on_side(chats, side, Path()) for side in ("train", "test"))
    assert len(train) + len(test) == 120
    assert {each.program for each in train}.isdisjoint(each.program for each in test)
    assert len({each.program for each in train[: len(train) // 3]}) == len(train) // 3
    with pytest.raises(BadInput, match="has no usable record to train on"):
        records.on_side([records.Chat(program=TEST_PROGRAM, messages=())], "train", Path())


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_each_example_is_a_config(path, tmp_path):
    text = path.read_text().replace('model = "../', 'model = "the/hub" # ')
    (copy := tmp_path / path.name).write_text(text)
    assert read_config(copy).recipe in RECIPES


def test_the_manual_has_every_key():
    manual = (ROOT / "docs" / "training.md").read_text()
    keys = {field.name for recipe in RECIPES.values() for field in fields(recipe)}
    assert [key for key in (*keys, *RECIPES) if f"`{key}`" not in manual] == []
    assert {*RECIPES} <= {path.stem for path in EXAMPLES}


def test_the_command(model, data, tmp_path, monkeypatch):
    said = {"recipe": "evaluate", "model": model, "data": "data", "out": "out", "device": "cpu"}
    said |= {"samples": 2, "reply_tokens": 4}
    (path := tmp_path / "a.toml").write_text("".join(f"{k} = {v!r}\n" for k, v in said.items()))
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    result = json.loads(CliRunner().invoke(app, ["train", str(path), "--json"]).stdout)
    assert result["pass_at"] == {"1": 0, "2": 0} and result["states"] == {"no_code": 2}
    assert "pass_at: {1: 0.0, 2: 0.0}" in CliRunner().invoke(app, ["train", str(path)]).stdout
    monkeypatch.setitem(sys.modules, "accelerate", None)
    refused = CliRunner().invoke(app, ["train", str(path)])
    assert refused.exit_code == 2 and "kernelwright[train]" in refused.stderr
