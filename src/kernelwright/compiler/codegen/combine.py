"""Writes the kernel that merges a reduction's partial results, one from each tile."""

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.codegen.lengths import follows_length
from kernelwright.compiler.codegen.tail import NEUTRAL, Memory, combined, reduce_call
from kernelwright.compiler.codegen.writer import (
    Count,
    Launch,
    Writer,
    blocks,
    digit_of,
    masked,
    times,
    total,
)
from kernelwright.compiler.graph.ir import Map, Reduce, Value, ancestry
from kernelwright.compiler.schedule.passes import Pass, is_map_of
from kernelwright.compiler.schedule.tile import power_of_two

ELEMENTS_PER_WARP = 512  # in each step
# A step waits for memory, and a batch norm's few programs may have 32,768 partial results each.
LEAST_WARPS, MOST_WARPS = 4, 16


def write_combine(writer: Writer, group: tuple[Reduce, ...], step: Pass, memory: Memory) -> Launch:
    first, parts = group[0], step.tile.parts(group[0])
    results = first.numel
    part_block = min(power_of_two(parts), MOST_WARPS * ELEMENTS_PER_WARP)
    warps = max(part_block // ELEMENTS_PER_WARP, LEAST_WARPS)
    # Few results to a program: there are seldom enough of them to fill the card.
    result_block = min(power_of_two(results), max(ELEMENTS_PER_WARP // part_block, 1))
    lanes = f"{writer.arange(result_block)}[:, None]"
    index = writer.let("result", total([times(writer.program_id(), result_block), lanes]))
    live: Count = results
    if writer.lengths and follows_length(terms := memory.partials[first].terms):
        if not follows_length(terms[:1]):
            raise IllegalSchedule("the axis that varies is not outermost in partial results")
        live = writer.scaled(results)
    in_range = f"{index} < {live}"
    shape = f"({result_block}, {part_block})"

    merged: dict[Value, str] = {}
    for reduction in group:
        kind = reduction.kind if reduction is first else "sum"
        running = writer.variable("running", f"tl.full({shape}, {NEUTRAL[kind]}, tl.float32)")
        with writer.block(f"for start in range(0, {parts}, {part_block}):"):
            part = writer.let("part", f"start + {writer.arange(part_block)}[None, :]")
            mask = writer.let("inside", f"({in_range}) & ({part} < {parts})")

            def load(which: Reduce, neutral: str, part: str = part, mask: str = mask) -> str:
                pointer = writer.pointer(memory.partials[which].buffer)
                address = f"{pointer} + {index} * {parts} + {part}"
                return writer.let(
                    f"tile_{which.name}", f"tl.load({address}{masked(mask, neutral)})"
                )

            term = load(reduction, NEUTRAL[kind])
            if reduction.kind == "squares":
                address = f"{writer.pointer(memory.counts[first])} + {part}"
                count = writer.let(
                    "count", f"tl.load({address}{masked(f'{part} < {parts}', '0.0')})"
                )
                tile_mean = f"{load(first, '0.0')} / tl.maximum({count}, 1.0)"
                drift = writer.let("drift", f"{tile_mean} - {merged[first]} * {1 / first.length!r}")
                term = f"({term} + {count} * {drift} * {drift})"
            elif reduction.kind == "exps":
                term += f" * exp({load(first, NEUTRAL['max'])} - finite_or_zero({merged[first]}))"
            writer.line(f"{running} = {combined(kind, running, term)}")
        merged[reduction] = writer.let(reduction.name, reduce_call(kind, running, 1))

    finishes = [value for value in step.finishes if is_map_of(value, group)]
    for value in ancestry(finishes, group.__contains__):
        if isinstance(value, Map):
            expression = value.expression.format(*(merged[arg] for arg in value.args))
            merged[value] = writer.let(value.name, expression)
    slots = {term.axis: term for term in memory.partials[first].terms}
    for value in (*group, *finishes):
        for place in memory.places[value]:
            summands = []
            for digit in place.terms:
                slot = slots[digit.axis]
                position = digit_of(index, slot.stride, slot.count)
                position = digit_of(position, digit.grain // slot.grain, digit.count)
                summands.append(times(position, digit.stride))
            dense = place.terms == tuple(slots.values())
            address = f"{writer.pointer(place.buffer)} + {index if dense else total(summands)}"
            writer.line(f"tl.store({address}, {merged[value]}{masked(in_range)})")
    summary = f"Merges {parts} partial results into each {' and '.join(r.name for r in group)}."
    return writer.finish(summary, blocks(live, result_block), warps)
