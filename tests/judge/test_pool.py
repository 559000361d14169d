import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.judge import pool as pools
from kernelwright.judge.client import ATTEMPTS, JudgeFailure, build_environment, build_folder
from kernelwright.judge.job import Job, Limits
from kernelwright.judge.pool import Pool, builds
from kernelwright.judge.pool.crew import Crew
from kernelwright.judge.pool.precompile import Build, Compiler, Toolchain
from kernelwright.judge.pool.staff import Staff
from kernelwright.judge.verdict import Verdict
from tests.judge.pool_jobs import (
    HEARING_CTRL_C,
    PROBLEM,
    doubling,
    eventually,
    is_gone,
    job_of,
    noting,
)

TRITON = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=["count"])
@triton.jit
def double(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < count) * 2, mask=at < count)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = torch.cat([x[:3].clone(), x[3:].to("cuda") + torch.zeros(12).to(x.device)])
        assert x.is_cuda and x.device.type == "cuda"
        x, out = x.cuda().contiguous(), torch.empty(x.shape, device="cuda")
        with torch.cuda.device(x.device):
            double[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
        return out
"""
EXTENSION = """
from torch.utils.cpp_extension import load_inline
load_inline("tiny", {cpp!r}, {cuda!r}, no_implicit_headers=True, is_python_module=False)
"""


@pytest.fixture(autouse=True)
def pool(warm_pool):
    """With its home, which the module's other processes then share."""
    return warm_pool


@pytest.fixture(scope="module")
def compiler():
    compiler = Compiler(Toolchain())
    yield compiler
    compiler.close()


def folder_of(job):
    return build_folder(job.candidate.read_bytes())


def test_every_job_gets_its_own_outcome(pool, tmp_path):
    jobs = [
        job_of(tmp_path, doubling(), timed=True),
        job_of(tmp_path, doubling(3)),
        job_of(tmp_path, "import os; os.abort()"),
        job_of(tmp_path, "def ("),
        job_of(tmp_path, doubling(), problem="raise KeyError('broken')"),
        Job(tmp_path / "absent.py", tmp_path / "absent.py"),
    ]
    ended = list(pool.run(jobs))
    assert sorted(position for position, _ in ended) == list(range(len(jobs)))
    right, *wrong, broken, absent = (outcome for _, outcome in sorted(ended))
    assert right.accepted and right.speedup > 0
    assert [verdict.fault for verdict in wrong] == ["values", "compile", "compile"]
    assert isinstance(broken, BadInput) and "broken" in str(broken)
    assert isinstance(absent, BadInput) and "absent.py" in str(absent)
    assert list(pool.run([])) == []


def test_the_judge_finds_an_extension_built_and_it_survives_shipping(pool, compiler, tmp_path):
    job = job_of(tmp_path, EXTENSION.format(cpp="int answer = 42;", cuda=None) + doubling())
    compiler.build(job, 0)
    [library] = folder_of(job).glob("extensions/tiny/*.so")
    built, artefacts = library.stat().st_mtime_ns, builds.pack(folder_of(job))
    shutil.rmtree(folder_of(job))
    builds.unpack(artefacts, folder_of(job))
    [(_, verdict)] = pool.run([job])
    assert verdict.accepted and library.stat().st_mtime_ns == built


def test_triton_is_compiled_for_an_absent_card_and_its_cache_can_move(compiler, tmp_path):
    job = job_of(tmp_path, TRITON)
    assert compiler.build(job, 90) == Build()
    moved = tmp_path / "another machine"
    builds.unpack(builds.pack(folder_of(job)), moved)
    indexes = list(moved.glob("triton/*/__grp__double.json"))
    assert len(indexes) == 2  # one per configuration
    for index in indexes:
        files = json.loads(index.read_bytes())["child_paths"]
        assert all(path.startswith(str(moved)) and os.path.exists(path) for path in files.values())
        assert ".target sm_90" in index.with_name("double.ptx").read_text()


def test_a_lone_input_is_not_taken_for_its_rows(compiler, tmp_path):
    noted = tmp_path / "shapes"
    forward = f"forward = lambda self, *given: {noting(noted, '[tuple(x.shape) for x in given]')}"
    job = job_of(tmp_path, f"class ModelNew(torch.nn.Module): {forward}")
    job.problem.write_text(PROBLEM.replace("[torch.rand(8, 12)]", "torch.rand(8, 12)"))
    compiler.build(job, 90)
    assert noted.read_text() == "[(8, 12)]\n"


@pytest.mark.gpu
def test_a_launch_on_the_card_finds_everything_compiled(compiler, tmp_path):
    import torch

    job = job_of(tmp_path, TRITON, timed=True)
    major, minor = torch.cuda.get_device_capability(0)
    compiler.build(job, 10 * major + minor)
    cache = build_environment(folder_of(job))["TRITON_CACHE_DIR"]
    compiled = sorted(os.listdir(cache))
    with Pool("cuda") as pool:
        [(_, verdict)] = pool.run([job])
    assert verdict.accepted and verdict.speedup
    assert sorted(os.listdir(cache)) == compiled


def test_cuda_is_compiled_for_an_absent_card(compiler, tmp_path):
    from torch.utils.cpp_extension import CUDA_HOME

    if CUDA_HOME is None:
        pytest.skip("needs nvcc and a CUDA build of torch")
    job = job_of(tmp_path, EXTENSION.format(cpp="", cuda="__global__ void nothing() {}"))
    compiler.build(job, 90)
    build = folder_of(job) / "extensions" / "tiny"
    assert "code=sm_90" in (build / "build.ninja").read_text()
    assert (build / "cuda.cuda.o").exists()


def test_a_hanging_import_gets_the_whole_limit_once(pool, tmp_path):
    log = tmp_path / "ticks"
    ticking = f"import time\nwhile True:\n    {noting(log)}\n    time.sleep(0.1)\n"
    [(_, verdict)] = pool.run([job_of(tmp_path, ticking, limits=Limits(seconds=3))])
    assert (verdict.stage, verdict.fault) == ("compile", "timeout") and "3 s" in verdict.reason
    assert len(log.read_text().split()) <= 3 * 1.5 / 0.1


def test_a_failure_to_compile_ahead_is_no_verdict(pool, tmp_path):
    first = tmp_path / "first"
    hangs_once = f"import os, time\nif not os.path.exists({str(first)!r}):\n    {noting(first)}\n"
    job = job_of(tmp_path, f"{hangs_once}    time.sleep(99)\n{doubling()}", limits=Limits(4))
    [(_, verdict)] = pool.run([job])
    assert verdict.accepted, verdict.reason


def test_a_judge_that_is_killed_costs_no_job(pool, tmp_path):
    log = tmp_path / "supervisors"
    problem = f"import os, sys\nif sys.argv[1].endswith('supervisor'):\n    {noting(log)}\n"
    problem += f"    if len(open({str(log)!r}).read().split()) == 1:\n        os.abort()\n"
    [(_, verdict)] = pool.run([job_of(tmp_path, doubling(), problem=problem)])
    assert verdict.accepted and len(set(log.read_text().split())) == 2


def test_ctrl_c_leaves_no_process(tmp_path):
    log = tmp_path / "sleeper"
    sleeper = f"import os, time\nif os.fork() == 0:\n    os.setsid()\n    {noting(log)}\n"
    job = job_of(tmp_path, sleeper + "time.sleep(99)")
    script = (
        "import json, sys; from kernelwright.judge.pool import Job, Pool\n"
        "with Pool('cpu') as pool: list(pool.run([Job.from_json(json.loads(sys.argv[1]))] * 9))"
    )
    command = [*HEARING_CTRL_C, sys.executable, "-c", script, json.dumps(job.to_json())]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as client:
        try:
            eventually(log.exists)
            started = psutil.Process(client.pid).children(recursive=True)
            os.killpg(client.pid, signal.SIGINT)
            assert b"KeyboardInterrupt" in client.communicate(timeout=30)[1]
        finally:
            client.kill()
    assert len(started) > 3
    eventually(lambda: all(map(is_gone, started)), seconds=5)


class Recorder:
    """A station of either stage, to test the scheduling alone."""

    def __init__(self, events, failures=0):
        self.events, self.failures = events, failures
        self.closed = threading.Event()

    def start(self):
        pass

    def is_ready(self):
        return True

    def _work(self, name):
        self.events.append((name, 1))
        time.sleep(0.01)
        self.events.append((name, -1))

    def build(self, job, capability):
        self._work("build")
        return Build()

    def check(self, job, build):
        self._work("check")
        if job.backward:
            self.closed.wait()
        if self.failures > 0 or job.backward:
            self.failures -= 1
            raise JudgeFailure("lost")
        return Verdict("accepted", "")

    def close(self):
        self.closed.set()


def recorded_pool(monkeypatch, events, judges, capability=0):
    staff = Staff(Crew(Recorder(events) for _ in range(4)), Crew(judges), capability)
    monkeypatch.setattr(pools, "local_staff", lambda *_: staff)
    return Pool()


@pytest.mark.parametrize(("capability", "overlaps"), [(0, False), (90, True)])
def test_only_a_gpu_is_timed_beside_compilers(monkeypatch, tmp_path, capability, overlaps):
    events, active, seen = [], {"build": 0, "check": 0}, set()
    with recorded_pool(monkeypatch, events, [Recorder(events)], capability) as pool:
        assert len(dict(pool.run([job_of(tmp_path, doubling(), timed=True)] * 30))) == 30
    for name, change in events:
        active[name] += change
        seen.add((active["build"], active["check"]))
    assert any(building and checking for building, checking in seen) == overlaps
    assert max(building for building, _ in seen) > 1
    assert max(checking for _, checking in seen) == 1


@pytest.mark.parametrize(("failures", "kind"), [(2, Verdict), (99, JudgeFailure)])
def test_retries_are_bounded(monkeypatch, tmp_path, failures, kind):
    events = []
    with recorded_pool(monkeypatch, events, [Recorder(events, failures)]) as pool:
        [(_, outcome)] = pool.run([job_of(tmp_path, doubling())])
    assert isinstance(outcome, kind) and events.count(("check", 1)) == ATTEMPTS


def test_judges_that_are_gone_cost_no_attempts(monkeypatch, tmp_path):
    class Gone(Recorder):
        def is_ready(self):
            raise JudgeFailure("its node is gone")

    job = job_of(tmp_path, doubling())
    with recorded_pool(monkeypatch, [], [*(Gone([]) for _ in range(8)), Recorder([])]) as pool:
        assert [verdict.accepted for _, verdict in pool.run([job])] == [True]
    with recorded_pool(monkeypatch, [], [Gone([])]) as pool:
        assert ["its node is gone" in str(error) for _, error in pool.run([job] * 2)] == [True] * 2


def test_a_run_that_is_left_stops_its_jobs_and_the_pool_goes_on(monkeypatch, tmp_path):
    events = []
    quick, endless = job_of(tmp_path, doubling()), job_of(tmp_path, doubling(), backward=True)
    with recorded_pool(monkeypatch, events, [Recorder(events), Recorder(events)]) as pool:
        for position, _ in pool.run([endless, quick]):
            assert position == 1
            break
        assert [verdict.accepted for _, verdict in pool.run([quick])] == [True]
    with pytest.raises(KernelwrightError, match="closed"):
        list(pool.run([quick]))


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(BadInput, match="unknown device"):
        Pool("gpu")
    with Pool("cpu", judges_per_device=2) as pool, pytest.raises(BadInput, match="cannot time"):
        list(pool.run([job_of(tmp_path, doubling(), timed=True)]))


@pytest.mark.parametrize(("limit", "value"), [("MOST_FOLDERS", 3), ("MOST_BYTES", 350)])
def test_the_builds_used_longest_ago_are_pruned(monkeypatch, tmp_path, limit, value):
    monkeypatch.setattr(builds, limit, value)
    for hours in range(6):
        folder = tmp_path / "builds" / str(hours)
        folder.mkdir(parents=True)
        (folder / "kernel").write_bytes(bytes(100))
        os.utime(folder, (time.time() - 3601 * hours,) * 2)
    builds.mark_used(folder)
    builds.prune(folder.parent)
    assert sorted(os.listdir(folder.parent)) == ["0", "1", "5"]
    monkeypatch.setattr(builds, limit, 0)
    builds.prune(folder.parent)
    assert sorted(os.listdir(folder.parent)) == ["0", "5"]  # they may be in use
