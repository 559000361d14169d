"""What PyTorch takes for a region of a large model, without compiling anything.

Inductor needs seconds for each region, and a network has dozens. So the library's anchor is timed
alone, and the passes that Inductor would add are priced. The whole model's time has the last word.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Graph

from kernelwright.compiler.graph.anchors import is_anchor
from kernelwright.compiler.graph.builder import arguments
from kernelwright.compiler.graph.ir import (
    Computation,
    Convolution,
    Map,
    Operand,
    Reduce,
    Window,
)
from kernelwright.compiler.graph.regions import Region
from kernelwright.measure.floor import BANDWIDTH, Floor

PASS_MS = 0.0015  # Inductor's smallest kernels add 1.1 to 2 microseconds to a CUDA graph


def anchor_alone(region: Region) -> Region:
    """Without a convolution's bias, which Inductor adds in the tail."""
    anchor, graph = next(node for node in region.graph.nodes if is_anchor(node)), Graph()
    bias = arguments(anchor).bias if region.convolves else None
    copies: dict[Any, Any] = {bias: None}
    for source in (source for source in anchor.all_input_nodes if source is not bias):
        name = source.name if source.op == "placeholder" else "image"
        copies[source] = graph.placeholder(name)
        copies[source].meta["val"] = source.meta["val"]
    graph.output((graph.node_copy(anchor, copies.__getitem__),))
    return Region(graph, region.device, region.tf32)


def ms_around(computation: Computation, floor: Callable[[Mapping[str, int]], Floor]) -> float:
    passes, moved = passes_around(computation)
    return passes * PASS_MS + floor({BANDWIDTH: moved}).ms


def passes_around(computation: Computation) -> tuple[int, int]:
    """How many kernels Inductor would add to the anchor, and the bytes that those move."""
    anchor, values = computation.anchor, computation.values
    size, passes, moved = anchor.output.nbytes, 0, 0
    if isinstance(anchor, Convolution) and anchor.prologue:
        passes, moved = 1, 2 * anchor.image.nbytes
    operands = {value.tensor for value in values if isinstance(value, Operand)}
    steps = [value for value in values if isinstance(value, (Map, Reduce, Window))]
    adds_bias = not isinstance(anchor, Convolution) and operands == {"bias"} and len(steps) == 1
    if steps and not adds_bias:
        passes += 1
        moved += size + sum(computation.inputs[name].nbytes for name in operands)
        moved += sum(each.spec.nbytes for each in computation.results if each.value is not anchor)
    fastest = anchor.memory_order[anchor.rank + 1]
    for value in steps:
        # A reduction along the rows needs no pass of its own. Others take two stages.
        is_first = isinstance(value, Reduce) and len(value.args) == 1
        if is_first and value.length > 16 and set(value.limits) != {fastest}:  # type: ignore[union-attr]
            passes, moved = passes + 2, moved + size
        elif isinstance(value, Window):
            passes, moved = passes + 1, moved + 2 * size
    return passes, moved
