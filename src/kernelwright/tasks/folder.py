"""The task folder: where its files lie, and what ``tasks.json`` says of them."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelwright.base.errors import BadInput
from kernelwright.base.records import Record, read_record

FORMAT = 1
MANIFEST, SOURCE, WEIGHTS, STARTERS = "tasks.json", "source.py", "weights.pt", "starter"
LARGEST_MANIFEST = 2**24  # bytes
LEVELS = {1: "operator", 2: "fused group", 3: "layer", 4: "whole model"}
# The problem file's function for each workload. Only the first is required.
WORKLOADS = {"throughput": "get_inputs", "latency": "get_latency_inputs"}
# Candidates import the problem file's own classes under this name.
SOURCE_ALIAS = "task_source"


@dataclass
class Scenario:
    """Calls that share a constructor's arguments and their inputs' shapes, strides and dtypes."""

    problem: str  # relative to the folder; its values lie beside it, in a .pt file
    constructor: str
    call: str
    modules: list[str]  # the values and weights are those of the first
    calls: dict[str, int]  # per workload


@dataclass
class Task:
    level: int
    op: str
    module: str  # the Python module that defines the class
    qualname: str
    scenarios: list[Scenario]

    @property
    def name(self) -> str:
        return f"L{self.level}/{self.op}"

    @property
    def class_name(self) -> str:
        return self.qualname.rpartition(".")[2]


@dataclass
class Manifest:
    name: str
    origin: str | None  # the user's problem file, which may import its neighbours
    source_module: str  # the name under which stored values refer to the problem file
    software: dict[str, str]
    workloads: dict[str, str]  # the whole model's problem file for each
    tasks: list[Task]
    left_out: dict[str, str]  # modules that are never swapped, and why

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}


def _check_task(task: Task, record: Record) -> None:
    if task.level not in LEVELS or not re.fullmatch(r"\w+", task.op):
        raise record.refuse("op", f"and level give {task.name!r}, which is no task's name")
    if not task.scenarios:
        raise record.refuse("scenarios", "is empty")
    for at, scenario in enumerate(task.scenarios):
        if not re.fullmatch(rf"problems/{task.name}/\d+\.py", scenario.problem):
            raise record.refuse(f"scenarios.{at}.problem", f"must lie in problems/{task.name}")
        if not scenario.modules or min(scenario.calls.values(), default=0) < 1:
            raise record.refuse(f"scenarios.{at}", "must have a module, and calls")


def read_manifest(folder: Path) -> Manifest:
    if not os.path.isfile(path := folder / MANIFEST):
        raise BadInput(f"{folder} is not a task folder: it has no {MANIFEST}")
    record = read_record(path, LARGEST_MANIFEST)
    record.check_format(FORMAT)
    manifest = record.built(Manifest)
    for task, said in zip(manifest.tasks, record.records("tasks").values(), strict=True):
        _check_task(task, said)
    problems = [scenario.problem for task in manifest.tasks for scenario in task.scenarios]
    names, wholes = {*manifest.workloads}, {*manifest.workloads.values()}
    if not (names and names <= {*WORKLOADS} and wholes <= {*problems}):
        raise record.refuse("workloads", f"must name a scenario for {' or '.join(WORKLOADS)}")
    for each in (folder / SOURCE, folder / WEIGHTS, *(values_of(folder / p) for p in problems)):
        if not os.path.isfile(each):
            raise BadInput(f"{each} is missing; capture the tasks again")
    return manifest


def values_of(problem: Path) -> Path:
    return problem.with_suffix(".pt")


def folder_of(scenario_file: Path) -> Path:
    """From FOLDER/problems/L1/linear/0.pt."""
    return scenario_file.parents[3]
