"""A rough time for a schedule. It only decides what is measured first, and is never reported."""

import math
from dataclasses import dataclass

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import Target
from kernelwright.compiler.graph.ir import Computation, Convolution, Map, Reduce
from kernelwright.compiler.schedule.cells import Cells, cells_of
from kernelwright.compiler.schedule.passes import Pass, plan_passes
from kernelwright.compiler.schedule.schedule import Schedule, validate
from kernelwright.compiler.schedule.tile import Side

REGISTERS_PER_MULTIPROCESSOR = 65536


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


def estimate_ms(computation: Computation, schedule: Schedule, target: Target) -> float:
    """Raises IllegalSchedule if the schedule does not fit the region or the card."""
    validate(schedule, computation)
    cells, size = cells_of(computation, schedule), computation.anchor.output.torch_dtype.itemsize
    picoseconds = 0.0
    for step in plan_passes(computation, schedule):
        if step.has_anchor:
            picoseconds += _product_pass(computation, schedule, cells, step, target, Prices())
        else:
            moved = [*step.stores, *(v for v in step.values if v in step.stored_before)]
            picoseconds += Prices.sweep * size * sum(value.numel for value in moved)
    return picoseconds / 1e9


def _product_pass(
    computation: Computation,
    schedule: Schedule,
    cells: dict[int, Cells],
    step: Pass,
    target: Target,
    price: Prices,
) -> float:
    anchor, tiles = computation.anchor, step.tile.programs
    size = anchor.output.torch_dtype.itemsize
    rows, columns = step.tile.block(Side.ROW), step.tile.block(Side.COLUMN)
    run = anchor.image.shape[1] if isinstance(anchor, Convolution) else anchor.depth
    taps = math.prod(sum(cell.taps) / len(cell.taps) for cell in cells.values())
    depth = math.ceil(run * size / 16) * 16 / size * taps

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
    programs_at_once = max(fits, 1)

    left, right = (columns, rows) if schedule.swap else (rows, columns)
    warp_side = right * min(1, left / (16 * schedule.warps)) * (1 if left >= 64 else 0.5)
    per_product = price.product + price.narrow_product * 64 / warp_side
    product = tiles * rows * columns * padded * size * per_product
    loads = tiles * (rows + columns / schedule.resident) * depth * size * price.load
    if computation.tf32 and not cells:  # an unpacked factor is rounded in registers
        packed = (schedule.pack_input, schedule.pack_weight)[:: -1 if schedule.swap else 1]
        product *= (1 if packed[0] else 1.2) * (1 if packed[1] else 1.6)

    per_element = 0.0
    for value in (value for value in step.values if value not in step.stored_before):
        if isinstance(value, Map):
            per_element += price.pointwise * value.numel / anchor.numel
        elif isinstance(value, Reduce):
            sides = {dim.side for dim in step.tile.dims if dim.block > 4 and dim.reduced_by(value)}
            across = (Side.COLUMN if schedule.swap else Side.ROW) in sides
            each = price.reduce_across if across else price.reduce_in_thread
            per_element += each * value.args[0].numel / anchor.numel
    tail = tiles * rows * columns * per_element
    interleaved = any(cell.size > 1 and not cell.merged for cell in list(cells.values())[-1:])
    per_byte = price.store + price.strided_store * interleaved
    stores = sum(value.numel for value in step.stores) * size * per_byte
    waits = tiles * (price.wait / schedule.resident**0.5 + price.step_wait * padded / 32)

    # With several programs on a multiprocessor, one's tail runs under another's product.
    parts = [math.hypot(product, loads), tail, stores]
    overlapped = max(parts) + (sum(parts) - max(parts)) / programs_at_once**0.5
    idle = max(target.multiprocessors / tiles * schedule.resident, 1)
    packs = ((anchor.rows, schedule.pack_input), (anchor.columns, schedule.pack_weight))
    packing = sum(2 * price.sweep * computation.inputs[name].nbytes for name, on in packs if on)
    return (overlapped + waits / programs_at_once) * idle + packing
