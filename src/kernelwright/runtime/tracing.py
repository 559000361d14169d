"""How models are traced, and how a graph is recognised again.

This file needs only torch and its neighbours: every export includes it.
"""

import contextlib
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
import torch.utils._pytree

from kernelwright.runtime.recurrent import opaque_recurrences

# Dynamo's default of 8 entries per function is shared by all who compile that function.
RECOMPILE_LIMIT = 256
# Dynamo's mark for the profiler costs each call two microseconds, even when none is running.
# A call returns what undoes it. Unlike ``config.patch``, it does not define a class each time.
configure_dynamo = torch._dynamo.config._make_closure_patcher(
    recompile_limit=RECOMPILE_LIMIT, record_runtime_overhead=False
)


@contextlib.contextmanager
def tracing_settings() -> Iterator[None]:
    with contextlib.ExitStack() as undo, opaque_recurrences():
        undo.callback(configure_dynamo())
        yield


def tensors_in(*values: Any) -> list[torch.Tensor]:
    leaves = torch.utils._pytree.tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def tensors_passed(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """With those within PyG's ``Data`` and ``Batch``, whose sizes change from call to call."""
    if (pyg := sys.modules.get("torch_geometric.data.data")) is None:
        return tensors_in(args, kwargs)
    leaves = torch.utils._pytree.tree_leaves((args, kwargs))
    stores = [store for each in leaves if isinstance(each, pyg.BaseData) for store in each.stores]
    return tensors_in(leaves, [[*store.values()] for store in stores])


def main_device(tensors: Sequence[torch.Tensor]) -> torch.device | None:
    return max((t.device for t in tensors), key=lambda d: d.type != "cpu", default=None)


def describe_tensor(tensor: torch.Tensor) -> str:
    plain = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
    if type(tensor) not in plain or tensor.layout != torch.strided:
        return f"{type(tensor).__name__} {tensor.layout}"
    shape = list(tensor.shape)
    # Comparing a symbolic size would add a guard.
    pairs = zip(shape, tensor.stride(), strict=True)
    strides = [0 if isinstance(size, int) and size <= 1 else step for size, step in pairs]
    # PyTorch leaves these for an operator to apply as it reads, which a kernel would not.
    deferred = ", negated" * tensor.is_neg() + ", conjugated" * tensor.is_conj()
    return f"{str(tensor.dtype).removeprefix('torch.')}{shape} with strides {strides}{deferred}"


def describe_inputs(tensors: Sequence[torch.Tensor]) -> str:
    """In no particular order, since Dynamo tells one argument from another."""
    return "; ".join(sorted(map(describe_tensor, tensors)))


def autocast_dtype(device_type: str) -> str | None:
    enabled = torch.is_autocast_enabled(device_type)
    return str(torch.get_autocast_dtype(device_type)) if enabled else None


def traced_value(node: torch.fx.Node) -> Any:
    """Its fake tensor or symbolic number, as Dynamo or AOTAutograd left it."""
    return node.meta.get("example_value", node.meta.get("val"))


def name_of(node: torch.fx.Node) -> str:
    """Of the function or method that it calls, without an overload's suffix."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_weight(placeholder: torch.fx.Node) -> bool:
    """Whether Dynamo found this input among a module's parameters or buffers."""
    source = repr(getattr(placeholder, "_dynamo_source", None))
    is_registered = re.search(r"member='_(parameters|buffers)'", source) is not None
    return bool(placeholder.meta.get("is_weight", is_registered))


def fingerprint(
    graph: torch.fx.Graph, inputs: Sequence[Any], by_position: bool = False
) -> tuple[str, list[int]]:
    """A key for what a graph computes, whatever its names and its device, and the positions of
    its inputs in the order of their first use, unless they are taken ``by_position``."""
    position = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    tensors = tensors_in(inputs)
    main = main_device(tensors)
    numbers: dict[torch.fx.Node, int] = dict(position) if by_position else {}

    def canonical(value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            return f"%{numbers.setdefault(value, len(numbers))}"
        return "device" if isinstance(value, torch.device) and value == main else value

    lines = []
    for node in graph.nodes:
        if node.op != "placeholder":
            target = node.target
            if isinstance(target, (types.FunctionType, types.BuiltinFunctionType)):
                target = f"{target.__module__}.{target.__name__}"
            given = torch.fx.node.map_aggregate((node.args, node.kwargs), canonical)
            lines.append(f"{canonical(node)} = {node.op} {target} {given!r}")
    used = [node for node in numbers if node in position]
    symbols: dict[str, int] = {}
    for node in used:
        given, traced = inputs[position[node]], traced_value(node)
        if isinstance(given, torch.Tensor):
            is_sized_later = any(isinstance(n, torch.SymInt) for n in getattr(traced, "shape", ()))
            line = f"{describe_tensor(traced if is_sized_later else given)} {given.device == main}"
        else:
            line = str(traced) if isinstance(traced, torch.SymInt) else "other"
        lines.append(
            re.sub(r"\bs\d+", lambda s: f"s{symbols.setdefault(s[0], len(symbols))}", line)
        )
    if not by_position:  # after AOTAutograd, all of these are spelled out in the graph
        lines.append(repr((main and autocast_dtype(main.type), torch.get_default_dtype())))
        lines.append(repr([needs_gradient([inputs[position[node]]]) for node in used]))
    key = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
    return key, [position[node] for node in used]


def needs_gradient(values: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


def function_apart(call: Any, forward: Any) -> Callable[..., Any]:
    """A copy of ``call``, for which Dynamo keeps a cache of its own.

    It borrows the globals of ``forward``, since Dynamo can reach others only by importing them.
    """
    namespace = getattr(inspect.unwrap(forward), "__globals__", globals())
    code = call.__code__.replace()
    return types.FunctionType(code, namespace, None, call.__defaults__, call.__closure__)
