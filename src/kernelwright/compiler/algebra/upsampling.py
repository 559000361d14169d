"""A convolution of repeated pixels is a transposed one of the pixels themselves.

Taps that meet copies of one pixel are added up first. After doubling, a filter of 27 taps has 8.
"""

import re

import torch
from torch.fx import Node

from kernelwright.compiler.algebra.convolutions import sum_of_shifts
from kernelwright.compiler.algebra.edit import Edit, is_only_used_once
from kernelwright.compiler.algebra.windows import shape_of
from kernelwright.compiler.graph.anchors import CONVOLUTIONS, is_transposed
from kernelwright.compiler.graph.builder import arguments, operation, tensor_of
from kernelwright.compiler.graph.lowering import per_axis

aten = torch.ops.aten
# PyTorch finds a pixel's source in float32. Within these, that agrees with integer division.
MOST_COPIES, LONGEST_AXIS = 8, 2**20


def convolve_before_upsampling(edit: Edit, root: Node) -> Node | None:
    if operation(root) not in CONVOLUTIONS or is_transposed(root):
        return None
    given = arguments(root)
    image, sizes = given.input, shape_of(given.weight)[2:]
    if is_laid_out := operation(image) == "clone" and is_only_used_once(image):
        image = image.all_input_nodes[0]
    if len(shape_of(image)) != len(sizes) + 2 or not (copies := _copies(image)):
        return None
    if given.padding == "same" and not all(size % 2 for size in sizes):
        return None
    named = {"same": [size // 2 for size in sizes], "valid": [0]}
    padding = per_axis(named.get(str(given.padding), given.padding), len(sizes))
    cropping = [size - 1 - margin for size, margin in zip(sizes, padding, strict=True)]
    if {*per_axis(given.stride, 1), *per_axis(given.dilation, 1)} != {1} or min(cropping) < 0:
        return None
    edit.verb = "folds into a convolution's filter:"
    edit.passes(image)
    source = image.all_input_nodes[0]
    source = edit.like(given.input, {image: source}) if is_laid_out else source
    settings = copies, cropping, [1] * len(sizes), True, [0] * len(sizes), given.groups
    weight = _widened(edit, given.weight, copies, given.groups)
    return edit(aten.convolution.default, source, weight, given.bias, *settings)


def _copies(node: Node) -> list[int] | None:
    """Of each pixel, by axis, if the node does nothing but repeat them."""
    name = operation(node).lstrip("_")
    if not (re.fullmatch(r"upsample_nearest(_exact)?\dd", name) and is_only_used_once(node)):
        return None
    before, after = shape_of(node.all_input_nodes[0])[2:], shape_of(node)[2:]
    ratios = [new / old for old, new in zip(before, after, strict=True)]
    # A scale of 2.1 may double a short axis too, but it picks other sources.
    scales = getattr(arguments(node), "scale_factors", [0]) or ratios
    is_exact = list(scales) == ratios and all(ratio.is_integer() for ratio in ratios)
    is_small = max(ratios) <= MOST_COPIES and max(after) <= LONGEST_AXIS
    return [*map(int, ratios)] if is_exact and is_small else None


def _widened(edit: Edit, weight: Node, copies: list[int], groups: int) -> Node:
    outputs, inputs, *sizes = shape_of(weight)
    axes = list(range(-len(sizes), 0))
    taps = edit(aten.flip.default, edit.cast(weight, torch.float32), axes)
    for axis, count in zip(axes, copies, strict=True):
        taps = sum_of_shifts(edit, taps, axis, count)
    space = shape_of(taps)[2:]
    taps = edit.reshaped(taps, [groups, outputs // groups, inputs, *space])
    taps = edit.permuted(taps, [0, 2, 1, *range(3, 3 + len(sizes))])
    taps = edit.reshaped(edit.dense(taps), [groups * inputs, outputs // groups, *space])
    return edit.cast(taps, tensor_of(weight).dtype)
