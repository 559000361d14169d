"""The recipe that writes a data folder."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from kernelwright.agents import prompts
from kernelwright.agents.ledger import Ledger
from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.files import refuse_folders, write_atomically
from kernelwright.base.target import resolve_device
from kernelwright.optimizer.export import check_destination
from kernelwright.training import records
from kernelwright.training.config import Data
from kernelwright.training.course import writing
from kernelwright.training.data.diversity import Diversity
from kernelwright.training.data.drawing import Shape
from kernelwright.training.data.exclusion import Exclusion
from kernelwright.training.data.history import History
from kernelwright.training.data.programs import program_in
from kernelwright.training.data.steps import step_chats
from kernelwright.training.data.synthesis import synthesized
from kernelwright.training.folder import FORMAT
from kernelwright.training.records import Chat, Entry, Exercise, Question

SUMMARY = "data.json"
FILES = {Exercise: records.TASKS, Chat: records.CHATS, Question: records.FORECASTS}
Found = tuple[str | None, list[Shape], list[Entry]]  # a problem's name, the inputs, what they gave


def _shapes(task: Task) -> list[Shape]:
    return [spec.shape for spec in task.inputs.values()]


def _drawn(config: Data, dropped: Counter[str]) -> Iterator[Found]:
    seen = set()
    for level, task, source in synthesized(config, resolve_device(config.device), dropped):
        if task.id not in seen:
            seen.add(task.id)
            messages = [*writing(task), ("assistant", prompts.fenced(source, "python"))]
            named: dict[str, Any] = {"program": program_in(task.reference), "kind": level}
            yield (
                None,
                _shapes(task),
                [Exercise(**named, task=task), Chat(**named, messages=messages)],
            )


def _known(config: Data) -> Iterator[Found]:
    for name, shapes, chat in step_chats(config.steps) if config.steps else ():
        yield name, shapes, [chat]
    for task, entries in History(Ledger()).entries() if config.store else ():
        yield None, _shapes(task), entries


def build(config: Data) -> dict[str, Any]:
    paths = {kind: config.out / name for kind, name in FILES.items()}
    check_destination(config.out)
    refuse_folders(*paths.values())
    if not (config.out / SUMMARY).exists() and any(path.exists() for path in paths.values()):
        raise BadInput(f"{config.out} holds records that were not written here; choose another out")
    # Whatever can be refused comes before the long work.
    known, exclusion, dropped = [*_known(config)], Exclusion(config.exclude), Counter[str]()
    diversity, kept = Diversity(config), list[Entry]()
    for name, shapes, entries in (*_drawn(config, dropped), *known):
        for entry in entries:
            if exclusion.holds(entry.program, shapes, name):
                dropped["excluded"] += 1
            elif isinstance(entry, Chat) and (objection := diversity.objection(entry)):
                dropped[objection] += 1
            else:
                kept.append(entry)
    if not kept:
        raise KernelwrightError(f"no record is left; dropped: {dict(dropped)}")
    by_file = {path: [e for e in kept if isinstance(e, kind)] for kind, path in paths.items()}
    counts = {
        path.stem: {
            "splits": dict(Counter(each.split for each in entries)),
            "kinds": dict(Counter(each.kind for each in entries)),
        }
        for path, entries in by_file.items()
    }
    summary = {"format": FORMAT, "recipe": config.recipe, **counts, "dropped": dict(dropped)}
    texts = {path: records.lines_of(entries) for path, entries in by_file.items()}
    write_atomically({config.out / SUMMARY: json.dumps(summary, indent=1) + "\n", **texts})
    return summary
