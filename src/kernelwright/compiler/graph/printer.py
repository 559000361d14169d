"""Writes ATen nodes as Python source that needs only ``torch`` and ``aten = torch.ops.aten``."""

import keyword
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph.builder import literal, operation

# The arithmetic that a graph does on symbolic sizes.
_ON_SIZES: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}",
    operator.mod: "{} % {}",
    operator.pow: "({}) ** {}",
    operator.neg: "-{}",
    torch.sym_sum: "torch.sym_sum({})",
    torch.sym_float: "torch.sym_float({})",
    torch.sym_max: "torch.sym_max({}, {})",
    torch.sym_min: "torch.sym_min({}, {})",
}


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = {*keyword.kwlist, *reserved}
        self.counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        stem = re.sub(r"\W", "_", wanted, flags=re.ASCII).lstrip("_0123456789") or "value"
        name = stem
        while name in self.taken:
            self.counts[stem] = self.counts.get(stem, 0) + 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name


class Printer:
    """``main_device`` is written as ``device``, so the source runs wherever its inputs are."""

    def __init__(self, main_device: torch.device) -> None:
        self.main_device = main_device
        self.names = Names(["aten", "torch", "device", "float", "interpreted", "packed_with"])
        self.known: dict[Node, str] = {}

    def name(self, node: Node, wanted: str | None = None) -> str:
        if node not in self.known:
            self.known[node] = self.names.fresh(wanted or operation(node) or "item")
        return self.known[node]

    def text(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.known[value]
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(self.text(item) for item in value)}]"
        if isinstance(value, float):
            return literal(value)
        if isinstance(value, torch.device):
            return "device" if value == self.main_device else f"torch.device({str(value)!r})"
        if value is None or isinstance(value, (bool, int, str)):
            return repr(value)
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return str(value)
        raise Unsupported(f"an argument of {type(value).__name__}")

    def statement(self, node: Node) -> str:
        given = [self.text(arg) for arg in node.args]
        given += [f"{key}={self.text(arg)}" for key, arg in node.kwargs.items()]
        if node.target is operator.getitem:
            call = f"{given[0]}[{given[1]}]"
        elif node.target is torch.tensor:
            call = f"torch.tensor({', '.join(given)})"
        elif isinstance(node.target, torch._ops.OpOverload):
            prefix = "" if operation(node) else "torch.ops."
            call = f"{prefix}{node.target}({', '.join(given)})"
        elif node.target in _ON_SIZES:
            call = _ON_SIZES[node.target].format(*given)
        else:
            raise Unsupported(f"{node.target} is not an operator")
        return f"{self.name(node)} = {call}" if node.users else call

    def function(
        self,
        name: str,
        inputs: Sequence[Node],
        body: list[str],
        result: str,
        more_parameters: Sequence[str] = (),
    ) -> str:
        if any(re.search(r"\bdevice\b[,)]", line) for line in body):
            places = {getattr(n.meta["val"], "device", None): n for n in reversed(inputs)}
            local = places[self.main_device]
            body = [f"device = {self.known[local]}.device", *body]
        parameters = [*(self.known[node] for node in inputs), *more_parameters]
        lines = [f"def {name}({', '.join(parameters)}):"]
        return "\n    ".join([*lines, *body, f"return {result}"]) + "\n"


def as_tuple(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"
