"""A schedule: the tasks of one step, the queue of each, and what each waits for. And its file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright.base.errors import BadInput
from kernelwright.base.reading import check_format, read_bytes
from kernelwright.decode.schedule.launch import Launch
from kernelwright.decode.schedule.step import Shape, Step, step_of

FORMAT = 1
MOST_FILE_BYTES = 2**25
MOST_BRACKETS = 2**21  # ten for each of the most tasks that the validator takes
MOST_WAITS, MOST_QUEUES = 8, 256


class Task(NamedTuple):
    """It waits, computes ``count`` units from ``first``, and adds 1 to the counter ``signal``."""

    operation: str
    first: int
    count: int  # type: ignore[assignment]
    queue: int
    signal: int
    waits: tuple[tuple[int, int], ...] = ()  # a counter, and the value that it must reach


@dataclass(frozen=True, eq=False)
class Schedule:
    """A block runs each queue, in the order of ``tasks``. Counters are zero when a step begins."""

    shape: Shape
    launch: Launch
    queues: int
    splits: int
    offsets: Mapping[str, int]  # of each buffer in one arena of float32; they may overlap
    tasks: tuple[Task, ...]

    @property
    def step(self) -> Step:
        return step_of(self.shape, self.splits)

    @property
    def counters(self) -> int:
        return 1 + max(task.signal for task in self.tasks)

    @property
    def arena_size(self) -> int:
        return max(self.offsets[name] + each.size for name, each in self.step.operations.items())

    def text(self) -> str:
        """JSON, with a line for each task."""
        head = {"format": FORMAT, "shape": asdict(self.shape), "launch": asdict(self.launch)}
        head |= {"queues": self.queues, "splits": self.splits, "offsets": self.offsets}
        lines = [f"{json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
        tasks = ",\n".join(json.dumps(task._asdict()) for task in self.tasks)
        return "\n".join(["{", *lines, '"tasks": [', tasks, "]}", ""])


def read_schedule(path: Path) -> Schedule:
    """Only its form is checked here. Whether it may run is for the validator to say."""
    content = read_bytes(path, MOST_FILE_BYTES)
    try:
        # Parsed, each takes up to 90 bytes, so a file of little else would take over a gigabyte.
        if content.count(b"[") + content.count(b"{") > MOST_BRACKETS:
            raise BadInput(f"it has over {MOST_BRACKETS} lists and objects")
        return _schedule(json.loads(content))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"cannot read the schedule {path}: {error}") from error


def _typed(found: Any, kinds: Mapping[str, Any], what: str) -> dict[str, Any]:
    if not isinstance(found, dict) or found.keys() != kinds.keys():
        raise BadInput(f"{what} must be an object with just {', '.join(kinds)}")
    for name, kind in kinds.items():
        if type(found[name]) is not kind:
            raise BadInput(f"{name[:80]!r} of {what} must be of the type {kind.__name__}")
    return found


def _task(at: int, found: Any) -> Task:
    kinds = dict.fromkeys(Task._fields, int) | {"operation": str, "waits": list}
    waits = _typed(found, kinds, f"task {at}")["waits"]
    if not all(type(pair) is list and [*map(type, pair)] == [int, int] for pair in waits):
        raise BadInput(f"each wait of task {at} must be a counter and a threshold")
    return Task(**found | {"waits": tuple(map(tuple, waits))})


def _record(kind: Any, found: Any, name: str) -> Any:
    return kind(**_typed(found[name], {field.name: field.type for field in fields(kind)}, name))


def _schedule(found: Any) -> Schedule:
    if isinstance(found, dict):
        check_format(found.get("format", FORMAT), FORMAT)
    kinds = {"format": int, "shape": dict, "launch": dict, "queues": int, "splits": int}
    _typed(found, kinds | {"offsets": dict, "tasks": list}, "a schedule")
    shape, launch = _record(Shape, found, "shape"), _record(Launch, found, "launch")
    offsets = _typed(found["offsets"], dict.fromkeys(found["offsets"], int), "offsets")
    tasks = tuple(_task(at, each) for at, each in enumerate(found["tasks"]))
    return Schedule(shape, launch, found["queues"], found["splits"], offsets, tasks)
