"""Runs the model once through Dynamo, and keeps the graphs that it finds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelwright.base.errors import Unsupported, describe, is_out_of_memory
from kernelwright.compiler.graph.capture import AtenGraph, to_aten
from kernelwright.optimizer.dropin import subclass, twin
from kernelwright.optimizer.job import Job
from kernelwright.runtime.dispatch import (
    autocast_dtype,
    compile_apart,
    describe_inputs,
    fingerprint,
    generous_recompile_limit,
    tensors_in,
)


@dataclass
class CapturedGraph:
    key: str
    order: list[int]  # of its inputs, as the dispatcher passes them
    aten: AtenGraph | None = None
    calls: int = 0


@dataclass
class Capture:
    graphs: dict[str, CapturedGraph] = field(default_factory=dict)
    inputs: str = ""  # as forward received them
    omissions: list[str] = field(default_factory=list)  # why a graph has no ATen form


def capture(job: Job) -> Capture:
    found, forward = Capture(), type(job.model).forward

    def record(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        key, order = fingerprint(module.graph, inputs)
        if key not in found.graphs:
            found.graphs[key] = CapturedGraph(key, order)
            # Both would change what a graph computes without showing among its nodes.
            if autocast_dtype(job.device.type) or module.graph.find_nodes(op="get_attr"):
                found.omissions.append(
                    "a graph runs under autocast, or holds constants or subgraphs"
                )
            else:
                pending.append((found.graphs[key], module, list(inputs)))

        def run(*given: Any) -> Any:
            found.graphs[key].calls += 1
            return module.forward(*given)

        return run

    def traced_forward(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(module, *args, **kwargs)
        found.inputs = describe_inputs(tensors_in(args, kwargs))
        return traced(forward, (module, *args), kwargs)

    pending: list[tuple[CapturedGraph, torch.fx.GraphModule, list[Any]]] = []
    traced = compile_apart(forward, backend=record)
    recorder = twin(job.model, subclass(job.model, traced_forward))
    try:
        with job.lock.held_except_while_compiling(), generous_recompile_limit():
            args, kwargs = job.arguments()
            recorder(*args, **kwargs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Capture(omissions=[f"Dynamo cannot trace the model ({describe(error)})"])
    while pending:
        graph, module, inputs = pending.pop(0)
        try:
            graph.aten = to_aten(module, inputs)
        except Unsupported as reason:
            found.omissions.append(str(reason))
    return found
