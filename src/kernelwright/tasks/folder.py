"""The task folder: where its files lie, and what ``tasks.json`` says of them."""

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelwright.base.errors import BadInput, describe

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


def _task(fields: dict[str, Any]) -> Task:
    task = Task(**fields)
    task.scenarios = [Scenario(**each) for each in fields["scenarios"]]
    if task.level not in LEVELS or not re.fullmatch(r"\w+", task.op):
        raise ValueError(f"{task.name!r} is no task's name")
    return task


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_MANIFEST + 1)
    except OSError as error:
        raise BadInput(f"{folder} is not a task folder: {MANIFEST}: {error.strerror}") from error
    if len(content) > LARGEST_MANIFEST:
        raise BadInput(f"{path} is larger than {LARGEST_MANIFEST >> 20} MiB")
    try:
        fields = json.loads(content)
        if (version := fields.pop("format")) != FORMAT:
            raise ValueError(f"it has format {version!r}, and this version reads {FORMAT}")
        manifest = Manifest(**fields | {"tasks": [_task(each) for each in fields["tasks"]]})
        problems = [scenario.problem for task in manifest.tasks for scenario in task.scenarios]
        needed = [values_of(folder / name) for name in (*problems, *manifest.workloads.values())]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise BadInput(f"cannot use {path}: {describe(error)}") from error
    for each in (folder / SOURCE, folder / WEIGHTS, *needed):
        if not each.is_file():
            raise BadInput(f"{each} is missing; capture the tasks again")
    return manifest


def values_of(problem: Path) -> Path:
    return problem.with_suffix(".pt")


def folder_of(scenario_file: Path) -> Path:
    """From FOLDER/problems/L1/linear/0.pt."""
    return scenario_file.parents[3]
