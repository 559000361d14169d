"""The figures' logic. Rows are stand-ins, since the real ones need a GPU."""

import json
import shutil
import zipfile
from dataclasses import replace

import pytest
import timm
import torch

from benchmarks import __main__ as command
from benchmarks import speed, whole
from benchmarks.figures import BENCHMARKS, Benchmark
from benchmarks.request import Request
from benchmarks.resume import carried_in
from kernelwright import BadInput, KernelwrightError
from kernelwright.base.files import home, write_atomically
from kernelwright.base.store import Store, Trial
from kernelwright.base.target import Target, software
from kernelwright.judge.problem import Problem
from kernelwright.judge.values import tensors_within
from kernelwright.optimizer.bench import Bench
from kernelwright.optimizer.plan import PEERS

LEVEL3 = whole.FIGURES["level3"]
SPEEDUPS = {"1_MLP": 1.0, "35_LSTM": 16.0, "48_Mamba2": 4.0}
TINY = {
    "vision": {"pixels": 32},
    "bert": {"tokens": 6, "config": {"hidden_size": 12, "num_hidden_layers": 1, "vocab_size": 9}},
    "llama": {"tokens": 4, "width": 16, "inner": 8, "layers": 1, "heads": 2, "key_heads": 1}
    | {"words": 9},
    "whisper": {"positions": 4, "width": 8, "layers": 1, "heads": 2},
    "unet": {"pixels": 8, "widths": (4, 8, 8), "groups": 2},
}


def row(problem, speedup, peers=PEERS):
    return {
        **{"problem": problem, "status": "done", "summary": "", "plan": "a plan"},
        **{"verified": True, "speedup": speedup, "best_peer": "eager", "floor_ms": None},
        "speedup_interval": [speedup, speedup],
        "ms": dict.fromkeys(peers, speedup) | {"kernelwright": 1.0},
        "peak_bytes": {"eager": 2, "kernelwright": 1},
    }


@pytest.fixture
def work(monkeypatch):
    """The benches that were asked for a row, each with the problem's name."""
    asked = []

    def new_row(bench, path, *_):
        asked.append((bench, path.stem))
        write_atomically({bench.out / path.stem / "model_new.py": ""})
        return row(path.stem, SPEEDUPS[path.stem]) | {"format": 1, "key": bench._key(path)}

    monkeypatch.setattr(Bench, "_new_row", new_row)
    monkeypatch.setattr(speed, "default_jobs", lambda *_: 2)
    return asked


@pytest.fixture
def asking(tmp_path):
    write_atomically({tmp_path / "level3" / f"{name}.py": f"# {name}" for name in SPEEDUPS})
    return Request("cpu", tmp_path, budget=7)


def test_level3_has_a_mean_without_the_recurrent_problems(work, asking):
    result = LEVEL3.result(LEVEL3.rows(asking))
    assert (result["value"], result["without_recurrent"]) == pytest.approx((4, 2))
    assert {(b.options.every_peer, b.options.budget, b.tf32) for b, _ in work} == {(True, 7, True)}


def test_a_peer_that_did_not_run_is_on_the_page_and_in_the_headline():
    result = LEVEL3.result([row("1_MLP", 2.0, PEERS[:-1]), row("2_b", 2.0)])
    result |= {"name": "level3", "description": "", "device": "", "software": {}, "commit": ""}
    lines = whole.section([result | {"budget_seconds": 1, "jobs": 1, "cores": 1}])
    assert [line for line in lines if "no time" in line] == [
        f"  1_MLP has no time for {PEERS[-1]}."
    ]
    assert speed.headline(result).endswith("a peer is missing in 1 of 2 rows")


@pytest.mark.parametrize(("jobs", "passes"), [(None, [2]), (1, [1]), (3, [3, 2])])
def test_rows_are_measured_on_a_quiet_host(work, asking, jobs, passes):
    LEVEL3.rows(replace(asking, jobs=jobs))
    assert [bench.jobs for bench, _ in work] == [n for n in passes for _ in SPEEDUPS]
    assert work[-1][0].out.name == "level3"


def test_an_interrupted_search_does_not_go_on_to_measure(work, asking, monkeypatch):
    def interrupted(bench, *_):
        work.append(bench.jobs)
        raise KeyboardInterrupt

    monkeypatch.setattr(Bench, "_work_off", interrupted)
    assert {row["status"] for row in LEVEL3.rows(replace(asking, jobs=3))} == {"pending"}
    assert work == [3]


def test_a_fresh_machine_goes_on_from_the_state(work, asking, tmp_path):
    state, trial = tmp_path / "state.zip", Trial("a schedule", "timed", 1.0)
    with pytest.raises(KernelwrightError, match="2 of 3 not reached"), carried_in(state):
        Store("card").add_trial("first", trial)
        LEVEL3.result(LEVEL3.rows(replace(asking, only=("*LSTM",))))
    shutil.rmtree(home())
    Store("card").add_trial("second", trial)
    with carried_in(state):
        assert LEVEL3.result(LEVEL3.rows(asking))["value"] == pytest.approx(4)
    assert sorted(name for _, name in work) == sorted(SPEEDUPS)  # none was done twice
    assert Store("card").trials("first") == Store("card").trials("second") == {"a schedule": trial}


def test_rows_that_are_left_out_come_from_an_earlier_result_and_name_it(work, asking, tmp_path):
    about = {"device": Target.of(torch.device("cpu")).name, "software": software()}
    about |= {"name": "level3", "description": "", "budget_seconds": 7, "jobs": 1, "cores": 1}
    earlier = LEVEL3.result([row(name, 0.5) for name in SPEEDUPS]) | about | {"commit": "old"}
    (path := tmp_path / "earlier.json").write_text(json.dumps(earlier))
    asking = replace(asking, only=("*LSTM",), rest_from=path)
    with pytest.raises(KernelwrightError, match="1 of 3 not reached"):  # never the stale row
        LEVEL3.result(LEVEL3.rows(replace(asking, timeout=0)))
    result = LEVEL3.result(LEVEL3.rows(asking)) | about | {"commit": "new"}
    assert [row["speedup"] for row in result["rows"]] == [0.5, 16, 0.5]
    assert speed.conditions(result).endswith("From commit old: rows 1, 48.")
    named = result | {"rows": [{"problem": "U-Net_batch_1", "commit": "old"}]}
    assert speed.conditions(named).endswith("From commit old: rows U-Net batch 1.")
    many = [{"problem": f"{number}_Net", "commit": "old"} for number in (1, 2, 3, 5, 6, 9, 10, 11)]
    assert speed.conditions(result | {"rows": many}).endswith("rows 1 to 3, 5, 6, 9 to 11.")
    with pytest.raises(BadInput, match="another device, software or budget"):
        LEVEL3.rows(replace(asking, budget=8))
    path.write_text("[]")
    with pytest.raises(BadInput, match="holds no result"):
        LEVEL3.rows(asking)


def test_a_file_that_is_no_state_is_left_alone(tmp_path):
    with zipfile.ZipFile(tmp_path / "theirs.zip", "w") as archive:
        archive.writestr("notes.txt", "theirs")
    (tmp_path / "notes.txt").write_text("theirs")
    for path in (tmp_path / "theirs.zip", tmp_path / "notes.txt"):
        before = path.read_bytes()
        with pytest.raises(BadInput, match=path.name), carried_in(path):
            pytest.fail("the work began")
        assert path.read_bytes() == before


def test_an_unfinished_figure_has_no_file_and_stops_no_other(monkeypatch, tmp_path):
    def unfinished(request):
        return LEVEL3.result([{"problem": "1_MLP", "status": "pending"}])

    monkeypatch.setitem(BENCHMARKS, "level3", Benchmark(unfinished, str, list))
    monkeypatch.setitem(BENCHMARKS, "models", Benchmark(lambda _: {"value": 1}, str, list))
    monkeypatch.setattr(command, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(command, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(command, "page_text", str)  # it would show the recorded results
    with pytest.raises(command.typer.Exit):
        command.main(["level3", "models"], device="cpu")
    [written] = (tmp_path / "results").iterdir()
    assert json.loads(written.read_text())["name"] == "models"


@pytest.mark.parametrize("network", [*whole.MODELS[::2], *whole.TRAINING], ids=lambda n: n.name)
def test_each_network_runs_when_it_is_small(network):
    size = {**network.size, **TINY[network.file], "batch": 2}
    if network.file == "vision":
        assert timm.is_model(size.get("name", "resnet50"))
        size["name"] = "test_resnet"
    model, inputs = Problem.load(replace(network, size=size).written()).build(torch.device("cpu"))
    outputs = tensors_within(model(*inputs))
    assert all(output.isfinite().all() and output.any() for output in outputs)
    assert model.training == (network in whole.TRAINING)
    assert model.training or outputs[0].dtype == torch.bfloat16
    if model.training:
        gradients = torch.autograd.grad(outputs[0].sum(), [*model.parameters()])
        assert all(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    ("interval", "text"), [([1.2, 1.3], "1.25x"), ([0.5, 1.7], "1.25x (0.50 to 1.70)")]
)
def test_an_unsteady_row_shows_its_interval(interval, text):
    timed = row("1_MLP", 1.25) | {"counted": True, "speedup_interval": interval}
    assert speed.problem_cells(timed)["Speedup"] == text


def test_a_result_names_files_without_their_folders():
    text = command.text_of({"rejected": 'File "/home/a b/model.py", line 3: x / y in "a/b"'})
    assert json.loads(text) == {"rejected": 'File "model.py", line 3: x / y in "a/b"'}
