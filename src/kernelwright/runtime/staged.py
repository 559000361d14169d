"""Compiles a graph with Inductor, and swaps planned functions in on the way.

AOTAutograd first turns the graph into *stages*: a forward, and a backward if gradients are needed.
Swapping those leaves saved tensors, updated inputs and symbolic sizes in PyTorch's hands.
This file needs only torch and its neighbours: every export includes it.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._functorch.config

from kernelwright.runtime.edits import edited, narrowing
from kernelwright.runtime.epilogues import fuse_relus
from kernelwright.runtime.tracing import fingerprint, main_device, tensors_in, traced_value


def stage_key(stage: torch.fx.GraphModule) -> str:
    values = [traced_value(node) for node in stage.graph.find_nodes(op="placeholder")]
    key = fingerprint(stage.graph, values, by_position=True)[0]
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        held = [getattr(stage, str(n.target), None) for n in stage.graph.find_nodes(op="get_attr")]
        constants = [t.tolist() for t in held if type(t) is torch.Tensor and t.numel() <= 4096]
    return hashlib.sha256(f"{key} {constants}".encode()).hexdigest()[:16]


def boxed(function: Callable[..., Any]) -> Any:
    """In the form in which AOTAutograd calls a stage. Inductor may note things on it."""

    def run(inputs: list[Any]) -> Any:
        return list(function(*inputs))

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _lowering(replayer: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx_inner

    return replayer.lowered if replayer else compile_fx_inner


def through_stages(
    module: torch.fx.GraphModule,
    inputs: list[Any],
    edits: Sequence[str],
    options: Mapping[str, Any],
    compile_stage: Callable[..., Any] | None = None,
    replayer: Any = None,
) -> Callable[..., Any]:
    """Inductor's way with a graph, with ``compile_stage`` in place of its last step."""
    from torch._inductor.compile_fx import compile_fx

    device = main_device(tensors_in(inputs)) or torch.device("cpu")
    # Training loops leave autocast before the backward pass, and may want to run that pass twice.
    settings: dict[str, Any] = {"backward_pass_autocast": "off", "donated_buffer": False}
    if compile_stage or replayer:
        # That cache knows of neither, and would hand its result to anyone.
        settings |= {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
    if compile_stage:
        options = {"fallback_random": True}  # any other could change the stages themselves

    def last_step(*args: Any, **keywords: Any) -> Any:
        context = torch._guards.TracingContext.try_get()
        if context and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []  # a later retain_graph takes None for some
        stage = (compile_stage or _lowering(replayer))(*args, **keywords)
        if not replayer:
            return stage
        weights = frozenset(keywords["static_input_idxs"])
        return replayer.wrapped(stage, keywords.get("is_backward", False), weights)

    with torch._functorch.config.patch(settings), narrowing(edits, device.type):
        module = edited(module, edits)
        if not (compile_stage or options.get("max_autotune")):  # those have their own epilogues
            fuse_relus(module)
        return compile_fx(module, inputs, last_step, dict(options))  # type: ignore[return-value]


class Staged:
    """``stages`` maps a stage's key to the function that replaces it, or to None if Inductor is to
    keep it. With no stages, all is Inductor's. Unless ``compiles``, what is kept runs as it is."""

    def __init__(
        self,
        stages: Mapping[str, Callable[..., Any] | None],
        options: Mapping[str, Any],
        edits: Sequence[str] = (),
        compiles: bool = True,
    ) -> None:
        self.stages, self.options, self.edits, self.compiles = stages, options, edits, compiles

    def compiled(
        self, module: torch.fx.GraphModule, inputs: list[Any], replayer: Any = None
    ) -> tuple[Any, bool]:
        """The compiled graph, and whether all of its stages were planned."""
        if not (self.stages or self.compiles):
            return module.forward, True
        known = []

        def compile_stage(stage: torch.fx.GraphModule, values: Any, **keywords: Any) -> Any:
            key = stage_key(stage)
            known.append(key in self.stages)
            function = self.stages.get(key)
            if not self.compiles:
                return boxed(function or stage.forward)
            swapped = _traced_like(stage, function, values) if function else stage
            with torch._inductor.config.patch(dict(self.options)):
                return _lowering(replayer)(swapped, values, **keywords)

        swap = compile_stage if self.stages else None
        return through_stages(module, inputs, self.edits, self.options, swap, replayer), all(known)


def _traced_like(stage: torch.fx.GraphModule, function: Any, values: Any) -> torch.fx.GraphModule:
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch._guards.detect_fake_mode(values), torch.no_grad(), torch._C._DisableAutocast():  # type: ignore[union-attr]
        traced = make_fx(lambda *given: function(*given), select_decomp_table())(*values)
    # Inductor reads from these which inputs are gradients, and which outputs keep their strides.
    for new, old in zip(traced.graph.nodes, stage.graph.find_nodes(op="placeholder"), strict=False):
        new._rename(old.name)
        new.target = old.target
    traced.graph.output_node().meta.update(stage.graph.output_node().meta)
    traced.graph.set_codegen(torch.fx.graph.CodeGen())
    traced.recompile()
    return traced
