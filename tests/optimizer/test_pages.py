"""What the pages say, for each kind of report."""

import html
import re
import subprocess
import sys
from unittest import mock

import matplotlib
import pytest

from kernelwright.optimizer import export
from kernelwright.optimizer.pages import markup, optimize_page, profile_page, text
from kernelwright.optimizer.pages.text import activations
from kernelwright.optimizer.report import outline
from kernelwright.optimizer.saved import Saved
from tests.optimizer.page_samples import plans, profile, report


def words(page):
    body = re.sub(r"<style.*?</style>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split()).replace("\xd7", "x")


def test_a_measured_page_has_every_section_and_labels_estimates():
    page = optimize_page(report(), plans())
    assert page.count("<svg") == 2
    for expected in (
        "eager 4.4 ms torch.compile 2.1 ms",
        "kernelwright 800 µs floor (compute) 300 µs",
        "total over eager 5.50x",
        "Not used: algebra, layout, CUDA graphs, precision",
        "400 µs → 160 µs 2.50x",
        "≈400 µs → 160 µs ≈2.50x",
        "library, an estimate 200 µs library(channels_first) 280 µs generated kernels 80 µs",
        "fastest generated kernels, not used",
        "4 of them from earlier runs",
        "Rejected norm: no gain in norm",
        "def main(x):",
        "Launcher def launch(x):",
    ):
        assert expected in words(page)


@pytest.mark.parametrize("evidence", ["interpreted", "compiled"])
def test_an_unmeasured_page_shows_no_time_even_if_its_regions_have_some(evidence):
    blank = dict.fromkeys(("speedup", "speedup_interval", "best_peer", "floor", "gains"))
    given = report() | blank | {"times_ms": {}, "evidence": evidence}
    shown = words(optimize_page(given, plans()))
    assert "Not timed" in shown
    assert not re.search(r"\d (ms|µs)", shown)


def test_a_page_without_regions_floor_or_proof_says_so():
    given = report(count=0) | {"floor": None, "ceilings": {}, "errors": {}, "verified": False}
    page = optimize_page(given | {"verification_failure": "cannot be judged"}, [])
    assert "<svg" not in page
    assert "has no region" in words(page)
    assert "the original code runs: cannot be judged" in words(page)


def test_a_floor_that_was_beaten_is_not_shown_as_a_ratio():
    given = report(count=0) | {"floor": {"ms": 2, "bound": "compute"}}
    assert "Under the floor of the model as written" in words(optimize_page(given, []))


def test_regions_of_the_other_layout_are_not_listed():
    given = report(count=2)
    given["regions"][1]["in_other_layout"] = True
    shown = words(optimize_page(given, plans()))
    assert ("norm_000001" in shown, "1 more region belonged" in shown) == (False, True)


def test_plots_and_profiles_are_bounded():
    def markers(count):
        return optimize_page(report(count=count), plans()).count("<use ")

    assert markers(100) == markers(300)
    shown = words(profile_page(profile(count=2000)))
    assert "slowest 200 of 2000" in shown
    assert "slowest 300 of 2001" in shown
    assert "No kernel has known FLOPs" in words(profile_page(profile(count=0)))


def test_the_users_matplotlib_settings_neither_change_nor_matter():
    plain = profile_page(profile())
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "svg.fonttype": "path"}):
        before = dict.copy(matplotlib.rcParams)
        assert profile_page(profile()) == plain
        assert dict.copy(matplotlib.rcParams) == before


def test_matplotlib_is_imported_only_to_draw_and_pyplot_never():
    script = """if True:
        import sys, kernelwright.optimizer.api
        assert "matplotlib" not in sys.modules
        kernelwright.optimizer.pages.figures.svg(lambda axes: None)
        assert "matplotlib.pyplot" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_page_that_fails_costs_only_itself(tmp_path):
    (tmp_path / "report.html").write_text("an earlier result")
    with mock.patch.object(markup, "LOGGER") as logger:
        export.write_export(tmp_path, "code", Saved(plans(), {"model": "bare"}, {}, "", None))
    assert {path.name for path in tmp_path.iterdir()} == {
        "model_new.py",
        "plan.json",
        "report.json",
    }
    logger.warning.assert_called_once()


def test_numbers_change_their_unit_where_they_round_up():
    shown = [*map(text.duration, (0, 0.0123, 0.99996, 999.7)), text.amount(999_999, "B")]
    assert words(" ".join(shown)) == "0 ms 12.3 µs 1 ms 1 s 1 MB"


def test_a_region_is_labelled_by_what_it_computes_and_by_its_image():
    prologue = ["unsqueeze", "reshape", "add", "rsqrt", "sub", "to_copy", "silu"]
    shown = outline([*prologue, "conv3d", "reshape", "var_mean"])
    assert shown == ["...", "silu", "conv3d", "var_mean"]
    inputs = {"operand": "float32[1, 64]", "operand_1": "float32[1, 8, 9]", "weight": "float32[99]"}
    assert activations(inputs) == "float32[1, 8, 9]"
