"""Optimizes a SOL-ExecBench or flashinfer-bench definition into a solution of theirs."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pprint import pformat
from typing import Any

import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.files import digest, import_source, write_atomically
from kernelwright.base.memory import host_memory_capped
from kernelwright.base.progress import progress
from kernelwright.base.records import read_record
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.version import VERSION
from kernelwright.compiler.graph.printer import Names
from kernelwright.judge.formats.definition import Definition, Dialect, Workload
from kernelwright.judge.formats.solution import Solution
from kernelwright.judge.formats.task import Task
from kernelwright.judge.problem import blamed_on_user
from kernelwright.optimizer.export import build_export, check_destination, export_text
from kernelwright.optimizer.job import Job, Options
from kernelwright.optimizer.origin import Origin
from kernelwright.optimizer.pipeline import run_pipeline
from kernelwright.optimizer.plan import Plan
from kernelwright.optimizer.report import Report
from kernelwright.search.workshop import Workshop

FORMAT = 1
AUTHOR = "kernelwright"
_MODEL = """

import torch as {torch}


class {name}({torch}.nn.Module):
    def forward(self, *inputs):
        return run(*inputs)
"""
_ENTRY = '''\
# Written by Kernelwright {version} (solution format {format}).
import functools
import importlib

import torch

# By the inputs' shapes and the scalars' values, the file that holds the plan for them.
PLANS = {plans}


@functools.cache
def load(name):
    module = importlib.import_module(f"{{__package__}}.{{name}}" if __package__ else name)
    return module.run if name == "reference" else module.ModelNew()


@torch.no_grad()  # as when it was planned
def run(*inputs):
    """Inputs that were not among the workloads go to the reference."""
    key = tuple(tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in inputs)
    return load(PLANS.get(key, "reference"))(*inputs)
'''


@dataclass(frozen=True)
class Solver:
    definition: Definition
    device: torch.device
    options: Options
    tf32: bool | None
    workshop: Workshop

    def solve(self, workloads: Sequence[Workload], dialect: Dialect, out: Path) -> dict[str, Any]:
        """Writes the solution, with a plan for each distinct workload, and returns a summary."""
        _check_ours(out)
        tasks = [Task.of(self.definition, workload) for workload in workloads]
        allowed = (False, True) if self.tf32 is None else (self.tf32, self.tf32)
        Settings(*allowed, cudnn_benchmark=True).apply()
        origin = self._origin()
        sources = {"reference.py": self.definition.reference}
        files: dict[tuple[Any, ...], str] = {}
        outcomes: dict[tuple[Any, ...], tuple[list[Plan], Report]] = {}
        rows = []
        for number, (workload, task) in enumerate(zip(workloads, tasks, strict=True), 1):
            progress(f"workload {number} of {len(tasks)}: {workload.uuid}")
            with host_memory_capped() if self.device.type == "cpu" else contextlib.nullcontext():
                inputs = self._inputs(task)
                key = tuple(tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in inputs)
                if key not in outcomes:
                    outcomes[key] = self._optimize(origin, inputs)
            plans, report = outcomes[key]
            if any(plan.graphs for plan in plans):
                name = files.setdefault(key, f"workload_{number}")
                sources[f"{name}.py"] = export_text(origin, plans)
            kept = ("plan", "evidence", "speedup", "best_peer", "summary")
            rows.append({"uuid": workload.uuid} | {name: report[name] for name in kept})
            if report["search"]["interrupted"]:
                break
        entry = _ENTRY.format(version=VERSION, format=FORMAT, plans=pformat(files, width=90))
        solution = self._solution({"main.py": entry} | sources, dialect)
        hardware = Target.of(self.device).name
        description = (
            f"Written by Kernelwright {VERSION} for {len(rows)} workload(s) on {hardware}."
        )
        text = json.dumps(solution.to_json(AUTHOR, description, hardware), indent=2)
        write_atomically({out: f"{text}\n"})
        return {"format": FORMAT, "solution": solution.name, "out": str(out), "rows": rows}

    def _origin(self) -> Origin:
        """The reference, with a class around ``run`` under names that it does not use."""
        with blamed_on_user("the reference"):
            taken = vars(import_source(self.definition.reference))
            name, alias = map(Names(list(taken)).fresh, ("Model", "pytorch"))
            source = self.definition.reference + _MODEL.format(name=name, torch=alias)
            return Origin(source, name, dict(vars(import_source(source))))

    def _inputs(self, task: Task) -> tuple[Any, ...]:
        with blamed_on_user("drawing the inputs"), self.device:
            return tuple(task.draw_inputs(task.import_reference()))

    def _optimize(self, origin: Origin, inputs: tuple[Any, ...]) -> tuple[list[Plan], Report]:
        torch.compiler.reset()  # every workload traces the same function, and Dynamo counts
        model = origin.names[origin.class_name]()
        build = partial(build_export, model, origin)
        outcome = run_pipeline(Job(model, (inputs, {})), self.options, build, self.workshop)
        return outcome.plans, outcome.report

    def _solution(self, sources: dict[str, str], dialect: Dialect) -> Solution:
        has_kernels = any("@triton.jit" in source for source in sources.values())
        name = f"{self.definition.name}_{AUTHOR}_{digest(sources)[:8]}"
        languages = ["pytorch", "triton"] if has_kernels else ["pytorch"]
        return Solution(name, self.definition.name, dialect, languages, sources, "main.py", "run")


def _check_ours(out: Path) -> None:
    check_destination(out.parent)
    if os.path.lexists(out):
        with contextlib.suppress(BadInput):
            if read_record(out).fields.get("author") == AUTHOR:
                return
        raise BadInput(f"{out} is not a solution of Kernelwright's; choose another file")
