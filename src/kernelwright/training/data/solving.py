"""What a worker does for one seed: draw a task, have the generator solve it, and verify that."""

import random
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from kernelwright.agents import form
from kernelwright.agents.task import Task
from kernelwright.base.errors import Unsupported
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.graph.regions import Region, find_regions
from kernelwright.judge.calls import OUTPUT
from kernelwright.judge.oracle import CPU
from kernelwright.judge.reference import widened
from kernelwright.judge.ruling import Expected, Ruler
from kernelwright.measure.floor import BANDWIDTH
from kernelwright.runtime.program import Program
from kernelwright.search import trials
from kernelwright.search.candidates import Proposer
from kernelwright.search.samples import random_inputs
from kernelwright.search.work import region_work
from kernelwright.training.data.drawing import Drawn
from kernelwright.training.data.plain import Plain, plain_region

NAME = "fused"  # a region's own holds a hash, which no writer could learn
MOST_PROPOSALS = 6
SETTINGS = Settings()


def task_for(region: Region, target: Target, device: torch.device) -> Task:
    amounts = region_work(region)
    moved = amounts.pop(BANDWIDTH)
    return Task(
        key=region.key,
        name=NAME,
        operations=[name for name in region.operations if name != Plain.kind],
        region=trials.describe_region(region, device, SETTINGS) | {"threads": 1},
        uses=1,
        card=target.name if device.type == "cuda" else "a GPU",
        capability=target.capability,
        device_time=False,
        floor_ms=0.0,
        bound="memory" if isinstance(region, Plain) else "compute",
        moved_bytes=moved,
        flops=sum(amounts.values()),
        best={},
        best_name="",
        best_ms=0.0,
        start=form.in_pytorch(region.source("run")),
    )


def _is_telling(task: Task) -> bool:
    """By the judge's rule, since it could grade no kernel for any other task."""
    inputs, function = random_inputs(task.region, CPU), Program("reference", task.reference).load()

    def expected(factor: float) -> Expected:
        given = [each.flip(0) * factor for each in inputs]
        return Expected({OUTPUT: function(*given)[0]}, {OUTPUT: function(*map(widened, given))[0]})

    first = expected(1)
    return first.is_finite() and Ruler(CPU).can_tell(first, expected(-0.7))


def _sources(region: Region, target: Target) -> Iterator[str]:
    """In the cost model's order. Each is in Triton, and fits the card."""
    if isinstance(region, Plain):
        yield region.module()
        return
    proposer = Proposer(region, target)
    for _ in range(MOST_PROPOSALS):
        if not (candidate := proposer.propose({}, None)):
            return
        program, card = candidate.program.renamed(NAME), (target.capability, target.shared_bytes)
        is_cuda = any(kernel.is_cuda for kernel in program.kernels)
        if not (is_cuda or trials.compile_program(asdict(program), *card)):
            yield form.as_source(program)


def solved(
    seed: str, family: str, level: str, elements: int, target: dict[str, Any], device: str
) -> dict[str, Any]:
    """The task and its solution, or else why there is none."""
    drawn, card = Drawn(family, level, elements, random.Random(seed)), Target(**target)
    try:
        aten = to_aten(drawn, [torch.empty(shape) for shape in drawn.shapes])
        sites = find_regions(aten, SETTINGS)[0]
        region = sites[0].region if sites else plain_region(aten)
    except Unsupported:
        return {"dropped": "not covered"}
    if not _is_telling(task := task_for(region, card, torch.device(device))):
        return {"dropped": "unstable or constant"}
    for source in _sources(region, card):
        form.declared(source)
        program = asdict(form.as_program(NAME, source))
        if not trials.verify_program(program, task.region, with_nan=True):
            return {"task": asdict(task), "source": source}
    return {"dropped": "not verified"}
