"""The schedules with a halo that are worth trying."""

import itertools
import math
from collections.abc import Iterator, Mapping

from kernelwright.base.target import Target
from kernelwright.compiler.graph.ir import Computation, Convolution, Reduce
from kernelwright.compiler.schedule.cells import trailing_merges
from kernelwright.compiler.schedule.schedule import Schedule, suits_halo
from kernelwright.compiler.schedule.tile import power_of_two
from kernelwright.runtime.cuda_kernel import CUDA_CAPABILITY

LEAST_BOXES = 2  # to a multiprocessor; with fewer, no tail or load is hidden
RESULTS = (2**13, 9 * 2**12)  # of a box, at least and at most
PACKS_FROM = 2**10  # products per pixel, beside which a pass that packs the image is short
WIDTHS = (8, 16, 32, 64, 128, 256)


def halo_points(computation: Computation, target: Target) -> Iterator[Schedule]:
    """Not all are legal. A channels-last image is better read by the other schedules."""
    anchor = computation.anchor
    if not (target.capability == CUDA_CAPABILITY and suits_halo(computation)):
        return
    assert isinstance(anchor, Convolution)
    if anchor.image.strides[-1] != 1:
        return
    inputs, (_, outputs, *_, columns) = anchor.image.shape[1], anchor.output.shape
    stores_much = any(4 * result.value.numel >= anchor.numel for result in computation.results)
    widest = min(max(power_of_two(outputs), 8), 256)
    forms = [(False, False), *[(False, True)] * stores_much, *[(True, False)] * (outputs > 32)]
    is_deep = outputs * math.prod(anchor.weight.shape[2:]) >= PACKS_FROM
    choices = itertools.product(
        trailing_merges(anchor),
        dict.fromkeys(min(widest, most) for most in (256, 128, 64)),
        (128, 256, 512),
        (8, 16),
        [width for width in WIDTHS if width < 2 * columns] if len(anchor.slides) > 1 else (0,),
        dict.fromkeys(min(max(power_of_two(inputs), 8), depth) for depth in (16, 32, 64)),
        (False, True) if any(isinstance(v, Reduce) for v in computation.values) else (False,),
        (False, True) if is_deep else (False,),
        forms,
    )
    for merge, channels, positions, warps, width, depth, recompute, packs, form in choices:
        swap, staged = form
        results = positions * channels * math.prod(merge)
        if swap and width:  # its products end with the row
            results = min(results, results * columns // (width * (merge or (1,))[-1]))
        is_large = anchor.numel >= results * LEAST_BOXES * target.multiprocessors
        if is_large and RESULTS[0] <= results <= RESULTS[1]:
            yield Schedule(
                (positions, channels, depth),
                warps,
                pipeline=2 if depth > 16 else 3,
                swap=swap,
                merge=merge,
                recompute=recompute,
                pack_input=packs,
                persistent=target.multiprocessors,
                halo=width or positions,
                staged=staged,
            )


def halo_changes(computation: Computation, schedule: Schedule) -> list[Mapping[str, object]]:
    anchor, (positions, channels, depth) = computation.anchor, schedule.tile
    assert isinstance(anchor, Convolution)
    changes: list[Mapping[str, object]] = [
        {"pipeline": schedule.pipeline + 1},
        {"pipeline": schedule.pipeline - 1},
        {"staged": not schedule.staged},
        {"swap": not schedule.swap, "staged": False},
        {"warps": 24 - schedule.warps},
        {"pack_input": not schedule.pack_input},
        {"split": not schedule.split},
        {"recompute": not schedule.recompute},
    ]
    for merge in trailing_merges(anchor):
        same_results = positions * math.prod(schedule.merge) // math.prod(merge)
        changes += [{"merge": merge}, {"merge": merge, "tile": (same_results, channels, depth)}]
    for scale in (2.0, 0.5):
        taller, width = int(positions * scale), int(schedule.halo * scale)
        changes += [
            {"tile": (taller, channels, depth)},
            {"tile": (taller, channels, depth), "halo": width},
            {"tile": (taller, int(channels / scale), depth)},
            {"tile": (positions, int(channels * scale), depth)},
            {"tile": (positions, channels, int(depth * scale))},
            {"halo": width},
            {"sweep": int(schedule.sweep * scale)},
        ]
    return changes
