"""Computes weight gradients on a second stream, beside the rest of a recorded backward pass.

Nothing in the pass reads them, so they can fill what its other kernels leave idle.
This file needs only torch and its neighbours: exports of plans that replay a step include it.
"""

import collections
import contextvars
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx

from kernelwright.runtime.strides import with_strides

MOST_UNDER_WAY = 4  # each keeps its inputs in memory
MOST_FACTORS = 3
# Inductor knows nothing of the second stream, so it may not write to a buffer twice.
FRESH_BUFFERS = {"allow_buffer_reuse": False, "inplace_buffers": False, "memory_planning": False}
_PRODUCTS = ("aten::mm", "aten::bmm", "aten::convolution_backward")
_LIGHT = ("aten::clone", "aten::reshape", "aten::_to_copy", "prims::convert_element_type")
# Inductor may turn these into updates of their inputs, whatever it is told about buffers.
_REINPLACED = ("scatter", "index_put", "index_add", "index_copy", "c10d")

_OPERATORS: Any = torch.ops.kernelwright
if not hasattr(_OPERATORS, "aside"):  # each export brings a copy of this file
    torch.library.define(
        "kernelwright::aside",
        "(int errand, Tensor first, Tensor? second=None, Tensor? third=None) -> Tensor",
        tags=[torch.Tag.needs_fixed_stride_order],
    )
    _OPERATORS.aside.start = contextvars.ContextVar("start")
    torch.library.impl(
        "kernelwright::aside", "default", lambda *given: _OPERATORS.aside.start.get()(*given)
    )
    torch.library.register_fake("kernelwright::aside", lambda _, first, *__: first.new_empty(1))


class Errand:
    """A product, with whatever leads from it to the stage's outputs."""

    def __init__(self, nodes: Sequence[torch.fx.Node], strides: dict[int, Any]) -> None:
        graph, returned = torch.fx.Graph(), nodes[0].graph.output_node().args[0]
        copies = {node: graph.placeholder(node.name) for node in nodes[0].all_input_nodes}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        self.strides = strides  # by the position among the outputs
        graph.output([copies[returned[at]] for at in strides])  # type: ignore[index]
        self.function = torch.fx.GraphModule({}, graph).forward

    def __call__(self, inputs: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        pairs = zip(self.strides.items(), self.function(*inputs), strict=True)
        return {at: with_strides(result, strides) for (at, strides), result in pairs}


class Overlap:
    """For one pass. Outside a recording its errands run in turn, and hold the same memory."""

    def __init__(self, errands: Sequence[Errand], is_recorded: bool) -> None:
        self.errands, self.stream = errands, torch.cuda.Stream() if is_recorded else None
        self.results: dict[int, torch.Tensor] = {}
        self._under_way: collections.deque[tuple[Any, Any]] = collections.deque()

    def start(self, errand: int, *given: torch.Tensor | None) -> torch.Tensor:
        inputs, done = [each for each in given if each is not None], None
        self.finish(MOST_UNDER_WAY - 1)
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.results |= self.errands[errand](inputs)
            done = self.stream.record_event()
        else:
            self.results |= self.errands[errand](inputs)
        self._under_way.append((done, inputs))
        return inputs[0].new_empty(1)  # holds the result's place among the outputs

    def finish(self, leaving: int = 0) -> None:
        while len(self._under_way) > leaving:
            if done := self._under_way[0][0]:
                torch.cuda.current_stream().wait_event(done)
            self._under_way.popleft()  # only now may its inputs' memory be used again


def lowered_with_errands(stage: torch.fx.GraphModule, values: Any, **keywords: Any) -> Any:
    """In place of Inductor's last step."""
    from torch._inductor.compile_fx import compile_fx_inner

    if not (errands := keywords.get("is_backward") and take_errands(stage)):
        return compile_fx_inner(stage, values, **keywords)
    with torch._inductor.config.patch(FRESH_BUFFERS):
        compiled: Callable[..., Any] = compile_fx_inner(stage, values, **keywords)

    def run(inputs: list[Any]) -> list[Any]:
        overlap = Overlap(errands, inputs[0].is_cuda and torch.cuda.is_current_stream_capturing())
        token = _OPERATORS.aside.start.set(overlap.start)
        outputs = compiled(inputs)
        _OPERATORS.aside.start.reset(token)
        overlap.finish()
        return [overlap.results.get(at, output) for at, output in enumerate(outputs)]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def take_errands(stage: torch.fx.GraphModule) -> list[Errand]:
    """Each leaves a call of ``aside`` in the stage."""
    graph, errands = stage.graph, list[Errand]()
    for node in graph.find_nodes(
        op="call_function", target=torch.ops.aten.convolution_backward.default
    ):
        _split_off_filter_gradient(node)
    output, roots = graph.output_node(), _memory_roots(graph)
    at_risk = set().union(
        *(roots[each] for node in graph.nodes for each in _possibly_updated(node))
    )
    returned: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    strides = output.meta.get("original_output_strides")
    for product in [node for node in graph.nodes if _is_product(node)]:
        factors, nodes = product.all_input_nodes, _path_to_outputs(product)
        places = [at for at, each in enumerate(returned) if each in nodes]
        if not places or any(at_risk & roots[each] for each in factors):
            continue
        wanted = {
            at: strides[at] if strides else returned[at].meta["val"].stride() for at in places
        }
        errands.append(Errand(nodes, wanted))
        with graph.inserting_before(product):
            call = graph.call_function(_OPERATORS.aside.default, (len(errands) - 1, *factors))
        call.meta["val"] = factors[0].meta["val"].new_empty(1)
        returned = [call if at in wanted else each for at, each in enumerate(returned)]
        output.args = (tuple(returned),)
        for node in reversed(nodes):
            graph.erase_node(node)
    taken = {at for errand in errands for at in errand.strides}
    visible = output.meta.get("user_visible_output_idxs", ())
    output.meta["user_visible_output_idxs"] = [at for at in visible if at not in taken]
    stage.recompile()
    return errands


def _name(node: torch.fx.Node) -> str:
    return str(node.target._schema.name) if isinstance(node.target, torch._ops.OpOverload) else ""


def _is_view(node: torch.fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _is_product(node: torch.fx.Node) -> bool:
    factors = [each.meta.get("val") for each in node.all_input_nodes]
    is_known = _name(node) in _PRODUCTS or _name(node).startswith("kernelwright::")
    return is_known and len(factors) <= MOST_FACTORS and all(map(torch.is_tensor, factors))


def _path_to_outputs(product: torch.fx.Node) -> list[torch.fx.Node]:
    """Each node after its input. It is empty if anything else needs the product."""
    nodes = [product]
    for node in nodes:
        for user in (user for user in node.users if user.op != "output"):
            if not (_is_view(user) or _name(user) in _LIGHT) or len(user.all_input_nodes) > 1:
                return []
            nodes.append(user)
    return nodes


def _possibly_updated(node: torch.fx.Node) -> list[torch.fx.Node]:
    if isinstance(node.target, torch._ops.HigherOrderOperator) or "foreach" in _name(node):
        return node.all_input_nodes
    is_mutable = _name(node) and node.target._schema.is_mutable  # type: ignore[union-attr]
    is_reinplaced = any(word in _name(node) for word in _REINPLACED)
    return node.all_input_nodes[: None if is_mutable else int(is_reinplaced)]


def _memory_roots(graph: torch.fx.Graph) -> dict[torch.fx.Node, set[torch.fx.Node]]:
    """The nodes in whose memory each may end up."""
    from torch._inductor.fx_passes.post_grad import noop_registry

    roots: dict[torch.fx.Node, set[torch.fx.Node]] = {}
    for node in graph.nodes:
        is_free = _is_view(node) or node.target in noop_registry
        sources = node.all_input_nodes if is_free else _possibly_updated(node)
        roots[node] = {node}.union(*(roots[each] for each in sources))
    return roots


def _split_off_filter_gradient(node: Any) -> None:
    *given, (of_image, *others) = node.args
    picks = [user for user in node.users if user.target is operator.getitem and user.args[1]]
    if of_image and picks:
        with node.graph.inserting_before(node):
            twin = node.graph.call_function(node.target, (*given, [False, *others]))
        twin.meta["val"] = None, *node.meta["val"][1:]
        node.meta["val"] = node.meta["val"][0], None, None
        node.args = (*given, [True, False, False])
        for pick in picks:
            pick.replace_input_with(node, twin)
