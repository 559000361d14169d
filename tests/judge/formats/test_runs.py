import json

import pytest

from kernelwright.base.errors import BadInput
from kernelwright.judge.client import JudgeFailure
from kernelwright.judge.formats.runs import Run
from kernelwright.judge.job import Limits
from kernelwright.judge.verdict import CANDIDATE, REFERENCE, ShapeResult, Verdict
from tests.judge.formats.files import command

PROBLEM = """
import torch
FACTOR = 3
class Model(torch.nn.Module):
    def forward(self, x): return x * FACTOR
def get_inputs(): return [torch.rand(4, 8)]
def get_init_inputs(): return []
"""
# It imports nothing, and relies on the problem's names, as KernelBench allows.
RIGHT = "class ModelNew(torch.nn.Module):\n    def forward(self, x): return FACTOR * x\n"
WRONG = Verdict("rejected", "differs", stage="probes", fault="values")


def make_run(folder, samples, problems=5):
    for level, problem, number in samples:
        path = folder / "run" / f"level_{level}_problem_{problem}_sample_{number}_kernel.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(samples[level, problem, number])
        (home := folder / "kb" / "KernelBench" / f"level{level}").mkdir(parents=True, exist_ok=True)
        for each in range(1, problems + 1):
            (home / f"{each}_Scale.py").write_text(PROBLEM)


def accepted(speedup, **fields):
    shape = ShapeResult("", samples_ms={REFERENCE: [speedup, 1000.0], CANDIDATE: [0.5, 1.5]})
    return Verdict("accepted", "right", speedup, shapes=[shape], **fields)


class ScriptedPool:
    """Answers by what the candidate's file says, last job first."""

    def __init__(self, **outcomes):
        self.outcomes, self.asked = outcomes, []

    def run(self, jobs):
        for position, job in reversed(list(enumerate(jobs))):
            self.asked.append(job.candidate.read_text())
            if (outcome := self.outcomes[self.asked[-1]]) is KeyboardInterrupt:
                raise KeyboardInterrupt
            yield position, outcome


def judge(folder, pool, tf32=None):
    run = Run(folder / "run", folder / "kb", folder / "run")
    run.judge(pool, Limits(), tf32, "a card")
    return run.summary()


def results(folder, name="eval_results.json"):
    return json.loads((folder / name).read_text())


def test_a_run_is_judged_in_the_problems_namespace(tmp_path, warm_pool):
    samples = {(1, 1, 0): RIGHT, (1, 2, 0): RIGHT.replace("* x", "* x.abs()"), (1, 2, 1): "def ("}
    make_run(tmp_path, samples, problems=4)
    summary = command("check-run", tmp_path / "run", "--problems", tmp_path / "kb", "--device=cpu")
    assert (summary["problems"], summary["correct"], summary["fast_p"]["0"]) == (4, 1, 0.25)
    [right], [wrong, broken] = results(tmp_path / "run").values()
    states = [(entry["compiled"], entry["correctness"]) for entry in (right, wrong, broken)]
    assert states == [(True, True), (True, False), (False, False)]
    assert right["runtime"] == right["runtime_stats"]["median"] > 0 and wrong["runtime"] == -1
    assert "correctness_issue" in wrong["metadata"] and "compilation_error" in broken["metadata"]


def test_scores_follow_kernelbench_and_leave_out_what_says_nothing(tmp_path):
    texts = {(1, 1, 0): "two", (1, 1, 1): "wrong", (1, 2, 0): "constant", (1, 2, 1): "two"}
    make_run(tmp_path, texts | {(1, 3, 0): "lost", (1, 4, 0): "wrong", (1, 4, 1): "two"})
    constant, lost = accepted(50.0, too_constant=True), JudgeFailure("the node died")
    pool = ScriptedPool(two=accepted(2.0), constant=constant, wrong=WRONG, lost=lost)
    summary = judge(tmp_path, pool)
    assert (summary["problems"], summary["not_judged"]) == (4, 1)
    assert summary["fast_p"] == {"0": 0.5, "1": 0.5, "1.5": 0.5, "2": 0.25}
    assert summary["geomean_speedup"] == pytest.approx(2.0)
    assert list(results(tmp_path / "run")) == ["1", "2", "4"]
    rates = results(tmp_path / "run", "pass_at_k_results.json")["averages"]
    assert rates == pytest.approx({"avg_pass@1": 2 / 3, "avg_pass@2": 1.0})
    times = results(tmp_path / "run", "baseline_time.json")["level1"]
    assert [stats["mean"] for stats in times.values()] == [2.0, 50.0, 0.0, 0.0, 0.0]


def test_a_second_run_judges_only_what_is_missing_or_changed(tmp_path):
    make_run(tmp_path, {(1, 1, 0): "a", (1, 2, 0): "b", (1, 3, 0): "c", (1, 4, 0): "d"})
    pool = ScriptedPool(a=KeyboardInterrupt, b=JudgeFailure("lost"), c=WRONG, d=accepted(2.0))
    assert judge(tmp_path, pool)["not_judged"] == 2
    assert list(results(tmp_path / "run")) == ["3", "4"]
    make_run(tmp_path, {(1, 3, 0): "e"})
    pool = ScriptedPool(**dict.fromkeys("abde", accepted(2.0)))
    assert (judge(tmp_path, pool)["correct"], pool.asked) == (4, ["e", "b", "a"])
    judge(tmp_path, pool, tf32=True)
    assert len(pool.asked) == 3 + 4


def test_results_from_elsewhere_are_never_replaced(tmp_path):
    make_run(tmp_path, {(1, 1, 0): "a"})
    judge(tmp_path, ScriptedPool(a=WRONG))
    mixed = json.dumps(results(tmp_path / "run") | {"2": [{"sample_id": 0, "metadata": {}}]})
    (tmp_path / "run" / "eval_results.json").write_text(mixed)
    with pytest.raises(BadInput, match="--out"):
        judge(tmp_path, ScriptedPool(a=WRONG))
    assert (tmp_path / "run" / "eval_results.json").read_text() == mixed


def test_each_of_several_levels_has_its_own_files(tmp_path):
    make_run(tmp_path, {(1, 1, 0): "a", (2, 1, 0): "b"})
    assert judge(tmp_path, ScriptedPool(a=WRONG, b=accepted(2.0)))["problems"] == 10
    entries = [results(tmp_path / "run" / f"level{level}")["1"][0] for level in (1, 2)]
    assert [entry["correctness"] for entry in entries] == [False, True]


@pytest.mark.parametrize(
    ("run", "problems", "cause"),
    [
        ("kb", "kb", "holds no files like"),
        ("none", "kb", "cannot read the folder"),
        ("run", "run", "no problems of level 1"),
        ("run", "kb", "no problem 9"),
    ],
)
def test_a_wrong_folder_is_named(tmp_path, run, problems, cause):
    make_run(tmp_path, {(1, 9, 0): "a"})
    refusal = command("check-run", tmp_path / run, "--problems", tmp_path / problems, status=2)
    assert cause in refusal["error"]
