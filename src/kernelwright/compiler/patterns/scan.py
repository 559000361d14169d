"""A running sum or product along the last dimension, with the pointwise work around it."""

from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Node

from kernelwright.base.rounding import padded
from kernelwright.base.target import Target
from kernelwright.compiler.codegen.writer import all_of, masked
from kernelwright.compiler.graph.builder import Input, arguments, literal, operation, tensor_of
from kernelwright.compiler.graph.ir import Value
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.draft import Draft, Lines, below
from kernelwright.compiler.patterns.pattern import Choice, cut
from kernelwright.compiler.patterns.scan_steps import ScanSteps, steps_around
from kernelwright.compiler.patterns.stream import Rows, RowStream, reductions_in, roots_of
from kernelwright.compiler.patterns.tail import value_lines
from kernelwright.runtime.program import Program

LEAST_ROWS, LEAST_LENGTH = 256, 256  # a program takes a row, and must have enough to do


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(RowStream):
    kind = "scan"
    knobs = ("block", "warps")
    multiplies: bool
    backwards: bool
    head: Input | None  # an exclusive scan's first result
    is_seeded: bool  # the head is a term of the later results, too
    terms: Value
    running: Value  # the tile that the scan gives

    @property
    def is_worthwhile(self) -> bool:
        return self.rows >= LEAST_ROWS and self.length >= LEAST_LENGTH

    def choices(self, target: Target) -> list[Choice]:
        shapes = ((2048, 4), (1024, 4), (4096, 8), (1024, 2), (512, 1), (2048, 8), (256, 1))
        fitting = (shape for shape in shapes if shape[0] <= max(padded(self.length), 256))
        return [dict(zip(self.knobs, shape, strict=True)) for shape in fitting]

    def _read(self, draft: Draft, suffix: str, position: str, test: str) -> list[str]:
        """Lines that set ``column``, ``offsets`` and ``x``, each with the suffix."""
        # Triton's own reverse scan takes twice the shuffles.
        column = f"{self.length - 1} - {position}" if self.backwards else position
        return [
            f"column{suffix} = {column}",
            f"offsets{suffix} = program * {self.length} + column{suffix}",
            f"x{suffix} = tl.load(x_ptr + offsets{suffix}{masked(test, '0.0')}).to(tl.float32)",
        ]

    def _terms(self, draft: Draft, test: str, neutral: float) -> tuple[list[str], str]:
        """An exclusive scan takes each term from the position before."""
        lines, suffix = [], ""
        if self.head is not None:
            suffix, test = "_before", all_of([test, "position > 0"])
            lines = self._read(draft, suffix, "(position - 1)", test)
        tiles, indices = {self.loaded: f"x{suffix}"}, ("program", f"column{suffix}")
        computed, terms = value_lines(draft, self.terms, tiles, indices, ("", test))
        return lines + computed, f"tl.where({test}, {terms}, {neutral})" if test else terms

    def _head(self, draft: Draft) -> list[str]:
        if not isinstance(self.head, Value):
            return [] if self.head is None else [f"head = {literal(self.head)}"]
        lines, head = value_lines(draft, self.head, {}, ("program", ""), ("", ""))
        return [*lines, f"head = {head}"]

    def write(self, choice: Choice) -> Program:
        draft, block = Draft(self, choice), choice["block"]
        draft.allocate("out", self.outputs[0])
        test = below("position", self.length, block)
        neutral, sign = (1.0, "*") if self.multiplies else (0.0, "+")
        before, terms = self._terms(draft, test, neutral)
        tiles = {self.loaded: "x", self.running: "running"}
        after, result = value_lines(draft, self.result, tiles, ("program", "column"), ("", test))
        if self.is_seeded:
            terms = f"tl.where(position == 0, head, {terms})"
        elif self.head is not None:
            after.insert(0, "running = tl.where(position == 0, head, running)")
        # The product of a part may leave float32's range although no result does.
        wide = ".to(tl.float64)" * self.multiplies
        scan = f"tl.{'cumprod' if self.multiplies else 'cumsum'}"
        last = f"tl.arange(0, {block}) == {block - 1}"
        loop = [
            f"position = {draft.arange(block, 'start')}",
            *self._read(draft, "", "position", test),
            *before,
            f"part = {scan}({terms}{wide}, 0)",
            f"running = (carry.to(part.dtype) {sign} part).to(tl.float32)",
            f"carry {sign}= tl.sum(tl.where({last}, part, 0.0), 0).to(tl.float64)",
            *after,
            f"tl.store(out_ptr + offsets, {result}{masked(test)})",
        ]
        body: Lines = [
            draft.program_id,
            *self._head(draft),
            f"carry = tl.full((), {neutral}, tl.float64)",
            f"for start in range(0, {self.length}, {block}):",
            loop,
        ]
        summary = "A program scans a row, a block at a time."
        draft.launch("rows", summary, body, self.rows, choice["warps"])
        return draft.finish(["out"])


class _ScannedRows(Rows):
    """Takes all steps of the scan as one."""

    def __init__(self, root: Node, steps: ScanSteps, claimed: Collection[Node]) -> None:
        super().__init__(root, tensor_of(steps.source).shape[-1], claimed)
        self.steps, self.running = steps, self.tile("running")
        self.head: Input | None = None

    def absorb(self, node: Node, permutes: bool = False) -> bool:
        steps = self.steps
        if node is not steps.nodes[0]:
            return node not in steps.nodes and super().absorb(node, permutes)
        if not self.holds(steps.source) or not self.is_whole(steps.source):
            return False
        self.place(steps.nodes[-1], self.running)
        # The steps between may have other lengths, but only the next step reads them.
        view = self.builder.views[steps.nodes[-1]]
        self.builder.views |= dict.fromkeys(steps.nodes, view)
        self.nodes += steps.nodes[:-1]
        if steps.head is not None:
            self.head = self.builder.term(steps.head, view.dims)
        return True


def match_scan(node: Node, claimed: Collection[Node]) -> Site | None:
    if operation(node) not in ("cumsum", "cumprod"):
        return None
    given, result = arguments(node), tensor_of(node)
    if not result.dim() or (given.dim + 1) % result.dim():
        return None
    if tensor_of(given.input).dtype != result.dtype:
        return None
    for steps in steps_around(node, claimed):
        for root in roots_of(steps.source, tensor_of(steps.source).shape[-1:], claimed):
            rows = _ScannedRows(root, steps, claimed)
            for nodes, value in rows.endings(steps.nodes[-1]):
                if rows.holds(steps.head) or reductions_in(rows.value(steps.source), value):
                    continue
                return cut(
                    Scan,
                    nodes,
                    {root: "x"},
                    False,
                    length=rows.sizes[1],
                    multiplies=operation(node) == "cumprod",
                    backwards=steps.backwards,
                    head=rows.head,
                    is_seeded=steps.is_seeded,
                    loaded=rows.loaded,
                    terms=rows.value(steps.source),
                    running=rows.running,
                    result=value,
                )
    return None
