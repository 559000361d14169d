"""The schedules worth trying for a region: a spread of starting points, and their neighbours."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kernelwright.compiler.graph.ir import Computation, Convolution, Reduce
from kernelwright.compiler.schedule.schedule import Schedule

MOST_ACCUMULATORS = 128  # per thread; more would spill
SHALLOW = 320  # depth up to which the weights may stay resident


def _merges(computation: Computation) -> list[tuple[int, ...]]:
    anchor = computation.anchor
    if not isinstance(anchor, Convolution):
        return [()]
    steps = [s.stride if anchor.transposed and s.stride > 1 else 2 for s in anchor.slides.values()]
    idle = [1] * len(steps)
    options = [(*idle[:first], *steps[first:]) for first in reversed(range(len(steps)))]
    return [(), *options, (*idle[1:], 2 * steps[-1])]


def _uses_tensor_cores(computation: Computation) -> bool:
    return computation.tf32 or computation.anchor.output.dtype != "float32"


def _tiles(computation: Computation) -> Iterator[tuple[tuple[int, int, int], int]]:
    """Tile sizes with their warps."""
    if not _uses_tensor_cores(computation):
        for positions, channels in itertools.product((32, 64, 128), (16, 32, 64, 128)):
            yield (positions, channels, 16), 8 if positions * channels > 4096 else 4
        return
    depth = 32 if computation.tf32 else 64  # 128 bytes, the widest swizzle of shared memory
    for positions, channels in itertools.product((64, 128, 256), (16, 32, 64, 128, 256)):
        for warps in (4, 8):
            if 16 <= positions * channels // (32 * warps) <= MOST_ACCUMULATORS:
                yield (positions, channels, depth), warps


def starting_points(computation: Computation) -> Iterator[Schedule]:
    """Not all are legal: generating one tells."""
    anchor = computation.anchor
    reduces = any(isinstance(value, Reduce) for value in computation.values)
    packs = [(False, False)]
    if not isinstance(anchor, Convolution):
        packs += [(True, False), (False, True), (True, True)]
    choices = itertools.product(
        _merges(computation),
        _tiles(computation),
        (False, True),
        (1, 8) if anchor.depth <= SHALLOW else (1,),
        (False, True) if reduces else (False,),
        packs,
    )
    for merge, (tile, warps), swap, resident, recompute, pack in choices:
        stages = 2 if resident > 1 else 3
        yield Schedule(tile, warps, stages, swap, merge, resident, *pack, recompute=recompute)


def neighbours(computation: Computation, schedule: Schedule) -> Iterator[Schedule]:
    """Schedules that are one step away."""
    positions, channels, depth = schedule.tile
    changes: list[Mapping[str, object]] = [
        {"pipeline": schedule.pipeline + 1},
        {"pipeline": schedule.pipeline - 1},
        {"pipeline": 1},
        {"swap": not schedule.swap},
        {
            "resident": 1 if schedule.resident > 1 else 8,
            "pipeline": 3 if schedule.resident > 1 else 2,
        },
        {"resident": schedule.resident * 4 if schedule.resident > 1 else 1},
        {"warps": 12 - schedule.warps},
        {"split": not schedule.split},
        {"recompute": not schedule.recompute},
        {"sweep": schedule.sweep * 2},
        {"sweep": schedule.sweep // 2},
        *[{"merge": merge} for merge in _merges(computation)],
        {"pack_input": not schedule.pack_input},
        {"pack_weight": not schedule.pack_weight},
    ]
    for scale in (2.0, 0.5):
        changes += [
            {"tile": (int(positions * scale), channels, depth)},
            {
                "tile": (int(positions * scale), channels, depth),
                "warps": int(schedule.warps * scale),
            },
            {"tile": (positions, int(channels * scale), depth)},
            {"tile": (positions, channels, int(depth * scale))},
        ]
    changes.append({"tile": (positions, channels, depth // 2), "pipeline": schedule.pipeline + 1})
    for change in changes:
        changed = replace(schedule, **change)  # type: ignore[arg-type]
        accumulators = math.prod(changed.tile[:2]) // (32 * max(changed.warps, 1))
        if changed != schedule and changed.warps in (4, 8) and accumulators <= MOST_ACCUMULATORS:
            yield changed
