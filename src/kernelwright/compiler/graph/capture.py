"""Turns a graph from Dynamo into functional ATen that keeps convolutions and norms whole."""

import contextlib
import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from kernelwright.base.errors import Unsupported, describe
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.graph.anchors import is_anchor
from kernelwright.compiler.graph.builder import is_pointwise, operation
from kernelwright.compiler.graph.decompositions import decompositions
from kernelwright.runtime.tracing import main_device

aten = torch.ops.aten
LARGEST_CONSTANT = 4096  # elements; constants are written into the source as literals


@dataclass(frozen=True)
class AtenGraph:
    """Takes and returns what Dynamo's graph does. Updates of inputs come last, as ``copy_``."""

    graph: Graph
    device: torch.device


def _layouts_as_in_eager() -> contextlib.AbstractContextManager[object]:
    """Export switches the convolution libraries off, and so would trace results channels-first."""
    core = torch._C
    select, wanted = (
        core._select_conv_backend,
        (core._get_cudnn_enabled(), core._get_mkldnn_enabled()),
    )

    def switch(cudnn: bool, mkldnn: bool) -> None:
        core._set_cudnn_enabled(cudnn)
        core._set_mkldnn_enabled(mkldnn)

    def select_with_libraries(*args: Any, **keywords: Any) -> Any:
        with contextlib.ExitStack() as undo:
            undo.callback(switch, core._get_cudnn_enabled(), core._get_mkldnn_enabled())
            switch(*wanted)
            return select(*args, **keywords)

    return mock.patch.object(core, "_select_conv_backend", select_with_libraries)


def to_aten(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> AtenGraph:
    if not inputs or not all(isinstance(tensor, torch.Tensor) for tensor in inputs):
        raise Unsupported("the graph takes no tensors, or values that are not tensors")
    with FakeTensorMode():
        fakes = tuple(TensorSpec.of(tensor).empty(tensor.device) for tensor in inputs)
    try:
        with torch.no_grad(), _layouts_as_in_eager(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's own, about its pytrees
            program = torch.export.export(module, fakes, strict=False)
            program = program.run_decompositions(decompositions())
    except Exception as error:
        raise Unsupported(f"the graph has no functional form ({describe(error)})") from error

    graph = program.graph
    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR:
            with graph.inserting_before(first_operation):
                inline(placeholders[spec.arg.name], program.constants[str(spec.target)])
        elif spec.kind != InputKind.USER_INPUT:
            raise Unsupported("the graph holds state or has side effects")

    output = graph.output_node()
    returned, updated = [], {}
    specs = program.graph_signature.output_specs
    for spec, value in zip(specs, output.args[0], strict=True):  # type: ignore[arg-type]
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            updated[value] = placeholders[str(spec.target)]
            with graph.inserting_before(output):
                graph.call_function(aten.copy_.default, (updated[value], value))
        else:
            returned.append(value)
    output.args = (tuple(updated.get(value, value) for value in returned),)

    tidy(graph)
    _merge_repeated_factors(graph)
    return AtenGraph(graph, main_device(inputs) or inputs[0].device)


def add_node(graph: Graph, function: Any, *args: Any, **keywords: Any) -> Node:
    """With its fake value."""
    node = graph.call_function(function, args, keywords)
    values, named = torch.fx.node.map_arg((args, keywords), lambda source: source.meta["val"])
    node.meta["val"] = function(*values, **named)
    return node


def tidy(graph: Graph) -> None:
    for node in list(graph.nodes):
        if operation(node) == "_assert_tensor_metadata":  # guards already cover these
            graph.erase_node(node)
        elif node.op == "call_function":
            _mark_scalar(node)
            _bypass_expansions(node)
    remove_dead_nodes(graph)


def remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        is_pure = node.target in (operator.getitem, torch.tensor) or not node.is_impure()
        if node.op == "call_function" and not node.users and is_pure:
            graph.erase_node(node)


def inline(placeholder: Node, constant: object) -> None:
    if not isinstance(constant, torch.Tensor) or isinstance(constant, FakeTensor):
        raise Unsupported("the graph holds a constant without values")
    if constant.numel() > LARGEST_CONSTANT or 0 in constant.shape[:-1]:  # a list would lose those
        raise Unsupported(f"the graph holds a constant of {constant.numel()} elements")
    maker = aten.scalar_tensor.default if constant.dim() == 0 else torch.tensor
    options: dict[str, Any] = {"dtype": constant.dtype, "device": constant.device}
    with unset_fake_temporarily():
        node = placeholder.graph.call_function(maker, (constant.tolist(),), options)
    node.meta["val"] = placeholder.meta["val"]
    placeholder.replace_all_uses_with(node)
    placeholder.graph.erase_node(placeholder)


def _bypass_expansions(node: Node) -> None:
    """Read what is behind an ``expand`` where a pointwise operation would broadcast it anyway."""
    if not is_pointwise(node):
        return
    for expanded in [arg for arg in node.all_input_nodes if operation(arg) == "expand"]:
        [source, *_] = expanded.all_input_nodes
        given = [source if arg is expanded else arg for arg in node.all_input_nodes]
        shapes = [getattr(arg.meta.get("val"), "shape", ()) for arg in (node, *given)]
        if not all(isinstance(size, int) for shape in shapes for size in shape):
            return
        # A tensor without dimensions would count for less in the choice of the result's dtype.
        if source.meta["val"].dim() and torch.broadcast_shapes(*shapes[1:]) == shapes[0]:
            node.replace_input_with(expanded, source)


def _merge_repeated_factors(graph: Graph) -> None:
    """Branches often prepare one input alike. Since only products read it, no alias can show."""
    first: dict[Any, Node] = {}
    for node in list(graph.nodes):
        is_map = is_pointwise(node) and not node.is_impure()
        if is_map and node.users and all(map(is_anchor, node.users)):
            same = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if same is not node:
                node.replace_all_uses_with(same)
                graph.erase_node(node)


def _mark_scalar(node: Node) -> None:
    """Note the number in a constant 0-d tensor, so that kernels can take it as a literal."""
    name, source = operation(node), node.args[0] if node.args else None
    if name == "scalar_tensor" and isinstance(source, (int, float)):
        number = source
    elif name == "full" and source == [] and isinstance(node.args[1], (int, float)):
        number = node.args[1]
    elif name in ("clone", "lift_fresh_copy", "detach", "_to_copy") and isinstance(source, Node):
        if "scalar" not in source.meta:
            return
        number = source.meta["scalar"]
    else:
        return
    with unset_fake_temporarily():
        exact = torch.tensor(number, dtype=torch.float64, device="cpu")
        node.meta["scalar"] = exact.to(node.meta["val"].dtype).item()
