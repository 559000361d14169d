"""Files as a release wrote them, which every later one must open.

Never write a sample again. A new version of a format adds a sample beside the old one.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from types import MethodType

import pytest
import torch

import kernelwright as kw
from kernelwright import ops
from kernelwright.agents.forecasts import Forecast
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.lineages import record as lineages
from kernelwright.agents.outside.records import Handout, profiled
from kernelwright.agents.outside.records import kept as handed_out
from kernelwright.agents.settings import LLM
from kernelwright.agents.skills.library import Library
from kernelwright.apps.mixture import IVFIndex, index_files
from kernelwright.base import database, store
from kernelwright.base.files import home, import_file
from kernelwright.decode.schedule import tasks as schedules
from kernelwright.decode.schedule.validator import flaws
from kernelwright.judge import verdict
from kernelwright.judge.problem import Problem
from kernelwright.ops.linear.formats import FORMATS
from kernelwright.ops.models import files as model_files
from kernelwright.ops.table import files as table_files
from kernelwright.optimizer import bench, dataset, package, saved
from kernelwright.tasks import folder as tasks
from kernelwright.training import evaluation, reading, records
from kernelwright.training import folder as runs
from kernelwright.training.config import DaVinci
from kernelwright.training.data.steps import step_chats
from kernelwright.training.reinforce.library import Skills
from kernelwright.training.team import Team
from tests.stored import readers
from tests.stored.subjects import SAMPLES, Layer, copy_of, filled, values, wide_layer


def test_the_present_version_of_each_format_has_a_sample():
    names = [f"store-{database.FORMAT}.sql", f"export-{saved.FORMAT}", f"training-{records.FORMAT}"]
    names += [f"table-{table_files.FORMAT}.table", f"index-{index_files.FORMAT}.ivf"]
    names += [f"{each}-{model_files.FORMAT}.safetensors" for each in FORMATS]
    names += [f"schedule-{schedules.FORMAT}.json", f"lineage-{lineages.FORMAT}.json"]
    names += [f"tasks-{tasks.FORMAT}", f"steps-{dataset.FORMAT}", f"package-{package.FORMAT}"]
    names += [f"training-run-{runs.FORMAT}", f"config-{reading.FORMAT}.toml"]
    names += [f"verdict-{verdict.FORMAT}.json", f"bench-row-{bench.FORMAT}.json"]
    names += [f"pickle-{saved.FORMAT}.pt"]
    assert [name for name in names if not (SAMPLES / name).exists()] == []


@pytest.mark.parametrize("names", [["store-4", "store-4-agents"], ["store-5"]])
def test_a_store(names):
    home().mkdir()
    with closing(sqlite3.connect(home() / "store.sqlite")) as connection:
        for name in names:
            connection.executescript((SAMPLES / f"{name}.sql").read_text())
    kept, ledger = store.Store("a machine"), Ledger()
    assert kept.trials("a region") == {"warps(8)": store.Trial("warps(8)", "verified", 0.5, 64)}
    assert kept.search("a region") == (2.0, True) and kept.reading("copy") == {"value": 3.0}
    assert [each.features for each in kept.examples(9)] == [{"rows": 3.0}]
    [task] = ledger.tasks()
    [attempt] = ledger.ranked(task.id)
    assert attempt.ms == 0.25 and "@triton.jit" in attempt.source
    assert Library(ledger).named("kept").body == "Its body."
    pytest.importorskip("openai")
    from kernelwright.agents.endpoint.account import Account

    (account := Account(LLM("a/b", "http://127.0.0.1/v1"))).resume("run")
    assert (account.settled("run/1.0").reply, account.spent.tokens) == ("A reply.", 42)
    assert [Forecast(**each).expected_bin for each in kept.records("forecasts")] == [5.5]
    assert profiled(ledger, "layer").tasks == [task.id]
    assert handed_out(ledger, task.id, Handout).parent == attempt.id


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


def test_a_pickle_and_a_package(tmp_path):
    model, x, folder = filled(Layer()), values(8, 32), copy_of("package-1", tmp_path)
    names = {"__path__": [str(folder)], "__package__": "a_package"}
    code, layered = import_file(folder / "__init__.py", "a_package", names=names), filled(Layer())
    layered.forward = MethodType(code.layers.Planned.forward, layered)
    unpickled = torch.load(SAMPLES / "pickle-1.pt", weights_only=False)
    with torch.no_grad():
        for each in (unpickled, layered):
            torch.testing.assert_close(each(x), model(x))
    assert kw.report(unpickled)["calls"]["planned"] == code.dispatchers[0].planned_calls == 1


def test_a_plan_is_trusted_only_with_its_checksum():
    assert saved.Saved.read(SAMPLES / "package-1").environment["triton"] == "3.8.0"
    assert saved.Saved.read(SAMPLES / "export-1").environment == {}


@pytest.mark.parametrize("name", ["int8", "nvfp4", "nvfp4-a4", "w4a8", "w4a4", "sparse"])
def test_packed_weights(name):
    model = torch.nn.Sequential(torch.nn.Linear(128, 32)).half()
    ops.load(model, SAMPLES / f"{name}-1.safetensors")
    expected = json.loads((SAMPLES / "packed-outputs.json").read_text())[name]
    assert isinstance(model[0], ops.PackedLinear) and model[0].bias.equal(wide_layer()[0].bias)
    with torch.no_grad():
        assert model(values(1, 128).half())[0].tolist() == pytest.approx(expected, abs=0.07)


def test_packed_weights_whose_description_has_a_checksum():
    models = [torch.nn.Sequential(torch.nn.Linear(128, 32)).half() for _ in range(2)]
    for model, name in zip(models, ["int8-1", "int8-1-sealed"], strict=True):
        ops.load(model, SAMPLES / f"{name}.safetensors")
    torch.testing.assert_close(*(each.state_dict() for each in models), atol=0, rtol=0)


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


def test_a_decode_schedule():
    schedule = schedules.read_schedule(SAMPLES / "schedule-1.json")
    assert (schedule.shape.hidden, schedule.launch.runtime, schedule.queues) == (16, "graph", 2)
    assert {task.queue for task in schedule.tasks} == {0, 1} and flaws(schedule) == []


def test_a_lineage():
    lineage = lineages.Lineage.read(SAMPLES / "lineage-1.json")
    [skill] = lineage.skills
    assert (lineage.speedup, skill.effect.speedup, lineage.chain[0].skill) == (2, 2, skill.name)
    assert skill.is_usable and str(skill.scope) == "triton; linear; from sm_80"


def test_captured_tasks(tmp_path):
    folder, found = copy_of("tasks-1", tmp_path), {}
    for task in tasks.read_manifest(folder).tasks:
        problem = Problem.load(folder / task.scenarios[0].problem)
        found[task.name] = problem.model()(*problem.module.get_inputs()).tolist()
    assert found == {"L1/linear": [[-14, 23]] * 3, "L4/model": [[0, 23]] * 3}


def test_a_step_dataset():
    [(name, shapes, chat)] = step_chats(SAMPLES / "steps-1")
    assert (name, shapes) == ("layer", [(256, 64), (64, 128)])
    assert chat.messages[-1][1].endswith("swap pack_input overlap")


def test_a_training_run_with_its_config(tmp_path):
    data, out = (copy_of(name, tmp_path) for name in ("training-1", "training-run-1"))
    run = runs.RunFolder(reading.read_config(copy_of("config-1.toml", tmp_path)), Team("cpu"))
    with run.claimed([data / records.TASKS]):
        exercises = records.read_exercises(data / records.TASKS)
        [answers] = evaluation.answers_to(exercises, 2, None, None, run)
        assert run.result()["pass_at"] == {"1": 0.5, "2": 1.0}
    assert [(each.reply, each.grade.gain) for each in answers] == [
        ("A reply.", 1.5),
        ("Another.", 0),
    ]
    for name, read in ((runs.RESULT, run.result), (runs.RUN, run.claimed([]).__enter__)):
        (out / name).write_bytes(newer((out / name).read_bytes()))
        with pytest.raises(kw.BadInput, match=f"{name}.*newer Kernelwright"):
            read()


def test_a_verdict_and_a_row_of_a_bench():
    kept = json.loads((SAMPLES / "verdict-1.json").read_text())
    found = verdict.Verdict.from_json(kept["verdict"])
    assert (found.accepted, found.fault, found.shapes[0].checked_calls) == (False, "values", 6)
    summary = bench.summarize([json.loads((SAMPLES / "bench-row-1.json").read_text())])
    assert "geometric mean over torch.compile: 1.70x" in bench.summary_text(summary)


def newer(content):
    """The length stays the same, for the headers that state it."""
    return re.sub(rb'(format\\?"?(?::| =) |KWTABLE\n)[1\x01]', rb"\g<1>9", content, count=1)


@pytest.mark.parametrize(
    "name",
    [
        *("decode_schedule", "task_manifest", "packed_weights", "table", "plan", "lineage"),
        *("config", "chats", "forecasts", "exercises", "skills", "steps", "answers"),
    ],
)
def test_a_newer_version_is_named(name, tmp_path):
    path, read = getattr(readers, name)(tmp_path)
    path.write_bytes(newer(path.read_bytes()))
    with pytest.raises(kw.BadInput, match=f"{path.name}.*from a newer Kernelwright"):
        read()
