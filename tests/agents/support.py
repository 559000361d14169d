"""Scripted stand-ins for a model and for the evaluator. No reply here is a real model's."""

import re
from dataclasses import asdict, replace

from kernelwright.agents.chat import Reply
from kernelwright.agents.ledger import Evaluation, Ledger
from kernelwright.agents.loop import Loop
from kernelwright.agents.settings import CHANNELS, Switches
from kernelwright.agents.task import Task
from kernelwright.base.settings import Settings
from kernelwright.base.tensors import TensorSpec
from kernelwright.runtime.program import Program

_BODY = "(x, weight):\n    return (torch.relu(x * weight + 1),)\n"
CPP_KERNEL = '''\
import torch

CHUNK = 64
PARAMETERS = {"CHUNK": [64, 256]}
SOURCE = """
extern "C" void kernel(const float* x, const float* weight, float* y, long long count) {
    for (long long first = 0; first < count; first += CHUNK)
        for (long long at = first; at < first + CHUNK && at < count; ++at) {
            float value = x[at] * weight[at] + 1;
            y[at] = value < 0 ? 0 : value;
        }
}
"""
kernel = CppKernel("kernel", f"#define CHUNK {CHUNK}\\n" + SOURCE)


def run(x, weight):
    y = torch.empty_like(x)
    kernel(x, weight, y, x.numel())
    return (y,)
'''
TRITON_KERNEL = """\
import torch
import triton
import triton.language as tl

BLOCK = 1024
PARAMETERS = {"BLOCK": [512, 1024]}


@triton.jit
def kernel(x, weight, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count) * tl.load(weight + at, at < count) + 1
    tl.store(y + at, tl.where(value < 0, 0, value), at < count)


def run(x, weight):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), BLOCK),)](x, weight, y, x.numel(), BLOCK=BLOCK)
    return (y,)
"""


def small_task(device="cpu", **changes):
    """The kernels above solve it. Its times are made up. It is put into the store."""
    spec, on_card = asdict(TensorSpec.dense((9, 200), "float32")), str(device) != "cpu"
    region = {"reference": f"def reference{_BODY}", "inputs": {"x": spec, "weight": spec}}
    region |= {"outputs": [spec], "sampling": {}, "device": str(device), "threads": 1}
    task = Task(
        key="0" * 24,
        name="relu_000000",
        operations=["mul", "add", "relu"],
        region=region | {"settings": asdict(Settings())},
        uses=1,
        card="a card" if on_card else "a CPU",
        capability=90 * on_card,
        device_time=False,
        floor_ms=0.1,
        bound="memory",
        moved_bytes=21600,
        flops=0,
        best=asdict(Program("library", f"def library{_BODY}")),
        best_name="library",
        best_ms=1.0,
        start=f"import torch\n\n\ndef run{_BODY}",
        start_ms=1.0,
        feedback={"static": "the start's static report", "profile": "the start's profile report"},
        bottleneck="memory",
    )
    Ledger().add_task(task := replace(task, **changes))
    return task


def kernel(outcome, tag=0):
    """A reply whose kernel the scripted evaluator finds to take so many ms, or to be in a state."""
    return f"Here it is.\n```python\nOUTCOME = {outcome!r}\n\n\ndef run():\n    return {tag!r}\n```"


class ScriptedEvaluator:
    def __init__(self):
        self.sources = []

    def evaluate(self, task, source, trials=1):
        self.sources.append(source)
        outcome = re.search(r"OUTCOME = '?([\w.]+)", source)[1]
        said = {name: f"the {name} report of {outcome}" for name in CHANNELS}
        if outcome.isalpha():
            return Evaluation(
                outcome, f"a {outcome} fault", source, feedback={"debug": said["debug"]}
            )
        return Evaluation("correct", "", source, float(outcome), {}, said, "memory")


class ScriptedChat:
    """By role, a list of replies or errors, or a function of the prompt. It keeps each call."""

    def __init__(self, **scripts):
        self.scripts, self.calls, self._records = scripts, [], {}

    def ask(self, role, system, prompt, label, temperature=None):
        if label not in self._records:
            self.calls.append({"role": role, "system": system, "prompt": prompt, "label": label})
            script = self.scripts[role]
            reply = script(prompt) if callable(script) else script.pop(0)
            if isinstance(reply, BaseException):
                raise reply
            self._records[label] = reply if isinstance(reply, Reply) else Reply(reply, tokens=10)
        return self._records[label]

    def prompts(self, role):
        return [call["prompt"] for call in self.calls if call["role"] == role]


def scripted_loop(chat, switches=None, task=None, run="run", **more):
    given = ScriptedEvaluator(), Ledger(), switches or Switches(), "cpp", run
    return Loop(task or small_task(), chat, *given, **more)
