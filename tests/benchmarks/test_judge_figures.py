from benchmarks import judge_pool, judge_self
from benchmarks.cases import Case
from kernelwright.judge.client import Judge
from kernelwright.judge.job import Job

ORIGIN = {"device": "a card", "software": {"torch": "2"}, "commit": "c" * 40}
TINY = Case("tiny", "x * gain", (4, 5), {"gain": (5,)})


def test_a_pool_is_sampled_as_it_goes(tmp_path):
    job = Job(tmp_path / "problem.py", tmp_path / "candidate.py")
    job.problem.write_text(TINY.problem())
    job.candidate.write_text(TINY.twin())
    result = judge_pool.in_a_row(job, "cpu", 2)
    assert [row["jobs"] for row in result["rows"]] == [1, 2]
    assert all(row["processes"] > 2 and row["resident_bytes"] > 2**28 for row in result["rows"])
    assert "2 in a row" in judge_pool.section([result | ORIGIN | {"language": "PyTorch"}])[2]


def test_a_reference_is_judged_against_itself():
    with Judge("cpu") as judge:
        row = judge_self.judged_against_itself(judge, TINY)
    assert row["speedup_interval"][0] <= row["speedup"] <= row["speedup_interval"][1]
    page = judge_self.section([judge_self.summary([row]) | ORIGIN])
    assert any(line.startswith("| tiny | float32[4, 5] |") for line in page)
