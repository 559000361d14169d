"""A rough time for a schedule. It only decides what is measured first, and is never reported."""

import math
from collections import defaultdict

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import Target
from kernelwright.compiler.graph.ir import (
    Computation,
    Convolution,
    Map,
    Matmul,
    Operand,
    Reduce,
    Window,
    ancestry,
)
from kernelwright.compiler.schedule.cells import Cells, cells_of
from kernelwright.compiler.schedule.halo import halo_of
from kernelwright.compiler.schedule.packing import VECTOR_BYTES, image_vector, packing_of
from kernelwright.compiler.schedule.passes import Pass, plan_passes, shape_of_passes
from kernelwright.compiler.schedule.schedule import Schedule, validate
from kernelwright.compiler.schedule.tile import Side, Tile, step_size
from kernelwright.search.halo_cost import HaloPrices, halo_terms, work_of
from kernelwright.search.prices import prices_on

REGISTERS_PER_MULTIPROCESSOR = 65536
LINE_BYTES = 128
Terms = dict[str, float]  # picoseconds: the "total", and some of what it is made from


class CostModel:
    """For one region. Planning the passes is most of the work, and schedules share them."""

    def __init__(self, computation: Computation, target: Target) -> None:
        self.computation, self.target, self.price = computation, target, prices_on(target)
        self.size = computation.anchor.output.torch_dtype.itemsize
        self._plans: dict[Schedule, tuple[dict[int, Cells], list[Pass]] | IllegalSchedule] = {}

    def planned(self, schedule: Schedule) -> tuple[dict[int, Cells], list[Pass]]:
        shape = shape_of_passes(schedule)
        if shape not in self._plans:
            given = self.computation.behind_a_copy if schedule.parts > 1 else self.computation
            try:
                self._plans[shape] = cells_of(given, shape), plan_passes(given, shape)
            except IllegalSchedule as reason:
                self._plans[shape] = reason
        if isinstance(plan := self._plans[shape], IllegalSchedule):
            raise IllegalSchedule(str(plan))
        return plan

    def anchor_tile(self, schedule: Schedule) -> Tile:
        return next(step.tile for step in self.planned(schedule)[1] if step.has_anchor)

    def ms(self, schedule: Schedule) -> float:
        """Raises IllegalSchedule if the schedule does not fit the region or the card."""
        return self.terms(schedule)["total"] / 1e9

    def terms(self, schedule: Schedule) -> Terms:
        validate(schedule, self.computation)
        cells, passes = self.planned(schedule)
        anchor = self._halo if schedule.halo else self._direct if schedule.direct else self._product
        terms = defaultdict(float, packing=self._packing(schedule, cells))
        for step in passes:
            if step.has_anchor:
                for name, time in anchor(schedule, cells, step).items():
                    terms[name] += time
            else:
                terms["sweeps"] += self._sweep(schedule, step)
            terms["launches"] += self.price.launch
            for group in step.partials:
                partials = len(group) * group[0].numel * step.tile.parts(group[0])
                terms["combines"] += self.price.combine + partials * self.price.partial
        terms["total"] += sum(terms[name] for name in ("packing", "sweeps", "launches", "combines"))
        return dict(terms)

    def _memory(self, moved: float) -> float:
        """The more bytes a kernel moves, the fewer of them it finds in the cache."""
        missed = moved / (moved + self.price.cache_bytes)
        return moved * (self.price.cached + missed * self.price.memory)

    def _rounded_up(self, programs: float) -> float:
        """The last wave takes as long as a full one."""
        return math.ceil(programs / self.target.multiprocessors) * self.target.multiprocessors

    def least_bytes(self, schedule: Schedule) -> int:
        """That a call allocates: its results, and the copies of its factors."""
        anchor, inputs = self.computation.anchor, self.computation.inputs
        rows, columns = int(schedule.pack_input), int(schedule.pack_weight)
        if not isinstance(anchor, Convolution):
            rows, columns = (is_packed * (1 + schedule.triple) for is_packed in (rows, columns))
        elif not (schedule.direct or schedule.halo):
            rows = packing_of(self.computation, schedule, self.planned(schedule)[0]).image
        copies = rows * inputs[anchor.rows].nbytes + columns * inputs[anchor.columns].nbytes
        return copies + sum(result.spec.nbytes for result in self.computation.results)

    def _packing(self, schedule: Schedule, cells: dict[int, Cells]) -> float:
        anchor, inputs, price = self.computation.anchor, self.computation.inputs, self.price
        if schedule.halo:
            total = price.pack + 2 * inputs[anchor.columns].nbytes * price.pack_weight
            if schedule.pack_input:
                packed = 4 * math.prod(halo_of(anchor, cells, schedule).packed_shape)
                total += price.pack + self._memory(inputs[anchor.rows].nbytes + packed)
            return total
        rows, columns, padding = schedule.pack_input, schedule.pack_weight, 1.0
        if isinstance(anchor, Convolution) and not schedule.direct:
            packing = packing_of(self.computation, schedule, cells)
            rows, columns = packing.image, packing.filter
            padding = packing.run * anchor.groups / anchor.image.shape[1]
        total = price.idle_launch * (
            any(c.has_gaps for c in cells.values()) and not schedule.direct
        )
        padding *= 1 + (schedule.triple and not isinstance(anchor, Convolution))
        if rows:
            total += price.pack + self._memory(inputs[anchor.rows].nbytes * (1 + padding))
        if columns:
            copies = padding * math.prod(cell.size for cell in cells.values())
            total += price.pack + inputs[anchor.columns].nbytes * (1 + copies) * price.pack_weight
        return total

    def _prologue(self) -> float:
        """Maps per element of the image."""
        anchor = self.computation.anchor
        if not (isinstance(anchor, Convolution) and anchor.prologue):
            return 0.0
        maps = (value for value in ancestry([anchor.prologue]) if isinstance(value, Map))
        return sum(value.numel for value in maps) / anchor.image.numel

    def _tail(self, schedule: Schedule, step: Pass) -> tuple[float, float]:
        """Its arithmetic, and the bytes that it moves."""
        price, anchor, arithmetic = self.price, self.computation.anchor, 0.0
        kept = [*step.stores, *(v for v in step.values if v in step.stored_before)]
        parts = 4 * schedule.parts if schedule.parts > 1 else self.size
        moved = sum(value.numel * (parts if value is anchor else self.size) for value in kept)
        for value in (value for value in step.values if value not in step.stored_before):
            if isinstance(value, Map):
                arithmetic += price.pointwise * value.numel
            elif isinstance(value, Operand):
                moved += value.numel * self.size
            elif isinstance(value, Window):
                taps = math.prod(slide.size for slide in value.slides.values())
                arithmetic += price.window * taps * value.numel
            elif isinstance(value, Reduce):
                sides = {d.side for d in step.tile.dims if d.block > 4 and d.reduced_by(value)}
                across = (Side.COLUMN if schedule.swap else Side.ROW) in sides
                each = price.reduce_across if across else price.reduce_in_thread
                arithmetic += (each if step.has_anchor else price.reduce) * value.args[0].numel
        return arithmetic, moved

    def _sweep(self, schedule: Schedule, step: Pass) -> float:
        price, programs = self.price, step.tile.programs
        arithmetic, moved = self._tail(schedule, step)
        filled = math.prod(dim.size / (dim.block * dim.tiles) for dim in step.tile.dims)
        work = (arithmetic / filled + moved * price.sweep) * self._rounded_up(programs) / programs
        reductions = sum(isinstance(v, Reduce) and v not in step.stored_before for v in step.values)
        waits = programs * price.program + reductions * price.reduction_wait
        return math.hypot(work, self._memory(moved), waits) + price.sweep_wait

    def _direct(self, schedule: Schedule, cells: dict[int, Cells], step: Pass) -> Terms:
        anchor, price, [cell] = self.computation.anchor, self.price, cells.values()
        assert isinstance(anchor, Convolution)
        tiles, warps, vector = step.tile.programs, schedule.warps, image_vector(anchor)
        channels = step.tile.block(Side.COLUMN)
        elements = step.tile.block(Side.ROW) * channels
        pixels = elements / cell.size * cell.taps[0] * anchor.depth / cell.slide.size
        # L1 serves a line at a time.
        adjacent: float = min(channels, anchor.groups)
        if anchor.image.strides[1] != 1:  # lanes may then lie along a row, from any place in a line
            last = max(anchor.slides)
            advance = cell.advance if last in cells else anchor.slides[last].stride
            adjacent = max(16 / (channels * advance * anchor.image.strides[last]), 1)
        requests = max(pixels / min(adjacent, LINE_BYTES / self.size), pixels / (32 * vector))
        loads = requests * price.cached_load + anchor.depth * warps * price.weight_load
        if not schedule.pack_weight:
            loads += anchor.depth * warps * min(channels, 32 * vector) * price.scattered_load
        tail, moved = self._tail(schedule, step)
        arithmetic = elements * (anchor.depth * price.multiply_add + tail / anchor.numel)
        arithmetic += pixels * (price.widen + self._prologue() * price.prologue)
        # Without a pipeline, only other warps hide a load's latency.
        at_once = min(self._rounded_up(tiles) / self.target.multiprocessors * warps, 16)
        work = (
            math.hypot(loads, arithmetic) * self._rounded_up(tiles) * (16 / at_once) ** price.hiding
        )
        is_unrolled = anchor.depth / cell.slide.size <= schedule.pipeline
        wait = price.row_wait * (1 if is_unrolled else anchor.depth / cell.slide.size)
        crowding = 1 + price.crowding * max(elements / (32 * warps) / 32 - 1, 0)
        memory, programs = self._memory(anchor.image.nbytes + moved), self._rounded_up(tiles)
        terms = {"products": arithmetic * programs, "loads": loads * programs, "waits": wait}
        return terms | {"memory": memory, "total": math.hypot(work * crowding, memory) + wait}

    def _halo(self, schedule: Schedule, cells: dict[int, Cells], step: Pass) -> Terms:
        arithmetic, moved = self._tail(schedule, step)
        (halo := halo_of(self.computation.anchor, cells, schedule)).check_loads()
        memory = self._memory(halo.anchor.image.nbytes + moved)
        work = work_of(halo, step, self.target, arithmetic, memory, self._prologue())
        return halo_terms(work, HaloPrices())

    def _programs_at_once(self, schedule: Schedule, rows: int, columns: int, depth: float) -> float:
        """On one multiprocessor."""
        if schedule.resident > 1:
            shared = (schedule.pipeline * rows + columns) * math.ceil(depth / 16) * 16
        else:
            shared = schedule.pipeline * (rows + columns) * step_size(schedule, math.ceil(depth))
        if schedule.triple:  # the two parts of a factor, in each stage if it is packed
            packed = rows * schedule.pack_input + columns * schedule.pack_weight
            right = 0 if packed else 2 * (rows if schedule.swap else columns)
            shared += (schedule.pipeline * packed + right) * step_size(schedule, math.ceil(depth))
        if (shared := shared * self.size) > self.target.shared_bytes:
            raise IllegalSchedule(f"needs about {shared} bytes of shared memory")
        threads = 32 * schedule.warps
        registers = threads * min((1.4 + schedule.triple) * rows * columns / threads + 32, 255)
        return max(
            min(self.target.shared_bytes // shared, REGISTERS_PER_MULTIPROCESSOR // registers), 1
        )

    def _product(self, schedule: Schedule, cells: dict[int, Cells], step: Pass) -> Terms:
        anchor, price, size = self.computation.anchor, self.price, self.size
        rows, columns = step.tile.block(Side.ROW), step.tile.block(Side.COLUMN)
        depth: float = math.ceil(anchor.depth * size / VECTOR_BYTES) * VECTOR_BYTES / size
        packed, row_price, prologue = (schedule.pack_input, schedule.pack_weight), 1.0, 0.0
        if isinstance(anchor, Convolution):
            packing = packing_of(self.computation, schedule, cells)
            depth = packing.run * math.prod(sum(c.taps) / len(c.taps) for c in cells.values())
            packed = (packing.image, packing.filter)
            row_price = VECTOR_BYTES / size / packing.vector + price.mask * len(packing.masked)
            if packing.masked and packing.run % schedule.tile[2]:
                row_price += price.mask_per_lane
            prologue = 0.0 if packing.image else self._prologue()
        fits = self._programs_at_once(schedule, rows, columns, depth)
        each_step = 16 if schedule.resident > 1 else step_size(schedule, math.ceil(depth))
        steps = math.ceil(depth / schedule.parts / each_step)
        padded, steps = steps * each_step, 1 if schedule.resident > 1 else steps
        programs = self._rounded_up(step.tile.programs * schedule.parts / schedule.resident)
        at_once = min(fits, programs / self.target.multiprocessors)

        left, right = (columns, rows) if schedule.swap else (rows, columns)
        warp_side = right * min(1, left / (16 * schedule.warps))
        per_product = price.product + price.narrow_product * 64 / warp_side
        product = rows * columns * padded * size * (per_product + price.short_product * (left < 64))
        if self.computation.is_strict:
            product *= 3 if schedule.triple else price.without_tensor_cores
        # An unpacked factor is rounded or split, or goes through its prologue, in registers.
        tf32 = self.computation.tf32 or schedule.triple
        if schedule.tma and self.computation.tf32 and isinstance(anchor, Matmul):  # it rounds
            rounded = anchor.has_contiguous_depth
            packed = packed[0] or rounded[0], packed[1] or rounded[1]
        is_changed = not packed[0] and bool(tf32 or prologue), not packed[1] and tf32
        left_changed, right_changed = is_changed[:: -1 if schedule.swap else 1]
        changed = (
            left * left_changed * price.left_change + right * right_changed * price.right_change
        )
        product += (changed + rows * prologue * price.prologue) * padded
        loads = (rows * row_price + columns / schedule.resident) * padded * size * price.load
        main = math.hypot(product, loads) * (
            1 + price.shallow_pipeline / schedule.pipeline**2 / at_once
        )

        arithmetic, moved = self._tail(schedule, step)
        tiles = step.tile.programs * schedule.parts
        interleaved = any(cell.size > 1 and not cell.merged for cell in list(cells.values())[-1:])
        tail = rows * columns * (arithmetic / anchor.numel + price.element)
        tail += moved / tiles * (price.store + price.strided_store * interleaved)
        # With several programs on a multiprocessor, one's tail runs under another's product.
        work = max(main, tail) + min(main, tail) / at_once**price.overlap
        work *= 1 + price.few_warps / (at_once * schedule.warps)
        waits = price.wait / schedule.resident**0.5
        waits += steps * (price.step_wait + price.load_wait / schedule.pipeline)
        busy = (work + waits / at_once) * programs * schedule.resident
        factors = (self.computation.inputs[name].nbytes for name in (anchor.rows, anchor.columns))
        memory = self._memory(sum(factors) + moved)
        each = {"products": product, "loads": loads, "tail": tail, "waits": waits / at_once}
        terms = {name: time * programs * schedule.resident for name, time in each.items()}
        return terms | {"memory": memory, "total": (busy**3 + memory**3) ** (1 / 3)}
