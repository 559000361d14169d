"""Has cuBLASLt apply a linear layer's ReLU, which it does for nothing. Inductor adds a kernel.

This file needs only torch and its neighbours: every export includes it.
"""

from typing import Any

import torch

from kernelwright.runtime.tracing import traced_value

_RELUS = (torch.relu, torch.relu_, torch.nn.functional.relu, "relu", "relu_")
_EPILOGUE_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def _linear_relu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    rows = torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.t())
    return rows.view(*x.shape[:-1], weight.shape[0])


# Inductor would take PyTorch's own operator apart again. Each export brings a copy of this file.
if not hasattr(torch.ops.kernelwright, "linear_relu"):
    torch.library.define(
        "kernelwright::linear_relu", "(Tensor x, Tensor weight, Tensor bias) -> Tensor"
    )
    torch.library.impl("kernelwright::linear_relu", "default", _linear_relu)
    torch.library.register_fake(
        "kernelwright::linear_relu", lambda x, w, _: x.new_empty((*x.shape[:-1], w.shape[0]))
    )


def epilogue_keeps_nan(device: torch.device) -> bool:
    """cuBLAS does not promise it. This is where it has been seen, and verification looks again."""
    version = torch.version.cuda or "0"  # ROCm has none
    is_recent = device.type == "cuda" and int(version.partition(".")[0]) >= 13
    return is_recent and torch.cuda.get_device_capability(device) == (9, 0)


def layers_to_fuse(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """In one of Dynamo's graphs, the linear layers that only a ReLU reads."""
    return [
        linear
        for linear in graph.find_nodes(op="call_function", target=torch._C._nn.linear)
        if len(linear.users) == 1 and next(iter(linear.users)).target in _RELUS
        if _suits_the_epilogue(linear)
    ]


def fuse_relus(module: torch.fx.GraphModule) -> None:
    """In place."""
    for linear in layers_to_fuse(module.graph):
        [relu] = linear.users
        linear.target = torch.ops.kernelwright.linear_relu.default
        relu.replace_all_uses_with(linear)
        module.graph.erase_node(relu)
    module.recompile()


def _suits_the_epilogue(linear: torch.fx.Node) -> bool:
    given: list[Any] = [traced_value(a) for a in linear.args if isinstance(a, torch.fx.Node)]
    result = traced_value(linear)
    if len(given) != 3 or result.requires_grad or torch.is_autocast_enabled(result.device.type):
        return False
    x, weight, bias = given
    kinds = {(type(each), each.dtype) for each in given}  # the graph may enter autocast itself
    is_plain = kinds == {(torch._subclasses.FakeTensor, result.dtype)}
    has_forms = weight.dim() == 2 and bias.shape == weight.shape[:1] and x.is_contiguous()
    # Inductor pads a product of other sizes, which gains more.
    is_aligned = all(isinstance(size, int) and size and size % 8 == 0 for size in weight.shape)
    is_known = result.dtype in _EPILOGUE_TYPES and epilogue_keeps_nan(result.device)
    return is_plain and has_forms and is_aligned and is_known
