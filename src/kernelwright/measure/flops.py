"""The operators that multiply matrices, and their FLOPs: two for each multiply-add."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.base.settings import Settings
from kernelwright.base.tensors import dtype_name

Given = Sequence[Any]  # an operator's arguments, in the order of its schema
Named = dict[str, Any]  # the same by name


@dataclass(frozen=True)
class Product:
    kind: str  # matrix, convolution, attention or recurrent
    factors: tuple[int, int]  # positions among the arguments
    flops: Callable[[Given, Named, torch.Tensor], int]  # from the factors, all arguments, a result

    def factors_in(self, named: Named) -> list[Any]:
        given = list(named.values())
        return [given[at] for at in self.factors]

    def arithmetic(self, named: Named, settings: Settings) -> str:
        """A dtype's name, or tf32."""
        in_cudnn = self.kind in ("convolution", "recurrent")
        tf32 = settings.conv_tf32 if in_cudnn else settings.matmul_tf32
        name = dtype_name(self.factors_in(named)[0].dtype)
        return "tf32" if tf32 and name == "float32" else name


def by_name(func: Any, args: Given, kwargs: Named) -> Named:
    return {
        each.name: args[at] if at < len(args) else kwargs.get(each.name, each.default_value)
        for at, each in enumerate(func._schema.arguments)
    }


def _matrix(factors: Given, _: Named, result: torch.Tensor) -> int:
    """The columns are read from the result, since a packed weight's shape says little."""
    left, right = factors
    return 2 * left.numel() * (result.shape[-1] if right.dim() > 1 else 1)


def _convolution(factors: Given, named: Named, result: torch.Tensor) -> int:
    image, filters = factors
    positions = image if named["transposed"] else named.get("grad_output", result)
    passes = sum(named["output_mask"][:2]) if "output_mask" in named else 1
    return 2 * passes * positions.numel() * math.prod(filters.shape[1:])


def _attention(factors: Given, named: Named, _: torch.Tensor, backward: bool = False) -> int:
    query, key = factors
    *heads, queries, width = query.shape
    keys, value_width = key.shape[-2], named["value"].shape[-1]
    pairs = queries * keys
    if named.get("is_causal"):
        triangle = min(queries, keys)
        pairs = triangle * (triangle + 1) // 2 + (queries - triangle) * keys
    # The backward pass computes the scores again, and then four gradients.
    depth = 3 * width + 2 * value_width if backward else width + value_width
    return 2 * math.prod(heads) * pairs * depth


def _through(tokens: torch.Tensor, weights: Given) -> int:
    """Every token passes through each matrix once."""
    sizes = (each.numel() for each in weights if torch.is_tensor(each) and each.dim() == 2)
    return 2 * math.prod(tokens.shape[:-1]) * sum(sizes)


def _recurrent(factors: Given, named: Named, _: torch.Tensor, backward: bool = False) -> int:
    tokens, weights = factors
    if torch.is_tensor(weights):  # oneDNN takes one layer, and its two matrices apart
        weights = weights, named["weight2" if backward else "weight1"]
    return (1 + backward) * _through(tokens, weights)


def _fused_layer(factors: Given, named: Named, _: torch.Tensor) -> int:
    """PyTorch's fast paths for attention and encoder layers, which are always self-attention."""
    tokens = factors[0]
    weights = [each for name, each in named.items() if "weight" in name]
    return _through(tokens, weights) + 4 * tokens.numel() * tokens.shape[-2]


_PLAIN = "mm bmm mv dot _int_mm _scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm"
_PACKED = "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu"
_ATTENTIONS = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
_FOR_CPU = "_scaled_dot_product_flash_attention_for_cpu"
_NAMES = {
    f"{_PLAIN} {_PACKED}": Product("matrix", (0, 1), _matrix),
    "addmm _addmm_activation baddbmm addbmm addmv": Product("matrix", (1, 2), _matrix),
    "convolution _convolution": Product("convolution", (0, 1), _convolution),
    "convolution_backward": Product("convolution", (1, 2), _convolution),
    " ".join([*_ATTENTIONS, _FOR_CPU]): Product("attention", (0, 1), _attention),
    " ".join(f"{name}_backward" for name in [*_ATTENTIONS, _FOR_CPU]): Product(
        "attention", (1, 2), functools.partial(_attention, backward=True)
    ),
    "_cudnn_rnn mkldnn_rnn_layer": Product("recurrent", (0, 1), _recurrent),
    "_cudnn_rnn_backward mkldnn_rnn_layer_backward": Product(
        "recurrent", (0, 1), functools.partial(_recurrent, backward=True)
    ),
    "_native_multi_head_attention": Product("matrix", (0, 5), _fused_layer),
    "_transformer_encoder_layer_fwd": Product("matrix", (0, 3), _fused_layer),
}
_PRODUCTS = {f"aten::{name}": each for names, each in _NAMES.items() for name in names.split()}


def product_of(operator: str) -> Product | None:
    return _PRODUCTS.get(operator.rstrip("_"))
