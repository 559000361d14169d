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
    *("maps", "reductions", "windows", "across_channels", "along_rows", "row", "row_alignment"),
)
HARDWARE = ("capability", "multiprocessors", "shared_bytes", "replayed")
# These follow from lowering the schedule.
SHARES = (  # of the estimate
    *("products", "shared", "loads", "tail", "waits", "memory", "broken"),
    *("packing", "sweeps", "launches", "combines"),
)
LOWERED = (
    *("estimate", "programs", "last_wave", "rows", "columns", "passes", "partials", "filled"),
    *("accumulators", "left_side", "right_side", "steps", "stage_bytes", "merged", *SHARES),
)
MOST_NUMBERS = 3  # of a step
FAILED = 0.7  # the residual of a schedule that could not run, and the largest of any
LEAST_IMPORTANCE = 0.1


def _log(number: float) -> float:
    return math.log2(max(number, 1))


def features_of(costs: CostModel, schedule: Schedule, replayed: bool) -> dict[str, float]:
    """Raises IllegalSchedule if the schedule does not fit."""
    computation, target, terms = costs.computation, costs.target, costs.terms(schedule)
    anchor, inputs, passes = computation.anchor, computation.inputs, costs.planned(schedule)[1]
    tile = costs.anchor_tile(schedule)
    waves = tile.programs * schedule.parts / schedule.resident / target.multiprocessors
    rows, columns = tile.block(Side.ROW), tile.block(Side.COLUMN)
    left, right = (columns, rows) if schedule.swap else (rows, columns)
    channels, row = (
        1 if isinstance(anchor, Convolution) else anchor.rank - 1,
        anchor.output.shape[-1],
    )
    reduced = {axis for v in computation.values if isinstance(v, Reduce) for axis in v.limits}
    sizes = {
        "results": anchor.numel,
        "depth": anchor.depth,
        "channels": anchor.output.shape[min(channels, len(anchor.output.shape) - 1)],
        "input_bytes": inputs[anchor.rows].nbytes,
        "weight_bytes": inputs[anchor.columns].nbytes,
        "output_bytes": sum(result.spec.nbytes for result in computation.results),
        "item_bytes": costs.size,
        "multiprocessors": target.multiprocessors,
        "shared_bytes": target.shared_bytes,
        "programs": waves * target.multiprocessors,
        "rows": rows,
        "columns": columns,
        "row": row,
        "row_alignment": math.gcd(row, 8),
        "accumulators": rows * columns / (128 if schedule.halo else 32 * schedule.warps),
        "left_side": left / schedule.warps,
        "right_side": right,
        "steps": anchor.depth / schedule.tile[2] / schedule.parts,
        "stage_bytes": (rows + columns) * schedule.tile[2] * schedule.pipeline * costs.size,
        "merged": math.prod(schedule.merge),
    }
    for name, kind in (("maps", Map), ("reductions", Reduce), ("windows", Window)):
        sizes[name] = 1 + sum(isinstance(value, kind) for value in computation.values)
    plain = {
        "tf32": computation.tf32,
        "capability": target.capability / 10,
        "replayed": replayed,
        "estimate": math.log2(terms["total"] / 1e9),
        "across_channels": channels in reduced,
        "along_rows": bool(reduced - {channels}),
        "filled": anchor.numel / (tile.programs * rows * columns),
        **{name: terms.get(name, 0.0) / terms["total"] for name in SHARES},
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


def numbers_by_step(schedule: Schedule) -> dict[str, list[float]]:
    steps = (Step(name, getattr(schedule, name)) for name in STEP_NAMES)
    return {s.name: step_numbers(s)[0 if isinstance(s.value, tuple) else -1 :] for s in steps}


def schedule_numbers(schedule: Schedule) -> list[float]:
    return [number for numbers in numbers_by_step(schedule).values() for number in numbers]


def _groups(examples: Sequence[Example]) -> NDArray[np.intp]:
    return np.unique([each.group for each in examples], return_inverse=True)[1]


def importances(examples: Sequence[Example]) -> Array:
    """The order among a region's fastest is all that matters."""
    groups, times = _groups(examples), np.array([each.ms or np.inf for each in examples])
    fastest = np.full(groups.max() + 1, 1e9)
    np.minimum.at(fastest, groups, times)
    return np.maximum((fastest[groups] / times) ** 2, LEAST_IMPORTANCE)


def residuals(examples: Sequence[Example]) -> Array:
    """Time over the estimate, less what its group's have in common, which ranks nothing."""
    ran, groups = np.array([each.ms is not None for each in examples]), _groups(examples)
    excess = np.log2([each.ms or 1.0 for each in examples]) - named(examples, ["estimate"])[:, 0]
    weights = importances(examples) * ran
    means = np.bincount(groups, excess * weights) / np.maximum(np.bincount(groups, weights), 1)
    return np.where(ran, excess - means[groups], FAILED).clip(-FAILED, FAILED)
