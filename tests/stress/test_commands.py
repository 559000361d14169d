"""Whole commands, in processes of their own."""

import contextlib
import json
import os
import random
import subprocess
import sys
import time
import uuid

import psutil
import pytest
import torch

from kernelwright.base.files import home, import_file
from tests.judge.pool_jobs import doubling, eventually, is_gone, job_of
from tests.stress.support import SEEDS, contents, damaged, filled, on_a_small_disk

pytestmark = pytest.mark.long

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(4, 8, 3)

    def forward(self, x):
        return self.conv(x).{tail}()

def get_inputs():
    return [torch.randn(2, 4, 8, 8)]
"""
MARK = "STARTED_BY_THIS_TEST"  # which a process's orphans still have in their environment


@pytest.fixture
def problems(tmp_path):
    (tmp_path / "problems").mkdir()
    for tail in ("relu", "tanh", "sigmoid"):
        (tmp_path / "problems" / f"{tail}.py").write_text(PROBLEM.format(tail=tail))
    return tmp_path / "problems"


def started(*words, mark=""):
    command = [sys.executable, "-m", "kernelwright", *map(str, words), "--device", "cpu", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, **pipes, text=True, env=os.environ | {MARK: mark})


def result_of(process, status=0):
    output, log = process.communicate(timeout=900)
    assert process.returncode == status and "Traceback" not in log, log
    return json.loads(output)


def marked(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == mark and not is_gone(process):
                found.append(process)
    return found


def kill_when(is_due, *words):
    """The first process alone. All others must end of themselves."""
    with started(*words, mark=(mark := uuid.uuid4().hex)) as process:
        eventually(lambda: process.poll() is not None or is_due(), 900)
        process.kill()
    try:
        eventually(lambda: not marked(mark), 60)
    finally:
        for orphan in marked(mark):
            orphan.kill()


def after(seconds):
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def timed(*words):
    began = time.monotonic()
    return result_of(started(*words)), time.monotonic() - began


def check_export(folder):
    code = import_file(folder / "model_new.py", f"export_{uuid.uuid4().hex}")
    theirs, ours, (x,) = code.Model(), code.ModelNew(), code.get_inputs()
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours(x), theirs(x))
    report = json.loads((folder / "report.json").read_text())
    assert report["verified"] and report == json.loads((folder / "plan.json").read_text())["report"]


def test_optimize_goes_on_after_kills(problems, tmp_path, monkeypatch):
    words = "optimize", problems / "relu.py", "--out", tmp_path / "out"
    (_, seconds), rng = timed(*words), random.Random(0)
    monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / "another home"))
    for _ in range(SEEDS or 4):
        kill_when(after(rng.uniform(0.1, 0.8) * seconds), *words)
    assert result_of(started(*words))["search"]["measurements"]
    check_export(tmp_path / "out")


def test_bench_keeps_its_rows_through_kills(problems, tmp_path):
    out, rng = tmp_path / "out", random.Random(0)
    words, done = ("bench", problems, "--out", out, "--force", "--jobs", 1), {}

    def rows():
        return {path: path.read_bytes() for path in out.glob("*/row.json")}

    for _ in range(2):
        kill_when(after(rng.uniform(3, 12)), *words)
        kill_when(lambda before=done: len(rows()) > len(before), *words)
        assert done.items() <= rows().items()
        done |= rows()
    assert result_of(started(*words))["correct"] == 3 and done.items() <= rows().items()
    check_export(out / "sigmoid")


def test_a_candidate_that_hangs_ends_with_a_killed_check(tmp_path):
    hanging = f"open({str(tmp_path / 'hanging')!r}, 'w')\nwhile True: pass"
    job = job_of(tmp_path, hanging)
    kill_when((tmp_path / "hanging").exists, "check", job.problem, job.candidate)
    assert (tmp_path / "hanging").exists()


def test_runs_share_a_new_store_and_an_output_and_then_survive_damage(problems, tmp_path):
    words = "optimize", problems / "relu.py", "--out", tmp_path / "out"
    runs = [started(*words, *more) for more in ((), (), ("--force",))]
    assert all(result_of(each)["verified"] for each in runs)
    check_export(tmp_path / "out")
    rng = random.Random(0)
    for name, content in contents(home()).items():
        if content and name != "store.sqlite":
            (home() / name).write_bytes(damaged(content, rng))
    for more in ((), ("--force",)):
        report = result_of(started(*words, *more))
        assert not any("Error" in reason for reason in report["rejected"].values())
        check_export(tmp_path / "out")


@pytest.mark.parametrize("full", ["KERNELWRIGHT_HOME", "TORCHINDUCTOR_CACHE_DIR", "out"])
def test_optimize_names_a_full_disk_and_goes_on_once_there_is_room(full, problems, tmp_path):
    disk = tmp_path / "disk"
    out = (disk if full == "out" else tmp_path) / "out"
    words = "optimize", problems / "relu.py", "--out", out

    def work():
        os.environ[full] = str(disk / "folder")
        out.mkdir()
        (out / "model_new.py").write_text("earlier")
        with filled(disk, 2**13):
            error = result_of(started(*words), status=2)["error"]
        assert str(disk) in error and "make room" in error
        assert contents(out) == {"model_new.py": b"earlier"}
        report = result_of(started(*words))
        assert "torch.compile" in report["times_ms"] and "No space" not in json.dumps(report)

    on_a_small_disk(disk, 2**29 if full == "TORCHINDUCTOR_CACHE_DIR" else 2**25, work)


def test_a_full_disk_rejects_no_candidate(tmp_path):
    building = """
from torch.utils.cpp_extension import load_inline
load_inline("one", "char one[1 << 21] = {1};", no_implicit_headers=True, is_python_module=False)
"""
    job, disk = job_of(tmp_path, building + doubling()), tmp_path / "disk"

    def work():
        os.environ["KERNELWRIGHT_HOME"] = str(disk)
        with filled(disk, 3 * 2**19):
            error = result_of(started("check", job.problem, job.candidate), status=2)["error"]
        assert "make room" in error
        assert result_of(started("check", job.problem, job.candidate))["verdict"] == "accepted"

    on_a_small_disk(disk, 2**25, work)
