"""Moves maxima, minima and max pools ahead of the monotone operations before them."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from kernelwright.compiler.algebra.edit import DEEPEST, Edit, is_only_used_once, producer
from kernelwright.compiler.algebra.norms import normalised_later, uniform_dims
from kernelwright.compiler.algebra.windows import named_dims, shape_of, varies
from kernelwright.compiler.graph.builder import FLOATS, Arguments, arguments, operation, tensor_of
from kernelwright.compiler.graph.lowering import per_axis, pool_rank
from kernelwright.compiler.graph.statistics import per_channel

aten = torch.ops.aten
# They never fall as their input rises, are defined everywhere, and keep a NaN.
_RISING = (
    *("relu", "relu6", "hardtanh", "hardsigmoid", "sigmoid", "tanh", "erf", "exp", "selu"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "min", "max", "clone"),
)
_RISING_IF: dict[str, Callable[[Arguments], bool]] = {
    "leaky_relu": lambda given: given.negative_slope >= 0,
    "elu": lambda given: min(given.alpha, given.scale, given.input_scale) >= 0,
    "celu": lambda given: given.alpha > 0,
    "softplus": lambda given: given.beta > 0 and given.threshold >= 20,  # it steps down there
}


def take_extreme_first(edit: Edit, node: Node) -> Node | None:
    reduction = producer(node)
    name = operation(reduction)
    if re.fullmatch(r"(adaptive_)?max_pool\dd(_with_indices)?", name):
        dims = [] if _may_miss_its_input(reduction) else list(range(-pool_rank(name), 0))
    elif name in ("amax", "amin", "max", "min") and not hasattr(arguments(reduction), "other"):
        dims = named_dims(reduction)
    else:
        return None
    source = arguments(reduction).input
    if tensor_of(node).dtype not in FLOATS or (reduction is not node and len(reduction.users) > 1):
        return None
    edit.verb = f"{name.removesuffix('_with_indices')} is taken before"

    def largest(x: Node) -> Node:
        if "pool" not in name:
            return edit(aten.amax.default, x, dims, True)
        pooled = edit.like(reduction, {source: x})
        return pooled if reduction is node else edit(operator.getitem, pooled, 0)

    mover = _Mover(edit, dims, largest, -1 if name.endswith("min") else 1)
    result = mover.picked(source) if dims else None
    return result if edit.passed else None


def _may_miss_its_input(pool: Node) -> bool:
    """A dilated window can lie wholly in the padding, and then gives minus infinity."""
    given = arguments(pool)
    dilation, padding = getattr(given, "dilation", 1), getattr(given, "padding", 0)
    return max(per_axis(dilation, 1)) > 1 and any(per_axis(padding, 1))


@dataclass(frozen=True)
class _Mover:
    """Picks the largest element where the signs' product is positive, and else the smallest.

    Where it is zero, a later factor is zero too, and the choice does not matter.
    """

    edit: Edit
    dims: list[int]
    largest: Callable[[Node], Node]
    sign: int
    signs: tuple[Node, ...] = ()  # tensors of factors, whose signs are only known in a call
    depth: int = 0

    def picked(self, node: Node) -> Node:
        if self.depth >= DEEPEST or not is_only_used_once(node):
            return self._here(node)
        further, edit = replace(self, depth=self.depth + 1), self.edit
        if {*self.dims} <= {*uniform_dims(node)}:
            if weight := arguments(producer(node)).weight:
                further = further._times(per_channel(edit, weight, len(shape_of(node))))
            return normalised_later(edit, node, further._here, further.picked)
        if not (x := self._varying(node)) or (factor := _direction(node, x)) is None:
            return self._here(node)
        edit.passes(node)
        return edit.like(node, {x: further._times(factor).picked(x)})

    def _varying(self, node: Node) -> Node | None:
        """The one source that is not the same for all elements that compete."""
        if not all(isinstance(s.meta.get("val"), torch.Tensor) for s in node.all_input_nodes):
            return None
        given = [*node.args, *node.kwargs.values()]
        found = [each for each in given if any(varies(each, dim) for dim in self.dims)]
        if len(found) != 1 or not isinstance(x := found[0], Node):
            return None
        is_alike = (shape_of(x), tensor_of(x).dtype) == (shape_of(node), tensor_of(node).dtype)
        return x if is_alike else None

    def _times(self, factor: Node | float) -> "_Mover":
        if isinstance(factor, Node):
            return replace(self, signs=(*self.signs, factor))
        return replace(self, sign=-self.sign if factor < 0 else self.sign)

    def _here(self, node: Node) -> Node:
        edit, dtype = self.edit, tensor_of(node).dtype
        sign: Node | float = self.sign
        for factor in self.signs:
            sign = edit.scaled(edit.cast(edit(aten.sign.default, factor), dtype), sign)
        return edit.scaled(self.largest(edit.scaled(node, sign)), sign)


def _direction(node: Node, x: Node) -> Node | float | None:
    """A number or a tensor with the sign of the node's slope in ``x``. None if that may change."""
    if not (name := operation(node)):
        return None
    given = arguments(node)
    is_first = given.input is x
    if name in ("max", "min") and not hasattr(given, "other"):
        return None
    if name in _RISING or (name in _RISING_IF and _RISING_IF[name](given)):
        return 1
    if name in ("add", "sub"):
        return 1 if is_first else given.alpha * (1 if name == "add" else -1)  # type: ignore[no-any-return]
    if name == "neg":
        return -1
    if name == "mul":
        return given.other if is_first else given.input  # type: ignore[no-any-return]
    is_plain = name == "div" and is_first and not getattr(given, "rounding_mode", None)
    return given.other or None if is_plain and not isinstance(given.other, Node) else None
