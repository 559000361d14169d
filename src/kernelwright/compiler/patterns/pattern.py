"""A region of several anchors or of none, which brings its own candidates instead of a schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Graph, Node

from kernelwright.base.errors import IllegalSchedule, Unsupported
from kernelwright.base.target import Target
from kernelwright.base.tensors import Draw, TensorSpec
from kernelwright.compiler.graph.builder import tensor_of
from kernelwright.compiler.graph.printer import Names
from kernelwright.compiler.graph.regions import Region, Site
from kernelwright.ops.settings import Choice, choice_name, choice_named
from kernelwright.runtime.program import Program

OVERLAP_KNOB = "overlap"  # any choice may add it, to the effect of the schedule's step
IMPORT_PLANNED = "from kernelwright.ops import planned"


@dataclass(frozen=True, eq=False, kw_only=True)
class Pattern(Region):
    kind: ClassVar[str]
    knobs: ClassVar[tuple[str, ...]]
    compiles_library: ClassVar[bool] = True  # PyTorch's own way goes through Inductor
    names: Mapping[str, str]  # of the inputs, by those of the nodes that they were cut from

    @property
    def operations(self) -> list[str]:
        return [self.kind, *super().operations]

    @property
    def products(self) -> int:
        """Multiply-adds."""
        raise NotImplementedError

    @property
    def elements(self) -> int:
        """Of all the products' results."""
        raise NotImplementedError

    @property
    def dtype(self) -> str:
        """Of the factors."""
        return next(iter(self.inputs.values())).dtype

    @property
    def arithmetic(self) -> str:
        """The ceiling of its products, unless they are in TF32."""
        return self.dtype

    @property
    def moved(self) -> list[TensorSpec]:
        """What its kernels must read and write."""
        return [*self.inputs.values(), *self.outputs]

    @property
    def is_strict(self) -> bool:
        """Products run without tensor cores, and so hold whole factors in registers."""
        return self.dtype == "float32" and not self.tf32

    def draws(self) -> dict[str, Draw]:
        """For the inputs on which standard normal values would not do."""
        raise NotImplementedError

    def choices(self, target: Target) -> list[Choice]:
        """The most promising first."""
        raise NotImplementedError

    def write(self, choice: Choice) -> Program:
        """Any choice must give a right program at any size, although perhaps a slow one."""
        raise NotImplementedError

    def library_calls(self) -> dict[str, list[str]]:
        """By label, other PyTorch code that sets ``results`` to what the region returns."""
        return {}

    def shortened(self) -> "Pattern | None":
        """A smaller one for the interpreter, where halving the inputs' sizes would not give it."""
        return None

    def choice_named(self, name: str) -> Choice:
        choice = choice_named(name)
        knobs = tuple(knob for knob in choice if knob != OVERLAP_KNOB)
        if knobs != self.knobs or choice_name(choice) != name:
            raise IllegalSchedule(f"{name!r} is not a choice of {', '.join(self.knobs)}")
        return choice

    def operand(self, node: str) -> tuple[str, TensorSpec]:
        """The input that was cut from the node of this name."""
        return self.names[node], self.inputs[self.names[node]]


@dataclass(frozen=True, eq=False, kw_only=True)
class LibraryCall(Pattern):
    """Its programs call ``ops.planned``, and the knobs are the library's."""

    def choice_named(self, name: str) -> Choice:
        return choice_named(name)

    def quoted(self, choice: Choice) -> str:
        return repr(choice_name({k: value for k, value in choice.items() if k != OVERLAP_KNOB}))

    def calling(self, name: str, call: str) -> str:
        head = f"def {name}({', '.join(self.inputs)}):"
        return f"{head}\n    {IMPORT_PLANNED}\n\n    return (planned.{call},)\n"


def cut(
    kind: type[Pattern],
    nodes: Sequence[Node],
    roles: Mapping[Node, str],
    tf32: bool,
    results: Sequence[Node] = (),
    **fields: Any,
) -> Site:
    """The site of ``nodes``, given in running order. ``roles`` names its main inputs, in order.

    Only the last node may be used outside, so no site can wait for another that waits for it.
    With several ``results``, all inputs must come before the first node, to the same end.
    """
    inside, graph, names, outputs = set(nodes), Graph(), Names(), tuple(results or nodes[-1:])
    if any(not inside.issuperset(node.users) for node in inside - {*outputs}):
        raise Unsupported("an intermediate result is used elsewhere")
    device = tensor_of(nodes[-1]).device
    sources = [source for node in nodes for source in node.all_input_nodes if source not in inside]
    scalars = [source for source in sources if "scalar" in source.meta and source not in roles]
    copies: dict[Node, Node] = {}
    for source in dict.fromkeys([*roles, *(each for each in sources if each not in scalars)]):
        if source in inside or source.meta["val"].device != device:
            raise Unsupported("a factor that the pattern computes, or that lies on another device")
        copies[source] = graph.placeholder(names.fresh(roles.get(source, "operand")))
        copies[source].meta["val"] = source.meta["val"]
    inputs = tuple(copies)
    for source in dict.fromkeys(scalars):
        value, number = source.meta["val"], source.meta["scalar"]
        options = {"dtype": value.dtype, "device": value.device}
        copies[source] = graph.call_function(
            torch.ops.aten.scalar_tensor.default, (number,), options
        )
        copies[source].meta = {"val": value, "scalar": number}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    renamed = {source.name: copies[source].name for source in inputs}
    tf32 = tf32 and inputs[0].meta["val"].dtype == torch.float32
    region = kind(graph, device, tf32, names=renamed, **fields)
    return Site(region, tuple(nodes), inputs, outputs, None)
