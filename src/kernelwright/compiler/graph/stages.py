"""Brings AOTAutograd's forward and backward graphs into the form that regions are cut from."""

import copy
import operator

import torch
from torch.fx import GraphModule, Node

from kernelwright.base.errors import Unsupported
from kernelwright.compiler.graph.builder import arguments, operation
from kernelwright.compiler.graph.capture import AtenGraph, add_node, inline, tidy
from kernelwright.compiler.graph.lowering import per_axis
from kernelwright.runtime.tracing import main_device, tensors_in

aten = torch.ops.aten


def stage_to_aten(stage: GraphModule) -> AtenGraph:
    graph = copy.deepcopy(stage.graph)
    for node in list(graph.nodes):
        if node.op == "get_attr":
            with graph.inserting_before(node):
                inline(node, operator.attrgetter(str(node.target))(stage))
        elif node.target is torch.ops.prims.convert_element_type.default:
            node.target, node.kwargs = aten._to_copy.default, {"dtype": node.args[1]}
            node.args = node.args[:1]
        elif node.target is aten.view.default:
            node.target = aten.reshape.default  # Inductor may save a tensor in another layout
        elif operation(node) == "convolution_backward":
            _split_off_input_gradient(node)
    tidy(graph)
    device = main_device(
        tensors_in([n.meta.get("val") for n in graph.find_nodes(op="placeholder")])
    )
    if device is None:
        raise Unsupported("the graph takes no tensors")
    return AtenGraph(graph, device)


def counts_ties(stage: AtenGraph) -> bool:
    """As the gradient of ``amax`` does, which finds the extreme again by comparing values."""

    def is_summed(mask: Node) -> bool:
        masks = (user for user in mask.users if _is_mask(user) or operation(user) == "_to_copy")
        return "sum" in map(operation, mask.users) or any(map(is_summed, masks))

    return any(map(is_summed, stage.graph.find_nodes(op="call_function", target=aten.eq.Tensor)))


def _is_mask(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.bool


def anchors_alone(anchor: Node, node: Node) -> None:
    """For stages that count ties. One may compute again what the other did, and a value that our
    kernel has rounded otherwise than Inductor would then equal nothing."""
    if node is not anchor:
        raise Unsupported("the backward pass compares values that must not differ in any bit")


def _split_off_input_gradient(node: Node) -> None:
    """It is a convolution itself, of the other kind, and so can take a tail."""
    given = arguments(node)
    picks = [user for user in node.users if user.target is operator.getitem and not user.args[1]]
    image, result, weight = (n.meta["val"] for n in (given.input, given.grad_output, given.weight))
    if not picks or not all(isinstance(size, int) for size in image.shape[1:]):
        return
    rank = weight.dim() - 2
    slides = [per_axis(each, rank) for each in (given.stride, given.padding, given.dilation)]
    if given.transposed and any(given.output_padding):
        return
    # What a stride left over at the far end of the image.
    extra = [
        0 if given.transposed else (size + 2 * padding - dilation * (taps - 1) - 1) % stride
        for size, taps, stride, padding, dilation in zip(
            image.shape[2:], weight.shape[2:], *slides, strict=True
        )
    ]
    factors = given.grad_output, given.weight, None
    with node.graph.inserting_before(node), result.fake_mode:
        gradient = add_node(
            node.graph,
            aten.convolution.default,
            *(*factors, *slides, not given.transposed, extra, given.groups),
        )
    for pick in picks:
        pick.replace_all_uses_with(gradient)
        node.graph.erase_node(pick)
    node.update_arg(len(node.args) - 1, [False, *given.output_mask[1:]])
