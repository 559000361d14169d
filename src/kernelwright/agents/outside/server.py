"""The steps as the tools of an MCP server."""

import asyncio
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent, ToolAnnotations
from pydantic import Field

from kernelwright.agents.directions import DIRECTIONS
from kernelwright.agents.evaluator import Evaluator
from kernelwright.agents.outside import apart, assignments, submissions
from kernelwright.agents.outside.apart import Json, answer
from kernelwright.agents.outside.results import Assignment, Export, Profile, Skills, Submission
from kernelwright.agents.settings import Switches
from kernelwright.base.errors import describe
from kernelwright.base.version import VERSION
from kernelwright.judge.workers import Worker, WorkerError
from kernelwright.optimizer.steps import PRECISIONS

INSTRUCTIONS = """\
Kernelwright makes a PyTorch model faster, and you write the kernels that its generator cannot.
1. profile the model once. That lists the regions that are furthest from the hardware's limit.
2. next_task gives one of them, with the rules, the best kernel so far and its measurements.
3. Write a faster module, and submit it. Repair it if it is rejected. skills has techniques.
4. Repeat from 2 while there is something to gain, and then export.
Choose the structure and declare ranges in PARAMETERS: the tuner picks the numbers. Report a
kernel's gain only from the field afresh, and the model's only from export. profile and export can
take minutes. Everything is stored, so work goes on after a restart."""
HEARTBEAT_SECONDS = 5  # many clients wait for as long as they hear of progress

Problem = Annotated[
    str | None, Field(description="A profiled problem's name or file. Default: the latest.")
]
Count = Annotated[int, Field(ge=1)]
Size = Annotated[int | None, Field(ge=1, description="For a model's name only.")]


def _result(found: Json) -> CallToolResult:
    if "error" in found:
        raise ToolError(found["error"])
    text = TextContent(type="text", text=found["text"])
    return CallToolResult(content=[text], structured_content=found["fields"])


class Tools:
    """Their docstrings are what a client's model reads."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._worker = evaluator, Worker(apart.__name__)
        self._thread = ThreadPoolExecutor(1)  # one step's work would show in another's timings

    async def _in_turn(
        self, context: Context, work: Callable[[], Json], stop: Callable[[], None]
    ) -> CallToolResult:
        """``stop`` ends the work if the client cancels or leaves."""
        job = self._thread.submit(work)
        waiting = asyncio.wrap_future(job)
        try:
            for seconds in itertools.count(0, HEARTBEAT_SECONDS):
                state = "working" if job.running() else "waiting for its turn"
                await context.report_progress(seconds, message=state)
                if (await asyncio.wait([waiting], timeout=HEARTBEAT_SECONDS))[0]:
                    break
        finally:
            if not (job.cancel() or job.done()):
                stop()
            waiting.cancel()
        return _result(waiting.result())

    async def _apart(self, context: Context, step: str, **arguments: Any) -> CallToolResult:
        """A new process each time, since a model may print, crash, or change PyTorch's flags."""

        def work() -> Json:
            try:
                return self._worker.call(step, threading.TIMEOUT_MAX, **arguments)
            except WorkerError as error:
                return {"error": f"{step} failed: {describe(error)}"}
            finally:
                self._worker.stop()

        return await self._in_turn(context, work, self._worker.stop)

    async def profile(
        self,
        context: Context,
        problem: Annotated[
            str,
            Field(
                description="The absolute path of a Python file with Model and get_inputs, of a "
                ".pt2 file or of a checkpoint's folder; or timm:NAME, or transformers:NAME."
            ),
        ],
        budget: Annotated[float, Field(description="Seconds for the generator's search.")] = 60.0,
        regions: Annotated[Count, Field(description="The most tasks to make.")] = 5,
        device: Annotated[
            str | None, Field(description="cpu, cuda or cuda:N. Default: a GPU, if any.")
        ] = None,
        tf32: Annotated[
            bool | None,
            Field(description="Allow TF32 everywhere, or nowhere. Default: in convolutions."),
        ] = None,
        precision: Annotated[
            str | None,
            Field(description=f"Only if the user accepts less accuracy: {', '.join(PRECISIONS)}."),
        ] = None,
        frozen: Annotated[bool, Field(description="The weights will never change.")] = False,
        batch: Size = None,
        length: Size = None,
        dtype: Annotated[
            str | None, Field(description="For a model's name: float32, bfloat16 or float16.")
        ] = None,
        random_weights: Annotated[bool, Field(description="Download no weights.")] = False,
    ) -> Annotated[CallToolResult, Profile]:
        """Run the generator's search on a model, and list the regions that it leaves furthest
        from their floor, as tasks. Call this first. It runs the model's code, and takes minutes."""
        options = {"budget": budget, "precision": precision, "frozen": frozen}
        example = {"batch": batch, "length": length, "dtype": dtype}
        return await self._apart(
            context,
            "profile",
            problem=problem,
            options=options,
            example=example | {"random_weights": random_weights},
            device=device,
            tf32=tf32,
            regions=regions,
        )

    def next_task(
        self,
        task: Annotated[
            str | None, Field(description="A task's id. Default: the one with the most to gain.")
        ] = None,
        language: Annotated[
            str | None, Field(description="On a GPU, triton (the default) or cuda. Otherwise cpp.")
        ] = None,
        problem: Problem = None,
    ) -> Annotated[CallToolResult, Assignment]:
        """Get a task: the rules, the reference, the time to beat, the best correct kernel so far
        with its measurements, a direction to try, and skills that may apply."""
        return _result(answer(lambda: assignments.next_task(problem, task, language)))

    def skills(
        self,
        query: Annotated[str, Field(description="A few keywords, or the name of one skill.")],
        task: Annotated[
            str | None, Field(description="A task's id, for only the skills that apply to it.")
        ] = None,
    ) -> Annotated[CallToolResult, Skills]:
        """Search the library of techniques that have made kernels faster."""
        return _result(answer(lambda: assignments.skills(query, task)))

    async def submit(
        self,
        context: Context,
        task: Annotated[str, Field(description="The task's id.")],
        source: Annotated[str, Field(description="The text of a Python module that defines run.")],
        direction: Annotated[
            str | None, Field(description=f"The kind of change: {', '.join(DIRECTIONS)}.")
        ] = None,
        trials: Annotated[
            Count, Field(description="How many combinations of PARAMETERS to time.")
        ] = Switches.trials,
    ) -> Annotated[CallToolResult, Submission]:
        """Have a kernel judged against float64, tuned, timed and recorded. A rejected kernel is no
        tool error: its state is compile, runtime or mismatch, and its reason says what to repair.
        The code runs with the user's rights."""
        given = self._evaluator, task, {"the kernel": source}, direction, trials
        return await self._in_turn(
            context, lambda: answer(lambda: submissions.submit(*given)), self._evaluator.close
        )

    async def export(
        self,
        context: Context,
        out: Annotated[str, Field(description="The absolute path of the folder to write.")],
        problem: Problem = None,
    ) -> Annotated[CallToolResult, Export]:
        """Verify and time the whole model, and write model_new.py with its report. Submitted
        kernels stay only if the model gets faster. Call this last. It takes minutes."""
        return await self._apart(context, "export", out=out, problem=problem)


def server_of(evaluator: Evaluator) -> MCPServer:
    server = MCPServer(
        "kernelwright", instructions=INSTRUCTIONS, version=VERSION, log_level="WARNING"
    )
    tools = Tools(evaluator)
    for tool in (tools.profile, tools.next_task, tools.skills, tools.submit, tools.export):
        server.add_tool(tool, annotations=ToolAnnotations(read_only_hint=tool == tools.skills))
    return server


def serve() -> None:
    """Until the client closes stdin. Meanwhile the SDK sends all other output to stderr."""
    with Evaluator() as evaluator:
        server_of(evaluator).run("stdio")
