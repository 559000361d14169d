"""Whether a graph means the same in another memory layout, and whether it is better left."""

import math

import torch
from torch.fx import Graph

from kernelwright.optimizer.aliases import updated_by
from kernelwright.runtime.edits import convolutions, draws_in_memory_order
from kernelwright.runtime.sharing import memories_of
from kernelwright.runtime.sizes import memory_order
from kernelwright.runtime.tracing import name_of, traced_value

# Each gives a view in some layouts, and a copy in others.
_MAY_COPY = ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous", "to")
LARGE_IMAGE = 2**15  # positions; on fewer, Triton's flat tiles beat a halo's boxes


def is_mostly_large_images(graph: Graph) -> bool:
    """Whether most products are those of dense convolutions of such, channels-first in float32."""
    products = {True: 0, False: 0}
    for node in convolutions(graph):
        image, weight = (traced_value(each) for each in node.args[:2])  # type: ignore[arg-type]
        result = traced_value(node)
        is_dense = weight.shape[1] in (image.shape[1], result.shape[1]) and weight.shape[1] > 1
        is_plain = result.dtype == torch.float32 and image.is_contiguous()
        is_large = math.prod(result.shape[2:]) >= LARGE_IMAGE
        smaller = min(math.prod(each.shape[2:]) for each in (image, result))
        products[is_dense and is_plain and is_large] += len(image) * smaller * weight.numel()
    return products[True] > products[False]


def survives_another_layout(graph: Graph) -> bool:
    """Not if anything could tell a view from a copy, now or after the call."""
    doubtful: set[int] = set()
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        updated = updated_by(node)
        if "as_strided" in name_of(node) or (updated and draws_in_memory_order(node)):
            return False
        if not doubtful.isdisjoint(memories_of(updated)):
            return False
        only_casts = name_of(node) == "to" and "memory_format" not in node.kwargs
        if name_of(node) in _MAY_COPY and not only_casts:
            doubtful.update(memories_of([node, *node.all_input_nodes[:1]]))
    results = graph.output_node().all_input_nodes
    tensors = [value for value in map(traced_value, results) if isinstance(value, torch.Tensor)]
    has_gaps = any(tensor.dim() > 2 and memory_order(tensor) is None for tensor in tensors)
    return not has_gaps and len(set(memories_of(results))) == len(tensors)
