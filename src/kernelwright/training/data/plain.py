"""Kernels for regions without a product, from the generator's lowering.

The optimizer leaves these to Inductor, but they are where a writer has to begin. They read their
sizes from the tensors and declare their numbers, as a writer is told to.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, repeat

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph.builder import tensor_of
from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.ir import UNIFORM, Map, Operand, Reduce, Value, ancestry
from kernelwright.compiler.graph.printer import Names
from kernelwright.compiler.graph.views import View
from kernelwright.compiler.patterns.pattern import cut
from kernelwright.compiler.patterns.stream import Rows, Stream, reduction_of, reductions_in
from kernelwright.runtime.program import TRITON_IMPORTS, device_function_names, device_functions

_FLAT = """\
BLOCK = 1024
WARPS = 4
PARAMETERS = {{"BLOCK": [512, 1024, 4096], "WARPS": [4, 8]}}


@triton.jit
def kernel({pointers}, out_ptr, count, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    {body}


{helpers}def run({inputs}):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), BLOCK),)]({inputs}, out, x.numel(), BLOCK, num_warps=WARPS)
    return (out,)
"""
_BY_ROW = """\
WARPS = 4
PARAMETERS = {{"WARPS": [1, 2, 4, 8]}}


@triton.jit
def kernel({pointers}, out_ptr, count, SIZE: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, SIZE)
    at = row * count + column
    {body}


{helpers}def run({inputs}):
    out, count = {out}, x.shape[-1]
    size = triton.next_power_of_2(count)
    kernel[(x.numel() // count,)]({inputs}, out, count, size, num_warps=WARPS)
    return (out,)
"""
_TAKEN = "at", "column", "count", "kernel", "row", "run", "tl", "float"


@dataclass(frozen=True, eq=False, kw_only=True)
class Plain(Stream):
    """Pointwise work on tensors of one shape, and reductions over their last dimension."""

    kind = "plain"
    tiles: Mapping[Value, str]  # the nodes of the inputs of that shape
    result: Value

    def module(self) -> str:
        is_flat = not reductions_in(self.result)
        inside = "at < count" if is_flat else "column < count"
        names = Names([*_TAKEN, *self.inputs, *device_function_names()])
        known, lines = dict[Value, str](), []
        for value in ancestry([self.result], self.tiles.__contains__):
            if isinstance(value, Map):
                text = value.expression.format(*(known[each] for each in value.args))
            elif isinstance(value, Reduce):
                text = reduction_of(value, [known[each] for each in value.args], inside, "count")
            else:
                is_vector = isinstance(value, Operand)
                name = self.names[value.tensor if isinstance(value, Operand) else self.tiles[value]]
                known[value] = name
                lines += [
                    f"{name} = tl.load({name}_ptr + {'column' if is_vector else 'at'}, {inside})"
                ]
                continue
            known[value] = names.fresh(value.name)
            lines.append(f"{known[value]} = {text}")
        if is_whole := self.result.spans[1] != UNIFORM:
            lines.append(f"tl.store(out_ptr + at, {known[self.result]}, {inside})")
        else:
            lines.append(f"tl.store(out_ptr + row, {known[self.result]})")
        # After their callers, so that whoever writes this needs no foresight.
        helpers = "".join(f"{each}\n\n" for each in reversed(device_functions(lines)))
        return f"import torch\n{TRITON_IMPORTS}\n" + (_FLAT if is_flat else _BY_ROW).format(
            pointers=", ".join(f"{name}_ptr" for name in self.inputs),
            inputs=", ".join(self.inputs),
            body="\n    ".join(lines),
            helpers=re.sub(r"(?m)^ *#.*\n", "", helpers),
            out="torch.empty_like(x)" if is_whole else "x.new_empty(x.shape[:-1])",
        )


def plain_region(aten: AtenGraph) -> Plain:
    """Of a whole graph, whose inputs are contiguous: of the first one's shape, or a row long."""
    first, *others = inputs = [n for n in aten.graph.find_nodes(op="placeholder") if n.users]
    shape = tensor_of(first).shape
    rows = Rows(first, shape[-1], ())
    tiles: dict[Value, str] = {rows.loaded: first.name}
    for node in (each for each in others if tensor_of(each).shape == shape):
        tiles[tile := rows.tile(node.name)] = node.name
        rows.builder.views[node] = View(tile, rows.builder.views[first].dims)
    for node in aten.graph.nodes:
        if node.op == "call_function" and "scalar" not in node.meta and not rows.absorb(node):
            raise Unsupported(f"{node.target} is not pointwise, nor along rows")
    whole, vectors = chain("xyz", repeat("other")), chain(["weight"], repeat("bias"))
    roles = {each: next(whole if each.name in tiles.values() else vectors) for each in inputs}
    fields = {"tiles": tiles, "result": rows.value(rows.nodes[-1])}
    region = cut(Plain, rows.nodes, roles, False, (), **fields).region
    assert isinstance(region, Plain)
    return region
