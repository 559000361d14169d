import json

import pytest
from typer.testing import CliRunner

from kernelwright.cli.main import app

PROBLEM = """\
import torch


class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(64, 32), torch.nn.ReLU())

    def forward(self, x):
        print("chatter")
        return super().forward(x)


def get_inputs():
    return [torch.randn(16, 64)]
"""


def invoke(folder, source, *arguments):
    (folder / "layer.py").write_text(source)
    command = ["profile", folder / "layer.py", *arguments, "--json"]
    result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def test_a_training_step_is_profiled_into_a_folder(tmp_path, device):
    out = tmp_path / "out"
    status, profile = invoke(tmp_path, PROBLEM, "--backward", "--out", out, "--device", device)
    assert (status, profile["model"], profile["backward"]) == (0, "layer", True)
    assert profile["work"]["flops"] == {"float32": 2 * 2 * 16 * 64 * 32}
    assert profile["split"]["floor_ms"] > 0 and profile["ceilings"]["bandwidth"] > 0
    assert {path.name for path in out.iterdir()} == {"profile.json", "trace.json", "report.html"}
    has_counters = any(row["counters"] for row in profile["kernels"])
    assert device.type == "cpu" or has_counters or "No hardware" in profile["counters_note"]


@pytest.mark.parametrize(
    ("source", "out", "words"),
    [
        (PROBLEM, "layer.py/out", "is not a folder"),
        (PROBLEM.replace("(16, 64)", "(16, 3)"), "out", "layer.py, line 10: the model raised"),
    ],
)
def test_bad_input(tmp_path, source, out, words):
    status, result = invoke(tmp_path, source, "--out", tmp_path / out, "--device", "cpu")
    assert status == 2 and words in result["error"] and not (tmp_path / "out").exists()
