"""From a model to a plan with a written kernel. The replies are scripted."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import kernelwright as kw
from kernelwright.agents import evaluator, form
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.source import offer
from kernelwright.base.target import Target
from kernelwright.cli.main import app
from kernelwright.compiler.schedule.space import starting_points
from kernelwright.judge.workers import WorkerCrashed
from kernelwright.measure.timer import Estimate
from kernelwright.optimizer.problems import regions_of
from kernelwright.search.candidates import Novelties
from tests.agents.server import MODEL, fault, serving
from tests.agents.support import ScriptedChat, kernel, scripted_loop

# It does under a two-hundredth of the work, so no timing can make it lose.
SUMMED_FIRST = """```python
def run(x, weight):
    return ((x * weight.sum(0)).sum(1),)
```"""


class Summed(torch.nn.Linear):
    def __init__(self):
        super().__init__(1024, 1024, bias=False)

    def forward(self, x):
        return super().forward(x).sum(1)


@torch.no_grad()
def test_a_written_kernel_reaches_the_plan_after_a_repair(
    device, without_new_processes, monkeypatch, tmp_path
):
    if device.type == "cpu":
        without_new_processes()
    monkeypatch.setattr(evaluator, "FRESH_ROUNDS", 2)
    rows = 256 if device.type == "cpu" else 16384
    model, x = Summed().to(device).eval(), torch.randn(rows, 1024, device=device)
    with serving([SUMMED_FIRST.replace("sum(0)", "sum(1)"), SUMMED_FIRST]) as server:
        llm = kw.LLM(MODEL, server.url, preset="htam", rounds=2)
        fast = kw.optimize(model, x, budget=int(x.is_cuda), algebra=False, llm=llm)
    report = kw.report(fast)
    [row], [region] = report["agents"]["regions"], report["regions"]
    reasons = [attempt.detail for attempt in Ledger().attempts(row["task"])]
    assert row["attempts"] == {"mismatch": 1, "correct": 1} and row["offered"], reasons
    assert report["plan"].startswith("model-written") and report["verified"], report
    assert region["runs_on"] == "a model-written kernel" and "Agents on linear" in str(report)
    assert "float64" in server.requests[-1].prompt and report["agents"]["tokens"] >= 240
    model.weight.mul_(-2)
    for each in (fast, pickle.loads(pickle.dumps(fast))):
        torch.testing.assert_close(each(x), model(x), atol=1e-3, rtol=1e-4)
    assert not kw.report(fast)["calls"]["fallbacks"]
    folder = kw.export(fast, tmp_path / "out")
    assert all("weight.sum(0)" in (folder / f).read_text() for f in ("model_new.py", "report.html"))


def test_a_refusing_endpoint_is_an_error_before_any_search(tmp_path):
    with serving([], probe=fault(401)) as server:
        with pytest.raises(kw.KernelwrightError, match="401"):
            kw.optimize(Summed(), torch.randn(2, 1024), llm=kw.LLM(MODEL, server.url))
        given = ["optimize", "absent.py", "--out", str(tmp_path), "--llm-url", server.url]
        assert CliRunner().invoke(app, [*given, "--llm", MODEL]).exit_code == 1
    result = CliRunner().invoke(app, given)
    assert result.exit_code == 2 and "--llm-url needs --llm" in result.stderr


def crashes(*_):
    raise WorkerCrashed("the process ended")


@pytest.mark.parametrize(
    ("reply", "afresh", "said"),
    [
        (kernel("compile"), None, "no written kernel was right, so the generator's result is kept"),
        (kernel(0.5), lambda *_: (1.0, Estimate(1.01, 1.005, 1.02)), "result is kept"),
        (kernel(0.5), lambda *_: (1.0, Estimate(1.2, 0.9, 1.4)), "result is kept"),
        (kernel(0.5), crashes, "no longer runs"),
        (
            kernel(0.5),
            lambda *_: (0.5, Estimate(2.0, 1.9, 2.1)),
            "2.00x the speed of library, so it is",
        ),
    ],
)
def test_only_a_lead_that_holds_afresh_is_offered(reply, afresh, said):
    loop = scripted_loop(ScriptedChat(writer=[reply]))
    candidate, row = offer(loop.task, SimpleNamespace(afresh=afresh), loop.rounds(1))
    assert said in row["summary"] and (candidate is not None) == row["offered"] == ("2.00x" in said)


@pytest.mark.parametrize("language", ["triton", "cuda"])
def test_the_generators_kernels_are_in_the_written_form(language, request):
    path = request.config.rootpath / "examples" / "conv_block.py"
    [region, *_], _ = regions_of(path, torch.device("cpu"), None)
    card = replace(Target.named("sm_90"), multiprocessors=2)
    schedules = starting_points(region.computation, card)
    candidates = (
        Novelties(region).candidate(s) for s in schedules if bool(s.halo) == (language == "cuda")
    )
    source = form.as_source(next(filter(None, candidates)).program)
    assert form.declared(source) == ({}, {}) and form.language_of(source) == language
    assert callable(form.as_program("own", source).load())
