"""Whole-graph choices, as edits of Dynamo's graph: one layout, a narrower type, fewer masks.

An edited graph returns the dtypes and layouts that the original does. This file needs only torch
and its neighbours: every export includes it.
"""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.runtime.tracing import name_of, traced_value

CHANNELS_LAST, FILTERS_LAST = "channels_last", "filters_last"
NARROW = {"bf16": "bfloat16", "fp16": "float16"}  # by precision; each dtype names an edit too
# This edit goes on with a form for each attention, as in "attention: causal grouped, masked".
ATTENTION, CAUSAL, UNMASKED, GROUPED = "attention:", "causal", "unmasked", "grouped"
_ATTENTION_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_DRAWS = (
    r"((alpha_|native_)?dropout|bernoulli|(log_)?normal|rrelu|poisson)_?|rand\w*_like"
    r"|(uniform|exponential|geometric|cauchy|random)_"
)
_LAYOUTS = {
    torch.conv2d: (4, torch.channels_last),
    torch.conv_transpose2d: (4, torch.channels_last),
    torch.conv3d: (5, torch.channels_last_3d),
    torch.conv_transpose3d: (5, torch.channels_last_3d),
}
_CHANNELS_FIRST_NORMS = (torch.nn.functional.group_norm, torch.nn.functional.instance_norm)


def convolutions(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Those that have a channels-last form."""
    return [
        node
        for node in graph.nodes
        if node.op == "call_function" and node.target in _LAYOUTS and len(node.args) > 1
        if traced_value(node).dim() == _LAYOUTS[node.target][0]
    ]


def attentions(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    fused = torch._C._nn.scaled_dot_product_attention
    return graph.find_nodes(op="call_function", target=fused)  # type: ignore[no-any-return]


def attention_arguments(args: Sequence[Any], keywords: Any) -> dict[str, Any]:
    return dict(zip(_ATTENTION_PARAMETERS, args, strict=False)) | dict(keywords)


def named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """By name, with their defaults, as far as Python knows the function's signature."""
    if not inspect.isfunction(node.target):
        return dict(node.kwargs)
    given = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    given.apply_defaults()
    return dict(given.arguments)


def draws_in_memory_order(node: torch.fx.Node) -> bool:
    """Whether it would give each element another random number in another layout."""
    if not (node.all_input_nodes and re.fullmatch(_DRAWS, name_of(node))):
        return False
    given = named_arguments(node)
    is_image = getattr(traced_value(node.all_input_nodes[0]), "ndim", 0) > 2
    return is_image and bool(given.get("training", True)) and given.get("p") != 0


def narrowing(edits: Sequence[str], device_type: str) -> Any:
    """The context in which an edited graph must be traced: a narrower type, or the present one."""
    dtype, enabled = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
    for name in set(edits) & set(NARROW.values()):
        dtype, enabled = getattr(torch, name), True
    return torch.autocast(device_type, dtype, enabled, cache_enabled=False)


def edited(module: torch.fx.GraphModule, edits: Sequence[str]) -> torch.fx.GraphModule:
    """A copy, which keeps what Dynamo noted for AOTAutograd."""
    graph = copy.deepcopy(module.graph)
    for new, old in zip(graph.nodes, module.graph.nodes, strict=True):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    values = torch.fx.node.map_arg(graph.output_node().args[0], traced_value)
    for forms in (edit.removeprefix(ATTENTION) for edit in edits if edit.startswith(ATTENTION)):
        for node, form in zip(attentions(graph), forms.split(","), strict=True):
            _drop_mask(node, form.split())
    if FILTERS_LAST in edits:
        _lay_out(graph, 1)
    if CHANNELS_LAST in edits:
        _lay_out(graph, 0)
        _restore(graph, values, _in_layout_of)
    if set(edits) & set(NARROW.values()):
        _restore(graph, values, lambda node, like: graph.call_method("to", (node, like.dtype)))
    result = torch.fx.GraphModule(module, graph)
    result.meta.update(module.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(module, name):
            setattr(result, name, getattr(module, name))
    return result


def _drop_mask(attention: torch.fx.Node, form: Sequence[str]) -> None:
    given = attention_arguments(attention.args, attention.kwargs)
    if CAUSAL in form or UNMASKED in form:
        given |= {"attn_mask": None, "is_causal": CAUSAL in form}
    for name in ("key", "value") if GROUPED in form else ():
        unrepeated = given[name].args[0].args[0]  # before an expand and a reshape
        with attention.graph.inserting_before(attention):
            given[name] = attention.graph.call_method("squeeze", (unrepeated, 2))
        given["enable_gqa"] = True
    attention.args, attention.kwargs = (), given


def _lay_out(graph: torch.fx.Graph, factor: int) -> None:
    """Every convolution asks for the layout, which costs nothing where its input already has it."""
    for node in convolutions(graph):
        layout: dict[str, Any] = {"memory_format": _LAYOUTS[node.target][1]}  # type: ignore[index]
        with graph.inserting_before(node):
            node.update_arg(factor, graph.call_method("contiguous", (node.args[factor],), layout))
    for node in graph.nodes:
        if not factor and draws_in_memory_order(node):
            source = node.all_input_nodes[0]
            with graph.inserting_before(node):
                node.replace_input_with(source, _in_layout_of(source, traced_value(source)))
        if not factor and node.target in _CHANNELS_FIRST_NORMS:
            _keep_channels_last(node)
        is_view = node.op == "call_method" and node.target in ("view", "view_as")
        if is_view and not node.kwargs and not isinstance(node.args[1], torch.dtype):
            node.target = node.target.replace("view", "reshape")  # it may need a copy now


def _keep_channels_last(node: torch.fx.Node) -> None:
    formats = dict(_LAYOUTS.values())
    if layout := formats.get(traced_value(node).dim()):
        with node.graph.inserting_after(node):
            laid_out = node.graph.call_method("contiguous", (node,), {"memory_format": layout})
        laid_out.meta.update(node.meta)
        node.replace_all_uses_with(laid_out, lambda user: user is not laid_out)


def _restore(graph: torch.fx.Graph, values: Any, change: Callable[..., torch.fx.Node]) -> None:
    output = graph.output_node()
    with graph.inserting_before(output):
        pairs = zip(output.args[0], values, strict=True)  # type: ignore[arg-type]
        results = [change(n, like) if isinstance(like, torch.Tensor) else n for n, like in pairs]
    output.args = (tuple(results),)


def _in_layout_of(node: torch.fx.Node, like: torch.Tensor) -> torch.fx.Node:
    graph = node.graph
    if like.dim() < 2:
        return node
    if like.is_contiguous():
        return graph.call_method("contiguous", (node,))
    order = sorted(range(like.dim()), key=lambda dim: -like.stride()[dim])
    if not like.permute(order).is_contiguous():  # a slice, whose gaps nobody can rely on
        return node
    dense = graph.call_method("contiguous", (graph.call_method("permute", (node, order)),))
    return graph.call_method("permute", (dense, [order.index(dim) for dim in range(like.dim())]))
