import pytest

from benchmarks import level2
from benchmarks.level2 import FIGURES
from benchmarks.page import PAGE, page_text
from kernelwright import KernelwrightError


def row(problem, speedup, peak=1):
    return {
        "problem": problem,
        "status": "done",
        "verified": True,
        "speedup": speedup,
        "ms": {"eager": 2 * speedup, "kernelwright": 1.0},
        "peak_bytes": {"eager": 2, "kernelwright": peak},
    }


def test_constant_outputs_are_checked_but_not_counted():
    result = FIGURES["level2"].result([row("1_a", 1), row("9_b", 0.5, peak=3), row("90_c", 4)])
    assert (result["value"], result["over_eager"]) == pytest.approx((2, 4))
    assert (result["correct"], result["too_slow"], result["more_memory"]) == (3, ["9_b"], ["9_b"])


def test_no_row_can_be_dropped():
    failed = {"problem": "2_b", "status": "failed", "summary": "out of memory"}
    with pytest.raises(KernelwrightError, match="2_b: out of memory"):
        FIGURES["level2"].result([row("1_a", 1), failed])


def test_the_performance_page_shows_the_stored_results():
    assert PAGE.read_text(encoding="utf-8") == page_text()


@pytest.mark.parametrize(("jobs", "passes"), [(None, [4]), (2, [2]), (12, [12, 4])])
def test_rows_are_measured_on_a_quiet_host(monkeypatch, tmp_path, jobs, passes):
    benches = []
    monkeypatch.setattr(level2, "default_jobs", lambda _: 4)

    def run(bench, *_):
        benches.append(bench)
        return [{"status": "done", "bench": bench}]

    monkeypatch.setattr(level2.Bench, "run", run)
    rows = level2.measured_rows([], tmp_path, None, None, jobs, None)
    assert [row["bench"] for row in rows] == benches[-1:]
    assert [bench.jobs for bench in benches] == passes
    assert len({bench.out for bench in benches}) == len(passes)


def test_an_interrupted_search_does_not_go_on_to_measure(monkeypatch, tmp_path):
    monkeypatch.setattr(level2, "default_jobs", lambda _: 4)
    monkeypatch.setattr(level2.Bench, "run", lambda b, *_: [{"status": "pending", "jobs": b.jobs}])
    [only] = level2.measured_rows([], tmp_path, None, None, 12, None)
    assert only == {"status": "pending", "jobs": 12}
