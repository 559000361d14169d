import pytest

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


def test_strict_float32_names_the_rows_that_are_less_exact_than_eager():
    rows = [
        row(name, 2) | {"error_over_eager": ratio} for name, ratio in (("1_a", 1), ("2_b", 1.1))
    ]
    assert FIGURES["level2-fp32"].result(rows)["larger_error"] == ["2_b"]


def test_no_row_can_be_dropped():
    failed = {"problem": "2_b", "status": "failed", "summary": "out of memory"}
    with pytest.raises(KernelwrightError, match="2_b: out of memory"):
        FIGURES["level2"].result([row("1_a", 1), failed])


def test_the_performance_page_shows_the_stored_results():
    assert PAGE.read_text(encoding="utf-8") == page_text()
