import itertools
import os
import random
import shutil
import signal
import time
from unittest import mock

import psutil
import pytest
import torch

from kernelwright.base.files import replacing
from kernelwright.base.store import Store, Trial
from kernelwright.judge.workers import Worker
from kernelwright.optimizer import export
from kernelwright.optimizer.package import check_package_destination, write_package
from kernelwright.search.candidates import library_candidates
from kernelwright.search.tuner import Tuner
from kernelwright.search.workshop import Workshop
from tests.judge.pool_jobs import eventually, is_gone
from tests.stress.support import (
    FILE_EVENTS,
    SEEDS,
    contents,
    forked,
    killed_before_step,
    saved,
    status_of,
)
from tests.support import STRICT, region_of


def write_export(folder, name):
    export.write_export(folder, f"# {name}", saved(name))


def write_a_package(folder, name):
    """The new one is for a card, so it also removes a variant."""
    check_package_destination(folder)
    write_package(folder, torch.nn.Linear, saved(name, "cpu" if name == "old" else "cuda"))


def write_one_file(folder, name):
    with replacing(folder / "table") as file:
        file.write(name.encode())


@pytest.mark.parametrize(
    ("write", "events"),
    [
        (write_export, {"os.rename", "os.remove"}),
        *(
            pytest.param(write, FILE_EVENTS, marks=pytest.mark.long)
            for write in (write_export, write_one_file, write_a_package)
        ),
    ],
)
def test_a_kill_mixes_no_files_and_the_next_writer_tidies(write, events, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "optimize_page", lambda report, _: report["model"])
    for name in ("old", "new"):
        write(tmp_path / name, name)
    old, new, out = contents(tmp_path / "old"), contents(tmp_path / "new"), tmp_path / "out"
    for step in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)
        if not killed_before_step(step, events, lambda: write(out, "new")):
            break
        left = {name: text for name, text in contents(out).items() if name[0] != "."}
        assert left and (left.items() <= old.items() or left.items() <= new.items()), step
        write(out, "new")
        assert contents(out) == new and not [*out.glob(".*")], step
    assert step > 8


@pytest.mark.parametrize("kills", [SEEDS or 6, pytest.param(300, marks=pytest.mark.long)])
def test_what_the_store_has_acknowledged_outlives_a_kill(kills, tmp_path, monkeypatch):
    def write(first, acknowledge):
        store = Store("here")
        for number in itertools.count(first):
            store.add_trial("region", Trial(str(number), "timed", number, detail="x" * 3000))
            store.set_readings({name: {"value": number} for name in "ab"})
            os.write(acknowledge, f"{number}\n".encode())

    rng, count = random.Random(0), 0
    for kill in range(kills):
        if kill % 3 == 0:  # so that some fall within its creation
            monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / str(kill)))
            acknowledged = set()
        heard, acknowledge = os.pipe()
        pid = forked(write, kill * 10**6, acknowledge)
        os.close(acknowledge)
        with os.fdopen(heard) as lines:
            if kill % 3:
                acknowledged.add(lines.readline().strip())
            time.sleep(rng.uniform(0, 0.03))
            os.kill(pid, signal.SIGKILL)
            assert status_of(pid) == -signal.SIGKILL
            acknowledged.update(lines.read().split())
        store, count = Store("here"), count + len(acknowledged)
        assert acknowledged <= store.trials("region").keys()
        assert store.reading("a") == store.reading("b")
    assert count >= kills // 2


@pytest.mark.parametrize("step", ["compile", "time"])
def test_a_killed_worker_is_not_held_against_its_candidate(step, request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    region, _ = region_of(torch.nn.functional.linear, (torch.empty(8, 8), torch.empty(8, 8)))
    tuner, real = Tuner(torch.device("cpu"), STRICT, Workshop(1)), Worker("tests.judge.requests")
    for ending, stored in (("die", 0), ("crash", 1)):
        worker = mock.Mock(call=lambda *_, ending=ending, **__: real.call(ending, 30))
        trial = getattr(tuner, step)(region, library_candidates(region)[0], worker)
        assert (trial.outcome, len(tuner.store.trials(region.key))) == ("crashed", stored)


def test_a_worker_that_hangs_with_the_interpreters_lock_ends_with_its_parent(request, tmp_path):
    def parent():
        with mock.patch.dict(os.environ, PYTHONPATH=str(request.config.rootpath)):
            Worker("tests.judge.requests").call("hang_in_c", 600, note=str(tmp_path / "hanging"))

    pid = forked(parent)
    eventually((tmp_path / "hanging").exists)
    [worker] = psutil.Process(pid).children()
    time.sleep(0.1)
    os.kill(pid, signal.SIGKILL)
    status_of(pid)
    try:
        eventually(lambda: is_gone(worker), 10)
    finally:
        if not is_gone(worker):
            worker.kill()
