"""What a cost model knows of a trial, as named numbers. Sizes are logarithms to base 2."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelwright.base.store import Example
from kernelwright.compiler.graph.ir import Convolution, Map, Reduce, Window
from kernelwright.compiler.schedule.schedule import STEP_NAMES, Schedule, Step
from kernelwright.compiler.schedule.tile import Side
from kernelwright.search.cost import CostModel

Array = NDArray[np.float64]
REGION = (
    *("results", "depth", "channels", "input_bytes", "weight_bytes", "output_bytes", "item_bytes"),
    *("tf32", "taps", "stride", "transposed", "groups", "channels_last", "prologue"),
    *("maps", "reductions", "windows"),
)
HARDWARE = ("capability", "multiprocessors", "shared_bytes", "replayed")
# These follow from lowering the schedule.
LOWERED = ("estimate", "programs", "last_wave", "rows", "columns", "passes", "partials")
MOST_NUMBERS = 3  # of a step
FAILED = 1.0  # the residual of a schedule that could not run, which ranks it behind the others


def _log(number: float) -> float:
    return math.log2(max(number, 1))


def features_of(costs: CostModel, schedule: Schedule, replayed: bool) -> dict[str, float]:
    """Raises IllegalSchedule if the schedule does not fit."""
    computation, target, estimate = costs.computation, costs.target, costs.ms(schedule)
    anchor, inputs, passes = computation.anchor, computation.inputs, costs.planned(schedule)[1]
    tile = costs.anchor_tile(schedule)
    waves = tile.programs * schedule.parts / schedule.resident / target.multiprocessors
    sizes = {
        "results": anchor.numel,
        "depth": anchor.depth,
        "channels": anchor.output.shape[1 if isinstance(anchor, Convolution) else -1],
        "input_bytes": inputs[anchor.rows].nbytes,
        "weight_bytes": inputs[anchor.columns].nbytes,
        "output_bytes": sum(result.spec.nbytes for result in computation.results),
        "item_bytes": costs.size,
        "multiprocessors": target.multiprocessors,
        "shared_bytes": target.shared_bytes,
        "programs": waves * target.multiprocessors,
        "rows": tile.block(Side.ROW),
        "columns": tile.block(Side.COLUMN),
    }
    for name, kind in (("maps", Map), ("reductions", Reduce), ("windows", Window)):
        sizes[name] = 1 + sum(isinstance(value, kind) for value in computation.values)
    plain = {
        "tf32": computation.tf32,
        "capability": target.capability / 10,
        "replayed": replayed,
        "estimate": math.log2(estimate),
        "last_wave": waves / math.ceil(waves),
        "passes": len(passes),
        "partials": sum(len(step.partials) for step in passes),
    }
    if isinstance(anchor, Convolution):
        sizes["taps"] = math.prod(slide.size for slide in anchor.slides.values())
        sizes["stride"] = math.prod(slide.stride for slide in anchor.slides.values())
        sizes["groups"] = anchor.groups
        plain["transposed"], plain["prologue"] = anchor.transposed, bool(anchor.prologue)
        plain["channels_last"] = anchor.image.strides[1] == 1
    both = {name: _log(size) for name, size in sizes.items()} | plain
    return {name: round(float(value), 3) for name, value in both.items()}


def named(examples: Sequence[Example], names: Sequence[str]) -> Array:
    return np.array([[each.features.get(name, 0.0) for name in names] for each in examples])


def step_numbers(step: Step) -> list[float]:
    """The last axis comes last, whatever the rank. A flag is 0 or 1."""
    numbers = [*map(_log, step.numbers)] or [float(bool(step.value))]
    return [0.0] * (MOST_NUMBERS - len(numbers)) + numbers


def schedule_numbers(schedule: Schedule) -> list[float]:
    steps = (Step(name, getattr(schedule, name)) for name in STEP_NAMES)
    return [x for s in steps for x in step_numbers(s)[0 if isinstance(s.value, tuple) else -1 :]]


def residuals(examples: Sequence[Example]) -> Array:
    """Time over the estimate, less what its group's have in common, which ranks nothing."""
    ran = np.array([each.ms is not None for each in examples])
    excess = np.log2([each.ms or 1.0 for each in examples]) - named(examples, ["estimate"])[:, 0]
    _, groups = np.unique([each.group for each in examples], return_inverse=True)
    means = np.bincount(groups, excess * ran) / np.maximum(np.bincount(groups, ran), 1)
    return np.where(ran, excess - means[groups], FAILED)
