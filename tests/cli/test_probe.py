import csv
import json
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from kernelwright.base.target import Target
from kernelwright.cli.main import app
from kernelwright.measure.hardware import products
from kernelwright.measure.hardware.ceilings import ceiling
from kernelwright.measure.hardware.formats import FORMATS
from kernelwright.measure.hardware.probe import Probe
from kernelwright.measure.hardware.readings import Reading

CPU = torch.device("cpu")


def run(*arguments):
    return CliRunner().invoke(app, ["probe", *map(str, arguments)])


def rows_in(folder):
    with (folder / "probe.csv").open() as file:
        return {(r["quantity"], r["dtype"], r["route"]): r for r in csv.DictReader(file)}


def test_a_cpus_probe_writes_csv_and_replaces_the_ceilings(tmp_path, monkeypatch):
    monkeypatch.setattr(products, "CPU_SIDE", products.SLOW_CPU_SIDE)
    before = ceiling("float32", CPU)
    result = run("--device", "cpu", "--out", tmp_path / "new", "--json")
    assert result.exit_code == 0, result.output
    shown, rows = json.loads(result.stdout), rows_in(tmp_path / "new")
    assert shown["format"] == 1 and len(shown["readings"]) == len(rows)
    rate = rows["matrix rate", "float32", "torch"]
    assert ceiling("float32", CPU) == float(rate["value"]) != before
    assert ceiling("bandwidth", CPU) == float(rows["bandwidth", "", "copy"]["value"])
    assert len(rate["samples_ms"].split()) == 7 and rate["source_hash"] == shown["source_hash"]
    assert rows["accumulator bits", "float32", "torch"]["value"] == "23"
    assert rows["accumulator bits", "float64", "torch"]["value"] == "52"
    assert rows["accumulator rounding", "float32", "torch"]["value"] == "to nearest"
    assert rows["verdict", "float32", "torch"]["value"] == "plain"
    assert rows["fragment layout", "", ""]["note"] == "needs a CUDA card"
    assert rows["matrix rate", "int4", "torch"]["value"] == ""


def test_what_was_found_before_the_device_failed_is_kept(tmp_path, monkeypatch):
    def fail(self):
        self._add(Reading("bandwidth", route="copy", value=5e10))
        raise RuntimeError("an illegal instruction")

    monkeypatch.setattr(Probe, "_on_cpu", fail)
    result = run("--device", "cpu", "--out", tmp_path)
    assert result.exit_code == 0 and ceiling("bandwidth", CPU) == 5e10
    assert "50 GB/s" in result.stdout and "an illegal instruction" in result.stdout


@pytest.mark.parametrize(
    ("device", "out", "message"),
    [
        ("cpu", "file", "cannot write to"),
        ("cpu", "file/below", "cannot write to"),
        ("cpu", "taken", "it is a folder"),
        ("cuda:99", "new", "not in this machine"),
    ],
)
def test_bad_input_is_refused_before_the_work(device, out, message, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "taken" / "probe.csv").mkdir(parents=True)
    with mock.patch.object(Probe, "run") as work:
        result = run("--device", device, "--out", tmp_path / out, "--json")
    assert result.exit_code == 2 and message in json.loads(result.stdout)["error"]
    work.assert_not_called()


@pytest.mark.gpu
def test_hoppers_probe_has_a_figure_for_all_that_it_can_do(tmp_path):
    if Target.of(torch.device("cuda:0")).capability != 90:
        pytest.skip("other cards lack other routes")
    assert run("--device", "cuda", "--out", tmp_path).exit_code == 0
    rows = rows_in(tmp_path)
    lacking = {key[1:]: row["note"] for key, row in rows.items() if not row["value"]}
    assert lacking.keys() == {("int4", "torch"), ("int4", "tl.dot"), ("float32", "mma.sync")}
    assert sum(quantity == "fragment layout" for quantity, *_ in rows) == len(FORMATS) - 1
    assert rows["input bits", "tf32", "mma.sync"]["value"] == "10"
    assert rows["input bits", "float32", "torch"]["value"] == "23"
    assert int(rows["accumulator bits", "float8_e4m3fn", "tl.dot"]["value"]) < 23
    assert all(rows["launch", "", "CUDA graph"][column] for column in ("clocks", "driver"))
