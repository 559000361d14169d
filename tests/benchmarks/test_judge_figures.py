from contextlib import nullcontext

from benchmarks import judge_pool, judge_self
from benchmarks.cases import Case
from kernelwright.judge.job import Job

ORIGIN = {"device": "a card", "software": {"torch": "2"}, "commit": "c" * 40}
TINY = Case("tiny", "x * gain", (4, 5), {"gain": (5,)})


def test_a_pool_is_sampled_as_it_goes(tmp_path, warm_pool, monkeypatch):
    monkeypatch.setattr(judge_pool, "Pool", lambda _: nullcontext(warm_pool))
    job = Job(tmp_path / "problem.py", tmp_path / "candidate.py")
    job.problem.write_text(TINY.problem())
    job.candidate.write_text(TINY.twin())
    result = judge_pool.in_a_row(job, "cpu", 2)
    assert [row["jobs"] for row in result["rows"]] == [1, 2]
    assert all(row["processes"] > 2 and row["resident_bytes"] > 2**28 for row in result["rows"])
    labels = {"name": "judge-pool", "language": "PyTorch"}
    assert "2 in a row" in judge_pool.section([result | ORIGIN | labels])[2]
    assert judge_pool.in_a_row(job, "cpu", 1000, timeout=0)["jobs"] == 1


def test_a_reference_is_judged_against_itself(judges):
    row = judge_self.judged_against_itself(judges("cpu"), TINY)
    assert row["speedup_interval"][0] <= row["speedup"] <= row["speedup_interval"][1]
    page = judge_self.section([judge_self.summary([row]) | ORIGIN])
    assert any(line.startswith("| tiny | float32[4, 5] |") for line in page)
