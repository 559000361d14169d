import json
import sys

import pytest
import torch
from typer.testing import CliRunner

from kernelwright.cli.tasks import app
from kernelwright.tasks import modes
from kernelwright.tasks.capture import capture
from kernelwright.tasks.replay import Harness
from kernelwright.tasks.text import score_text
from tests.tasks.support import SCALE, mixer, replay_of, write_candidates

pytestmark = pytest.mark.usefixtures("warm_pool")

NORM = """
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.norm = torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(4)
    def forward(self, x):
        {first}
        return self.norm(self.act(x))
def get_inputs():
    return [torch.randn(8, 4)]
"""


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def score(tasks, sources, *options, device="cpu"):
    candidates = write_candidates(tasks.parent / "my candidates", sources)
    return run("score", tasks, "--candidates", candidates, "--device", device, *options)


def norm_tasks(tmp_path, first=""):
    (tmp_path / "norm.py").write_text(NORM.format(first=first))
    capture(str(tmp_path / "norm.py"), tmp_path / "tasks", torch.device("cpu"))
    return tmp_path / "tasks"


def statuses(results):
    return {name: result["status"] for name, result in results.items()}


def test_right_candidates_are_swapped_in_and_wrong_ones_are_not(tasks):
    loaded = set(sys.modules)
    sources = {"L1/scale": SCALE, "L2/mixer": mixer(kept="x"), "L1/softmax": ""}
    status, report = score(tasks, sources, "--mode", "eager", "--mode", "cuda_graphs")
    (model,), total = report["models"], report["scores"]["eager"]
    assert (status, model["swapped"], report["unmatched"]) == (1, ["L1/scale"], ["L1/softmax"])
    # It returns the right values, but forgets what the cache held.
    scenarios = model["tasks"]["L2/mixer"]["scenarios"]
    assert [each["status"] for each in scenarios] == ["accepted", "rejected"]
    assert "entries[0]" in scenarios[1]["reason"]
    assert total["score"] == pytest.approx(model["end_to_end"]["eager"]["throughput"]["speedup"])
    assert (total["correctness"], total["coverage"]) == (1, 1)
    assert statuses(model["end_to_end"]["cuda_graphs"]) == {"throughput": "unavailable"}
    assert "cuda_graphs: not scored" in score_text(report)
    assert not [name for name in set(sys.modules) - loaded if "candidates" in name]


def test_a_candidate_that_is_right_alone_can_fail_in_the_model(tasks):
    shared_factor = SCALE.replace("self.weight * self.factor", "FIRST[0].weight * self.factor")
    source = shared_factor.replace(
        "self.factor = factor", "self.factor = factor; FIRST.append(self)"
    )
    status, report = score(tasks, {"L1/scale": source + "\n    FIRST = []"}, "--mode", "eager")
    (model,) = report["models"]
    assert (status, model["swapped"]) == (1, ["L1/scale"])
    assert statuses(model["end_to_end"]["eager"]) == {"throughput": "rejected"}
    assert report["scores"]["eager"]["score"] == 0


def test_a_mode_that_the_model_cannot_run_is_not_held_against_the_candidate(tmp_path):
    tasks = norm_tasks(tmp_path, "torch._dynamo.comptime.comptime(lambda _: 1 / 0)")
    sources = {"L1/relu": (tasks / "starter/L1/relu.py").read_text()}
    status, report = score(tasks, sources, "--mode", "compile")
    (model,) = report["models"]
    assert (status, model["swapped"]) == (0, ["L1/relu"])
    assert statuses(model["end_to_end"]["compile"]) == {"throughput": "unavailable"}
    assert report["scores"]["compile"]["score"] is None


def test_bad_input_is_named(tasks, tmp_path):
    for arguments, message in [
        (["capture", "gpt", "--out", tmp_path / "x"], "neither a file nor a recipe"),
        (["capture", tasks / "source.py", "--small", "--out", tmp_path / "x"], "for recipes"),
        (["score", tmp_path, "--candidates", tmp_path], "not a task folder"),
        (["score", tasks, "--candidates", tmp_path], "such as L1/embedding.py"),
        (["score", tasks, "--candidates", tasks / "starter", "--mode", "jit"], "unknown mode"),
    ]:
        status, reply = run(*arguments)
        assert status == 2 and message in reply["error"]


@pytest.mark.gpu
def test_scores_under_compile_and_cuda_graphs(tmp_path):
    tasks = norm_tasks(tmp_path)
    sources = {"L1/relu": (tasks / "starter/L1/relu.py").read_text()}
    status, report = score(tasks, sources, "--mode=compile", "--mode=cuda_graphs", device="cuda")
    assert status == 0, score_text(report)
    for total in report["scores"].values():
        assert total["coverage"] == 1 and total["score"] > 0, score_text(report)


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_changes_inputs_and_buffers_as_eager_does(tmp_path):
    replay = replay_of(norm_tasks(tmp_path), "L4/model")
    eager, model = Harness(replay).cuda(), Harness(replay).cuda()
    graphed, theirs = modes.cuda_graphs(model), list(torch.randn(3, 8, 4, device="cuda"))
    ours = [x.clone() for x in theirs]
    torch.testing.assert_close([graphed(x) for x in ours], [eager(x) for x in theirs])
    torch.testing.assert_close((ours, model.state_dict()), (theirs, eager.state_dict()))
