"""A rough time for a pass with a halo."""

import math
from dataclasses import dataclass

from kernelwright.base.target import Target
from kernelwright.compiler.graph.ir import Map, Reduce, Value, ancestry
from kernelwright.compiler.schedule.halo import SECTOR, Halo
from kernelwright.compiler.schedule.passes import Pass

COPIED_SHARE = 0.3  # of what a load costs shared memory: a bulk copy writes eight units a cycle


@dataclass(frozen=True)
class HaloPrices:
    """Picoseconds on one multiprocessor of an H100. docs/tuner.md says how they were fitted."""

    cycle: float = 630.0  # of tensor cores, or of shared memory if that is busier
    loaded: float = 280.0  # more of the same, per unit of the image
    round: float = 9.5e5  # of the loaders
    mapped: float = 500.0  # per unit of the image and map of the prologue; from a few timings
    arithmetic: float = 48.0  # for each picosecond that a whole card takes in Triton
    result: float = 30.0
    tail: float = 1.2e5
    staged: float = 75.0  # per element
    memory: float = 1.2  # a factor, on the whole card's time for the bytes
    broken: float = 2.2e3  # per store that ends within a sector
    seam: float = 1.2e4  # more of the same, if another program writes the rest
    crowded: float = 1.5  # a factor, if registers are likely to spill; not fitted
    starved: float = 1.7  # a factor, if a packed image leaves the weights two stages; five timings
    start: float = 1e7


@dataclass(frozen=True)
class Work:
    """Of the busiest multiprocessor."""

    tensor_cycles: float
    shared_cycles: float
    loaded: float
    rounds: float
    mapped: float
    arithmetic: float
    results: float
    tails: float
    staged: float
    memory: float
    broken: float
    seams: float
    is_crowded: bool
    is_starved: bool


def _broken_stores(halo: Halo, value: Value) -> tuple[float, float]:
    """Those of the whole value, and those among them that lie between two boxes."""
    axis = max(halo.cells)
    (grain, count), cell = value.spans[axis], halo.cells[axis]
    if not grain:
        return 0.0, 0.0
    piece, is_aligned = max(halo.box[axis] * cell.size / grain, 1), count % SECTOR == 0
    seams = value.numel / count * (math.ceil(count / piece) - 1)
    if halo.phases[axis] > 1:  # each fills a part of every sector
        return value.numel * halo.phases[axis] / SECTOR, seams
    if halo.schedule.staged:
        run = min(halo.share[axis] * cell.size / grain, count)
    elif halo.schedule.swap and count % 2 == 0 and cell.size == grain:
        run = min(halo.patch[axis], count)
    else:
        is_paired = count % 2 == 0 and cell.size > grain
        run = 2 * SECTOR if is_paired else SECTOR / max(cell.size / grain, grain / cell.size)
    if is_aligned and run >= SECTOR:
        return 0.0, seams * SECTOR / piece
    return value.numel / run, seams


def _keeps_a_second_tile(step: Pass) -> bool:
    """A centred reduction reads its source twice, and only a bias is cheap to add again."""
    centred = (v for v in step.values if isinstance(v, Reduce) and len(v.args) > 1)
    behind = (ancestry(v.args[:1], step.stored_before.__contains__) for v in centred)
    return any(sum(isinstance(v, Map) for v in values) > 1 for values in behind)


def work_of(
    halo: Halo, step: Pass, target: Target, arithmetic: float, memory: float, prologue: float
) -> Work:
    """``arithmetic`` and ``memory`` are the whole card's times, as other kernels have them.

    ``prologue`` counts maps per pixel.
    """
    share = 1 / target.multiprocessors
    boxes = math.ceil(math.prod(halo.boxes(step.tile).values()) * share)
    terms = sum(map(len, halo.products)) * halo.columns * halo.chunks
    products = boxes * terms * halo.slice_planes / 2 * halo.patches * halo.bands * halo.groups
    fills = boxes * halo.fills
    by_threads = 0 if halo.schedule.pack_input else fills
    tails = boxes * halo.turns * halo.groups
    results = tails * halo.accumulators * 128
    stores = [_broken_stores(halo, value) for value in step.stores]
    return Work(
        tensor_cycles=products * halo.right_rows / 2,
        shared_cycles=products * (16 + halo.right_rows / 4)
        + boxes * halo.filter_units * halo.streams / 8,
        loaded=(by_threads or fills * COPIED_SHARE) * halo.plane * halo.planes,
        rounds=by_threads * halo.rounds,
        mapped=by_threads * halo.plane * halo.planes * prologue,
        arithmetic=arithmetic * results / halo.anchor.numel,
        results=results,
        tails=tails,
        staged=sum(value.numel for value in step.stores) * share * halo.schedule.staged,
        memory=memory,
        broken=sum(broken for broken, _ in stores) * share,
        seams=sum(seams for _, seams in stores) * share,
        is_crowded=2 * halo.accumulators > halo.most_accumulators and _keeps_a_second_tile(step),
        is_starved=halo.schedule.pack_input and halo.streams and halo.filter_stages == 2,
    )


def halo_terms(work: Work, price: HaloPrices) -> dict[str, float]:
    shared = work.shared_cycles * price.cycle + work.loaded * price.loaded
    products = max(work.tensor_cycles * price.cycle, shared)
    tail = work.arithmetic * price.arithmetic + work.results * price.result
    tail += work.tails * price.tail + work.staged * price.staged
    broken = work.broken * price.broken + work.seams * price.seam
    memory = work.memory * price.memory + broken
    loads = work.rounds * price.round + work.mapped * price.mapped
    rivals = products + tail, loads, memory
    busy = sum(time**3 for time in rivals) ** (1 / 3) * (price.starved if work.is_starved else 1)
    return {
        "total": price.start + busy * (price.crowded if work.is_crowded else 1),
        "products": work.tensor_cycles * price.cycle,
        "shared": shared,
        "loads": loads,
        "tail": tail,
        "memory": work.memory,
        "broken": broken,
    }
