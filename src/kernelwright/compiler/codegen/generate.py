"""The generator: a region and a schedule in, kernels and their launcher out."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen import writer as writing
from kernelwright.compiler.codegen.combine import write_combine
from kernelwright.compiler.codegen.factors import prepare_factors
from kernelwright.compiler.codegen.indexing import Indexer, tile_numbers
from kernelwright.compiler.codegen.product import ProductKernel, tile_lanes
from kernelwright.compiler.codegen.tail import Memory, Place, Tail
from kernelwright.compiler.codegen.writer import Buffer, Launch, Writer
from kernelwright.compiler.graph.ir import (
    Computation,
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
from kernelwright.compiler.schedule.passes import Pass, plan_passes
from kernelwright.compiler.schedule.schedule import Schedule, validate
from kernelwright.runtime.program import Program

ELEMENTS_PER_WARP = 512  # in a sweep: 16 to a thread keeps enough loads in flight
EXACT_SUMMARY = (
    "Merged outputs multiply some inputs by zero, which would spread NaN and infinity. If the "
    "image holds any, this does the previous kernel's work again, slowly, and skips those products."
)


def program_name(region: Region) -> str:
    return f"{region.operations[0]}_{region.key[:6]}"


def generate(region: Region, schedule: Schedule) -> Program:
    """Raises IllegalSchedule if the schedule does not fit the region."""
    validate(schedule, region.computation)
    passes = plan_passes(region.computation, schedule)
    memory, outputs = _allocate(region.computation, passes)
    launches = _write_kernels(region, schedule, passes, memory, wide=False)
    reach = max(buffer.spec.reach for launch in launches for buffer in launch.buffers)
    largest = max(value.numel for value in region.computation.values)
    if max(reach, largest) > writing.LARGEST_32_BIT_REACH:
        launches = _write_kernels(region, schedule, passes, memory, wide=True)
    launcher = _write_launcher(region, schedule, launches, list(memory.inputs.values()), outputs)
    return Program(program_name(region), launcher, tuple(launch.kernel for launch in launches))


def _allocate(computation: Computation, passes: Sequence[Pass]) -> tuple[Memory, list[Buffer]]:
    anchor, names = computation.anchor, Names([*computation.inputs, "torch"])
    inputs = {name: Buffer(name, spec) for name, spec in computation.inputs.items()}
    memory, outputs = Memory(inputs, {}, {}, {}), []
    for result in computation.results:
        outputs.append(Buffer(names.fresh("out"), result.spec))
        memory.places.setdefault(result.value, []).append(Place(outputs[-1], result.terms))

    def scratch(name: str, value: Value, dtype: str, copies: int = 1) -> Place:
        buffer = Buffer(names.fresh(name), TensorSpec.dense((value.numel * copies,), dtype))
        return Place(buffer, dense_terms(value.spans, anchor.memory_order))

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
            # Only the anchor's own size is worth narrowing, and eager narrows it as well.
            dtype = anchor.output.dtype if _is_like_anchor(value, computation) else "float32"
            place = scratch("kept", value, "bool" if _is_boolean(value) else dtype)
            memory.places[value] = [_overwritten_by(value, place, passes, memory, outputs) or place]
    return memory, outputs


def _is_boolean(value: Value) -> bool:
    return isinstance(value, Map) and value.boolean


def _is_like_anchor(value: Value, computation: Computation) -> bool:
    same_dtype = all(r.spec.dtype == computation.anchor.output.dtype for r in computation.results)
    return same_dtype and value.numel == computation.anchor.numel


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
    region: Region, schedule: Schedule, passes: Sequence[Pass], memory: Memory, wide: bool
) -> list[Launch]:
    computation, names = region.computation, Names()

    def new(role: str) -> Writer:
        return Writer(names.fresh(f"{program_name(region)}_{role}"), wide)

    cells = cells_of(computation, schedule)
    factors = prepare_factors(computation, schedule, cells, memory.inputs, new)
    launches = list(factors.launches)
    for step in passes:
        computed = [v for v in step.values if v not in step.stored_before and v.args]
        summary = ", ".join(v.name for v in computed if not isinstance(v, Operand)) or "a copy"
        if step.has_anchor:
            kernel = ProductKernel(new("product"), computation, schedule, cells, factors, step)
            launches.append(kernel.write(memory, f"{region.operations[0]}, then: {summary}."))
            if factors.non_finite:
                kernel = ProductKernel(new("exact"), computation, schedule, cells, factors, step)
                exact = kernel.write(memory, EXACT_SUMMARY, exact=True)
                launches.append(replace(exact, kernel=replace(exact.kernel, seldom_runs=True)))
        else:
            launches.append(_write_sweep(new("sweep"), computation, step, memory, summary))
        for group in step.partials:
            launches.append(write_combine(new("combine"), group, step.tile.parts(group[0]), memory))
    return launches


def _write_sweep(
    writer: Writer, computation: Computation, step: Pass, memory: Memory, summary: str
) -> Launch:
    tile, axes = step.tile, computation.anchor.axes
    numbers = tile_numbers(writer, tile, axes, writer.program_id(), tile.dims)
    lanes = tile_lanes(writer, tile.dims)
    Tail(step, memory, Indexer(writer, tile, axes, numbers, lanes), list(lanes)).write({})
    warps = min(max(math.prod(dim.block for dim in tile.dims) // ELEMENTS_PER_WARP, 1), 16)
    return writer.finish(f"One pass over memory: {summary}.", tile.programs, warps)


def _write_launcher(
    region: Region,
    schedule: Schedule,
    launches: Sequence[Launch],
    inputs: list[Buffer],
    outputs: list[Buffer],
) -> str:
    """Each buffer lives from its first launch to its last, which keeps the peak low."""
    shapes = ", ".join(f"{buffer.name} {buffer.spec}" for buffer in inputs)
    lines = [
        f"def {program_name(region)}({', '.join(buffer.name for buffer in inputs)}):",
        f'"""{" -> ".join(region.operations)}\n',
        f"Inputs: {shapes}",
        f"Schedule: {schedule}",
        '"""',
    ]
    existing = set(inputs)
    for index, launch in enumerate(launches):
        for buffer in (buffer for buffer in launch.buffers if buffer not in existing):
            spec = buffer.spec
            options = f"dtype=torch.{spec.dtype}, device={inputs[0].name}.device"
            lines.append(
                f"{buffer.name} = torch.empty_strided({spec.shape}, {spec.strides}, {options})"
            )
            existing.add(buffer)
        kernel, given = launch.kernel, ", ".join(buffer.name for buffer in launch.buffers)
        options = f"num_warps={kernel.warps}, num_stages={kernel.stages}"
        lines.append(f"{kernel.name}[({launch.programs},)]({given}, {options})")
        later = {*inputs, *outputs, *(b for after in launches[index + 1 :] for b in after.buffers)}
        spent = [buffer.name for buffer in launch.buffers if buffer not in later]
        if spent and launch is not launches[-1]:
            lines.append(f"del {', '.join(spent)}")
    lines.append(f"return {as_tuple(buffer.name for buffer in outputs)}")
    return "\n    ".join(lines) + "\n"
