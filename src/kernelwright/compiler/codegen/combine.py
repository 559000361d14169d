"""Writes the kernel that merges a reduction's partial results, one from each tile."""

from collections.abc import Sequence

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
from kernelwright.compiler.graph.ir import Reduce
from kernelwright.compiler.schedule.tile import power_of_two

ELEMENTS_PER_STEP = 2048


def write_combine(writer: Writer, group: Sequence[Reduce], parts: int, memory: Memory) -> Launch:
    first = group[0]
    results = first.numel
    part_block = min(power_of_two(parts), ELEMENTS_PER_STEP)
    # Few results to a program: there are seldom enough of them to fill the card.
    result_block = min(power_of_two(results), max(ELEMENTS_PER_STEP // 4 // part_block, 1))
    lanes = f"{writer.arange(result_block)}[:, None]"
    index = writer.let("result", total([times(writer.program_id(), result_block), lanes]))
    live: Count = results
    if writer.lengths and follows_length(terms := memory.partials[first].terms):
        if not follows_length(terms[:1]):
            raise IllegalSchedule("the axis that varies is not outermost in partial results")
        live = writer.scaled(results)
    in_range = f"{index} < {live}"
    shape = f"({result_block}, {part_block})"

    merged: dict[Reduce, str] = {}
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

    for reduction, result in merged.items():
        for place in memory.places[reduction]:
            slots = {term.axis: term for term in memory.partials[reduction].terms}
            summands = []
            for digit in place.terms:
                slot = slots[digit.axis]
                position = digit_of(index, slot.stride, slot.count)
                position = digit_of(position, digit.grain // slot.grain, digit.count)
                summands.append(times(position, digit.stride))
            dense = place.terms == tuple(slots.values())
            address = f"{writer.pointer(place.buffer)} + {index if dense else total(summands)}"
            writer.line(f"tl.store({address}, {result}{masked(in_range)})")
    summary = f"Merges {parts} partial results into each {' and '.join(r.name for r in group)}."
    return writer.finish(summary, blocks(live, result_block))
