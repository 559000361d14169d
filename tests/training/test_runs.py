"""Whole runs of a tiny model with random weights."""

import json
import multiprocessing
import os
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

from kernelwright.base.errors import BadInput
from kernelwright.training import config as configs
from kernelwright.training import evaluation, records
from kernelwright.training.folder import RunFolder
from kernelwright.training.logs import Logs
from kernelwright.training.runs import Run
from kernelwright.training.team import Team
from tests.overlap.support import join
from tests.training.support import ByFirstLetter, Unjudged, weights_of

_SAMPLED = {"reply_tokens": 2, "batch": 3, "held_out_samples": 48, "micro_batch": 16}
_LONGER = {"lora_rank": 0, "steps": 10, "learning_rate": 0.03, "held_out_samples": 128}
SETTINGS = {
    "davinci": _SAMPLED | {"selections": 1, "turns": 2, "summaries": 2},
    "musacoder": _SAMPLED | {"turns": 2, "updates": 2, "retry": 0.5, "most_drift": 1.0},
    "surrogate": _SAMPLED | {"group": 24, "lora_rank": 8, "kl_weight": 0.01},
    "cuset": {"batch": 4, "micro_batch": 1, "lora_rank": 4},
}


def config_for(recipe, given, **changes):
    settings = {"steps": 5, "learning_rate": 0.01} | SETTINGS[recipe] | changes
    return configs.RECIPES[recipe](**given | settings)


def finished(config, grader=None):
    course = ByFirstLetter(grader or Unjudged()) if isinstance(config, configs.Judging) else None
    return Run(config, Team(config.device), course).finished()


def logged(config, name):
    events = EventAccumulator(str(config.out / "logs")).Reload().Scalars(name)
    return [(each.step, each.value) for each in events]


@pytest.fixture(autouse=True)
def event_files_sort_in_order(monkeypatch):
    """Those of one process and second are read by a counter's text, where 10 comes before 9."""
    counter = type(event_file_writer._global_uid)(1000)
    monkeypatch.setattr(event_file_writer, "_global_uid", counter)


@pytest.fixture(autouse=True)
def forecasts_may_be_cut_off(monkeypatch):
    """A random model seldom ends its reply, and would never earn anything."""
    from kernelwright.training.reinforce import surrogate

    reply = surrogate.Reply
    monkeypatch.setattr(surrogate, "Reply", lambda text, _: reply(text))


@pytest.mark.parametrize("recipe", ["davinci", "musacoder", "surrogate"])
def test_the_held_out_reward_rises(recipe, given, device, graders):
    """The judge really rules on the kernels, and on a card it times them."""
    more = {"ratio_window": 0.05} if recipe == "davinci" and device.type == "cuda" else {}
    config = config_for(recipe, given, device=str(device), **_LONGER | more)
    result = finished(config, graders(device))
    before, after = result["held_out"].values()
    assert after > before + 0.3
    assert [step for step, _ in logged(config, "gradient_norm")] == [*range(1, 11)]
    assert logged(config, "drifted")[0][1] < 0.5
    rows = [*map(json.loads, (config.out / "rows" / "000001.jsonl").read_text().splitlines())]
    assert all(len(row["reply"]) == len(row["log_probs"]) for row in rows)
    if recipe == "davinci":
        assert {"selector", "writer"} <= {row["role"] for row in rows}
        assert (config.out / "model" / "skills.json").exists()
    if recipe != "surrogate":
        right = [row for row in rows if row.get("state") == "correct"]
        assert {bool(row["speedup"]) for row in right} == {device.type == "cuda"}


def test_an_evaluation_has_speeds_only_from_a_card(given, device, graders):
    config = configs.Evaluate(**given | {"device": str(device)}, samples=32, reply_tokens=2)
    result = finished(config, graders(device))
    assert 0 < result["pass_at"]["1"] == result["fast_p"]["0"] < result["pass_at"]["32"] == 1
    assert (result["fast_p"]["1"] is None) == (result["evidence"] == "interpreted")
    assert (result["evidence"] == "measured") == (device.type == "cuda")


def test_replies_of_a_drifted_policy_are_left_out(given):
    config = config_for("musacoder", given, steps=1, most_drift=1e-3, warmup=0.0)
    finished(config)
    assert logged(config, "drifted") == [(1, 0.5)]  # all of the second update's


class Killed(BaseException):
    pass


@pytest.mark.parametrize("recipe", SETTINGS)
def test_a_killed_run_ends_with_the_same_weights(recipe, given, monkeypatch):
    whole = config_for(recipe, given, save_every=2)
    expected, config = finished(whole), replace(whole, out=whole.out.with_name("killed"))
    seal, add, steps = RunFolder.seal, Logs.add, []

    def dying(self, step):
        if step == 4:  # its files are there, but nothing says that they are whole
            raise Killed
        seal(self, step)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunFolder, "seal", dying)
        finished(config)
    monkeypatch.setattr(Logs, "add", lambda s, step, f: (steps.append(step), add(s, step, f)))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunFolder, "finish", lambda *_: dying(None, 4))  # after its last checkpoint
        finished(config)
    result = finished(config)
    assert steps == [3, 4, 5, *[5] * (recipe == "cuset")]
    steps.clear()
    assert result | {"model": ""} == expected | {"model": ""}
    torch.testing.assert_close(weights_of(result), weights_of(expected), atol=0, rtol=0)
    assert logged(config, "learning_rate") == logged(whole, "learning_rate")
    assert finished(config) == result and not steps
    assert not (config.out / "checkpoints").exists()


def test_a_folder_serves_one_run(given):
    config = configs.Evaluate(**given, samples=2, reply_tokens=1)
    claim = RunFolder(config, Team("cpu")).claimed([config.data / records.TASKS])
    with claim, pytest.raises(BadInput, match="another run is using"):
        finished(config)
    finished(config := replace(config, samples=3))  # nothing had been done yet
    with pytest.raises(BadInput, match="holds a run with another samples;"):
        finished(replace(config, samples=2))
    with pytest.raises(BadInput, match="holds other files"):
        finished(replace(config, out=config.data))
    assert finished(replace(config, sample_batch=1))["tasks"] == 1
    with (config.data / records.TASKS).open("a") as file:
        file.write("\n")
    with pytest.raises(BadInput, match=r"another tasks\.jsonl"):
        finished(config)


def test_sampling_goes_on_after_its_last_saved_chunk(given, monkeypatch):
    monkeypatch.setattr(evaluation, "CHUNK", 4)
    config = configs.Rejection(**given, samples=4, reply_tokens=2)
    grader, asked = Unjudged(), []

    def grades(kernels):
        asked.append(kernels[0][0].id)
        if len(asked) in (2, 4):
            raise Killed
        return Unjudged().grades(kernels)

    grader.grades = grades
    for _ in range(2):
        with pytest.raises(Killed):
            finished(config, grader)
    assert asked[1] == asked[2] and len({*asked}) == 3


def _as_one_of_two(rank, meeting, runs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    join(rank, meeting)
    for config in runs:
        finished(config)
    with pytest.raises(BadInput, match="another seed"):  # which only the first one finds
        finished(replace(config, seed=1))


def test_two_processes_train_as_one_does(given, tmp_path):
    changes = {"steps": 2, "learning_rate": 1e-4, "save_every": 1}
    alone = [
        config_for(name, given, out=tmp_path / name, **changes) for name in ("davinci", "cuset")
    ]
    both = [replace(each, out=each.out.with_suffix(".two")) for each in alone]
    context, meeting = multiprocessing.get_context("spawn"), (tmp_path / "meeting").as_uri()
    ranks = [context.Process(target=_as_one_of_two, args=(n, meeting, both)) for n in range(2)]
    for rank in ranks:
        rank.start()
    expected = [*map(finished, alone)]
    for rank in ranks:
        rank.join(300)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    start = weights_of(given)
    for config, result in zip(both, expected, strict=True):
        found = weights_of({"model": config.out / "model"}), weights_of(result)
        two, one = (torch.cat([(w[k] - start[k]).flatten() for k in start]) for w in found)
        assert (two - one).norm() < 0.01 * one.norm()
    for name, runs in (("gradient_norm", (both[0], alone[0])), ("loss", (both[1], alone[1]))):
        two, one = (dict(logged(each, name)) for each in runs)
        assert two == pytest.approx(one, rel=1e-4)
