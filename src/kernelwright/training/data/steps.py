"""Chats from the step dataset."""

import re
from collections.abc import Iterator
from pathlib import Path

from kernelwright.agents import prompts
from kernelwright.base.records import read_lines
from kernelwright.optimizer import dataset
from kernelwright.optimizer.criteria import LEAST_GAIN
from kernelwright.training.data.drawing import Shape
from kernelwright.training.data.programs import program_in
from kernelwright.training.records import LARGEST, Chat

SCHEDULER = "You schedule kernels. A schedule is a list of steps, and a step sets one choice."
_INPUT = re.compile(r"^# \w+: \w+(\[(?:\d{1,19}(?:, )?)*\])", re.MULTILINE)


def step_chats(folder: Path) -> Iterator[tuple[str, list[Shape], Chat]]:
    """Each after its problem's name and its inputs' shapes. The dataset's own test split stays out.

    Only a measured gain is recommended. Any other step is explained.
    """
    for record in read_lines(folder / f"{dataset.TRAIN}.jsonl", LARGEST):
        record.check_format(dataset.FORMAT)
        keys = "program", "region", "device", "state", "action", "reasoning", "next_state"
        name, region, device, state, action, reasoning, after = (record.get(k, str) for k in keys)
        if type(speedup := record.fields.get("speedup") or 0) not in (int, float):
            raise record.refuse("speedup", "must be a number, or null")
        if speedup > LEAST_GAIN:
            question, answer = "Name one step that makes it faster.", f"The step: {action}"
        else:
            question, answer = f"What does the step {action} do?", f"The schedule becomes: {after}"
        known = f"The device is {device}. The region:\n{prompts.fenced(region, 'python')}"
        asked = prompts.joined(known, f"Its schedule: {state}", question)
        messages = ("system", SCHEDULER), ("user", asked), ("assistant", f"{reasoning}\n{answer}")
        shapes = [tuple(map(int, re.findall(r"\d+", each))) for each in _INPUT.findall(region)]
        yield name, shapes, Chat(program=program_in(region), kind="step", messages=messages)
