"""Finds results that can be written straight into the concatenation that is their only use."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.builder import arguments, operation, tensor_of

ALIGNMENT = 16  # bytes; Triton compiles other, slower code for a pointer that is less aligned


@dataclass(frozen=True)
class Destination:
    """A site's output is ``cat.narrow(dim, start, spec.shape[dim])``."""

    cat: Node
    dim: int
    start: int
    output: int  # which of the site's outputs
    spec: TensorSpec


def final_form(cat: Node) -> Node:
    """A concatenation that is only copied to another layout is made in that layout at once."""
    user, *others = cat.users or [cat]
    return user if not others and operation(user) == "clone" else cat


def destination_of(node: Node, output: int, inside: Collection[Node]) -> Destination | None:
    cat, *others = (user for user in node.users if user not in inside)
    if others or operation(cat) not in ("cat", "concat", "concatenate"):
        return None
    given = arguments(cat)
    try:
        whole, parts = tensor_of(final_form(cat)), [tensor_of(part) for part in given.tensors]
    except Unsupported:
        return None
    if given.tensors.count(node) != 1 or tensor_of(node).dtype != whole.dtype:
        return None
    dim = given.dim % whole.dim()
    start = sum(part.shape[dim] for part in parts[: given.tensors.index(node)])
    if start * whole.stride(dim) * whole.element_size() % ALIGNMENT:
        return None
    spec = replace(TensorSpec.of(whole), shape=tuple(tensor_of(node).shape))
    return Destination(cat, dim, start, output, spec)
