"""How much work a region is."""

import math

from kernelwright.base.target import TF32_PASSES
from kernelwright.compiler.graph.ir import Convolution
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.patterns.pattern import Pattern
from kernelwright.compiler.schedule.space import suits_triple
from kernelwright.measure.floor import BANDWIDTH, STRICT_FLOAT32, work


def region_work(region: Region) -> dict[str, int]:
    if isinstance(region, Pattern):
        flops, dtype, moved = 2 * region.products, region.arithmetic, region.moved
    else:
        moved = [*region.inputs.values(), *region.outputs]
        anchor = region.computation.anchor
        flops, dtype = 2 * anchor.numel * anchor.depth, anchor.output.dtype
        if isinstance(anchor, Convolution) and anchor.transposed:
            flops //= math.prod(slide.stride for slide in anchor.slides.values())
        if suits_triple(region.computation):
            dtype = STRICT_FLOAT32
    arithmetic = "tf32" if region.tf32 else dtype
    return work({arithmetic: flops}, moved)


def bounding_work(region: Region) -> dict[str, int]:
    """A region without products needs no ceiling for its type."""
    return {name: size for name, size in region_work(region).items() if size or name == BANDWIDTH}


def region_size(region: Region) -> float:
    """In bytes, at the 100 operations per byte that cards of this decade balance at."""
    (arithmetic, flops), (_, moved) = region_work(region).items()
    return flops * (TF32_PASSES if arithmetic == STRICT_FLOAT32 else 1) / 100 + moved
