"""Step records: verified, balanced, split by program, and loadable."""

import json
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from kernelwright.base.settings import Settings
from kernelwright.base.store import Trial
from kernelwright.base.target import Target
from kernelwright.cli.main import app
from kernelwright.compiler.schedule.schedule import STEP_NAMES, Schedule, Step
from kernelwright.judge.workers import Worker
from kernelwright.optimizer import dataset
from kernelwright.search.moves import PURPOSES, Move, balanced, measured_moves
from kernelwright.search.workshop import Workshop
from tests.support import TF32, region_of

PROBLEM = """import torch
class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, {})
    def forward(self, x):
        return super().forward(x).relu()
def get_inputs():
    return [torch.randn(64, 64)]
"""


def named_for(split, stem):
    return next(name for at in count() if dataset.split_of(name := f"{stem} {at}") == split)


@pytest.fixture(autouse=True)
def flags_restored():
    before = Settings.current()
    yield
    before.apply()


def test_the_command_writes_splits_that_datasets_loads(tmp_path, device, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    names = named_for("train", "a"), named_for("test", "b"), named_for("test", "copy of a")
    for name, width in zip(names, (32, 48, 32), strict=True):
        (tmp_path / f"{name}.py").write_text(PROBLEM.format(width))
    out = tmp_path / "my steps"
    flags = ["--out", out, "--per-step", 1, "--budget", 30, "--device", device, "--tf32", "--json"]
    result = CliRunner().invoke(app, ["dataset", "steps", *map(str, [tmp_path, *flags])])
    assert result.exit_code == 0, result.output
    loaded = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    assert loaded.num_rows == json.loads(result.stdout)["records"]
    assert [set(loaded[split]["program"]) for split in ("train", "test")] == [
        {names[0]},
        {names[1]},
    ]
    for record in (record for split in loaded.values() for record in split):
        assert str(Schedule.parse(f"{record['state']} {record['action']}")) == record["next_state"]
        assert record["state"] != record["next_state"] and "aten.relu" in record["region"]
        assert (record["speedup"] is None) == (device.type == "cpu")


def test_measured_records_hold_the_cards_times_and_no_wrong_schedule(tmp_path, monkeypatch):
    def call(_, function, timeout, program=None, **rest):
        if function == "ceiling" or not program["kernels"]:
            return 1e12 if function == "ceiling" else (9.0, 0)
        schedule = Schedule.parse(program["launcher"].split("Schedule: ")[1].splitlines()[0])
        if function == "time_program":
            return 1 + 1 / schedule.pipeline, 0
        return "off by one" if function == "verify_program" and schedule.pipeline == 2 else None

    region, card = region_of(F.linear, (torch.empty(64, 64),) * 2, TF32)[0], Target.named("sm_90")
    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(Worker, "start", lambda _: None)
    monkeypatch.setattr(Target, "of", lambda _: card)
    monkeypatch.setattr(dataset, "regions_of", lambda *_: ([region], TF32))
    (tmp_path / "test.jsonl").write_text("of an earlier run")
    with Workshop(2) as workshop:
        writer = dataset.StepDataset(torch.device("cuda:0"), card, workshop, 60)
        writer.write([tmp_path / f"{named_for('train', 'a')}.py"], tmp_path, 50)
    assert not (tmp_path / "test.jsonl").exists()
    records = [*map(json.loads, (tmp_path / "train.jsonl").read_text().splitlines())]
    assert any(record["speedup"] > 1 for record in records)
    for record in records:
        before, after = (Schedule.parse(record[key]).pipeline for key in ("state", "next_state"))
        assert record["speedup"] == (1 + 1 / before) / (1 + 1 / after) and 2 not in (before, after)


def test_common_steps_are_capped_and_gains_alternate_with_losses():
    def moves(text, gains, losses):
        move = Move("region", Schedule(), Step.parse(text))
        return [replace(move, ms=(2.0, 1.0))] * gains + [replace(move, ms=(1.0, 2.0))] * losses

    given = [*moves("warps(8)", 4, 96), *moves("swap", 2, 2), *moves("split", 0, 3)]
    chosen = balanced(given, 100, lambda move: move.step.name != "split")
    counts = Counter((move.step.name, move.is_faster) for move in chosen)
    assert counts == {
        ("warps", True): 4,
        ("warps", False): 4,
        ("swap", True): 2,
        ("swap", False): 2,
    }


def test_only_single_steps_between_timed_schedules_are_moves():
    names = ["swap", "swap warps(8)", "warps(8) split", "library"]
    trials = {name: Trial(name, "timed", 1.0) for name in names} | {"": Trial("", "wrong", 1.0)}
    assert sorted(str(move.step) for move in measured_moves(None, trials)) == [
        "warps(4)",
        "warps(8)",
    ]
    assert tuple(PURPOSES) == STEP_NAMES


def test_a_problem_that_fails_is_named(tmp_path):
    (path := tmp_path / "bad.py").write_text(PROBLEM.format(8).replace("(64, 64)", "(64, 5)"))
    result = CliRunner().invoke(
        app, ["dataset", "steps", str(path), "--out", str(tmp_path / "out")]
    )
    assert result.exit_code == 2 and "bad.py" in result.stderr and not (tmp_path / "out").exists()
