"""A rough time for a schedule. It only decides what is measured first, and is never reported."""

import math
from dataclasses import dataclass

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import Target
from kernelwright.compiler.graph.ir import Computation, Convolution, Map, Reduce, ancestry
from kernelwright.compiler.schedule.cells import Cells, cells_of
from kernelwright.compiler.schedule.packing import VECTOR_BYTES, image_vector, packing_of
from kernelwright.compiler.schedule.passes import Pass, plan_passes, shape_of_passes
from kernelwright.compiler.schedule.schedule import Schedule, validate
from kernelwright.compiler.schedule.tile import Side

REGISTERS_PER_MULTIPROCESSOR = 65536
LINE_BYTES = 128


@dataclass(frozen=True)
class Prices:
    """Picoseconds per unit of work on a whole card, fitted to TF32 convolutions on an H200."""

    product: float = 3.8e-4  # per multiply-add and byte of the element type
    narrow_product: float = 6.2e-4  # more of the same, for each time that a warp's side fits in 64
    load: float = 0.057  # per byte from L2
    store: float = 0.25  # per byte to memory
    strided_store: float = 0.24  # more of the same, if phases interleave
    sweep: float = 0.28  # per byte that a later pass reads or writes
    pointwise: float = 0.16  # per element and operation
    reduce_in_thread: float = 0.29
    reduce_across: float = 0.56
    wait: float = 6600.0  # per tile, shared among the programs on a multiprocessor
    step_wait: float = 1100.0  # likewise, per step along the depth
    # The rest follow from an H100's clock and widths, and have not been fitted.
    launch: float = 2.0e6
    mask: float = 0.15  # more of a load's price, if it checks for the image's edge
    multiply_add: float = 0.035  # in float32, without tensor cores
    cached_load: float = 4.5  # per line that a warp's load touches in L1


class CostModel:
    """For one region. Planning the passes is most of the work, and schedules share them."""

    def __init__(self, computation: Computation, target: Target) -> None:
        self.computation, self.target = computation, target
        self._plans: dict[Schedule, tuple[dict[int, Cells], list[Pass]] | IllegalSchedule] = {}

    def _planned(
        self, computation: Computation, schedule: Schedule
    ) -> tuple[dict[int, Cells], list[Pass]]:
        shape = shape_of_passes(schedule)
        if shape not in self._plans:
            try:
                self._plans[shape] = cells_of(computation, shape), plan_passes(computation, shape)
            except IllegalSchedule as reason:
                self._plans[shape] = reason
        if isinstance(plan := self._plans[shape], IllegalSchedule):
            raise IllegalSchedule(str(plan))
        return plan

    def ms(self, schedule: Schedule) -> float:
        """Raises IllegalSchedule if the schedule does not fit the region or the card."""
        computation, target = self.computation, self.target
        validate(schedule, computation)
        computation = computation.behind_a_copy if schedule.parts > 1 else computation
        cells, passes = self._planned(computation, schedule)
        size = computation.anchor.output.torch_dtype.itemsize
        picoseconds = _packing(computation, schedule, cells, False)
        for step in passes:
            picoseconds += Prices.launch * (1 + len(step.partials))
            if step.has_anchor and schedule.direct:
                picoseconds += _direct_pass(computation, schedule, cells, step, target, Prices())
            elif step.has_anchor:
                picoseconds += _product_pass(computation, schedule, cells, step, target, Prices())
            else:
                moved = [*step.stores, *(v for v in step.values if v in step.stored_before)]
                picoseconds += Prices.sweep * size * sum(value.numel for value in moved)
        picoseconds += (schedule.parts > 1) * schedule.parts * computation.anchor.numel * 8 * 0.2
        return picoseconds / 1e9


def _prologue_price(anchor: Convolution) -> float:
    """Per element of the image."""
    values = ancestry([anchor.prologue] if anchor.prologue else [])
    maps = sum(value.numel for value in values if isinstance(value, Map))
    return Prices.pointwise * maps / anchor.image.numel


def _packing(
    computation: Computation, schedule: Schedule, cells: dict[int, Cells], packed_once: bool
) -> float:
    anchor = computation.anchor
    rows, columns, padding = schedule.pack_input, schedule.pack_weight, 1.0
    if isinstance(anchor, Convolution) and not schedule.direct:
        packing = packing_of(computation, schedule, cells)
        rows, columns = packing.image, packing.filter
        padding = packing.run * anchor.groups / anchor.image.shape[1]
    copied = [anchor.rows] * rows + [anchor.columns] * (columns and not packed_once)
    moved = sum(computation.inputs[name].nbytes for name in copied) * (1 + padding)
    exact = any(cell.has_gaps for cell in cells.values()) and not schedule.direct
    return Prices.sweep * moved + Prices.launch * (len(copied) + exact)


def _tail_price(computation: Computation, schedule: Schedule, step: Pass, price: Prices) -> float:
    """Per element of the anchor."""
    per_element = 0.0
    for value in (value for value in step.values if value not in step.stored_before):
        if isinstance(value, Map):
            per_element += price.pointwise * value.numel
        elif isinstance(value, Reduce):
            sides = {dim.side for dim in step.tile.dims if dim.block > 4 and dim.reduced_by(value)}
            across = (Side.COLUMN if schedule.swap else Side.ROW) in sides
            each = price.reduce_across if across else price.reduce_in_thread
            per_element += each * value.args[0].numel
    return per_element / computation.anchor.numel


def _direct_pass(
    computation: Computation,
    schedule: Schedule,
    cells: dict[int, Cells],
    step: Pass,
    target: Target,
    price: Prices,
) -> float:
    anchor, tiles, [cell] = computation.anchor, step.tile.programs, cells.values()
    assert isinstance(anchor, Convolution)
    size, warps = anchor.output.torch_dtype.itemsize, schedule.warps
    elements = step.tile.block(Side.ROW) * step.tile.block(Side.COLUMN)
    pixels = elements / cell.size * cell.taps[0] * anchor.depth / cell.slide.size
    vector = image_vector(anchor)
    # L1 serves a line at a time. Weights that lie apart each take a load and a line of their own.
    channels = step.tile.block(Side.COLUMN)
    adjacent = min(channels, anchor.groups) if anchor.image.strides[1] == 1 else 1
    requests = max(pixels / min(adjacent, LINE_BYTES / size), pixels / (32 * vector))
    per_warp = min(channels, 32 * vector)
    lines = max(per_warp * size / LINE_BYTES, 1) if schedule.pack_weight else per_warp
    requests += anchor.depth * warps * lines
    arithmetic = (elements * anchor.depth + pixels) * price.multiply_add
    arithmetic += pixels * _prologue_price(anchor)
    arithmetic += elements * _tail_price(computation, schedule, step, price)
    memory = anchor.image.nbytes + sum(value.numel for value in step.stores) * size
    parts = (tiles * requests * price.cached_load, tiles * arithmetic, memory * price.sweep)
    # Without a pipeline, only other warps hide a load's latency.
    return math.hypot(*parts) * max(16 * target.multiprocessors / (tiles * warps), 1) ** 0.5


def _product_pass(
    computation: Computation,
    schedule: Schedule,
    cells: dict[int, Cells],
    step: Pass,
    target: Target,
    price: Prices,
) -> float:
    anchor, tiles = computation.anchor, step.tile.programs * schedule.parts
    size = anchor.output.torch_dtype.itemsize
    rows, columns = step.tile.block(Side.ROW), step.tile.block(Side.COLUMN)
    depth: float = math.ceil(anchor.depth * size / VECTOR_BYTES) * VECTOR_BYTES / size
    packed, row_price, prologue = (schedule.pack_input, schedule.pack_weight), 1.0, 0.0
    if isinstance(anchor, Convolution):
        packing = packing_of(computation, schedule, cells)
        depth = packing.run * math.prod(sum(c.taps) / len(c.taps) for c in cells.values())
        packed = (packing.image, packing.filter)
        row_price = VECTOR_BYTES / size / packing.vector + price.mask * len(packing.masked)
        prologue = 0.0 if packing.image else tiles * rows * depth * _prologue_price(anchor)

    depth /= schedule.parts
    steps = 1
    if schedule.resident > 1:
        padded = math.ceil(depth / 16) * 16
        shared = (schedule.pipeline * rows + columns) * padded * size
    else:
        steps = math.ceil(depth / schedule.tile[2])
        padded = steps * schedule.tile[2]
        shared = min(schedule.pipeline, steps) * (rows + columns) * schedule.tile[2] * size
    if shared > target.shared_bytes:
        raise IllegalSchedule(f"needs about {shared} bytes of shared memory")
    threads = 32 * schedule.warps
    registers = min(1.4 * rows * columns / threads + 24, 255)
    fits = min(target.shared_bytes // shared, REGISTERS_PER_MULTIPROCESSOR // (registers * threads))
    each = math.ceil(tiles / schedule.resident / target.multiprocessors)
    programs_at_once = max(min(fits, each), 1)

    left, right = (columns, rows) if schedule.swap else (rows, columns)
    warp_side = right * min(1, left / (16 * schedule.warps)) * (1 if left >= 64 else 0.5)
    per_product = price.product + price.narrow_product * 64 / warp_side
    product = tiles * rows * columns * padded * size * per_product
    loads = tiles * (rows * row_price + columns / schedule.resident) * depth * size * price.load
    # An unpacked factor is rounded, or goes through its prologue, in registers.
    streamed = (packed[0] or not (computation.tf32 or prologue), packed[1] or not computation.tf32)
    left_streams, right_streams = streamed[:: -1 if schedule.swap else 1]
    product *= (1 if left_streams else 1.2) * (1 if right_streams else 1.6)
    product += prologue

    tail = tiles * rows * columns * _tail_price(computation, schedule, step, price)
    interleaved = any(cell.size > 1 and not cell.merged for cell in list(cells.values())[-1:])
    per_byte = price.store + price.strided_store * interleaved
    stores = sum(value.numel for value in step.stores) * size * per_byte
    waits = tiles * (
        price.wait / schedule.resident**0.5
        + price.step_wait * steps * (0.5 + 3 / schedule.pipeline)
    )

    # With several programs on a multiprocessor, one's tail runs under another's product.
    parts = [math.hypot(product, loads), tail, stores]
    overlapped = max(parts) + (sum(parts) - max(parts)) / programs_at_once**0.5
    idle = each * target.multiprocessors / tiles * schedule.resident
    return (overlapped + waits / programs_at_once) * idle
