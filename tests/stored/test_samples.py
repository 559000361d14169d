"""Files as a release wrote them, which every later one must open.

Never write a sample again. A new version of a format adds a sample beside the old one.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

import kernelwright as kw
from kernelwright import ops
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.skills.library import Library
from kernelwright.apps.mixture import IVFIndex, index_files
from kernelwright.base import store
from kernelwright.base.files import home, import_file
from kernelwright.ops.linear.formats import FORMATS
from kernelwright.ops.models import files as model_files
from kernelwright.ops.table import files as table_files
from kernelwright.optimizer import saved
from kernelwright.training import records
from kernelwright.training.config import DaVinci
from kernelwright.training.reinforce.library import Skills
from tests.stored.subjects import Layer, filled, values, wide_layer

SAMPLES = Path(__file__).with_name("samples")


def test_the_present_version_of_each_format_has_a_sample():
    names = [f"store-{store.FORMAT}.sql", f"export-{saved.FORMAT}", f"training-{records.FORMAT}"]
    names += [f"table-{table_files.FORMAT}.table", f"index-{index_files.FORMAT}.ivf"]
    names += [f"{each}-{model_files.FORMAT}.safetensors" for each in FORMATS]
    assert [name for name in names if not (SAMPLES / name).exists()] == []


def test_a_store():
    home().mkdir()
    with closing(sqlite3.connect(home() / "store.sqlite")) as connection:
        connection.executescript((SAMPLES / "store-4.sql").read_text())
    kept, ledger = store.Store("a machine"), Ledger()
    assert kept.trials("a region") == {"warps(8)": store.Trial("warps(8)", "verified", 0.5, 64)}
    assert kept.search("a region") == (2.0, True) and kept.reading("copy") == {"value": 3.0}
    assert [each.features for each in kept.examples(9)] == [{"rows": 3.0}]
    [task] = ledger.tasks()
    [attempt] = ledger.ranked(task.id)
    assert attempt.ms == 0.25 and "@triton.jit" in attempt.source
    assert Library(ledger).named("kept").body == "Its body."


def test_a_plan_and_its_export(tmp_path):
    model, x = filled(Layer()), values(8, 32)
    fast = kw.load(SAMPLES / "export-1", model)
    copy = shutil.copy(SAMPLES / "export-1" / "model_new.txt", tmp_path / "model_new.py")
    exported = filled(import_file(copy, "a_sample").ModelNew())
    with torch.no_grad():
        for each in (fast, exported):
            torch.testing.assert_close(each(x), model(x))
    assert kw.report(fast)["calls"] == {"planned": 1, "fallbacks": {}}
    assert [each.planned_calls for each in exported.dispatchers] == [1]


@pytest.mark.parametrize("name", ["int8", "nvfp4", "nvfp4-a4", "w4a8", "w4a4", "sparse"])
def test_packed_weights(name):
    model = torch.nn.Sequential(torch.nn.Linear(128, 32)).half()
    ops.load(model, SAMPLES / f"{name}-1.safetensors")
    expected = json.loads((SAMPLES / "packed-outputs.json").read_text())[name]
    assert isinstance(model[0], ops.PackedLinear) and model[0].bias.equal(wide_layer()[0].bias)
    with torch.no_grad():
        assert model(values(1, 128).half())[0].tolist() == pytest.approx(expected, abs=0.07)


def test_a_table():
    table = ops.PackedTable.load(SAMPLES / "table-1.table", device="cpu")
    assert table[:].equal(values(40, 24).mul(9).round())


def test_an_index():
    index = IVFIndex.load(SAMPLES / "index-1.ivf", device="cpu")
    index.nprobe = index.nlist
    _, ids = index.search(values(60, 4) * torch.arange(1, 61)[:, None], 1)
    assert ids[:, 0].tolist() == [*range(60)]


def test_training_data_and_skills():
    folder = SAMPLES / "training-1"
    [exercise] = records.read_exercises(folder / records.TASKS)
    [chat] = records.read_chats(folder / records.CHATS)
    [question] = records.read_questions(folder / records.FORECASTS)
    assert exercise.task.operations == ["mul", "add", "relu"] and exercise.split == "train"
    assert (chat.messages[-1], chat.weight, question.speedup) == (
        ("assistant", "A reply."),
        0.5,
        1.5,
    )
    [skill] = Skills.starting(DaVinci(model=str(folder), data=None, out=None, steps=1)).all
    assert skill.is_usable and skill.name == "kept"
