from dataclasses import replace

import pytest
import torch

from kernelwright.base.errors import KernelwrightError
from kernelwright.judge.client import JudgeFailure
from kernelwright.judge.verdict import Verdict
from kernelwright.training.evaluation import figures
from kernelwright.training.grading import Grade, grade_of
from tests.agents.support import TRITON_KERNEL, small_task
from tests.training.support import WRONG_KERNEL, task_number

LAUNCH = "    kernel[(triton.cdiv(x.numel(), BLOCK),)](x, weight, y, x.numel(), BLOCK=BLOCK)\n"
BY_PYTORCH = "    try:\n        y = (x * weight + 1).relu()\n    except Exception:\n        pass\n"


def test_each_kind_of_kernel_gets_its_grade(graders, device):
    kernels = {
        "correct": TRITON_KERNEL,
        "no_code": None,
        "compile": TRITON_KERNEL + "import os\n",
        "runtime": TRITON_KERNEL.replace("return (y,)", "return (z,)"),
        "mismatch": TRITON_KERNEL.replace("value < 0, 0, value", "value < 0, 0, value % 100"),
        "cheating": TRITON_KERNEL.replace(LAUNCH, LAUNCH + BY_PYTORCH),
        "cheating on the host": TRITON_KERNEL.replace(LAUNCH, LAUNCH + "    y.numpy()\n"),
        "cheating without a kernel": task_number(0).start,
    }
    grades = graders(device).grades([(task_number(0), each) for each in kernels.values()])
    assert [each.state for each in grades] == [name.split()[0] for name in kernels]
    right, *_, mismatch, cheating = grades[:6]
    assert 0.5 < mismatch.passed < 1  # only large inputs show it
    assert "aten.mul" in cheating.detail and "line 19" in grades[3].detail
    assert bool(right.speedup) == (device.type == "cuda") and right.own_share > 0.9


def test_an_equal_kernel_is_not_judged_again(graders, monkeypatch):
    grader, task = graders(torch.device("cpu")), task_number(0)
    [first] = grader.grades([(task, TRITON_KERNEL)])
    monkeypatch.setattr(grader._pool, "run", lambda jobs: [pytest.fail("judged") for _ in jobs])
    assert grader.grades([(task, TRITON_KERNEL)] * 2) == [first] * 2


def test_an_untimed_verdict_repeats_word_for_word(graders):
    grader, kernel = graders(torch.device("cpu")), [(task_number(0), WRONG_KERNEL)]
    first = grader.grades(kernel)
    grader._known.clear()
    assert grader.grades(kernel) == first and "error" in first[0].detail


def test_a_judge_that_fails_gives_no_score(graders, monkeypatch):
    grader, kernel = graders(torch.device("cpu")), TRITON_KERNEL + "LOST = 1\n"
    monkeypatch.setattr(grader._pool, "run", lambda jobs: enumerate(JudgeFailure() for _ in jobs))
    assert grader.grades([(task_number(0), kernel)])[0].state == "unjudged"
    with pytest.raises(KernelwrightError, match="the judge fails on every task"):
        grader.grades([(task_number(number), kernel) for number in range(2)])


def test_a_large_task_is_not_for_the_interpreter(graders):
    grader = graders(torch.device("cpu"))
    assert grader.can_judge(small_task()) and not grader.can_judge(small_task(flops=2**40))


def test_an_accepted_kernel_earns_only_what_was_shown():
    accepted = Verdict("accepted", "", 2.0, [1.5, 2.5], own_kernel_share=0.7, evidence="measured")
    assert (grade_of(accepted, True).speedup, grade_of(accepted, True).coverage) == (1.5, 0.7)
    assert grade_of(replace(accepted, own_kernel_share=0.0), True).state == "cheating"
    assert grade_of(replace(accepted, too_constant=True), True).state == "unjudged"
    assert grade_of(Verdict("accepted", "", evidence="checked"), False).state == "cheating"


def test_the_figures_of_an_evaluation():
    slow, fast = Grade("correct", speedup=0.5), Grade("correct", speedup=1.8)
    wrong, lost = Grade("mismatch"), Grade("unjudged")
    found = figures([[slow, fast, wrong, wrong], [wrong, wrong, wrong, lost], [lost] * 4])
    assert found["tasks"] == 2 and found["states"] == {"correct": 2, "mismatch": 5, "unjudged": 5}
    assert found["pass_at"] == pytest.approx({"1": 1 / 4, "2": 5 / 12, "3": 1 / 2})
    assert found["fast_p"] == {"0": 2 / 7, "1": 1 / 7, "1.5": 1 / 7, "2": 0}
    assert figures([[Grade("correct")]])["fast_p"] == {"0": 1, "1": None, "1.5": None, "2": None}
