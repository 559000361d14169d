"""The problem file for a program that ``torch.export.save`` wrote."""

import json
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.errors import BadInput
from kernelwright.base.reading import checked_archive
from kernelwright.judge.problem import blamed_on_user

_PROBLEM = '''\
"""A program that torch.export saved. Its weights and example inputs stay in that file."""

import copy

import torch

PATH = {path!r}


class Model(torch.nn.Module):
    def __init__(self, path=PATH):
        super().__init__()
        # A copy has none of the loader's hooks, and so is the same as every further copy.
        self.program = copy.deepcopy(torch.export.load(path).module())

    def forward(self, {parameters}**keywords):
        return self.program({parameters}**keywords)


def get_inputs():
    args, keywords = torch.export.load(PATH).example_inputs
    named = {{f"input{{index}}": value for index, value in enumerate(args)}}
    return named | keywords if keywords else list(args)
'''


def archive_problem(path: Path, device: torch.device) -> str:
    # Loading fails obscurely without the device, so the graph's description is read first.
    places = _devices(path)
    place = max(places, key=lambda kind: kind != "cpu", default=device.type)
    if place != device.type:
        other = f", or give --device {place}" if place in ("cpu", "cuda") else ""
        raise BadInput(f"{path} was exported on {place}; export it on {device.type}{other}")
    with blamed_on_user("torch.export.load", path):
        example = torch.export.load(path).example_inputs
    if not example or not any(example):
        advice = "save it again with its example_inputs set"
        raise BadInput(f"{path} holds no example inputs; {advice}")
    parameters = "".join(f"input{index}, " for index in range(len(example[0])))
    return _PROBLEM.format(path=str(path.absolute()), parameters=parameters)


def _devices(path: Path) -> set[str]:
    found = set()

    def visit(fields: dict[str, Any]) -> dict[str, Any]:
        if {"sizes", "device"} <= fields.keys():  # a tensor
            found.add(fields["device"]["type"])
        return fields

    with checked_archive(path) as archive:
        graphs = [name for name in archive.namelist() if name.endswith("/models/model.json")]
        if not graphs:
            raise BadInput(f"{path} holds no program that torch.export.save wrote")
        json.loads(archive.read(graphs[0]), object_hook=visit)
    return found
