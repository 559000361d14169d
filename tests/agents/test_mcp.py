"""The server, through the SDK's own client."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading

import pytest
from mcp import Client, StdioServerParameters

from kernelwright.agents.evaluator import Evaluator
from kernelwright.agents.outside import server
from kernelwright.agents.outside.server import server_of
from kernelwright.judge.workers import WorkerStopped
from tests.agents.support import ScriptedEvaluator, kernel, small_task

# The library pads the one channel to a whole vector, so a plain loop is several times faster.
PROBLEM = """\
import os

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.smooth = torch.nn.Conv1d(1, 1, 3, bias=False)
        print("chatter")
        os.write(1, b"more chatter\\n")

    def forward(self, x):
        return self.smooth(x).relu()


def get_inputs():
    return [torch.randn(2, 1, 50_000)]
"""
KERNEL = '''\
import torch

kernel = CppKernel("kernel", """
extern "C" void kernel(const float* x, const float* w, float* __restrict y, long long count) {
    for (int row = 0; row < 2; ++row, x += count + 2, y += count)
        for (long long at = 0; at < count; ++at) {
            float value = x[at] * w[0] + x[at + 1] * w[1] + x[at + 2] * w[2];
            y[at] = value < 0 ? 0 : value;
        }
}""")


def run(x, weight):
    y = x.new_empty(2, 1, x.shape[2] - 2)
    kernel(x, weight, y, y.shape[2])
    return (y,)
'''
WITHOUT_KERNELWRIGHT = """\
import sys

sys.modules["kernelwright"] = None
import torch
from model_new import ModelNew

model, x = ModelNew(), torch.randn(2, 1, 50_000)
with torch.no_grad():
    torch.testing.assert_close(model(x), torch.conv1d(x, model.smooth.weight).relu())
"""


async def called(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content[0].text
    return result.structured_content


async def refusal(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error
    return result.content[0].text


@contextlib.asynccontextmanager
async def over_stdio():
    """Nothing but the protocol may arrive."""
    command, strays = {"command": sys.executable, "args": ["-m", "kernelwright", "mcp"]}, []

    async def note(message):
        strays.extend([message] * isinstance(message, Exception))

    started = StdioServerParameters(**command, env=dict(os.environ))
    async with Client(started, message_handler=note) as client:
        yield client
    assert not strays


def test_over_stdio_a_model_may_print_and_crash(tmp_path):
    problem, task = tmp_path / "my model.py", small_task()
    problem.write_text(PROBLEM.replace("return [torch.randn(2, 1, 50_000)]", "os._exit(3)"))

    async def converse():
        async with over_stdio() as client:
            said = await refusal(client, "profile", problem=str(problem), device="cpu")
            assert "exit status 3" in said and "more chatter" in said
            assert (await called(client, "next_task", task=task.id))["kernel"] == task.start

    asyncio.run(converse())


@pytest.mark.parametrize("is_apart", [False, pytest.param(True, marks=pytest.mark.long)])
def test_from_a_model_to_its_export(is_apart, without_new_processes, tmp_path):
    (problem := tmp_path / "my model.py").write_text(PROBLEM, encoding="utf-8")
    out = tmp_path / "out"
    if not is_apart:
        without_new_processes(server)

    async def converse():
        async with over_stdio() if is_apart else Client(server_of(Evaluator())) as client:
            await called(client, "profile", problem=str(problem), budget=0, device="cpu")
            offer = await called(client, "next_task")
            assert "aten.conv1d" in offer["prompt"]
            kernels = []
            for source in (KERNEL.replace("w[2]", "w[1]"), KERNEL):
                given = {"task": offer["standing"]["task"], "source": source}
                kernels += (await called(client, "submit", **given))["kernels"]
            return kernels, await called(client, "export", out=str(out))

    (wrong, right), exported = asyncio.run(converse())
    assert (wrong["state"], right["state"]) == ("mismatch", "correct")
    (written,) = exported["written"]
    assert exported["verified"] and written["attempt"] == right["attempt"]
    assert written["is_used"] == ("__restrict y" in (out / "model_new.py").read_text())
    subprocess.run([sys.executable, "-c", WITHOUT_KERNELWRIGHT], cwd=out, check=True)


def test_results_have_both_forms_and_errors_their_reason():
    task = small_task()

    async def converse():
        async with Client(server_of(Evaluator())) as client:
            tools = (await client.list_tools()).tools
            assert [t.name for t in tools] == ["profile", "next_task", "skills", "submit", "export"]
            assert all(tool.description and tool.output_schema for tool in tools)
            assert "run profile first" in await refusal(client, "next_task")
            assert "no task 'x'" in await refusal(client, "submit", task="x", source="")
            assert "trials" in await refusal(client, "submit", task=task.id, source="", trials=0)
            offer = await client.call_tool("next_task", {"task": task.id})
            assert offer.structured_content["prompt"] in offer.content[0].text

    asyncio.run(converse())


class SlowEvaluator(ScriptedEvaluator):
    """It works on its first kernel until it is closed."""

    def __init__(self):
        super().__init__()
        self.began, self.closed = threading.Event(), threading.Event()

    def evaluate(self, task, source, trials=1):
        if not self.began.is_set():
            self.began.set()
            self.closed.wait(30)
            raise WorkerStopped("stopped")
        return super().evaluate(task, source, trials)

    def close(self):
        self.closed.set()


@pytest.mark.filterwarnings("ignore:ping")
def test_heavy_steps_take_turns_beside_pings_and_can_be_cancelled():
    task, evaluator, queued = small_task(), SlowEvaluator(), asyncio.Event()

    async def hear(progress, total, message):
        if message == "waiting for its turn":
            queued.set()

    async def converse():
        async with Client(server_of(evaluator), mode="legacy") as client, asyncio.timeout(20):
            given = [{"task": task.id, "source": kernel(ms).partition("\n")[2]} for ms in (2, 3)]
            first = asyncio.create_task(client.call_tool("submit", given[0]))
            await asyncio.to_thread(evaluator.began.wait, 20)
            second = asyncio.create_task(client.call_tool("submit", given[1], None, hear))
            await queued.wait()
            await client.send_ping()
            await called(client, "skills", query="relu")
            assert not evaluator.sources
            first.cancel()
            assert (await second).structured_content["kernels"][0]["ms"] == 3

    asyncio.run(converse())
    assert evaluator.closed.is_set()
