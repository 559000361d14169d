"""The schedules worth trying for a region: a spread of starting points, and their neighbours."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kernelwright.base.target import OVERLAPS_FROM, TF32_PASSES, Target
from kernelwright.compiler.graph.ir import Computation, Convolution, Matmul, Reduce
from kernelwright.compiler.schedule.cells import cells_of, trailing_merges
from kernelwright.compiler.schedule.halo_space import halo_changes, halo_points
from kernelwright.compiler.schedule.packing import image_vector, packing_of
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.tile import power_of_two

MOST_ACCUMULATORS = 128  # per thread; more would spill
MOST_SHORT_PROGRAMS = 600
SHALLOW = 320  # depth up to which the weights may stay resident
# Three passes are off by about 3e-7. A float32 sum is that far off from some 300 terms on.
LEAST_TRIPLE_DEPTH = 512
CHANNELS_PER_THREAD = 8  # one 16-byte load of a 16-bit image
MOST_DIRECT_ACCUMULATORS = 64  # pixels and weights need registers beside them


def _merges(computation: Computation) -> list[tuple[int, ...]]:
    anchor = computation.anchor
    if not isinstance(anchor, Convolution):
        return [()]
    options = trailing_merges(anchor)
    *idle, last = options[1]
    return [*options, (*idle, 2 * last)]


def suits_triple(computation: Computation, card: Target | None = None) -> bool:
    """Three passes are taken to pay, unless the card's measured rates say that they do not."""
    if card and card.tf32_gain is not None and card.tf32_gain <= TF32_PASSES:
        return False
    return computation.is_strict and computation.anchor.depth >= LEAST_TRIPLE_DEPTH


def _uses_tensor_cores(computation: Computation, card: Target | None) -> bool:
    return suits_triple(computation, card) or not computation.is_strict


def _step_depth(computation: Computation) -> int:
    """128 bytes, the widest swizzle of shared memory."""
    return 128 // computation.anchor.output.torch_dtype.itemsize


def _most_accumulators(triple: bool) -> int:
    return MOST_ACCUMULATORS // 2 if triple else MOST_ACCUMULATORS


def _tiles(
    computation: Computation, card: Target | None
) -> Iterator[tuple[tuple[int, int, int], int, bool]]:
    """Tile sizes with their warps, and whether they take three passes."""
    triple = computation.is_strict
    if triple:  # without tensor cores
        for positions, channels in itertools.product((32, 64, 128), (16, 32, 64, 128)):
            yield (positions, channels, 16), 8 if positions * channels > 4096 else 4, False
    if not _uses_tensor_cores(computation, card):
        return
    for positions, channels in itertools.product((64, 128, 256), (16, 32, 64, 128, 256)):
        for warps in (4, 8):
            if 16 <= positions * channels // (32 * warps) <= _most_accumulators(triple):
                yield (positions, channels, _step_depth(computation)), warps, triple


def _plane_points(anchor: Convolution) -> Iterator[Schedule]:
    """For a channels-first image: threads lie along a row, and each goes down a few rows."""
    rank = len(anchor.slides)
    for merged, cells in itertools.product((1, 4, 8, 16) if rank > 1 else (1,), (1, 2, 4, 8)):
        if 4 <= merged * cells <= 32:
            merge = (*[1] * (rank - 2), merged, 1) if merged > 1 else ()
            yield Schedule((128 * merged * cells, 1, 16), 4, 8, merge=merge, direct=True)


def _direct_points(computation: Computation, anchor: Convolution) -> Iterator[Schedule]:
    if anchor.image.strides[-1] == 1 != anchor.image.strides[1]:
        yield from _plane_points(anchor)
    widths = {16, 32, 64, 128}
    if any(isinstance(value, Reduce) and 1 in value.limits for value in computation.values):
        widths.add(power_of_two(anchor.groups))
    shapes = ((1, 1), (1, 2), (2, 1), (4, 1), (8, 1))  # outputs merged, and such cells to a thread
    choices = itertools.product(sorted(widths), shapes, (False, True))
    for channels, (merged, repeats), pack_weight in choices:
        warps = 4 if channels <= 128 else 8
        positions = 32 * warps * CHANNELS_PER_THREAD * merged * repeats // channels
        merge = (*[1] * (len(anchor.slides) - 1), merged) if merged > 1 else ()
        tile, stages = (positions, channels, 16), 3 if merged <= 2 else 1
        yield Schedule(tile, warps, stages, merge=merge, pack_weight=pack_weight, direct=True)


def _short_points(computation: Computation, card: Target | None) -> Iterator[Schedule]:
    """For a product too small to fill a card with large tiles: its time is that of one program."""
    anchor = computation.anchor
    least = _step_depth(computation)
    sides = (16, 32, 64, 128)
    shapes = itertools.product(sides, sides, (1, 2, 4, 8, 16), ((least, 4), (2 * least, 4)))
    for positions, channels, parts, (depth, stages) in shapes:
        programs = anchor.numel * parts / (positions * channels)
        if programs > MOST_SHORT_PROGRAMS or (parts > 1 and anchor.depth < 4 * least * parts):
            continue
        warps = 8 if positions * channels > 8192 else 4
        tile, swap = (positions, channels, depth), positions < 64 <= channels
        schedule = Schedule(tile, warps, stages, swap, parts=parts, triple=computation.is_strict)
        yield from _ways_to_read(computation, schedule, card)


def _ways_to_read(
    computation: Computation, schedule: Schedule, card: Target | None
) -> Iterator[Schedule]:
    yield schedule
    if card and card.capability >= OVERLAPS_FROM and _gains_from_tma(computation, schedule):
        yield replace(schedule, tma=True)
    if schedule.merge or not _may_stay_unpacked(computation):
        return
    if packing_of(computation, schedule, cells_of(computation, schedule)).image:
        yield replace(schedule, unpacked=True)
        if computation.tf32:  # tensor cores then stream the weights
            yield replace(schedule, unpacked=True, pack_weight=True)


def _gains_from_tma(computation: Computation, schedule: Schedule) -> bool:
    """It rounds to TF32 as it loads, so a factor whose depth is contiguous needs no copy."""
    anchor = computation.anchor
    if not (computation.tf32 and isinstance(anchor, Matmul)) or schedule.resident > 1:
        return False
    unpacked = not schedule.pack_input, not schedule.pack_weight
    return unpacked == anchor.has_contiguous_depth and any(unpacked)


def starting_points(
    computation: Computation, card: Target | None = None, halos: bool = True
) -> Iterator[Schedule]:
    """Not all are legal: generating one tells. Kernels in CUDA C++ need the ``card`` at hand."""
    anchor = computation.anchor
    if card and halos:
        yield from halo_points(computation, card)
    if isinstance(anchor, Convolution) and anchor.is_depthwise and anchor.groups > 1:
        yield from _direct_points(computation, anchor)
        if not anchor.transposed or [*anchor.slides.values()][-1].stride == 1:
            return
    reduces = any(isinstance(value, Reduce) for value in computation.values)
    packs = [(False, False)]
    if not isinstance(anchor, Convolution):
        packs += [(True, False), (False, True), (True, True)]
    choices = itertools.product(
        _merges(computation),
        _tiles(computation, card),
        (False, True),
        (1, 8) if anchor.depth <= SHALLOW else (1,),
        (False, True) if reduces else (False,),
        packs,
    )
    for merge, (tile, warps, triple), swap, resident, recompute, pack in choices:
        stages = 2 if resident > 1 else 3
        schedule = Schedule(tile, warps, stages, swap, merge, resident, *pack, recompute=recompute)
        yield from _ways_to_read(computation, replace(schedule, triple=triple), card)
    if _uses_tensor_cores(computation, card):
        yield from _short_points(computation, card)


def later_passes(schedule: Schedule) -> Iterator[Schedule]:
    """The schedule, and those that differ only in the passes after the anchor's."""
    for sweep, split in itertools.product((2048, 512), (False, True)[: 1 + (schedule.parts > 1)]):
        yield replace(schedule, sweep=sweep, split=split)


def _may_stay_unpacked(computation: Computation) -> bool:
    """Channels that lie apart would each take a load of their own."""
    anchor = computation.anchor
    return isinstance(anchor, Convolution) and image_vector(anchor) > 1


def _direct_changes(schedule: Schedule, rank: int) -> list[Mapping[str, object]]:
    positions, channels, depth = schedule.tile
    merged, along = max((factor, at) for at, factor in enumerate(schedule.merge or (1,) * rank))
    changes: list[Mapping[str, object]] = [
        {"pack_weight": not schedule.pack_weight},
        {"pipeline": 1 if schedule.pipeline > 1 else 5},
        {"split": not schedule.split},
        {"recompute": not schedule.recompute},
    ]
    for scale in (2.0, 0.5):
        taller, wider = (int(positions * scale), channels, depth), int(channels * scale)
        factors = (int(merged * scale) if at == along else 1 for at in range(rank))
        merge = tuple(factors) if merged * scale > 1 else ()
        changes += [
            {"tile": taller},
            {"tile": taller, "warps": int(schedule.warps * scale)},
            {"tile": taller, "merge": merge},
            {"tile": (int(positions / scale), wider, depth)},
            {"merge": merge},
            {"sweep": int(schedule.sweep * scale)},
        ]
    return changes


def neighbours(computation: Computation, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    """Schedules that are one step away."""
    if schedule.halo:
        others = (replace(schedule, **each) for each in halo_changes(computation, schedule))  # type: ignore[arg-type]
        yield from (each for each in others if each != schedule)
        return
    if schedule.direct:
        changes, most = (
            _direct_changes(schedule, computation.anchor.rank - 2),
            MOST_DIRECT_ACCUMULATORS,
        )
    else:
        changes, most = _product_changes(computation, schedule), _most_accumulators(schedule.triple)
        changes += [{"tma": not schedule.tma}] * (target.capability >= OVERLAPS_FROM)
        changes += [
            {"persistent": each * target.multiprocessors, "resident": 1} for each in range(3)
        ]
    for change in changes:
        changed = replace(schedule, **change)  # type: ignore[arg-type]
        accumulators = math.prod(changed.tile[:2]) // (32 * max(changed.warps, 1))
        if changed != schedule and changed.warps in (4, 8) and accumulators <= most:
            yield changed


def _product_changes(computation: Computation, schedule: Schedule) -> list[Mapping[str, object]]:
    positions, channels, depth = schedule.tile
    changes: list[Mapping[str, object]] = [
        {"pipeline": schedule.pipeline + 1},
        {"pipeline": schedule.pipeline + 3},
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
            {
                "tile": (positions, int(channels * scale), depth),
                "warps": int(schedule.warps * scale),
            },
            {"tile": (positions, channels, int(depth * scale))},
            {"parts": int(schedule.parts * scale)},
        ]
    changes.append({"tile": (positions, channels, depth // 2), "pipeline": schedule.pipeline + 1})
    if _may_stay_unpacked(computation):
        changes.append({"unpacked": not schedule.unpacked})
    return changes
