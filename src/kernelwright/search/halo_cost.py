"""A rough time for a pass with a halo."""

import math
from dataclasses import dataclass

from kernelwright.base.target import Target
from kernelwright.compiler.graph.ir import Operand, Reduce
from kernelwright.compiler.schedule.halo import Halo
from kernelwright.compiler.schedule.passes import Pass


@dataclass(frozen=True)
class Work:
    """Of the busiest multiprocessor."""

    products: float  # each of 64 positions and 8 input channels
    width: int
    rounds: float  # of the loaders
    loaded: float  # units of the image
    streamed: float  # units of the weights
    tails: float
    results: float
    padding: float  # results computed, over those needed
    stored: float
    shuffled: float
    groups: int
    stages: int


def work_of(halo: Halo, step: Pass, target: Target) -> Work:
    anchor, boxes = halo.anchor, math.prod(halo.boxes(step.tile).values())
    boxes = math.ceil(boxes / target.multiprocessors)
    terms = sum(map(len, halo.products)) * halo.columns * halo.chunks
    fills = boxes * (1 if halo.chunks == 1 else halo.turns * halo.chunks)
    tails = boxes * halo.turns * halo.groups
    results = tails * halo.accumulators * 128
    shuffled = 0.0
    for value in step.values:
        if isinstance(value, Reduce) and value not in step.stored_before:
            shuffled += 0
    stored = sum(v.numel for v in step.stores) + sum(
        v.numel for v in step.values if isinstance(v, Operand)
    )
    return Work(
        boxes * terms * halo.planes / 2 * halo.patches * halo.groups,
        halo.width,
        fills * halo.rounds,
        fills * halo.plane * halo.planes,
        boxes * halo.filter_units * halo.streams,
        tails,
        results,
        results * target.multiprocessors / anchor.numel,
        stored / target.multiprocessors,
        shuffled,
        halo.groups,
        halo.schedule.pipeline,
    )


def halo_picoseconds(work: Work, arithmetic: float, memory: float) -> float:
    cycle = 600.0
    shared = work.products * (16 + work.width / 4) + work.loaded / 3 + work.streamed / 8
    products = max(work.products * work.width / 2, shared) * cycle
    loads = work.rounds * 1800 * cycle
    tail = arithmetic * work.padding + (work.stored / 6 + work.tails * 200) * cycle
    return (products**3 + loads**3 + tail**3 + memory**3) ** (1 / 3)
