import json
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.settings import Settings
from kernelwright.base.store import Trial
from kernelwright.base.target import Target
from kernelwright.cli.main import app
from kernelwright.decode import choosing
from kernelwright.decode.kernels.table import Field
from kernelwright.decode.model import random_model
from kernelwright.decode.schedule.launch import GRAPH, PERSISTENT, RUNTIMES
from kernelwright.decode.schedule.lowering import lower
from kernelwright.decode.schedule.recipes import default_recipe, recipe_named
from kernelwright.decode.schedule.step import Shape
from kernelwright.decode.tuning import records, search, trials
from kernelwright.judge.workers import Worker, WorkerCrashed
from kernelwright.search.workshop import Workshop
from tests.decode.support import tiny_source

SHAPE, CARD = Shape(2, 256, 512, 4, 2, 64, 500), Target.named("sm_90")


def default_schedule(target=CARD, runtime=PERSISTENT):
    return lower(SHAPE, default_recipe(SHAPE, target, runtime))


def racy(schedule):
    *others, last = schedule.tasks
    return replace(schedule, tasks=(*others, last._replace(waits=())))


@pytest.fixture
def card(monkeypatch):
    """The real tuner and validator, around a made-up card that likes 16 splits and 10 warps."""
    card = SimpleNamespace(ran=[], wrong=lambda name: None, proposed_ms=9.0)

    def time_step(name, **_):
        card.ran.append(name)
        if not (recipe := recipe_named(name)):
            return card.proposed_ms
        if recipe.launch.page_rows == 2:
            raise WorkerCrashed("the process ended")
        launch = recipe.launch
        return 1.0 + (recipe.splits != 16) + (launch.warps != 10) + (launch.runtime == GRAPH) / 2

    steps = {"compile_step": trials.compile_step, "time_step": time_step}
    steps |= {"verify_step": lambda name, **_: card.wrong(name)}
    monkeypatch.setattr(trials, "kernel_for", lambda *_: SimpleNamespace(binary=bytes))
    monkeypatch.setattr(Worker, "start", lambda _: None)
    monkeypatch.setattr(Worker, "call", lambda _, step, timeout, **given: steps[step](**given))
    with Workshop(2) as workshop:
        tuner = search.StepTuner(torch.device("cpu"), Settings(), workshop, force=True)
        tuner.target, tuner.on_card, tuner.ceiling = CARD, True, lambda _: 1e12
        card.tuned = lambda budget=60, proposals=(): tuner.tuned(SHAPE, budget, proposals)
        yield card


def test_the_search_climbs_past_crashes_and_is_not_repeated(card):
    result = card.tuned()
    assert result["defaults"] == {PERSISTENT: 3.0, GRAPH: 3.5}
    assert (result["winner"]["ms"], result["winner"]["outcome"]) == (1.0, "verified")
    assert "crashed" in {trial["outcome"] for trial in result["trials"]}
    assert records.ranked(SHAPE, CARD)[0].ms == 1.0
    assert len(card.ran) == len(set(card.ran))
    card.ran.clear()
    assert card.tuned()["winner"] == result["winner"] and not card.ran


def test_a_proposal_is_gated_timed_and_verified(card):
    good, other = default_schedule(), replace(default_schedule(), shape=replace(SHAPE, layers=1))
    card.proposed_ms = 0.5
    result = card.tuned(0, [racy(good), other, good])
    assert [trial["outcome"] for trial in result["proposals"]] == ["pruned", "pruned", "verified"]
    assert "race" in result["proposals"][0]["detail"] and len(card.ran) == 3
    assert records.schedule_named(result["winner"]["candidate"], SHAPE).tasks == good.tasks


def test_a_fast_schedule_with_wrong_logits_does_not_win(card):
    card.proposed_ms, card.wrong = 0.5, lambda name: None if recipe_named(name) else "too far off"
    result = card.tuned(0, [default_schedule()])
    assert result["proposals"][0]["outcome"] == "wrong"
    assert recipe_named(result["winner"]["candidate"])


def test_a_kept_file_is_validated_again_before_it_runs():
    name = records.kept(racy(default_schedule()))
    assert "race" in trials.compile_step(name, asdict(SHAPE), asdict(CARD))
    with pytest.raises(BadInput, match="race"):
        trials.runtime_named(name, random_model(SHAPE, torch.device("cpu")), 8)


def test_a_schedule_whose_file_is_damaged_or_gone_is_passed_over(tmp_path):
    name = records.kept(default_schedule())
    records.store_for(CARD).add_trial(records.key_of(SHAPE), Trial(name, "verified", 1.0))
    assert records.ranked(SHAPE, CARD, PERSISTENT) and not records.ranked(SHAPE, CARD, GRAPH)
    [path] = (tmp_path / "home" / "schedules").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert not records.ranked(SHAPE, CARD)
    path.unlink()
    assert not records.ranked(SHAPE, CARD)


def command(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--json"])
    return result.exit_code, json.loads(result.stdout)


@pytest.fixture
def folder(tmp_path):
    tiny_source(dtype=torch.bfloat16).config.save_pretrained(tmp_path / "a model")
    return tmp_path / "a model"


def test_a_written_schedule_is_accepted_until_it_is_spoilt(folder):
    path = folder / "step.json"
    assert command("decode-schedule", folder, "--out", path, "--target", "sm_90")[0] == 0
    assert command("decode-validate", path, "--target", "sm_90")[0] == 0
    status, result = command("decode-validate", path, "--target", "sm_80")
    assert status == 1 and "multiprocessors" in result["flaws"][0]
    edited = json.loads(path.read_text())
    edited["tasks"][-1]["waits"] = []
    path.write_text(json.dumps(edited))
    status, result = command("decode-validate", path, "--target", "sm_90")
    assert (status, result["verdict"]) == (1, "rejected") and "race" in result["flaws"][0]
    assert command("decode-validate", folder / "config.json")[0] == 2
    assert "GPU" in command("decode-tune", folder, "--device", "cpu")[1]["error"]


@pytest.mark.gpu
def test_the_command_tunes_on_a_card(folder):
    path = folder / "step.json"
    command("decode-schedule", folder, "--out", path)
    status, result = command("decode-tune", folder, "--propose", path, "--budget", 10)
    assert status == 0 and result["winner"]["outcome"] == "verified", result
    assert result["proposals"][0]["ms"] and all(result["defaults"].values())
    assert (
        command("decode-schedule", folder, "--out", path)[1]["name"]
        == result["winner"]["candidate"]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("faster", RUNTIMES)
def test_both_runtimes_are_timed_and_the_faster_is_taken(faster):
    model = random_model(SHAPE, torch.device("cuda:0"))
    choosing.engine_for(model, 100)
    timed = records.ranked(SHAPE, target := Target.of(model.device))
    assert sorted(records.runtime_of(trial.candidate) for trial in timed) == sorted(RUNTIMES)
    name = records.default_name(SHAPE, target, faster)
    records.store_for(target).add_trial(records.key_of(SHAPE), Trial(name, "timed", 1e-6))
    assert choosing.engine_for(model, 100).schedule.launch.runtime == faster


@pytest.mark.gpu
def test_an_engine_with_wrong_logits_is_not_returned(monkeypatch):
    def without_residuals(*given):
        engine = trials.runtime_named(*given)
        is_product = engine._table.words[:, Field.MATRICES] > 0
        engine._table.words[is_product, Field.SECOND_SOURCE] = -1
        return engine

    monkeypatch.setattr(choosing, "runtime_named", without_residuals)
    with pytest.raises(KernelwrightError, match="logits are wrong"):
        choosing.engine_for(random_model(SHAPE, torch.device("cuda:0")), 100)
