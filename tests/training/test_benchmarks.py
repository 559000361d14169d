"""The training figures' own code, on a tiny model with random weights."""

from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.training import reinforcement, toys, writer
from kernelwright.training.reading import read_config

EXAMPLES = Path(__file__).parents[2] / "examples" / "training"
PROVENANCE = {"device": "a CPU", "software": {}, "commit": "none"}


def in_turn(jobs):
    return [job() for job in jobs]


def test_the_writer_is_trained_by_the_example_configs(tmp_path):
    stages = {"data": "data", "sft": "training", "cuset": "training", "evaluate": "evaluation"}
    for name, stage in stages.items():
        text = (EXAMPLES / f"{name}.toml").read_text().replace('model = "../', 'model = "a/b" # ')
        (path := tmp_path / "copy.toml").write_text(text)
        expected = {k: v for k, v in writer.SETTINGS[stage].items() if k != "store"}
        assert expected.items() <= asdict(read_config(path)).items()


def test_a_toy_line_is_really_judged(graders):
    [exercise] = toys.line_exercises(1)
    course, line = toys.OneLine(graders(torch.device("cpu")), [exercise]), exercise.program
    replies = [line.replace("torch", "tl"), "tl.abs(x) + y", line, "It is easy."]
    grades = course.grades([(exercise.task, each) for each in replies])
    assert [each.state for each in grades] == ["correct", "mismatch", "no_code", "no_code"]


def test_a_model_that_earns_nothing_shows_no_gain(model):
    settings = {name: dict(each) for name, each in reinforcement.SETTINGS.items()}
    settings["sizes"] = {"seeds": 1, "lines": 12, "lines_to_train_on": 1}
    settings["all"] |= {"steps": 1, "batch": 1, "reply_tokens": 2}
    result = reinforcement.measured(model, "cpu", settings, in_turn)
    assert (result["value"], result["target"]) == (0, 3)
    assert "| `musacoder` | -1.00 to -1.00 |" in reinforcement.section([result | PROVENANCE])
