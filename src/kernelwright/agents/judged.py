"""A task and a written kernel as the two files that the judge takes."""

from pathlib import Path

from kernelwright.agents.task import Task
from kernelwright.base.files import digest, home, write_atomically
from kernelwright.runtime.program import Program

# Weights are inputs too, so that the judge changes them on every call.
_PROBLEM = """\
import torch

import kernelwright.runtime.recurrent
from kernelwright.runtime.program import Program
from kernelwright.search.samples import random_inputs

REGION = {region!r}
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

from kernelwright.runtime.operators import with_strides
from kernelwright.runtime.program import Program

STRIDES = {strides!r}
run = Program({name!r}, {launcher!r}).load()


class ModelNew(torch.nn.Module):
    def forward(self, *inputs):
        return list(run(*map(with_strides, inputs, STRIDES)))
"""


def _written(text: str) -> Path:
    path = home() / "generated" / f"judged_{digest(text)}.py"
    write_atomically({path: text})
    return path


def problem_file(task: Task) -> Path:
    return _written(_PROBLEM.format(region=task.region))


def candidate_file(task: Task, program: Program) -> Path:
    strides = [spec.strides for spec in task.inputs.values()]
    return _written(
        _CANDIDATE.format(strides=strides, name=program.name, launcher=program.launcher)
    )
