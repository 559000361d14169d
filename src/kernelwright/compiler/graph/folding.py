"""For weights that do not change: finds what can be worked out from them once."""

import operator

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from kernelwright.compiler.graph.builder import arguments, operation
from kernelwright.compiler.graph.capture import AtenGraph, remove_dead_nodes
from kernelwright.compiler.graph.nodes import NewNodes
from kernelwright.runtime.tracing import is_weight

aten = torch.ops.aten
MOST_GROWTH = 2  # in elements, of a constant over what it is made from


def freeze(aten_graph: AtenGraph) -> set[Node]:
    """Folds batch norms into the layers before them. Returns the nodes that are now constant."""
    constant = _constant_nodes(aten_graph)
    for node in list(aten_graph.graph.nodes):
        if operation(node) == "_native_batch_norm_legit_no_training":
            _fold_batch_norm(node, constant)
    remove_dead_nodes(aten_graph.graph)
    return _constant_nodes(aten_graph)


def _elements(node: Node) -> int:
    return sum(v.numel() for v in tree_leaves(node.meta.get("val")) if torch.is_tensor(v))


def _constant_nodes(aten_graph: AtenGraph) -> set[Node]:
    graph = aten_graph.graph
    # Each call must return tensors of its own, and an update must reach the weight itself.
    live = {node.args[0] for node in graph.nodes if operation(node) == "copy_"}
    for node in reversed(graph.nodes):
        may_alias = node.target is operator.getitem or any(
            result.alias_info
            for result in getattr(getattr(node.target, "_schema", 0), "returns", ())
        )
        if node.op == "output" or (node in live and may_alias):
            live.update(node.all_input_nodes)
    constant: set[Node] = set()
    for node in graph.nodes:
        sources = node.all_input_nodes
        if node in live or not node.users:
            continue
        if (node.op == "placeholder" and is_weight(node)) or (
            sources and constant.issuperset(sources) and _is_foldable(node)
        ):
            constant.add(node)
    return constant


def _is_foldable(node: Node) -> bool:
    if node.target is operator.getitem:
        return True
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_small = _elements(node) <= MOST_GROWTH * sum(map(_elements, node.all_input_nodes))
    return bool(operation(node)) and not is_random and _elements(node) > 0 and is_small


def _fold_batch_norm(norm: Node, constant: set[Node]) -> None:
    given, graph = arguments(norm), norm.graph
    layer = given.input
    if operation(layer) not in ("conv1d", "conv2d", "conv3d", "linear") or len(layer.users) > 1:
        return
    own = arguments(layer)
    weight, result = own.weight.meta["val"], layer.meta["val"]
    parameters = {*layer.all_input_nodes, *norm.all_input_nodes} - {layer, own.input}
    uses_only_output = all(u.target is operator.getitem and not u.args[1] for u in norm.users)
    if result.dim() != weight.dim() or not (parameters <= constant and uses_only_output):
        return

    call = NewNodes(graph)

    def wide(node: Node) -> Node:
        return call(aten._to_copy.default, node, dtype=torch.float64)

    # The norm's own parameters may be computed after the layer, so a new layer takes its place.
    with graph.inserting_before(norm), result.fake_mode:
        scale = call(aten.rsqrt.default, call(aten.add.Scalar, wide(given.running_var), given.eps))
        scale = call(aten.mul.Tensor, scale, wide(given.weight)) if given.weight else scale
        shift = call(aten.neg.default, wide(given.running_mean))
        shift = call(aten.add.Tensor, shift, wide(own.bias)) if own.bias else shift
        shift = call(aten.mul.Tensor, shift, scale)
        shift = call(aten.add.Tensor, shift, wide(given.bias)) if given.bias else shift
        per_filter = call(aten.reshape.default, scale, [-1, *[1] * (weight.dim() - 1)])
        scaled = call(aten.mul.Tensor, wide(own.weight), per_filter)
        folded = [call(aten._to_copy.default, n, dtype=weight.dtype) for n in (scaled, shift)]
        new = call.with_weights(layer, *folded)
    for user in list(norm.users):
        user.replace_all_uses_with(new)
