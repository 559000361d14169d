"""``kernelwright bundle-adjust``, and the files that it reads."""

import bz2
import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.solvers import bundle as figure
from benchmarks.solvers.scenes import cost_of, drawn_bundle
from kernelwright.apps.least_squares import bal
from kernelwright.apps.least_squares.bal import Bundle
from kernelwright.base.errors import BadInput
from kernelwright.cli.main import app

LADYBUG = Path(__file__).parents[3] / "shared" / "data" / figure.FILE
SMALL = drawn_bundle(4, 30)


def adjust(*given):
    result = CliRunner().invoke(app, ["bundle-adjust", *map(str, given), "--json"])
    return result.exit_code, json.loads(result.stdout), result.stderr


@pytest.fixture
def text(tmp_path):
    SMALL.write(tmp_path / "small.txt")
    return (tmp_path / "small.txt").read_text()


@pytest.mark.parametrize(("name", "dtype"), [("a b.txt", "float64"), ("a.txt.bz2", "float32")])
def test_it_reports_the_costs_of_the_files(device, tmp_path, name, dtype):
    SMALL.write(given := tmp_path / name)
    out = tmp_path / "new" / name
    status, report, shown = adjust(given, "--out", out, "--dtype", dtype, "--device", device)
    assert status == 0 and report["converged"] and "step 1: cost" in shown
    costs = [cost_of(Bundle.read(each)) for each in (given, out)]
    assert [report["initial_cost"], report["final_cost"]] == pytest.approx(costs, 1e-4)
    assert costs[1] < costs[0] / 50 and out.read_bytes().startswith(b"BZh") == ("bz2" in name)
    np.testing.assert_equal(Bundle.read(out)[2:], SMALL[2:])


def test_it_says_when_it_has_not_converged(tmp_path, text):
    status, report, shown = adjust(tmp_path / "small.txt", "--max-iterations", 1, "--loss", "huber")
    assert (status, report["converged"]) == (0, False) and "Not converged" in shown


@pytest.mark.skipif(not LADYBUG.exists(), reason="the published problem is not in this repository")
def test_ladybug(device):
    _, report, _ = adjust(LADYBUG, "--max-iterations", 12, "--device", device)
    assert report["initial_cost"] == pytest.approx(850_912.46) and report["final_cost"] < 13_400


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"\n\n{text.replace(' ', chr(9))}\n \n".encode(),
        lambda text: text.replace("\n", " ").strip().encode(),
    ],
)
def test_ordinary_variants_read_the_same(tmp_path, text, saved, monkeypatch):
    monkeypatch.setattr(bal, "BYTES_AT_ONCE", 97)
    (path := tmp_path / "variant").write_bytes(saved(text))
    np.testing.assert_equal([*Bundle.read(path)], [*SMALL])


def with_line(text, at, line):
    lines = text.split("\n")
    return "\n".join([*lines[:at], line, *lines[at + 1 :]]).encode()


@pytest.mark.parametrize(
    ("name", "damaged", "cause"),
    [
        ("a", lambda text: b"", "must begin with counts"),
        ("a", lambda text: b"1 -2 3", "must begin with counts"),
        ("a", lambda text: b"9 9 2000000000 0 0 1 1", "ends after 1 of its 2,000,000,000 obs"),
        ("a", lambda text: text[:-80].encode(), "truncated: it ends after 2. of its 30 points"),
        ("a", lambda text: f"{text} 1 2".encode(), "more numbers than"),
        ("a.bz2", lambda text: bz2.compress(b"1 " * 10**6), "more numbers than"),
        ("a", lambda text: b"x" * 10**6, "over 100,000 bytes"),
        ("a", lambda text: with_line(text, 50, "0 0 1,5 2"), "line 51: '1,5' is not a number"),
        (
            "a",
            lambda text: with_line(text, 3, "4 0 1 2"),
            "observation 2 names camera 4, .* 0 to 3",
        ),
        ("a", lambda text: with_line(text, 3, "0 -1 1 2"), "observation 2 names point -1"),
        ("a", lambda text: with_line(text, 3, "0 0.5 1 2"), "names point 0.5"),
        ("a", lambda text: with_line(text, 3, "0 0 nan 2"), "observation 2 has nan"),
        ("a", lambda text: with_line(text, -2, "inf"), "point 29 has inf"),
        ("a", lambda text: b"1 1 1 0 0 1 1" + b" 0" * 12, "residual that is not finite in row 0"),
        ("a", lambda text: text.encode("utf-16"), "not UTF-8"),
        ("a", lambda text: bz2.compress(text.encode()), "name it .bz2"),
        ("a.bz2", lambda text: bz2.compress(text.encode())[:-20], "ended before"),
        ("a.bz2", lambda text: text.encode(), "Invalid data"),
        ("a.bz2", lambda text: bz2.compress(b" " * 10**6), "over 100,000 bytes"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(
    tmp_path, text, name, damaged, cause, monkeypatch
):
    monkeypatch.setattr(bal, "BYTES_AT_ONCE", 97)
    monkeypatch.setattr(bal, "MOST_BYTES", 10**5)
    (path := tmp_path / name).write_bytes(damaged(text))
    status, report, _ = adjust(path, "--out", tmp_path / "small.txt")
    assert status == 2 and pytest.RaisesExc(match=cause).matches(BadInput(report["error"]))
    assert (tmp_path / "small.txt").read_text() == text


def test_a_small_file_that_unpacks_to_far_more_is_refused(tmp_path):
    zeros = bz2.compress(b"0.000000 " * 2**15) * 2**8
    (path := tmp_path / "a.bz2").write_bytes(bz2.compress(b"9 9 2000000000 ") + zeros)
    with pytest.raises(BadInput, match="unpacks to over 100 times its size"):
        Bundle.read(path)


def test_the_figure_at_a_small_size(device, monkeypatch):
    monkeypatch.setattr(figure, "ROUNDS", 1)
    problems = {"two": figure.copies_of(drawn_bundle(6, 80), 2)}
    assert cost_of(problems["two"]) == pytest.approx(2 * cost_of(drawn_bundle(6, 80)))
    result = figure.measured(problems, device, lambda function: function, 0)
    page = figure.section([result | {"device": "cpu", "commit": "0", "software": {}}])
    assert sum(line.startswith("| two |") for line in page) == 2
