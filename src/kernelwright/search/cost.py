"""A rough time for a schedule, good only for choosing what to measure first."""

import math
from dataclasses import dataclass

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import Target
from kernelwright.compiler.graph.ir import Computation, Convolution, Map, Reduce
from kernelwright.compiler.schedule.cells import cells_of
from kernelwright.compiler.schedule.passes import plan_passes
from kernelwright.compiler.schedule.schedule import Schedule, validate
from kernelwright.compiler.schedule.tile import Side


def features(computation: Computation, schedule: Schedule, target: Target) -> dict[str, float]:
    validate(schedule, computation)
    anchor, cells = computation.anchor, cells_of(computation, schedule)
    size = anchor.output.torch_dtype.itemsize
    run = anchor.image.shape[1] if isinstance(anchor, Convolution) else anchor.depth
    depth = (
        -(-run * size // 16)
        * 16
        // size
        * math.prod(sum(c.taps) / len(c.taps) for c in cells.values())
    )
    resident = schedule.resident > 1
    step = 16 if resident else schedule.tile[2]
    padded = math.ceil(depth / step) * step
    f = dict.fromkeys(["tensor", "l2", "tail", "memory", "programs", "sweep"], 0.0)
    for p in plan_passes(computation, schedule):
        stored = sum(v.numel for v in p.stores) * size
        if not p.has_anchor:
            f["sweep"] += stored + sum(v.numel for v in p.values if v in p.stored_before) * size
            continue
        rows, columns = p.tile.block(Side.ROW), p.tile.block(Side.COLUMN)
        left, right = (columns, rows) if schedule.swap else (rows, columns)
        shared = (
            (schedule.pipeline * rows + columns) * padded
            if resident
            else schedule.pipeline * (rows + columns) * step
        )
        if shared * size > target.shared_bytes or (
            resident and any(len(set(c.taps)) > 1 for c in cells.values())
        ):
            raise IllegalSchedule("shared")
        n = p.tile.programs
        wide = right * min(1, left / 16 / schedule.warps)
        f["tensor"] += (
            n * rows * columns * padded * size * (max(1, 0.5 + 48 / wide) if left >= 64 else 2)
        )
        f["l2"] += n * (rows + columns / schedule.resident) * depth * size
        work = sum(
            (2 if isinstance(v, Map) else 2 if schedule.swap == (1 not in v.limits) else 6)
            * (v.args[0].numel / anchor.numel)
            for v in p.values
            if isinstance(v, (Map, Reduce)) and v not in p.stored_before
        )
        f["tail"] += n * rows * columns * (4 + work)
        strided = bool(cells) and (last := cells[max(cells)]).size > 1 and not last.merged
        f["memory"] += stored * (2 if strided else 1)
        f["programs"] += n / schedule.resident
    return f


def estimate_ms(computation: Computation, schedule: Schedule, target: Target) -> float:
    f = features(computation, schedule, target)
    t = [f["tensor"] / 8.5e11, f["l2"] / 7e9, f["tail"] / 2e10, f["memory"] / 3.5e9]
    overlap = (
        0.1
        if math.prod(schedule.tile[:2]) > 16384
        else 0.5
        if math.prod(schedule.tile[:2]) > 8192
        else 0.7
    )
    return overlap * max(t) + (1 - overlap) * sum(t) + f["sweep"] / 3.8e9 + f["programs"] * 2e-6
