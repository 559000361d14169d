"""Which factors of a convolution are copied before the product, and which are read in place."""

import math
from dataclasses import dataclass

from kernelwright.compiler.graph.ir import Computation, Convolution
from kernelwright.compiler.schedule.cells import Cells
from kernelwright.compiler.schedule.schedule import Schedule

VECTOR_BYTES = 16  # the widest load or store


@dataclass(frozen=True)
class Packing:
    image: bool
    filter: bool
    run: int  # a group's input channels, with any padding
    vector: int  # how many of them are adjacent and aligned wherever the product reads the image
    masked: tuple[int, ...] = ()  # the axes along which it reads past the edge of the image


def image_vector(anchor: Convolution) -> int:
    """How many channels of the image as it lies make one aligned load."""
    image = anchor.image
    steps = [s for axis, s in enumerate(image.strides) if axis != 1 and image.shape[axis] > 1]
    widest = VECTOR_BYTES // anchor.output.torch_dtype.itemsize
    channels = image.shape[1] // (1 if anchor.is_depthwise else anchor.groups)
    return math.gcd(widest, channels, *steps) if image.strides[1] == 1 else 1


def packing_of(computation: Computation, schedule: Schedule, cells: dict[int, Cells]) -> Packing:
    anchor = computation.anchor
    assert isinstance(anchor, Convolution)
    channels = anchor.image.shape[1] // anchor.groups
    widest = VECTOR_BYTES // anchor.output.torch_dtype.itemsize
    vector = math.gcd(image_vector(anchor), channels)
    has_gaps = any(cell.has_gaps for cell in cells.values())
    masked = tuple(
        axis
        for axis, cell in cells.items()
        if cell.lowest < 0 or cell.lowest + cell.reach > anchor.image.shape[axis]
    )
    gains = masked or has_gaps or computation.tf32 or anchor.prologue or vector < widest
    in_place = schedule.unpacked or not gains
    run = channels if in_place else -(-channels // widest) * widest
    usable = run == channels and all(cell.size == 1 for cell in cells.values())
    wanted = schedule.pack_weight or (computation.tf32 and not schedule.unpacked)
    packs_filter = wanted or not usable or not _has_packed_order(anchor)
    if in_place:
        return Packing(False, packs_filter, run, vector, masked)
    return Packing(True, packs_filter, run, widest)


def _has_packed_order(anchor: Convolution) -> bool:
    """Whether the filter's depth is one run, as the product wants it."""
    (_, *sizes), (_, *strides) = anchor.weight.shape, anchor.weight.strides
    if math.prod(sizes[1:]) == 1:
        # Tensor cores read a 16-bit matrix in either order.
        along = anchor.weight.strides[0 if anchor.transposed else 1]
        readable = along == 1 or anchor.weight.torch_dtype.itemsize == 2
        return readable and not (anchor.transposed and anchor.groups > 1)
    wanted = [1, *(sizes[0] * math.prod(sizes[axis + 1 :]) for axis in range(1, len(sizes)))]
    alike = all(n == 1 or a == b for n, a, b in zip(sizes, strides, wanted, strict=True))
    return alike and not anchor.transposed
