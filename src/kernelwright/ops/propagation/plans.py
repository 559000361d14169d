"""How a scan is cut into blocks, and how far ahead they read."""

import functools
import math
from typing import NamedTuple

import torch

from kernelwright.base.rounding import ceil_div, padded, rounded_up
from kernelwright.base.target import Target
from kernelwright.ops.propagation.kernels.cuda import MOST_THREADS, Problem, Variant
from kernelwright.ops.propagation.layouts import VECTOR_BYTES
from kernelwright.ops.propagation.reference import DIRECTIONS, NEIGHBOURS

SECTOR_VECTORS, LINE_VECTORS = 2, 8
CLUSTER_CAPABILITY = 90


class Tuning(NamedTuple):
    """Chosen by timing on an H100."""

    pixel_threads: int = MOST_THREADS
    slab_bytes: int = 256  # of a pixel, at most
    plane_threads: int = 128
    bursts: int = 2  # of a plane's tile; two make a sector
    stages: int = 4
    busy_stages: int = 3  # backward in 16-bit planes, whose arithmetic needs two blocks at once
    siblings: int = 2  # clusters of four leave multiprocessors idle
    least_waves: float = 0.7  # blocks for each multiprocessor, under which slabs are narrowed
    chunked_waves: int = 8
    least_span: int = 16  # steps, over which a block's start is spread


TUNING = Tuning()


class Scan(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int
    dtype: torch.dtype
    chunk: int
    shares_gates: bool
    is_backward: bool


class Plan(NamedTuple):
    variant: Variant
    problem: Problem
    warps: int


def _spans(scan: Scan, tile: int, blocks: int, target: Target, tuning: Tuning) -> tuple[int, int]:
    """Their length and number. Chunks are independent, so several blocks can share a scan."""
    side, unit = max(scan.height, scan.width), math.lcm(scan.chunk, tile)
    wanted = ceil_div(tuning.chunked_waves * target.multiprocessors, blocks)
    span = min(rounded_up(max(side // wanted, tuning.least_span), unit), side)
    return span, ceil_div(side, span)


@functools.lru_cache(maxsize=1024)
def plan_of(scan: Scan, is_planar: bool, target: Target, tuning: Tuning) -> Plan | None:
    """None if a line does not fit into a block."""
    count, pitch = VECTOR_BYTES // scan.dtype.itemsize, max(scan.height, scan.width)
    if is_planar:
        pitch, members, tile = rounded_up(pitch, count), scan.channels, count * tuning.bursts
        widest, narrowest = tuning.plane_threads // pitch, 32 // pitch
        is_busy = scan.is_backward and scan.dtype.itemsize == 2
        shape = True, False, tuning.bursts, tuning.busy_stages if is_busy else tuning.stages, True
    else:
        members, tile, narrowest = ceil_div(scan.channels, count), 1, SECTOR_VECTORS
        widest = min(tuning.pixel_threads // pitch, tuning.slab_bytes // VECTOR_BYTES, 32)
        shape = False, scan.shares_gates, 1, tuning.stages, members % LINE_VECTORS == 0
    variant = Variant(scan.dtype, scan.is_backward, *shape)
    for power in reversed(range(max(min(widest, padded(members, 1)), 1).bit_length())):
        slab = 2**power
        slabs, warps = ceil_div(members, slab), ceil_div(slab * pitch, 32)
        blocks = scan.batch * DIRECTIONS * slabs
        span, spans = _spans(scan, tile, blocks, target, tuning)
        fills_card = blocks * spans >= tuning.least_waves * target.multiprocessors
        if slab > max(narrowest, 1) and not fills_card:
            continue
        if variant.shares_gates:
            variant = variant._replace(gate_slots=ceil_div(NEIGHBOURS, slab))
        # Blocks that share lines of the cache keep in step, or L2 drops a line between visits.
        shares_lines = not is_planar and slab < LINE_VECTORS
        if shares_lines and target.capability >= CLUSTER_CAPABILITY:
            variant = variant._replace(siblings=math.gcd(slabs, tuning.siblings))
        for stages in range(variant.stages, 1, -1):
            staged = variant._replace(stages=stages)
            if 32 * warps <= MOST_THREADS and staged.shared_bytes(warps) <= target.shared_bytes:
                sizes = scan.height, scan.width, scan.channels, scan.chunk
                return Plan(staged, Problem(*sizes, span, spans, slab, slabs, pitch), warps)
    return None
