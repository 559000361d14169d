"""A data folder: tasks to solve, chats to imitate and speedups to forecast, one on each line."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from kernelwright.agents import prompts
from kernelwright.agents.settings import LANGUAGES, TRITON
from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput, describe
from kernelwright.base.files import digest
from kernelwright.base.records import Record, read_lines
from kernelwright.optimizer.dataset import TEST, TRAIN, split_of

FORMAT, LARGEST = 1, 2**30  # bytes of a file
TASKS, CHATS, FORECASTS = "tasks.jsonl", "chats.jsonl", "forecasts.jsonl"
Messages = Sequence[tuple[str, str]]  # roles and contents


@dataclass(frozen=True, kw_only=True)
class Entry:
    program: str  # it decides the split
    kind: str = ""
    where: str = field(default="", compare=False)  # the file and line that it was read from

    @property
    def split(self) -> str:
        return split_of(self.program) if self.program else TRAIN


@dataclass(frozen=True, kw_only=True)
class Exercise(Entry):
    task: Task


@dataclass(frozen=True, kw_only=True)
class Chat(Entry):
    messages: Messages
    language: str = TRITON
    weight: float = 1.0
    skills: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Question(Entry):
    """For the forecaster."""

    messages: Messages
    speedup: float


Kind = TypeVar("Kind", bound=Entry)


def lines_of(entries: Iterable[Entry]) -> str:
    lines = []
    for entry in entries:
        said = {"format": FORMAT, **asdict(entry)}
        del said["where"]
        if "messages" in said:
            said["messages"] = [{"role": role, "content": text} for role, text in said["messages"]]
        lines.append(json.dumps(said) + "\n")
    return "".join(lines)


def _entries(path: Path) -> Iterator[tuple[Record, dict[str, Any]]]:
    for record in read_lines(path, LARGEST):
        record.check_format(FORMAT, default=FORMAT)
        named = {key: record.get(key, str, "") for key in ("program", "kind")}
        yield record, named | {"where": record.source}


def _positive(record: Record, key: str, default: float | None = None) -> float:
    value: Any = record.fields.get(key, default)
    if type(value) not in (int, float) or not 0 < value < 1e30:
        raise record.refuse(key, "must be a number above 0")
    return float(value)


def _messages(record: Record, last: str) -> Messages:
    record.get("messages", list)
    found: list[tuple[str, str]] = []
    for message in record.records("messages").values():
        role, before = message.get("role", str), found[-1][0] if found else None
        fitting = {None: ("system", "user"), "user": ("assistant",)}.get(before, ("user",))
        if role not in fitting:
            raise message.refuse("role", f"must be {' or '.join(fitting)}, not {role[:40]!r}")
        found.append((role, message.get("content", str)))
    if not found or found[-1][0] != last:
        raise record.refuse("messages", f"must end with one of the {last}")
    return found


def read_chats(path: Path) -> list[Chat]:
    chats = []
    for record, common in _entries(path):
        if (language := record.get("language", str, TRITON)) not in LANGUAGES:
            raise record.refuse("language", f"must be one of {', '.join(LANGUAGES)}")
        messages, weight = _messages(record, "assistant"), _positive(record, "weight", 1)
        chats.append(Chat(**common, messages=messages, language=language, weight=weight))
    return chats


def read_questions(path: Path) -> list[Question]:
    return [
        Question(**common, messages=_messages(record, "user"), speedup=_positive(record, "speedup"))
        for record, common in _entries(path)
    ]


def read_exercises(path: Path) -> list[Exercise]:
    found = {}
    for record, common in _entries(path):
        task = record.record("task").built(Task)
        try:
            prompts.task_text(task).encode()
            _ = task.device
            compile(task.reference, "reference", "exec")
            sizes = (spec.reach for spec in task.inputs.values())
            if not (task.name.isidentifier() and math.isfinite(sum(sizes) + task.flops)):
                raise ValueError("its name or its sizes cannot be used")
            found[task.id] = Exercise(**common, task=task)
        except Exception as error:  # its region is free JSON, and its reference any text
            raise record.refuse("task", f"is none: {describe(error)}") from error
    return [*found.values()]


def on_side(entries: Sequence[Kind], split: str, path: Path, most: int | None = None) -> list[Kind]:
    """Programs take turns, in a fixed order, so that the first few cover many of them."""
    by_program: dict[str, list[Kind]] = {}
    for entry in (each for each in entries if each.split == split):
        by_program.setdefault(entry.program, []).append(entry)
    turns = [(turn, each) for same in by_program.values() for turn, each in enumerate(same)]
    if not turns and most != 0:
        side = "held out" if split == TEST else "to train on"
        raise BadInput(f"{path} has no usable record {side}")
    turns.sort(key=lambda pair: (pair[0], digest("order", pair[1].program)))
    return [each for _, each in turns[:most]]
