"""A norm or softmax over dimensions that are not the last, such as an image's channels."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Node

from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.target import Target
from kernelwright.compiler.codegen.writer import all_of, masked
from kernelwright.compiler.graph.builder import is_pointwise, tensor_of
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.graph.views import View
from kernelwright.compiler.patterns.draft import Draft, below
from kernelwright.compiler.patterns.pattern import Choice, cut
from kernelwright.compiler.patterns.stream import (
    Rows,
    RowStream,
    reduction_lines,
    reductions_in,
    roots_of,
)
from kernelwright.compiler.patterns.tail import Tail, value_lines
from kernelwright.runtime.program import Program

# Inductor unrolls a shorter row into pointwise work. A longer one leaves the registers.
LEAST_LENGTH, MOST_LENGTH = 8, 1024
LEAST_WIDTH = 16  # neighbouring rows, so that a load uses whole sectors
LEAST_STRIDE = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class StridedRows(RowStream):
    """A program holds neighbouring rows whole, so it reads them once for any reductions."""

    kind = "strided_rows"
    knobs = ("width", "warps")
    stride: int  # between the elements of a row

    @property
    def is_worthwhile(self) -> bool:
        return LEAST_LENGTH <= self.length <= MOST_LENGTH and self.stride >= LEAST_STRIDE

    def choices(self, target: Target) -> list[Choice]:
        height, shapes = padded(self.length, 1), []
        for elements, warps in ((8192, 8), (4096, 4), (4096, 8), (16384, 8), (2048, 4)):
            width = max(min(elements // height, padded(self.stride)), LEAST_WIDTH)
            shapes.append((width, min(max(warps, warps * width * height // elements), 16)))
        return [dict(zip(self.knobs, shape, strict=True)) for shape in dict.fromkeys(shapes)]

    def write(self, choice: Choice) -> Program:
        draft, width, height = Draft(self, choice), choice["width"], padded(self.length, 1)
        draft.allocate("out", self.outputs[0])
        blocks = ceil_div(self.stride, width)
        tests = ("", below("column", self.length, height), below("row", self.stride, width))
        indices, inside, known = ("plane", "column", "row"), all_of(tests), {self.loaded: "x"}
        body = [
            draft.program_id,
            f"plane = program // {blocks}",
            f"first = program % {blocks} * {width}",
            f"column = ({draft.arange(height)})[:, None]",
            f"row = ({draft.arange(width, 'first')})[None, :]",
            f"offsets = (plane * {self.length} + column) * {self.stride} + row",
            f"x = tl.load(x_ptr + offsets{masked(inside, '0.0')}).to(tl.float32)",
        ]
        for reduction in reductions_in(self.result):
            body += reduction_lines(draft, reduction, known, indices, tests, str(self.length))
        lines, result = value_lines(draft, self.result, known, indices, tests)
        body += [*lines, f"tl.store(out_ptr + offsets, {result}{masked(inside)})"]
        summary = f"A program takes {width} neighbouring rows, whose elements lie far apart."
        draft.launch("rows", summary, body, self.rows // self.stride * blocks, choice["warps"])
        return draft.finish(["out"])


def match_strided_rows(node: Node, claimed: Collection[Node]) -> Site | None:
    if is_pointwise(node):
        return None
    terms = node.all_input_nodes[0]
    tensor = tensor_of(terms)
    probe = _Dimensions(tensor.shape, tensor.device)
    probe.place(terms, probe.tile("x"))
    if not (probe.absorb(node) and (reductions := reductions_in(probe.value(node)))):
        return None
    length, last = reductions[0].length, max(reductions[0].limits, default=tensor.dim())
    stride = math.prod(tensor.shape[last + 1 :])
    if 1 in (length, stride) or tensor.numel() % (length * stride):
        return None
    for root in roots_of(terms, (stride, length * stride), claimed):
        rows = Rows(root, length, claimed, stride)
        for nodes, result in rows.endings(node):
            if rows.reduces_whole_rows(result):
                fields = {"length": length, "loaded": rows.loaded, "result": result}
                return cut(StridedRows, nodes, {root: "x"}, False, (), stride=stride, **fields)
    return None


class _Dimensions(Tail):
    """Has an axis for each dimension, to learn which of them a node reduces."""

    def admits(self, view: View) -> bool:
        return True
