"""The generator: a region and a schedule in, kernels and their launcher out."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen import launcher
from kernelwright.compiler.codegen import writer as writing
from kernelwright.compiler.codegen.combine import write_combine
from kernelwright.compiler.codegen.cuda.halo import HaloKernel
from kernelwright.compiler.codegen.cuda.writer import CudaWriter
from kernelwright.compiler.codegen.direct import DirectKernel
from kernelwright.compiler.codegen.factors import Factors, NewWriter, prepare_factors
from kernelwright.compiler.codegen.indexing import Indexer, tile_count, tile_numbers
from kernelwright.compiler.codegen.lengths import Lengths, follows_length, lengths_of
from kernelwright.compiler.codegen.product import ProductKernel, tile_lanes
from kernelwright.compiler.codegen.tail import Memory, Place, Tail
from kernelwright.compiler.codegen.writer import Buffer, Launch, Writer, reach_in_bytes
from kernelwright.compiler.graph.anchors import CONVOLUTIONS, PRODUCTS
from kernelwright.compiler.graph.ir import (
    Computation,
    Convolution,
    Map,
    Operand,
    Reduce,
    Value,
    Window,
    dense_terms,
)
from kernelwright.compiler.graph.printer import Names, as_tuple
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.cells import cells_of
from kernelwright.compiler.schedule.halo import halo_of
from kernelwright.compiler.schedule.passes import Pass, plan_passes
from kernelwright.compiler.schedule.schedule import Schedule, validate
from kernelwright.runtime.program import Program

ELEMENTS_PER_WARP = 512  # in a sweep: 16 to a thread keeps enough loads in flight
MOST_PREFETCHED_BYTES = 2**23
EXACT_SUMMARY = (
    "Merged outputs multiply some inputs by zero, which would spread NaN and infinity. If the "
    "image holds any, this does the previous kernel's work again, slowly, and skips those products."
)


def _main_operation(region: Region) -> str:
    anchors = (name for name in region.operations if name in (*CONVOLUTIONS, *PRODUCTS))
    return next(anchors, region.operations[0])


def program_name(region: Region) -> str:
    return f"{_main_operation(region)}_{region.key[:6]}"


def generate(region: Region, schedule: Schedule, packed_once: bool = False) -> Program:
    """Raises IllegalSchedule if the schedule does not fit the region.

    With ``packed_once``, any packing of the weight goes into a function of its own.
    """
    computation, anchor = region.computation, region.computation.anchor
    validate(schedule, computation)
    computation = computation.behind_a_copy if schedule.parts > 1 else computation
    lengths = lengths_of(computation) if region.varies and anchor.output.shape[0] > 1 else None
    packed_once &= anchor.columns not in (anchor.rows, *(v.tensor for v in computation.operands))
    passes = plan_passes(computation, schedule)
    memory, outputs = _allocate(computation, passes, region.sliced_output, schedule.parts)
    cold = [memory.inputs[name] for name in _small_weights(computation)]

    def write(wide: bool) -> tuple[Factors, list[Launch]]:
        names = Names()

        def new(role: str) -> Writer:
            name = names.fresh(f"{program_name(region)}_{role}")
            return Writer(name, wide, lengths, schedule.overlap, cold)

        return _write_kernels(region, schedule, passes, memory, new, packed_once)

    factors, launches = write(wide=False)
    reach = max(buffer.spec.reach for launch in launches for buffer in launch.buffers)
    if max(reach, *(value.numel for value in computation.values)) > writing.LARGEST_32_BIT_REACH:
        factors, launches = write(wide=True)
    name, kernels = program_name(region), tuple(launch.kernel for launch in launches)
    inputs = list(memory.inputs.values())
    if not (packed_once and factors.weight_pack):
        source = _write_launcher(region, schedule, launches, inputs, outputs, lengths)
        return Program(name, source, kernels)

    weight, packed = memory.inputs[anchor.columns], factors.columns.buffer
    lines = launcher.launch_lines([factors.weight_pack], [weight], [packed], {})
    pack = launcher.function(f"{name}_pack", [weight.name], [*lines, f"return {packed.name}"])
    position = inputs.index(weight)
    inputs[position] = packed
    launches.remove(factors.weight_pack)
    source = _write_launcher(region, schedule, launches, inputs, outputs, lengths)
    return Program(name, f"{pack}\n\n{source}", kernels, packed.spec, position)


def _small_weights(computation: Computation) -> list[str]:
    """The inputs that the layer before is unlikely to have left in the cache, if they fit there."""
    anchor, specs = computation.anchor, computation.inputs
    vectors = [each.tensor for each in computation.operands if each.numel < anchor.numel]
    names = dict.fromkeys([anchor.columns, *vectors])
    return [name for name in names if reach_in_bytes(specs[name]) <= MOST_PREFETCHED_BYTES]


def _allocate(
    computation: Computation, passes: Sequence[Pass], sliced: int | None, depth_parts: int
) -> tuple[Memory, list[Buffer]]:
    anchor, names = computation.anchor, Names([*computation.inputs, "torch"])
    inputs = {name: Buffer(name, spec) for name, spec in computation.inputs.items()}
    memory, outputs = Memory(inputs, {}, {}, {}), []
    first = names.fresh("out")  # the launcher's keyword, if it has one
    for index, result in enumerate(computation.results):
        outputs.append(Buffer(first if index == (sliced or 0) else names.fresh("out"), result.spec))
        memory.places.setdefault(result.value, []).append(Place(outputs[-1], result.terms))

    def scratch(name: str, value: Value, dtype: str, copies: int = 1) -> Place:
        buffer = Buffer(names.fresh(name), TensorSpec.dense((value.numel * copies,), dtype))
        return Place(buffer, dense_terms(value.spans, anchor.memory_order))

    if depth_parts > 1:
        length = -(-anchor.numel // 4) * 4  # each part starts on 16 bytes
        buffer = Buffer(names.fresh("parts"), TensorSpec.dense((depth_parts * length,), "float32"))
        terms = dense_terms(anchor.spans, anchor.memory_order)
        memory.places[anchor] = [Place(buffer, terms, depth_parts)]
    for step in passes:
        for group in step.partials:
            parts = step.tile.parts(group[0])
            for reduction in group:
                name = reduction.name
                memory.partials[reduction] = scratch(f"partial_{name}", reduction, "float32", parts)
                memory.places.setdefault(reduction, [scratch(name, reduction, "float32")])
            if any(reduction.kind == "squares" for reduction in group):
                spec = TensorSpec.dense((parts,), "float32")
                memory.counts[group[0]] = Buffer(names.fresh("counts"), spec)
        for value in (value for value in step.stores if value not in memory.places):
            dtype = anchor.output.dtype if _is_like_anchor(value, computation) else "float32"
            place = scratch("kept", value, "bool" if _is_boolean(value) else dtype)
            memory.places[value] = [_overwritten_by(value, place, passes, memory, outputs) or place]
    return memory, outputs


def _is_boolean(value: Value) -> bool:
    return isinstance(value, Map) and value.boolean


def _is_like_anchor(value: Value, computation: Computation) -> bool:
    """Only the anchor's own size is worth narrowing, and only if eager narrows that value too."""
    same_dtype = all(r.spec.dtype == computation.anchor.output.dtype for r in computation.results)
    is_large = value.numel == computation.anchor.numel
    return same_dtype and is_large and value in computation.of_anchors_type


def _overwritten_by(
    value: Value, place: Place, passes: Sequence[Pass], memory: Memory, outputs: list[Buffer]
) -> Place | None:
    """An output that can hold ``value`` until its last reader replaces it, element by element."""
    last = next(step for step in reversed(passes) if value in step.values)
    fresh = [v for v in last.values if v not in last.stored_before]
    if any(isinstance(v, (Reduce, Window)) for v in fresh):
        return None
    large = [store for store in last.stores if store.numel >= value.numel]
    if len(large) != 1 or len(memory.places.get(large[0], ())) != 1:
        return None
    target = memory.places[large[0]][0]
    shared = sum(places[0] == target for places in memory.places.values()) > 1
    alike = (target.terms, target.buffer.spec.dtype) == (place.terms, place.buffer.spec.dtype)
    return target if alike and not shared and target.buffer in outputs else None


def _write_kernels(
    region: Region,
    schedule: Schedule,
    passes: Sequence[Pass],
    memory: Memory,
    new: NewWriter,
    packed_once: bool,
) -> tuple[Factors, list[Launch]]:
    computation = region.computation
    cells = cells_of(computation, schedule)
    factors = prepare_factors(computation, schedule, cells, memory.inputs, new, packed_once)
    launches = [pack for pack in (factors.weight_pack, factors.input_pack) if pack]
    for step in passes:
        computed = [v for v in step.values if v not in step.stored_before and v.args]
        summary = ", ".join(v.name for v in computed if not isinstance(v, Operand)) or "a copy"
        fused = f"{_main_operation(region)}, then: {summary}."
        if step.has_anchor and schedule.direct:
            assert isinstance(computation.anchor, Convolution)
            direct = DirectKernel(new("direct"), computation.anchor, cells, factors, step, memory)
            launches.append(direct.write(fused, schedule))
        elif step.has_anchor and schedule.halo:
            writer, halo = CudaWriter(new("halo")), halo_of(computation.anchor, cells, schedule)
            kernel = HaloKernel(writer, halo, factors, step, memory)
            launches.append(kernel.write(fused))
        elif step.has_anchor:
            given = (computation, schedule, cells, factors, step, memory)
            launches.append(ProductKernel(new("product"), *given).write(fused))
            if factors.non_finite:
                exact = ProductKernel(new("exact"), *given).write(EXACT_SUMMARY, exact=True)
                launches.append(replace(exact, kernel=replace(exact.kernel, seldom_runs=True)))
        else:
            launches.append(_write_sweep(new("sweep"), computation, step, memory, summary))
        for group in step.partials:
            launches.append(write_combine(new("combine"), group, step, memory))
    return factors, launches


def _write_sweep(
    writer: Writer, computation: Computation, step: Pass, memory: Memory, summary: str
) -> Launch:
    tile, axes = step.tile, computation.anchor.axes
    numbers = tile_numbers(writer, tile, axes, writer.program_id(), tile.dims)
    lanes = tile_lanes(writer, tile.dims)
    Tail(step, memory, Indexer(writer, tile, axes, numbers, lanes), list(lanes)).write({})
    warps = min(max(math.prod(dim.block for dim in tile.dims) // ELEMENTS_PER_WARP, 1), 16)
    programs = tile_count(writer, tile, tile.dims)
    return writer.finish(f"One pass over memory: {summary}.", programs, warps)


def _write_launcher(
    region: Region,
    schedule: Schedule,
    launches: Sequence[Launch],
    inputs: list[Buffer],
    outputs: list[Buffer],
    lengths: Lengths | None,
) -> str:
    computation, first_sizes = region.computation, {}
    shapes = ", ".join(f"{buffer.name} {buffer.spec}" for buffer in inputs)
    lines = [f'"""{" -> ".join(region.operations)}\n', f"Inputs: {shapes}", f"Schedule: {schedule}"]
    lines.append('"""')
    if lengths:
        lines += launcher.read_length(computation.anchor.rows, lengths)
        for output, result in zip(outputs, computation.results, strict=True):
            if follows_length(result.terms):
                first_sizes[output] = lengths.scaled(output.spec.shape[0])
    parameters, existing = [buffer.name for buffer in inputs], list(inputs)
    if region.sliced_output is not None:
        sliced = outputs[region.sliced_output]
        lines += launcher.accept_output(sliced, inputs[0].name, first_sizes.get(sliced))
        parameters, existing = [*parameters, "*", f"{sliced.name}=None"], [*inputs, sliced]
    lines += launcher.launch_lines(launches, existing, outputs, first_sizes)
    lines.append(f"return {as_tuple(buffer.name for buffer in outputs)}")
    return launcher.function(program_name(region), parameters, lines)
