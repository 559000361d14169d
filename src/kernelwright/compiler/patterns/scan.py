"""A running sum or product along the last dimension, with the pointwise work around it."""

from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Node

from kernelwright.base.target import Target
from kernelwright.compiler.codegen.writer import masked
from kernelwright.compiler.graph.builder import arguments, operation, tensor_of
from kernelwright.compiler.graph.ir import Value
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.draft import Draft, Lines, below, padded
from kernelwright.compiler.patterns.pattern import Choice, cut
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
    terms: Value
    running: Value  # the tile that the scan gives

    @property
    def is_worthwhile(self) -> bool:
        return self.rows >= LEAST_ROWS and self.length >= LEAST_LENGTH

    def choices(self, target: Target) -> list[Choice]:
        shapes = ((2048, 4), (1024, 4), (4096, 8), (1024, 2), (512, 1), (2048, 8), (256, 1))
        fitting = (shape for shape in shapes if shape[0] <= max(padded(self.length), 256))
        return [dict(zip(self.knobs, shape, strict=True)) for shape in fitting]

    def write(self, choice: Choice) -> Program:
        draft, block = Draft(self, choice), choice["block"]
        draft.allocate("out", self.outputs[0])
        test = below("position", self.length, block)
        place, tiles = (("program", "column"), ("", test)), {self.loaded: "x"}
        before, terms = value_lines(draft, self.terms, tiles, *place)
        after, result = value_lines(draft, self.result, tiles | {self.running: "running"}, *place)
        neutral, sign = (1.0, "*") if self.multiplies else (0.0, "+")
        terms = f"tl.where({test}, {terms}, {neutral})" if test else terms
        # The product of a part may leave float32's range although no result does.
        wide = ".to(tl.float64)" * self.multiplies
        scan = f"tl.{'cumprod' if self.multiplies else 'cumsum'}"
        last = f"tl.arange(0, {block}) == {block - 1}"
        loop = [
            f"position = {draft.arange(block, 'start')}",
            # Triton's own reverse scan takes twice the shuffles.
            f"column = {self.length - 1} - position" if self.backwards else "column = position",
            f"offsets = program * {self.length} + column",
            f"x = tl.load(x_ptr + offsets{masked(test, '0.0')}).to(tl.float32)",
            *before,
            f"part = {scan}({terms}{wide}, 0)",
            f"running = (carry.to(part.dtype) {sign} part).to(tl.float32)",
            f"carry {sign}= tl.sum(tl.where({last}, part, 0.0), 0).to(tl.float64)",
            *after,
            f"tl.store(out_ptr + offsets, {result}{masked(test)})",
        ]
        body: Lines = [
            draft.program_id,
            f"carry = tl.full((), {neutral}, tl.float64)",
            f"for start in range(0, {self.length}, {block}):",
            loop,
        ]
        summary = "A program scans a row, a block at a time."
        draft.launch("rows", summary, body, self.rows, choice["warps"])
        return draft.finish(["out"])


def _turns_rows(node: Node) -> bool:
    if operation(node) != "flip":
        return False
    rank = tensor_of(node).dim()
    return [dim % rank for dim in arguments(node).dims] == [rank - 1]


class _ScannedRows(Rows):
    """``steps`` is the scan alone, or the scan between two flips."""

    def __init__(self, root: Node, steps: list[Node], claimed: Collection[Node]) -> None:
        super().__init__(root, tensor_of(steps[0]).shape[-1], claimed)
        self.steps, self.running = steps, self.tile("running")

    def absorb(self, node: Node, permutes: bool = False) -> bool:
        if node is not self.steps[0]:
            return super().absorb(node, permutes)
        if not self.is_whole(arguments(node).input):
            return False
        for step in self.steps:
            self.place(step, self.running)
        return True


def match_scan(node: Node, claimed: Collection[Node]) -> Site | None:
    if operation(node) not in ("cumsum", "cumprod"):
        return None
    given, result = arguments(node), tensor_of(node)
    if not result.dim() or (given.dim + 1) % result.dim():
        return None
    if tensor_of(given.input).dtype != result.dtype:
        return None
    steps = [given.input, node, *node.users]
    is_backwards = len(steps) == 3 and len(given.input.users) == 1
    if not (is_backwards and all(_turns_rows(n) and n not in claimed for n in steps[::2])):
        steps = [node]
    terms = arguments(steps[0]).input
    for root in roots_of(terms, result.shape[-1], claimed):
        rows = _ScannedRows(root, steps, claimed)
        for nodes, value in rows.endings(steps[-1]):
            if reductions_in(rows.value(terms), value):
                continue
            return cut(
                Scan,
                nodes,
                {root: "x"},
                False,
                length=rows.sizes[1],
                multiplies=operation(node) == "cumprod",
                backwards=len(steps) > 1,
                loaded=rows.loaded,
                terms=rows.value(terms),
                running=rows.running,
                result=value,
            )
    return None
