"""A task and a written kernel as the job that the judge takes, and its answer."""

import re
from pathlib import Path

from kernelwright.agents.ledger import State
from kernelwright.agents.task import Task
from kernelwright.base.files import digest, home, write_cached
from kernelwright.judge.job import Job, Limits
from kernelwright.judge.verdict import Verdict
from kernelwright.runtime.program import Program

MOST_DETAIL = 2000  # characters
_OTHER_FRAMES = re.compile(r'^  File "(?!written_).*\n(?:    .*\n)*', re.MULTILINE)
_STATES: dict[str | None, State] = {"compile": "compile"}
_STATES |= dict.fromkeys(("runtime", "timeout", "limit"), "runtime")
# Weights are inputs too, so that the judge changes them on every call.
_PROBLEM = """\
import torch

from kernelwright.runtime.program import Program
from kernelwright.search.samples import random_inputs

REGION = {region!r}
if "ops.kernelwright." in REGION["reference"]:  # only then, since it imports Dynamo
    import kernelwright.runtime.recurrent
reference = Program("reference", REGION["reference"]).load()


class Model(torch.nn.Module):
    def forward(self, *inputs):
        return list(reference(*inputs))


def get_inputs():
    return list(random_inputs(REGION, torch.device(REGION["device"])))


def get_init_inputs():
    return []
"""
_CANDIDATE = """\
import torch

from kernelwright.runtime.program import Program
from kernelwright.runtime.strides import with_strides

STRIDES = {strides!r}
run = Program({name!r}, {launcher!r}).load()
{more}

class ModelNew(torch.nn.Module):
    def forward(self, *inputs):
        return list(run(*map(with_strides, inputs, STRIDES)))
"""


def _written(text: str) -> Path:
    return write_cached(home() / "generated" / f"judged_{digest(text)}.py", text)


def problem_file(task: Task) -> Path:
    return _written(_PROBLEM.format(region=task.region))


def candidate_file(task: Task, program: Program, more: str = "") -> Path:
    """``more`` is code that may wrap ``run``."""
    strides = [spec.strides for spec in task.inputs.values()]
    named = {"name": program.name, "launcher": program.launcher}
    return _written(_CANDIDATE.format(strides=strides, more=more, **named))


def job_for(task: Task, candidate: Path, seconds: float, timed: bool = False) -> Job:
    settings = task.region["settings"]
    tf32 = None if settings["conv_tf32"] > settings["matmul_tf32"] else settings["matmul_tf32"]
    return Job(problem_file(task), candidate, timed=timed, tf32=tf32, limits=Limits(seconds))


def fault_in(verdict: Verdict) -> tuple[State, str]:
    """Of a rejection, with what its writer is told: of a traceback, only the kernel's frames."""
    detail = f"{verdict.reason}\n{_OTHER_FRAMES.sub('', verdict.log)[-MOST_DETAIL:]}".strip()
    return _STATES.get(verdict.fault, "mismatch"), detail
