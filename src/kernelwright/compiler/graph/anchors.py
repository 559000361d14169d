"""Lowers the operation that a region starts from: a convolution or a matrix product."""

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.builder import Builder, apply, arguments, operation, tensor_of
from kernelwright.compiler.graph.inlining import InliningBuilder
from kernelwright.compiler.graph.ir import (
    SPARE_AXES,
    UNIFORM,
    Anchor,
    Convolution,
    Matmul,
    Operand,
    Slide,
    Span,
    Value,
    ancestry,
)
from kernelwright.compiler.graph.lowering import per_axis
from kernelwright.compiler.graph.views import View, plain_dim

CONVOLUTIONS = (
    "convolution",
    *(f"conv{form}{rank}d" for form in ("", "_transpose") for rank in (1, 2, 3)),
)
# The schema's names for the two factors, and for what is added to their product.
PRODUCTS = {
    "linear": ("input", "weight", "bias"),
    "matmul": ("input", "other", None),
    "mm": ("input", "mat2", None),
    "bmm": ("input", "mat2", None),
    "addmm": ("mat1", "mat2", "input"),
    "baddbmm": ("batch1", "batch2", "input"),
}


def is_anchor(node: Node) -> bool:
    return operation(node) in CONVOLUTIONS or operation(node) in PRODUCTS


def is_transposed(layer: Node) -> bool:
    return getattr(arguments(layer), "transposed", "transpose" in operation(layer))


def lower_anchor(node: Node, inlined: Collection[Node] = ()) -> tuple[Anchor, Builder]:
    """The anchor, and a builder that knows the node's value with its bias added.

    The ``inlined`` nodes are computed where they are used, and not read as operands.
    """
    result = tensor_of(node)
    if any(tensor_of(arg).dtype != result.dtype for arg in node.all_input_nodes):
        raise Unsupported("operands of different dtypes")
    given, name = arguments(node), operation(node)
    anchor = _convolution(node) if name in CONVOLUTIONS else _matmul(node)
    builder = InliningBuilder(len(anchor.axes), result.device, inlined)
    if isinstance(anchor, Convolution) and given.input in inlined:
        anchor = _with_prologue(anchor, given.input, builder)
    dims = tuple(plain_dim(axis, span) for axis, span in enumerate(anchor.spans))
    dims = dims[anchor.rank - result.dim() : anchor.rank]

    value: Value = anchor
    if getattr(given, "alpha", 1) != 1:
        value = apply("scaled", "{0} * {1}", value, given.alpha)
    addend = given.bias if name in CONVOLUTIONS else getattr(given, PRODUCTS[name][2] or "", None)
    beta = getattr(given, "beta", 1)
    if addend is not None and beta != 0:
        trailing = len(anchor.slides) if isinstance(anchor, Convolution) else 0
        bias = builder.operand(addend, dims, trailing)
        value = apply("biased", "{0} + {1}" if beta == 1 else "{0} + {2} * {1}", value, bias, beta)
    builder.views[node] = View(value, dims)
    return anchor, builder


def _with_prologue(anchor: Convolution, image: Node, builder: Builder) -> Convolution:
    """The activations become the input that the prologue reads element by element."""
    shape = tuple(tensor_of(image).shape)
    dims = tuple(plain_dim(axis, Span(1, size)) for axis, size in enumerate(shape))
    prologue = builder.operand(image, dims)
    inputs = {node.name: node for node in image.graph.find_nodes(op="placeholder")}
    for value in ancestry([prologue]):
        if isinstance(value, Operand) and len(shape) == anchor.rank:
            source = inputs[value.tensor]
            spec = TensorSpec.of(tensor_of(source))
            whole = spec.shape == shape and spec.dtype != "bool" and all(spec.strides)
            if whole and value.terms == builder.read(source, dims, dims).terms:
                return replace(anchor, rows=value.tensor, image=spec, prologue=prologue)
    raise Unsupported("a prologue that has no image of its own shape")


def _spans(output: TensorSpec) -> tuple[Span, ...]:
    sizes = (*output.shape, *[1] * len(SPARE_AXES))
    return tuple(Span(1, size) if size > 1 else UNIFORM for size in sizes)


def _batched(tensor: torch.Tensor, rank: int) -> TensorSpec:
    spec = TensorSpec.of(tensor)
    if tensor.dim() == rank:
        return spec
    return replace(spec, shape=(1, *spec.shape), strides=(spec.reach, *spec.strides))


def _convolution(node: Node) -> Convolution:
    given = arguments(node)
    weight = TensorSpec.of(tensor_of(given.weight))
    sizes = weight.shape[2:]
    image, output = (_batched(tensor_of(n), len(weight.shape)) for n in (given.input, node))
    strides, dilations = per_axis(given.stride, len(sizes)), per_axis(given.dilation, len(sizes))
    if given.padding == "same":  # an odd total leaves the extra element at the far end
        paddings = [step * (size - 1) // 2 for size, step in zip(sizes, dilations, strict=True)]
    else:
        paddings = per_axis(0 if given.padding == "valid" else given.padding, len(sizes))
    rows = zip(sizes, strides, paddings, dilations, strict=True)
    return Convolution(
        name="acc",
        spans=_spans(output),
        args=(),
        space=0,
        axes=("n", "c", *"dhw"[-len(sizes) :], *SPARE_AXES),
        output=output,
        rows=given.input.name,
        columns=given.weight.name,
        depth=image.shape[1] // given.groups * math.prod(sizes),
        slides={axis: Slide(*row) for axis, row in enumerate(rows, start=2)},
        transposed=is_transposed(node),
        image=image,
        weight=weight,
        groups=given.groups,
        prologue=None,
    )


def _matmul(node: Node) -> Matmul:
    given, name = arguments(node), operation(node)
    left_node, right_node = (getattr(given, field) for field in PRODUCTS[name][:2])
    left, right, output = tensor_of(left_node), tensor_of(right_node), tensor_of(node)
    if output.dim() == 0:
        raise Unsupported("a product of two vectors")
    # From here on both factors have the depth last. A vector contributes no axis.
    if name != "linear" and right.dim() > 1:
        right = right.mT
    matrices = [left.dim() > 1, right.dim() > 1]
    batch_rank = output.dim() - sum(matrices)

    def strides(factor: torch.Tensor, side: int) -> tuple[int, ...]:
        steps = [s if n > 1 else 0 for n, s in zip(factor.shape, factor.stride(), strict=True)]
        batch = ([0] * batch_rank + steps[:-2])[len(steps[:-2]) :]
        own = [steps[-2] if which == side else 0 for which in (0, 1) if matrices[which]]
        return (*batch, *own, steps[-1])

    names = [name for name, present in zip("mn", matrices, strict=True) if present]
    return Matmul(
        name="acc",
        spans=_spans(TensorSpec.of(output)),
        args=(),
        space=0,
        axes=(*(f"b{axis}" for axis in range(batch_rank)), *names, *SPARE_AXES),
        output=TensorSpec.of(output),
        rows=left_node.name,
        columns=right_node.name,
        depth=left.shape[-1],
        row_strides=strides(left, 0),
        column_strides=strides(right, 1),
    )
