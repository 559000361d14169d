"""Runs the model once through Dynamo, and keeps the graphs that it finds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule

from kernelwright.base.errors import Unsupported, describe, is_out_of_memory
from kernelwright.base.target import Target
from kernelwright.compiler.graph.capture import AtenGraph, to_aten
from kernelwright.compiler.graph.stages import stage_to_aten
from kernelwright.compiler.patterns.packed import ZEROS
from kernelwright.optimizer.dropin import subclass, twin
from kernelwright.optimizer.job import Job
from kernelwright.optimizer.layouts import is_mostly_large_images, survives_another_layout
from kernelwright.optimizer.masks import attention_edits, needs_no_masks
from kernelwright.runtime.cuda_kernel import CUDA_CAPABILITY
from kernelwright.runtime.edits import CHANNELS_LAST, FILTERS_LAST, convolutions, edited, narrowing
from kernelwright.runtime.epilogues import layers_to_fuse
from kernelwright.runtime.sharing import memories_of, updated_memories
from kernelwright.runtime.sizes import Sizes, pass_on_marks
from kernelwright.runtime.staged import boxed, stage_key, through_stages
from kernelwright.runtime.tracing import (
    describe_inputs,
    fingerprint,
    function_apart,
    is_weight,
    needs_gradient,
    tensors_passed,
    traced_value,
    tracing_settings,
)

# Kernels read channels last, so between convolutions the conversions cancel. With a few of them,
# those at both ends may cost more than that saves, and the layout as written is tried as well.
SEVERAL_CONVOLUTIONS, MANY_CONVOLUTIONS = 2, 4
WHOLE = ""  # in place of a stage's key, for a graph that is rewritten as Dynamo gives it


@dataclass
class Form:
    """A graph after some edits: whole, or as AOTAutograd's stages. None is left to Inductor."""

    edits: tuple[str, ...]
    stages: dict[str, AtenGraph | None] = field(default_factory=dict)
    rewrites: tuple[str, ...] = ()  # what algebra has done to it


@dataclass
class CapturedGraph:
    key: str
    order: list[int]  # of its inputs, as the dispatcher passes them
    forms: list[Form] = field(default_factory=list)  # the likeliest to be fast comes last
    calls: int = 0
    operations: int = 0
    fuses_relus: bool = False  # when it is left whole to Inductor's default mode


@dataclass
class Capture:
    graphs: dict[str, CapturedGraph] = field(default_factory=dict)
    inputs: str = ""  # as forward received them
    omissions: list[str] = field(default_factory=list)  # why a graph has no ATen form


def compile_apart(forward: Any, **options: Any) -> Callable[..., Any]:
    """``torch.compile`` of a function that calls its first argument."""

    def call(function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return torch.compile(function_apart(call, forward), dynamic=False, **options)


def _edits(module: GraphModule, job: Job, frozen: bool, unmasks: bool) -> list[tuple[str, ...]]:
    found = convolutions(module.graph)
    common = (*job.narrowing, *(attention_edits(module.graph) if unmasks else ()))
    if len(found) < SEVERAL_CONVOLUTIONS or not survives_another_layout(module.graph):
        return [common]
    laid_out = (CHANNELS_LAST, *[FILTERS_LAST] * frozen, *common)
    if len(found) < MANY_CONVOLUTIONS:
        return [common, laid_out]
    return [common if _gets_halos(job) and is_mostly_large_images(module.graph) else laid_out]


def _gets_halos(job: Job) -> bool:
    """Those read channels first. Here they could serve every convolution of the graph."""
    is_inference = not (job.backward or job.sizes or job.narrowing)
    on_hopper = Target.of(job.device).capability == CUDA_CAPABILITY
    return is_inference and on_hopper and job.settings.conv_tf32


def _returns_part_of_an_update(graph: Graph) -> bool:
    """A whole graph would return a copy in place of such a view of an input."""
    inputs = graph.find_nodes(op="placeholder")
    updated = updated_memories(graph).intersection(memories_of(inputs))
    whole = {id(traced_value(node)) for node in inputs}
    results = graph.output_node().all_input_nodes
    return not updated.isdisjoint(
        memories_of([node for node in results if id(traced_value(node)) not in whole])
    )


def _needs_stages(module: GraphModule, inputs: list[Any]) -> bool:
    """A fingerprint says nothing of constants and subgraphs, but stages spell those out."""
    if _returns_part_of_an_update(module.graph):
        return True
    values = map(traced_value, module.graph.find_nodes(op="placeholder"))
    varies = any(isinstance(value, torch.SymInt) for value in values)
    return varies or needs_gradient(inputs) or bool(module.graph.find_nodes(op="get_attr"))


def _exportable(module: GraphModule) -> GraphModule:
    """In place. A tensor's ``data`` crashes export, and without gradients it is only an alias."""
    for node in module.graph.nodes:
        if node.target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
            node.op, node.target = "call_method", "detach"
    module.recompile()
    return module


def _stages(module: GraphModule, inputs: list[Any], form: Form, omissions: list[str]) -> None:
    def record(stage: GraphModule, *_: Any, **keywords: Any) -> Any:
        for at, node in enumerate(stage.graph.find_nodes(op="placeholder")):
            is_static = at in keywords["static_input_idxs"]
            node.meta["is_weight"] = is_static and not keywords.get("is_backward")
        key = stage_key(stage)
        form.stages[key] = None
        try:
            form.stages[key] = stage_to_aten(stage)
        except Unsupported as reason:
            omissions.append(str(reason))
        return boxed(stage.forward)

    try:
        through_stages(module, inputs, form.edits, {}, record)
    except torch._dynamo.exc.RestartAnalysis:
        raise  # Dynamo's way to trace again, with a number as a constant
    except Exception as error:
        form.stages.clear()
        omissions.append(f"a graph has no functional form ({describe(error)})")


def capture(job: Job, frozen: bool = False) -> Capture:
    found, forward = Capture(), type(job.model).forward
    sizes = job.sizes and Sizes(**job.sizes)

    def record(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        key, order = fingerprint(module.graph, inputs)
        if key not in found.graphs:
            forms = [Form(edits) for edits in _edits(module, job, frozen, unmasks)]
            for form in forms:
                if _needs_stages(module, inputs):
                    _stages(module, inputs, form, found.omissions)
                else:  # export cannot run while Dynamo does
                    autocast = narrowing(form.edits, job.device.type)
                    pending.append((form, edited(module, form.edits), list(inputs), autocast))
            operations, fuses = len(module.graph.nodes), bool(layers_to_fuse(module.graph))
            found.graphs[key] = CapturedGraph(key, order, forms, 0, operations, fuses)

        def run(*given: Any) -> Any:
            found.graphs[key].calls += 1
            return module.forward(*given)

        return pass_on_marks(run, module.graph) if sizes else run

    def traced_forward(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(module, *args, **kwargs)
        found.inputs = describe_inputs(tensors_passed(args, kwargs))
        if sizes:
            args, kwargs = sizes.marked(args, kwargs)
        return traced(forward, (module, *args), kwargs)

    unmasks = needs_no_masks(job)
    pending: list[tuple[Form, GraphModule, list[Any], Any]] = []
    traced = compile_apart(forward, backend=record)
    recorder = twin(job.model, subclass(job.model, traced_forward))
    try:
        compiling = job.lock.held_except_while_compiling()
        with compiling, tracing_settings(), torch.set_grad_enabled(job.backward):
            args, kwargs = job.as_passed(job.arguments())
            recorder(*args, **kwargs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Capture(omissions=[f"Dynamo cannot trace the model ({describe(error)})"])
    while pending:
        form, module, inputs, autocast = pending.pop(0)
        try:
            with autocast:
                aten = form.stages[WHOLE] = to_aten(_exportable(module), inputs)
            old, new = (graph.find_nodes(op="placeholder") for graph in (module.graph, aten.graph))
            for traced_input, exported, value in zip(old, new, inputs, strict=True):
                exported.meta["is_weight"] = is_weight(traced_input)
                if frozen and any(user.target is F.linear for user in traced_input.users):
                    exported.meta[ZEROS] = 1 - int(value.count_nonzero()) / max(value.numel(), 1)
        except Unsupported as reason:
            found.omissions.append(str(reason))
    return found
