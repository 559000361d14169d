"""With the real judge and the real worker."""

import subprocess
import sys

import pytest

from kernelwright.agents import form, judged
from kernelwright.agents.evaluator import Evaluator
from tests.agents.support import CPP_KERNEL, TRITON_KERNEL, small_task

CUDA_KERNEL = '''\
import torch

WARPS = 2
PARAMETERS = {"WARPS": [2, 8]}
kernel = CudaKernel("kernel", 0, """
extern "C" __global__ void kernel(const float* x, const float* weight, float* y, long long count) {
    long long at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= count) return;
    float value = x[at] * weight[at] + 1;
    y[at] = value < 0 ? 0 : value;
}""", 90)


def run(x, weight):
    y = torch.empty_like(x)
    kernel[(-(-x.numel() // (32 * WARPS)),)](x, weight, y, x.numel(), num_warps=WARPS)
    return y
'''


@pytest.fixture(scope="module")
def evaluator():
    with Evaluator() as started:
        yield started


def test_each_state_comes_with_its_reason(evaluator):
    broken = {
        "expected": ("compile", CPP_KERNEL.replace("float value", "float float(value")),
        "ZeroDivisionError": ("runtime", CPP_KERNEL.replace("x.numel()", "1 // 0")),
        "float64": ("mismatch", CPP_KERNEL.replace("value < 0 ? 0 : value", "value")),
        "may be imported": ("compile", "import os\n" + CPP_KERNEL),
        "needs a GPU": ("compile", CUDA_KERNEL),
    }
    for reason, (state, source) in broken.items():
        found = evaluator.evaluate(small_task(), source)
        assert (found.state, found.ms) == (state, None) and reason in found.feedback["debug"]
        assert "runner.py" not in found.detail


def test_a_right_kernel_is_timed_and_profiled(evaluator):
    found = evaluator.evaluate(task := small_task(), CPP_KERNEL)
    assert (found.state, found.parameters) == ("correct", {"CHUNK": 64}) and found.ms > 0
    assert "aten::empty" in found.feedback["profile"] and "2 for" in found.feedback["static"]
    assert found.bottleneck == task.bound


def test_numbers_that_are_faster_but_wrong_are_not_taken(evaluator, monkeypatch):
    source = CPP_KERNEL.replace("[64, 256]", "[64, 128, 256]")
    source = source.replace("x.numel())", "x.numel() - (CHUNK == 256))")
    times = {64: 3.0, 128: 2.0, 256: 1.0}

    def made_up(task, program):
        return next(ms for size, ms in times.items() if f"\nCHUNK = {size}\n" in program.launcher)

    monkeypatch.setattr(evaluator, "time", made_up)
    found = evaluator.evaluate(small_task(), source, trials=5)
    assert (found.state, found.ms, found.parameters) == ("correct", 2.0, {"CHUNK": 128})
    assert form.declared(found.source)[0] == found.parameters


def test_triton_is_timed_only_on_a_card(evaluator, device):
    found = evaluator.evaluate(small_task(device), TRITON_KERNEL, trials=2)
    assert found.state == "correct" and (found.ms is not None) == (device.type == "cuda")
    assert device.type == "cpu" or "registers" in found.feedback["profile"]


@pytest.mark.gpu
def test_cuda_in_a_graph_and_afresh(evaluator):
    task = small_task("cuda:0", device_time=True)
    found = evaluator.evaluate(task, CUDA_KERNEL, trials=2)
    assert found.state == "correct" and "- kernel: 1 x" in found.feedback["profile"], found.detail
    ms, gain = evaluator.afresh(task, found.source)
    assert ms > 0 and gain.low <= gain.median <= gain.high


def test_a_job_imports_neither_dynamo_nor_the_compiler():
    """Each candidate has a new process, where that would take longer than judging it."""
    task = small_task()
    candidate = judged.candidate_file(task, form.as_program(task.name, TRITON_KERNEL))
    script = "import runpy, sys; [*map(runpy.run_path, sys.argv[1:])]; print(*sys.modules)"
    command = [sys.executable, "-c", script, judged.problem_file(task), candidate]
    modules = subprocess.check_output(command, text=True).split()
    assert {"torch._dynamo", "kernelwright.compiler"}.isdisjoint(modules)
