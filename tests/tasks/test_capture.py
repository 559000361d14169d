import json
import subprocess
import sys

import pytest
import torch

from kernelwright.base.errors import BadInput
from kernelwright.judge.problem import Problem
from kernelwright.tasks.capture import capture
from kernelwright.tasks.folder import read_manifest
from kernelwright.tasks.levels import names_of
from kernelwright.tasks.replay import Harness
from tests.tasks.support import replay_of

CPU = torch.device("cpu")
PLAIN = """
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = {body}
    def forward(self, x):
        return self.body(x)
def get_inputs():
    return [{x}]
"""


def captured(tmp_path, body, x="torch.randn(3, 4)"):
    (tmp_path / "p.py").write_text(PLAIN.format(body=body, x=x))
    return capture(str(tmp_path / "p.py"), tmp_path / "out", CPU)


def test_each_class_is_a_task_at_its_level(tasks):
    manifest = read_manifest(tasks)
    calls = {t.name: [s.calls["throughput"] for s in t.scenarios] for t in manifest.tasks}
    assert calls == {
        "L1/embedding": [1],
        "L1/linear": [1],
        "L1/scale": [2],
        "L1/tanh": [2],
        "L2/mixer": [1, 1],  # the first gets a strided view
        "L3/layer": [1, 1],
        "L4/model": [1],
    }
    scale, mixer = (task.scenarios[0] for task in manifest.tasks[2:5:2])
    assert scale.constructor == "Scale(4, factor=0.5)"
    assert scale.modules == ["layers.0.mixer.scale", "layers.1.mixer.scale"]
    assert mixer.call == "float32[6, 4] with strides [8, 1], cache=Cache"


def test_a_module_altered_after_its_construction_is_left_out(tasks):
    (path, reason), *others = read_manifest(tasks).left_out.items()
    assert (path, others) == ("altered", []) and "differs" in reason


def test_a_scenario_has_the_real_values_strides_and_weights(tasks):
    model, _ = Problem.load(tasks / "source.py").build(CPU)
    whole = replay_of(tasks, "L4/model")
    (tokens,) = whole.stored["inputs"]
    module, (x,) = Problem.load(tasks / "problems/L2/mixer/0.py").build(CPU)
    assert torch.equal(x, model.embed(tokens)[:, :4]) and x.stride() == (8, 1)
    assert torch.equal(module.module.scale.weight, model.layers[0].mixer.scale.weight)
    assert not module.module.training
    assert any(not torch.equal(whole.inputs()[0], tokens) for _ in range(3))


def test_a_cache_starts_each_call_as_captured_and_its_update_is_a_result(tasks):
    replay = replay_of(tasks, "L2/mixer", 1)
    module, (x, past) = Harness(replay), replay.inputs()
    for _ in range(2):
        results = module(x, past)
        assert results["result.length"] == 12
        assert torch.equal(results["arguments['cache'].entries[0]"], torch.cat([past, x]))


def test_a_moved_folder_runs_in_a_new_process_without_the_original(tasks, tmp_path):
    moved = tasks.rename(tmp_path / "moved")
    (tmp_path / "my model.py").unlink()
    code = (
        "import runpy, sys; p = runpy.run_path(sys.argv[1]);"
        "print(p['Model'](*p['get_init_inputs']())(*p['get_inputs']())['result'].shape)"
    )
    command = [sys.executable, "-c", code, moved / "problems/L3/layer/1.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.strip() == "torch.Size([6, 4])", done.stderr


def test_dtypes_and_buffers_are_those_before_the_call(tmp_path):
    captured(tmp_path, "torch.nn.BatchNorm1d(4).bfloat16()", "torch.randn(3, 4).bfloat16()")
    norm = Harness(replay_of(tmp_path / "out", "L1/batch_norm1d")).module
    assert (norm.weight.dtype, norm.training, norm.num_batches_tracked) == (torch.bfloat16, True, 0)


def test_an_argument_that_cannot_be_stored_costs_only_its_module(tmp_path):
    body = "torch.nn.TransformerEncoderLayer(4, 2, 8, activation=lambda x: x * 2).eval()"
    manifest = captured(tmp_path, body)
    assert list(manifest.left_out) == ["body"]
    assert {"L1/linear", "L2/multihead_attention"} <= {task.name for task in manifest.tasks}


def test_names_follow_the_classes():
    other = type("LayerNorm", (torch.nn.Module,), {})
    kinds = [other, torch.nn.LayerNorm, torch.nn.ReLU, torch.nn.Conv2d, torch.nn.RMSNorm]
    names = names_of(kinds)
    assert [names[k] for k in kinds] == ["layer_norm_2", "layer_norm", "relu", "conv2d", "rms_norm"]


def test_a_failed_capture_leaves_nothing_and_replaces_nothing(tmp_path):
    with pytest.raises(BadInput, match=r"line 8: the model raised RuntimeError"):
        captured(tmp_path, "torch.nn.Linear(5, 5)")
    assert {path.name for path in tmp_path.iterdir()} <= {"p.py", "home"}
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").write_text("kept")
    with pytest.raises(BadInput, match="not an empty folder"):
        captured(tmp_path, "torch.nn.Tanh()")
    assert (tmp_path / "out/mine").read_text() == "kept"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields | {"format": 2}, "format 2"),
        (lambda fields: [], "must hold a JSON object"),
        (lambda fields: fields | {"tasks": [fields["tasks"][0] | {"op": "../x"}]}, "no task's"),
        (lambda fields: fields | {"workloads": {"latency": "gone.py"}}, "must name a scenario"),
        (
            lambda fields: json.loads(json.dumps(fields).replace("/0.py", "/99.py")),
            "99.pt is missing",
        ),
    ],
)
def test_a_damaged_manifest_is_named(tasks, change, message):
    path = tasks / "tasks.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))), encoding="utf-8-sig")
    with pytest.raises(BadInput, match=message):
        read_manifest(tasks)
