"""A norm or softmax over rows that no multiprocessor can hold, from one read of memory."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch.fx import Node

from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.target import Target
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen.writer import masked
from kernelwright.compiler.graph.builder import is_pointwise, tensor_of
from kernelwright.compiler.graph.ir import Reduce, Value
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.draft import Draft, Lines, below
from kernelwright.compiler.patterns.pattern import Choice, cut
from kernelwright.compiler.patterns.stream import (
    Rows,
    RowStream,
    reduced,
    reduction_lines,
    reductions_in,
    roots_of,
)
from kernelwright.compiler.patterns.tail import value_lines
from kernelwright.runtime.program import Program

# Inductor finds a shorter row in a cache when it reads it again. A longer one outgrows L2.
LEAST_ROW_BYTES, MOST_ROW_BYTES = 2**16, 2**24
EMPTY = -1  # the bits of a slot that is not written yet, which are those of a NaN
NAN = 0x7FC00000  # the only one that is published


@dataclass(frozen=True, eq=False, kw_only=True)
class LongRows(RowStream):
    """Each program publishes the statistics of one chunk, and finishes an earlier chunk from L2.

    Chunks are dealt out in the order in which programs start, and a program waits only for chunks
    that were dealt before its own. So it needs no other to be on the card at the same time.
    """

    kind = "long_rows"
    knobs = ("chunk", "warps", "lead")

    @property
    def is_worthwhile(self) -> bool:
        row_bytes = self.inputs["x"].nbytes // self.rows
        return LEAST_ROW_BYTES <= row_bytes <= MOST_ROW_BYTES

    def choices(self, target: Target) -> list[Choice]:
        size = self.inputs["x"].torch_dtype.itemsize
        return [
            {"chunk": chunk, "warps": warps, "lead": lead_bytes // (chunk * size)}
            for lead_bytes in (2**22, 2**21, 2**23)
            for chunk, warps in ((8192, 8), (4096, 4), (8192, 4), (16384, 16))
        ]

    def _read(self, draft: Draft, chunk: str, policy: str) -> tuple[list[str], str]:
        """Lines that set ``row``, ``column`` and ``x``, and the test of the columns."""
        size = draft.choice["chunk"]
        chunks, test = ceil_div(self.length, size), below("column", self.length, size)
        given = f"x_ptr + offsets{masked(test, '0.0')}, eviction_policy={policy!r}"
        return [
            f"row = {chunk} // {chunks}",
            f"first = {chunk} % {chunks} * {size}",
            f"column = {draft.arange(size, 'first')}",
            f"offsets = row * {self.length} + column",
            f"x = tl.load({given}).to(tl.float32)",
        ], test

    def _publish(self, draft: Draft, slots: dict[Reduce, str]) -> Iterator[str]:
        lines, test = self._read(draft, "ticket", "evict_last")
        yield from lines
        known = {self.loaded: "x"}
        count = f"tl.minimum({self.length} - first, {draft.choice['chunk']})"
        for reduction, slot in slots.items():
            yield from reduction_lines(
                draft, reduction, known, ("row", "column"), ("", test), count
            )
            name = known[reduction]
            bits = f"tl.where({name} == {name}, {name}.to(tl.int32, bitcast=True), {NAN:#x})"
            yield f"tl.store({slot} + ticket, {bits})"

    def _finish(self, draft: Draft, slots: dict[Reduce, str], lag: int) -> Lines:
        size = draft.choice["chunk"]
        chunks = ceil_div(self.length, size)
        # Triton repeats a shorter vector in several warps, which could each see it at another time.
        width = padded(chunks, 32 * draft.choice["warps"])
        reading, test = self._read(draft, f"(ticket - {lag})", "evict_first")
        inside = below("part", chunks, width)
        names: dict[Value, str] = {each: draft.names.fresh(f"row_{each.name}") for each in slots}
        loads = [
            f"{names[each]}_bits = tl.load({slot} + row * {chunks} + part"
            f"{masked(inside, '0')}, volatile=True)"
            for each, slot in slots.items()
        ]
        missing = " | ".join(f"({name}_bits == {EMPTY})" for name in names.values())
        merges = []
        for reduction, name in zip(slots, names.values(), strict=True):
            merges.append(f"{name}_parts = {name}_bits.to(tl.float32, bitcast=True)")
            terms, first = f"{name}_parts", names.get(reduction.args[-1])
            if reduction.kind == "squares":
                merges.append(f"count = tl.minimum({self.length} - part * {size}, {size})")
                merges.append(f"drift = {first}_parts / count - {first} * {1 / self.length!r}")
                terms += " + count * drift * drift"
            elif reduction.kind == "exps":
                terms += f" * exp({first}_parts - finite_or_zero({first}))"
            merges.append(f"{name} = {reduced(reduction.kind, terms, inside)}")
        known = names | {self.loaded: "x"}
        lines, result = value_lines(draft, self.result, known, ("row", "column"), ("", test))
        return [
            *reading,
            f"part = tl.arange(0, {width})",
            *loads,
            f"while tl.max(({missing}).to(tl.int32), 0) > 0:",
            loads,
            *merges,
            *lines,
            f"tl.store(out_ptr + offsets, {result}{masked(test)}, eviction_policy='evict_first')",
        ]

    def write(self, choice: Choice) -> Program:
        draft, reductions = Draft(self, choice), reductions_in(self.result)
        chunks = ceil_div(self.length, choice["chunk"])
        total = self.rows * chunks
        lag, count = min(chunks + choice["lead"], total), 1 + len(reductions) * total
        slots = {each: f"slots_ptr + {1 + at * total}" for at, each in enumerate(reductions)}
        draft.allocate("out", self.outputs[0])
        draft.allocate("slots", TensorSpec.dense((count,), "int32"))
        draft.lines.append(f"slots.fill_({EMPTY})")
        ticket = f'tl.atomic_add(slots_ptr, 1, sem="relaxed") + {-EMPTY}'
        body: Lines = [
            f"ticket = {draft.index(ticket)}",
            f"if ticket < {total}:",
            list(self._publish(draft, slots)),
            f"if ticket >= {lag}:",
            self._finish(draft, slots, lag),
        ]
        summary = f"Publishes a chunk's statistics, and finishes the chunk that lies {lag} behind."
        draft.launch("chunks", summary, body, total + lag, choice["warps"])
        return draft.finish(["out"])


def _is_one_round(result: Value) -> bool:
    """Whether no reduction needs another's result."""
    return not any(reductions_in(each.args[0]) for each in reductions_in(result))


def match_long_rows(node: Node, claimed: Collection[Node]) -> Site | None:
    if is_pointwise(node):
        return None
    terms = node.all_input_nodes[0]
    flat = Rows(terms, tensor_of(terms).numel(), claimed)
    if not (flat.absorb(node) and (reductions := reductions_in(flat.value(node)))):
        return None
    length = reductions[0].length
    if length == 1 or flat.loaded.numel % length:
        return None
    for root in roots_of(terms, (length,), claimed):
        rows = Rows(root, length, claimed)
        for nodes, result in rows.endings(node):
            if rows.reduces_whole_rows(result) and _is_one_round(result):
                fields = {"loaded": rows.loaded, "result": result}
                return cut(LongRows, nodes, {root: "x"}, False, (), length=length, **fields)
    return None
