"""``torch.compile(model, backend="kernelwright")``: each of Dynamo's graphs is optimized alone."""

import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule

from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress
from kernelwright.optimizer import api
from kernelwright.optimizer.job import Options
from kernelwright.runtime.entrance import call_traced
from kernelwright.runtime.sharing import overlap_test
from kernelwright.runtime.staged import through_stages
from kernelwright.runtime.tracing import fingerprint, is_weight, needs_gradient, traced_value

KEYWORDS = ("budget", "precision", "frozen", "algebra", "force")
# Optimizing changes Dynamo's settings for a while, and times things on a quiet device.
_ONE_AT_A_TIME = threading.RLock()


class Graph(torch.nn.Module):
    """Holds a graph's weights as weights, so that verification perturbs them as such."""

    def __init__(self, graph: GraphModule, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.function = graph.forward.__func__  # type: ignore[attr-defined]
        self.layers = torch.nn.ModuleList()
        self.places: list[tuple[int, str] | int] = []  # a layer's weight, or an argument
        self.arguments: list[int] = []
        numbers: dict[str, int] = {}
        for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            tensor = inputs[index]
            if not (isinstance(tensor, torch.nn.Parameter) or is_weight(node)):
                self.places.append(len(self.arguments))
                self.arguments.append(index)
                continue
            path = re.split(r"_(?:parameters|buffers)_", node.name)[0]
            if numbers.setdefault(path, len(numbers)) == len(self.layers):
                self.layers.append(torch.nn.Module())
            layer, name = self.layers[numbers[path]], f"own{node.name.removeprefix(path)}"
            if isinstance(tensor, torch.nn.Parameter):
                layer.register_parameter(name, tensor)
            else:
                layer.register_buffer(name, tensor)
            self.places.append((numbers[path], name))

    def forward(self, *args: torch.Tensor) -> Any:
        inputs = [
            args[at] if isinstance(at, int) else getattr(self.layers[at[0]], at[1])
            for at in self.places
        ]
        return self.function(None, *inputs)


def _left_to_inductor(graph: GraphModule) -> str | None:
    values = map(traced_value, graph.graph.find_nodes(op="placeholder"))
    if not all(isinstance(value, torch.Tensor) for value in values):
        return "its sizes vary (use dynamic=False, or kernelwright.optimize with shapes)"
    if any(node.op in ("get_attr", "call_module") for node in graph.graph.nodes):
        return "it holds constants or subgraphs"
    return None


def backend(
    graph: GraphModule, inputs: list[Any], options: Mapping[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    """``options`` are keywords of ``optimize``. Every ``mode`` is tried anyway."""
    keywords = dict(options or {})
    if unknown := keywords.keys() - set(KEYWORDS):
        raise BadInput(f"unknown option {min(unknown)!r}; choose from {', '.join(KEYWORDS)}")
    Options(**keywords)
    if reason := _left_to_inductor(graph):
        warnings.warn(f"Kernelwright leaves a graph to Inductor: {reason}", stacklevel=2)
        return through_stages(graph, inputs, (), {"fallback_random": True})
    planned: list[Callable[..., Any]] = []

    def run(*given: torch.Tensor) -> Any:
        if not planned:  # not before, since trials cannot be compiled while Dynamo is at work
            with _ONE_AT_A_TIME:
                planned.append(planned[0] if planned else _optimized(graph, given, keywords))
        return planned[0](*given)

    return lambda *given: call_traced(run, given)


def _optimized(
    graph: GraphModule, inputs: Sequence[torch.Tensor], keywords: dict[str, Any]
) -> Callable[..., Any]:
    if not inputs:
        return graph.forward
    _LazyGraphModule.force_recompile(graph)
    model, backward = Graph(graph, inputs), needs_gradient(inputs)
    results = map(traced_value, graph.graph.output_node().all_input_nodes)
    if backward and not any(getattr(value, "requires_grad", False) for value in results):
        return graph.forward
    example = [inputs[index] for index in model.arguments]
    settings: dict[str, Any] = keywords | {"frozen": keywords.get("frozen", False) and not backward}
    fast = api.optimize(model, example, backward=backward, **settings)
    progress(api.report(fast)["summary"])
    [dispatcher] = api.dispatchers_of(fast)
    if not dispatcher.graphs:
        return graph.forward
    # The caller's Dynamo guards this graph already, so the plan runs without guards of its own.
    if fingerprint(graph.graph, inputs)[0] in dispatcher.graphs:
        function, _ = dispatcher.compiled(graph, list(inputs))
    else:
        warnings.warn(
            "Kernelwright leaves a graph to Inductor: it traces differently", stacklevel=2
        )
        function = torch.compile(graph.forward, dynamic=False, options={"fallback_random": True})
    overlaps = overlap_test(graph.graph, inputs)

    def run(*given: torch.Tensor) -> Any:
        """With the two checks that Dynamo's guards lack."""
        if reason := dispatcher.tf32_refusal():
            dispatcher.count_fallback(reason)
        return (graph.forward if reason or (overlaps and overlaps(given)) else function)(*given)

    return run if overlaps or dispatcher.tf32 else function
