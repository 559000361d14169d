"""Tasks within the reach of a model of 135M parameters, with real rewards."""

import ast
import itertools
import random
from collections.abc import Iterator, Sequence

import torch

from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.task import Task
from kernelwright.base.target import Target
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.search.models.prior import prior
from kernelwright.training.course import Course
from kernelwright.training.data.plain import plain_region
from kernelwright.training.data.solving import task_for
from kernelwright.training.grading import Grade, Grader
from kernelwright.training.records import Exercise, Messages, Question

_FUNCTIONS, _PAIRED = ("abs", "sin", "cos", "erf", "sigmoid"), ("maximum", "minimum")
_KERNEL = """\
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x_ptr, y_ptr, out_ptr, count):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    x, y = tl.load(x_ptr + at, at < count), tl.load(y_ptr + at, at < count)
    tl.store(out_ptr + at, {}, at < count)


def run(x, y):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 256),)](x, y, out, x.numel())
    return (out,)
"""
_EXAMPLE = (
    ("system", "You translate one line of PyTorch into Triton. Reply with the line alone."),
    ("user", "torch.exp(torch.log(x) + torch.sqrt(y))"),
    ("assistant", "tl.exp(tl.log(x) + tl.sqrt(y))"),
)
SKILLS = [
    Skill(name=name, description=text, direction="instructions", body=text, status="starter")
    for name, text in {
        "prefix": "Write tl in place of torch.",
        "copy": "Keep the numbers and the operators.",
        "tiles": "Use larger tiles.",
        "stages": "Add a pipeline stage.",
    }.items()
]
_FORECASTING = (
    (
        "system",
        "Forecast a new schedule's speedup. The bins end at 0.25, 0.5, 0.71, 1, 1.41, 2, 4 and "
        "infinity. Reply with a list of 8 weights.",
    ),
    # Made up, to show the form. After a single example, the model learns only to repeat it.
    ("user", "Present: warps(4)\nNew: warps(8)"),
    ("assistant", "[1,0,2,1,7,0,3,0]"),
    ("user", "Present: swap\nNew: -"),
    ("assistant", "[0,8,1,3,0,2,0,1]"),
    ("user", "Present: pipeline(3)\nNew: pipeline(2)"),
    ("assistant", "[2,1,6,0,1,0,1,3]"),
)


class _Line(torch.nn.Module):
    def __init__(self, line: str) -> None:
        super().__init__()
        self.function = eval(f"lambda x, y: {line}", {"torch": torch})

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.function(x, y)


def _lines() -> Iterator[str]:
    for one, other, sign in itertools.product(_FUNCTIONS, _FUNCTIONS, "+-*"):
        yield f"torch.{one}(x) {sign} torch.{other}(y)"
        yield f"torch.{one}(torch.{other}(x) {sign} y)"
    for one, paired, sign in itertools.product(_FUNCTIONS, _PAIRED, "+-*"):
        yield f"torch.{paired}(torch.{one}(x), y) {sign} 2"
        yield f"torch.{one}(torch.{paired}(x, y {sign} 3))"


def line_exercises(count: int) -> list[Exercise]:
    """Each one's program is its line of PyTorch."""
    found, card, inputs = [], Target.named("sm_90"), [torch.empty(300), torch.empty(300)]
    for line in random.Random(0).sample([*_lines()], count):
        task = task_for(plain_region(to_aten(_Line(line), inputs)), card, torch.device("cpu"))
        found.append(Exercise(program=line, task=task))
    return found


class OneLine(Course):
    """The model writes the one line of a kernel that does its arithmetic."""

    def __init__(self, grader: Grader, exercises: Sequence[Exercise]) -> None:
        super().__init__(grader)
        self._lines = {each.task.id: each.program for each in exercises}

    def writing(
        self, task: Task, skills: Sequence[Skill] = (), earlier: Grade | None = None
    ) -> Messages:
        said = [each.body for each in skills]
        said += ["That was wrong. Try again."] * bool(earlier and not earlier.is_correct)
        return (*_EXAMPLE, ("user", "\n".join([*said, self._lines[task.id]])))

    def selecting(self, task: Task, skills: Sequence[Skill]) -> Messages:
        menu = ", ".join(sorted(each.name for each in skills))
        question = f"Name one of these hints: {menu}. The task: {self._lines[task.id]}"
        return ("system", "Reply with one word."), ("user", question)

    def source_in(self, task: Task, reply: str) -> str | None:
        """The judge is spared what is no expression in the kernel's names."""
        try:
            line = ast.parse(reply.strip(), mode="eval")
        except (SyntaxError, ValueError):
            return None
        names = {node.id for node in ast.walk(line) if isinstance(node, ast.Name)}
        return _KERNEL.format(ast.unparse(line)) if names == {"tl", "x", "y"} else None


def forecast_questions() -> list[Question]:
    """From the cost model's prior: each schedule that was timed, against the fastest before it."""
    found, best = [], dict[str, tuple[str, float]]()
    for trial in prior():
        if trial.ms and (known := best.get(trial.group)):
            present, new = ({*each.split()} for each in (known[0], trial.candidate))
            only = (" ".join(sorted(steps)) or "-" for steps in (present - new, new - present))
            asked = *_FORECASTING, ("user", "Present: {}\nNew: {}".format(*only))
            found.append(Question(program=trial.group, messages=asked, speedup=known[1] / trial.ms))
        if trial.ms and trial.ms < best.get(trial.group, ("", torch.inf))[1]:
            best[trial.group] = trial.candidate, trial.ms
    return random.Random(0).sample(found, len(found))
