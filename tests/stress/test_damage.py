import json
import random
import shlex
import sqlite3
from contextlib import closing
from dataclasses import asdict

import pytest
import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.files import home, import_source
from kernelwright.base.store import Example, Store, Trial
from kernelwright.judge.client import build_folder, claimed
from kernelwright.judge.formats.candidate import load_solution
from kernelwright.judge.formats.solution import Solution
from kernelwright.judge.workers import Worker
from kernelwright.optimizer import export
from kernelwright.optimizer.bench import Bench
from kernelwright.optimizer.job import Options
from kernelwright.runtime.cuda_kernel import CudaKernel
from tests.judge.formats import files
from tests.judge.formats.test_runs import ScriptedPool, accepted, judge, make_run
from tests.judge.pool_jobs import job_of
from tests.stress.support import SEEDS, contents, damaged, saved


def replace_in(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))


def test_generated_code_is_written_again():
    rng, source = random.Random(0), "FACTOR = 2\n"
    import_source(source, anew=True)
    [path] = (home() / "generated").iterdir()
    for content in (b"FACTOR = 3\n", b"", *(damaged(source.encode(), rng) for _ in range(9))):
        path.write_bytes(content)
        assert import_source(source, anew=True).FACTOR == 2 and path.read_text() == source


def test_a_solutions_sources_are_written_again(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelwright.judge.formats.candidate._import", lambda *_: None)
    path = files.save(tmp_path / "s.json", files.solution({"main.py": "def run(): return 2"}))
    text = json.dumps(asdict(Solution.read(path)))
    load_solution(text)
    [main] = home().glob("solutions/*/main.py")
    written = main.stat().st_mtime_ns
    load_solution(text)
    assert main.stat().st_mtime_ns == written  # or it would be compiled again
    replace_in(main, b"2", b"3")
    load_solution(text)
    assert main.read_text() == "def run(): return 2"


def test_a_cubin_is_compiled_again(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    kernel = CudaKernel("one", 0, 'extern "C" __global__ void one(float *x) { *x = 1; }', 80)
    binary, rng = kernel.binary(), random.Random(0)
    [entry] = tmp_path.glob("triton/*/*")
    whole = entry.read_bytes()
    for content in (b"", *(damaged(whole, rng) for _ in range(3))):
        entry.write_bytes(content)
        assert kernel.binary() == binary and entry.read_bytes() == whole


def test_a_damaged_build_is_cleared_and_a_whole_one_is_kept(tmp_path):
    library = tmp_path / "build" / "extensions" / "mine" / "mine.so"
    for victim in (None, library, tmp_path / "build" / "checksums.json"):
        with claimed(tmp_path / "build"):
            library.parent.mkdir(parents=True, exist_ok=True)
            library.write_bytes(b"machine code")
        if victim:
            victim.write_bytes(victim.read_bytes()[:-1])
        with claimed(tmp_path / "build"):
            assert library.exists() == (victim is None)


@pytest.mark.long
def test_a_damaged_extension_is_not_held_against_its_candidate(warm_pool, tmp_path):
    candidate = """
import ctypes
from torch.utils.cpp_extension import load_inline
source = 'extern "C" int factor() { return 2; }'
library = load_inline("factor", source, no_implicit_headers=True, is_python_module=False)
class ModelNew(torch.nn.Module):
    forward = lambda self, x: x * ctypes.CDLL(library).factor()
"""
    job, rng = job_of(tmp_path, candidate), random.Random(0)
    for name in (None, "factor.so", "main.o", "factor.so", "build.ninja"):
        if name:
            path = build_folder(job.candidate.read_bytes()) / "extensions" / "factor" / name
            path.write_bytes(damaged(path.read_bytes()[:2000], rng))
        [(_, verdict)] = warm_pool.run([job])
        assert verdict.accepted, verdict.reason


def test_a_damaged_trial_is_measured_again():
    store, other = Store("here"), Trial("warps(4)", "timed", 2.0)
    for trial in (Trial("warps(8)", "wrong", 1.0), other):
        store.add_trial("region", trial)
    store.set_search("region", 60.0, True)
    replace_in(store.path, b"wrong", b"timed")
    assert store.search("region") == (0.0, False)
    assert store.trials("region") == {other.candidate: other}
    store.set_search("region", 60.0, True)
    assert store.search("region") == (60.0, True)


def test_a_damaged_record_is_named_and_stays_until_the_user_removes_it():
    store = Store("")
    for name in ("first", "second"):
        store.put("attempts", name, "task", {"text": f"the {name} kernel"})
    replace_in(store.path, b"the first", b"the f\xffrst")
    before = store.path.read_bytes()
    with pytest.raises(BadInput, match="is damaged") as raised:
        store.records("attempts")
    assert store.path.read_bytes() == before
    *_, path, statement = shlex.split(str(raised.value))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)
    assert store.records("attempts") == [{"text": "the second kernel"}]


def test_no_number_is_taken_for_damage():
    store = Store("here")
    for number in (3, -0.0, 0.1 + 0.2, 1e-320, float("inf"), float("nan"), None):
        store.add_trial("region", Trial(str(number), "timed", number, 2**62 + 1, "µ\0\n"))
    assert len(store.trials("region")) == 7


@pytest.mark.parametrize("count", [SEEDS or 40, pytest.param(2000, marks=pytest.mark.long)])
def test_a_damaged_store_gives_right_rows_or_advice(count):
    store, regions = Store("here"), [f"region {number}" for number in range(3)]
    trials = {r: [Trial(f"{r}.{n}", "timed", n, n, "x" * 400) for n in range(4)] for r in regions}
    for region in regions:
        for trial in trials[region]:
            store.add_trial(region, trial)
        store.add_example(region, trials[region][1], {"rows": 1.0})
        store.set_search(region, 1.5, True)
        store.set_readings({region: {"value": region}})
        store.put("calls", region, region, {"value": region})
    examples = [Example(f"{r} here", f"{r}.1", {"rows": 1.0}, 1.0) for r in regions]
    whole, rng, refusals = store.path.read_bytes(), random.Random(0), 0
    used = [at for at, byte in enumerate(whole) if byte and byte != ord("x")]
    for _ in range(count):
        at = rng.choice(used)
        store.path.write_bytes(whole[:at] + damaged(whole[at : at + 1], rng) + whole[at + 1 :])
        try:
            opened = Store("here")
            assert all(each in examples for each in opened.examples(9))
            for region in regions:
                assert all(each in trials[region] for each in opened.trials(region).values())
                assert opened.search(region) in ((1.5, True), (0.0, False))
                assert opened.reading(region) in ({"value": region}, {})
                assert opened.records("calls", region) in ([{"value": region}], [])
        except BadInput as error:
            assert "move" in str(error) or "KERNELWRIGHT_HOME" in str(error)
            refusals += 1
    assert 0 < refusals < count


def test_a_damaged_verdict_is_judged_again(tmp_path):
    make_run(tmp_path, {(1, 1, 0): "a"})
    judge(tmp_path, pool := ScriptedPool(a=accepted(2.0)))
    [path] = tmp_path.glob("run/verdicts/*")
    replace_in(path, b'"speedup": 2.0', b'"speedup": 3.0')
    assert (judge(tmp_path, pool)["rows"][0]["speedup"], pool.asked) == (2.0, ["a", "a"])


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs one problem, and says whether that took any work."""
    calls, problem = [], tmp_path / "problem.py"
    fields = "summary plan evidence verified speedup speedup_interval best_peer peak_bytes rewrites"
    blank = dict.fromkeys([*fields.split(), "speedup_parts", "floor"], "")

    def optimize(_, function, timeout, **given):
        calls.append(function)
        result = saved("mine")
        result.report.update(blank, speedup=2.0, rejected={}, errors={}, times_ms={})
        export.write_export(tmp_path / "out" / "problem", "# mine", result)
        run.meanwhile()
        return result.report

    def run():
        calls.clear()
        [row] = Bench(tmp_path / "out", torch.device("cpu"), Options()).run([problem])
        assert row["speedup"] == 2.0
        return bool(calls)

    problem.write_text("pass")
    run.meanwhile = lambda: None
    monkeypatch.setattr(Worker, "call", optimize)
    monkeypatch.setattr(export, "optimize_page", lambda *_: "")
    return run


def test_a_bench_row_holds_only_with_its_own_whole_export(bench, tmp_path):
    folder = tmp_path / "out" / "problem"
    assert bench() and not bench()
    replace_in(folder / "row.json", b'"speedup": 2.0', b'"speedup": 3.0')
    assert bench()
    for name in ("model_new.py", "plan.json", "report.json"):
        whole = contents(folder)[name]
        replace_in(folder / name, b"mine", b"mime")
        assert bench() and contents(folder)[name] == whole
    # A run with other settings was killed before its row, or ran at the same time.
    bench.meanwhile = lambda: export.write_export(folder, "# theirs", saved("theirs"))
    bench.meanwhile()
    assert bench() and bench()
