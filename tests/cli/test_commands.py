import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from kernelwright.base.errors import BadInput
from kernelwright.base.files import import_file
from kernelwright.cli import check
from kernelwright.cli.main import app
from kernelwright.judge.job import THOROUGH_TIMING_SECONDS
from kernelwright.optimizer.bench import Bench, problems_in, summarize
from kernelwright.optimizer.job import Options

PROBLEM = """\
import torch
from torch import nn

print("chatter")


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, 8)

    def forward(self, x):
        return self.linear(x).relu()  # größer


def get_init_inputs():
    return [16]


def get_inputs():
    return [torch.randn(4, 16)]
"""


def invoke(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu", "--json"])
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return result.exit_code, json.loads(result.stdout)


@pytest.fixture
def problem(tmp_path):
    (tmp_path / "problems").mkdir()
    path = tmp_path / "problems" / "my model.py"
    path.write_text(PROBLEM, encoding="utf-8")
    return path


def test_the_cpu_is_measured_and_stdout_holds_one_object(problem, tmp_path):
    command = [sys.executable, "-m", "kernelwright", "optimize", problem, "--out", tmp_path / "out"]
    done = subprocess.run([*command, "--device", "cpu", "--json"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert done.returncode == 0
    assert "chatter" in done.stderr
    assert report == json.loads((tmp_path / "out" / "report.json").read_text())
    assert (report["evidence"], report["verified"]) == ("measured", True)
    assert list(report["times_ms"]) == ["eager", "torch.compile", "kernelwright"]
    assert all(ms["low"] <= ms["median"] <= ms["high"] for ms in report["times_ms"].values())
    assert report["floor"]["ms"] > 0
    [region], ceilings = report["regions"], report["ceilings"]
    assert (region["flops"], region["bytes"]) == (2 * 4 * 16 * 8, 4 * (64 + 128 + 8 + 32))
    seconds = max(region["bytes"] / ceilings["bandwidth"], region["flops"] / ceilings["float32"])
    assert region["floor"]["ms"] == pytest.approx(1e3 * seconds)
    assert "Where the gain came from" in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_check_asks_for_the_thorough_timing(problem, monkeypatch):
    jobs = []

    def judged(job, device, ray):
        jobs.append(job)
        raise BadInput("seen")

    monkeypatch.setattr(check, "_judged", judged)
    invoke("check", problem, problem)
    assert [job.timing_seconds for job in jobs] == [THOROUGH_TIMING_SECONDS]


def test_help_does_not_import_torch():
    script = "import sys, kernelwright.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    "saved",
    [
        PROBLEM.replace("\n", "\r\n").encode("utf-8-sig"),
        f"\n\n{PROBLEM.rstrip()}".encode(),
        f"# -*- coding: latin-1 -*-\n{PROBLEM}".encode("latin-1"),
    ],
)
def test_a_file_as_users_save_it_gives_a_working_export(problem, tmp_path, saved):
    problem.write_bytes(saved)
    assert invoke("optimize", problem, "--out", tmp_path / "out", "--force")[0] == 0
    code = import_file(tmp_path / "out" / "model_new.py", "exported")
    new, [x] = code.ModelNew(16), code.get_inputs()
    with torch.no_grad():
        torch.testing.assert_close(new(x), new.linear(x).relu())
    assert new.dispatchers[0].planned_calls == 1
    assert "größer" in (tmp_path / "out" / "model_new.py").read_text(encoding="utf-8")


BAD = {
    "cannot read": None,
    "line 7: syntax error": PROBLEM.replace("Module):", "Module)"),
    "no class Model": PROBLEM.replace("class Model", "class Net"),
    "no function get_inputs": PROBLEM.replace("def get_inputs", "def inputs"),
    "line 1: the file raised ModuleNotFoundError": f"import not_installed\n{PROBLEM}",
    "the file raised SystemExit": f"{PROBLEM}raise SystemExit(0)",
    "constructor raised TypeError": PROBLEM.replace("[16]", "[]"),
    "line 13: forward raised AttributeError": PROBLEM.replace("relu", "rleu"),
    "forward ran out of memory": PROBLEM.replace("relu()", "repeat(2**20, 2**20)"),
    "get_inputs ran out of memory": PROBLEM.replace("randn(4,", "randn(2**40,"),
    "example inputs must be": PROBLEM.replace("return [torch.randn", "[torch.randn"),
    "larger than 4 MiB": PROBLEM + "#" * 2**22,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_and_damages_nothing(problem, tmp_path, message):
    problem.write_text(BAD[message], encoding="utf-8") if BAD[message] else problem.unlink()
    out = tmp_path / "out"
    out.mkdir()
    (out / "model_new.py").write_text("earlier")
    status, printed = invoke("optimize", problem, "--out", out)
    assert status == 2
    assert message in printed["error"]
    assert {path.name: path.read_text() for path in out.iterdir()} == {"model_new.py": "earlier"}


def test_a_destination_that_cannot_be_used_is_refused_first(problem):
    assert "is not a folder" in invoke("optimize", problem, "--out", problem / "out")[1]["error"]
    moved = problem.rename(problem.with_name("model_new.py"))
    assert "would overwrite" in invoke("optimize", moved, "--out", moved.parent)[1]["error"]


def test_bench_survives_bad_problems_and_resumes(problem, tmp_path):
    problem.with_name("broken.py").write_text("def")
    problem.with_name("crashing.py").write_text("import os; os.abort()")
    command = "bench", problem.parent, "--out", tmp_path / "out", "--force"

    def statuses(*more):
        status, summary = invoke(*command, *more)
        assert status == 0
        return [row["status"] for row in summary["rows"]]

    assert statuses("--timeout", 0) == ["failed", "pending", "pending"]
    page, link = tmp_path / "out" / "report.html", 'href="./my%20model/report.html"'
    assert "not reached" in page.read_text("utf-8")
    assert statuses() == ["failed", "failed", "done"]
    assert link in page.read_text("utf-8")
    assert "@triton.jit" in (tmp_path / "out" / "my model" / "report.html").read_text("utf-8")
    assert statuses("--timeout", 0)[2] == "done"
    assert statuses("--timeout", 0, "--budget", 1)[2] == "pending"
    assert link not in page.read_text("utf-8")
    problem.write_text(PROBLEM.replace("relu", "tanh"), encoding="utf-8")
    assert statuses("--timeout", 0)[2] == "pending"


def test_bench_runs_a_problem_alone_that_was_short_of_memory(problem, monkeypatch):
    problem.with_name("never fits.py").write_text(PROBLEM, encoding="utf-8")
    tries = []

    def new_row(_, path, worker, cores):
        tries.append(worker)
        fits = path == problem and len(tries) > 2
        rejected = {} if fits else {"max-autotune": "raised OutOfMemoryError"}
        return {"problem": path.stem, "status": "done", "summary": "", "rejected": rejected}

    monkeypatch.setattr(Bench, "_new_row", new_row)
    bench = Bench(problem.parent / "out", torch.device("cpu"), Options(), jobs=2)
    rows = bench.run([problem, problem.with_name("never fits.py")])
    assert [bool(row["rejected"]) for row in rows] == [False, True]
    assert len(tries) == 4
    assert tries[2] is tries[3] not in tries[:2]


def test_the_summary_counts_failures_against_fast_p():
    def row(gain):
        ms = {"eager": 2 * gain, "kernelwright": 1.0}
        return {"status": "done", "verified": True, "speedup": gain, "ms": ms}

    summary = summarize([row(1.0), row(1.6), row(2.5), {"status": "failed"}, {"status": "pending"}])
    assert summary["fast_p"] == {"0": 0.75, "1": 0.5, "1.5": 0.5, "2": 0.25}
    assert summary["geomean_speedup"] == pytest.approx(
        {"best_peer": 4 ** (1 / 3), "eager": 32 ** (1 / 3)}
    )


def test_problems_are_in_natural_order(tmp_path):
    for name in ("10_b.py", "9_a.py", "__init__.py", "notes.txt"):
        (tmp_path / name).touch()
    assert [path.name for path in problems_in(tmp_path)] == ["9_a.py", "10_b.py"]
