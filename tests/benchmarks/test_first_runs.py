"""The benchmarks that make their rows in turn: cold runs, and pretrained weights."""

from pathlib import Path

import pytest
import torch

from benchmarks import cold, pretrained
from benchmarks.request import Request
from benchmarks.resume import rows_in_turn
from kernelwright import KernelwrightError
from kernelwright.base.files import home
from tests.cli.test_commands import PROBLEM
from tests.optimizer.models import Mlp, rows

CPU = Request("cpu", budget=0)
MACHINE = {"name": "", "device": "", "software": {}, "commit": "", "cores": 1}


def test_rows_are_kept_until_their_conditions_change():
    calls = []

    def work(left):
        calls.append(left)
        if len(calls) == 2:
            raise TimeoutError
        return {"call": len(calls)}

    works = {"a": work, "b": work}
    with pytest.raises(KernelwrightError, match="1 of 2 not reached: b"):
        rows_in_turn("name", CPU, works)
    assert [row["call"] for row in rows_in_turn("name", CPU, works)] == [1, 3]
    assert [row["call"] for row in rows_in_turn("name", Request("cpu"), works)] == [4, 5]


def test_a_cold_run_uses_a_store_of_its_own(tmp_path):
    (tmp_path / "problem.py").write_text(PROBLEM, encoding="utf-8")
    arguments = [str(tmp_path / "problem.py"), "--force"]
    with pytest.raises(TimeoutError):
        cold.cold_run(arguments, CPU, 0)
    row = cold.cold_run(arguments, CPU, None)
    assert row["seconds"] > row["search_seconds"]
    assert row["host_bytes"] > 2**26  # torch alone needs more
    assert (row["region_uses"], row["device_bytes"], home().exists()) == (1, None, False)


def test_depth_is_judged_by_the_cost_that_grows_most(monkeypatch):
    def run(arguments, request, timeout):
        seconds = {"ResNet_10x": 8, "ViT_10x": 24}.get(Path(arguments[0]).stem, 2)
        costs = {"seconds": seconds, "search_seconds": 0, "host_bytes": 1, "device_bytes": None}
        return costs | {"regions": 1, "region_uses": 1, "plan": "eager"}

    monkeypatch.setattr(cold, "cold_run", run)
    result = cold.depth("cpu", CPU)
    assert (result["value"], result["growth"]["ResNet_10x"]) == (
        12,
        {"seconds": 4, "host_bytes": 1},
    )
    assert "more than 12.0 times" in cold.section([MACHINE | result])[2]


def test_pretrained_needs_equal_predictions_from_the_planned_path():
    model, example = Mlp(), {"x": rows()}
    row = pretrained.compared(model, example, {"x": rows()})
    assert pretrained.passes(row)
    assert row["generated_regions"] == row["regions"] == 1
    fell_back = pretrained.compared(model, example, {"x": rows(3)})
    assert fell_back["same_predictions"]
    assert not pretrained.passes(fell_back)


def test_pretrained_notices_other_predictions(monkeypatch):
    optimize = pretrained.kw.optimize

    def negated(*args, **kwargs):
        fast = optimize(*args, **kwargs)
        fast.register_forward_hook(lambda module, _, y: torch.neg(y) if module is fast else y)
        return fast

    monkeypatch.setattr(pretrained.kw, "optimize", negated)
    row = pretrained.compared(Mlp(), {"x": rows()}, {"x": rows()})
    assert (row["same_predictions"], pretrained.passes(row)) == (False, False)
