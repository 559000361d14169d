"""Reads a model of transformers by its structure, and names what the engines cannot honour."""

from typing import Any

import torch
from torch import Tensor, nn

from kernelwright.base.errors import BadInput
from kernelwright.base.tensors import dtype_name
from kernelwright.decode.model import Layer, Linear, Model
from kernelwright.decode.schedule.limits import DTYPES, shape_flaws
from kernelwright.decode.schedule.step import Shape
from kernelwright.ops.linear.formats import INT8, NVFP4
from kernelwright.ops.linear.layer import PackedLinear
from kernelwright.ops.settings import aligned

FAMILIES = "llama", "mistral", "qwen2", "qwen3"
FIXED_ROPES = "default", "linear", "llama3", "yarn"  # others change with the text's length
SLIDING, FULL = "sliding_attention", "full_attention"


def _refuse(what: str) -> BadInput:
    return BadInput(f"decoding does not support {what}")


def check_config(config: Any) -> None:
    """Before any weight is fetched."""
    if (family := getattr(config, "model_type", None)) not in FAMILIES:
        raise _refuse(f"the model_type {family!r}, only {', '.join(FAMILIES)}")
    if config.hidden_act not in ("silu", "swish"):
        raise _refuse(f"the hidden_act {config.hidden_act!r}, only silu")
    rope = config.rope_parameters or {}
    if (kind := rope.get("rope_type", "default")) not in FIXED_ROPES:
        raise _refuse(f"the rope_type {kind!r}, only {', '.join(FIXED_ROPES)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _refuse("a partial_rotary_factor")
    if others := {*(getattr(config, "layer_types", None) or ())} - {SLIDING, FULL}:
        raise _refuse(f"the layer_types {', '.join(sorted(others))}")
    if not getattr(config, "is_causal", True):
        raise _refuse("is_causal=False")
    if found := shape_flaws(shape_of(config)):
        raise _refuse(f"this size: {found[0]}")


def shape_of(config: Any, **types: str) -> Shape:
    heads = config.num_attention_heads
    return Shape(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        key_heads=config.num_key_value_heads or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        vocabulary=config.vocab_size,
        **types,
    )


def _window(config: Any, layer: int) -> int | None:
    if config.model_type == "mistral":
        return config.sliding_window
    is_sliding = config.model_type != "llama" and config.layer_types[layer] == SLIDING
    return config.sliding_window if is_sliding else None


class _Reader:
    """Kernels trust sizes and types, so each tensor is checked. Each parameter must be read."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.unread: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
        self.like = self.part("model.embed_tokens").weight
        self.epsilons: set[float] = set()

    def part(self, name: str) -> Any:
        try:
            return self.model.get_submodule(name)
        except AttributeError:
            raise _refuse(f"a {type(self.model).__name__}, which has no {name}") from None

    def tensor(self, name: str, tensor: Tensor, *size: int) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
            raise _refuse(f"{name}, which is offloaded, sharded or of another library")
        if (tensor.device, tensor.dtype) != (self.like.device, self.like.dtype):
            raise _refuse(
                f"{name} in {dtype_name(tensor.dtype)} on {tensor.device}, unlike the embedding"
            )
        if tensor.shape != size:
            raise _refuse(f"{name} of the shape {list(tensor.shape)}, where {list(size)} is due")
        self.unread.pop(tensor, None)
        return aligned(tensor.detach())

    def gain(self, name: str, size: int) -> Tensor:
        norm = self.part(name)
        if not hasattr(norm, "variance_epsilon"):
            raise _refuse(f"{name}, a {type(norm).__name__}")
        self.epsilons.add(norm.variance_epsilon)
        return self.tensor(name, norm.weight, size)

    def linear(self, name: str, rows: int, columns: int) -> Linear:
        layer = self.part(name)
        if type(layer) not in (nn.Linear, PackedLinear):
            raise _refuse(f"{name}, a {type(layer).__name__}; merge any adapter first")
        bias = None if layer.bias is None else self.tensor(name, layer.bias, rows)
        if type(layer) is nn.Linear:
            return Linear(self.tensor(name, layer.weight, rows, columns), bias)
        weight = layer.packed_weight
        if layer.format not in (INT8, NVFP4) or weight._inputs.smoothing is not None:
            raise _refuse(f"{name} in {layer.format}, only int8 without smoothing and nvfp4")
        found = layer.out_features, layer.in_features, weight._matrix.records.device
        if found != (rows, columns, self.like.device):
            raise _refuse(f"{name}, whose size or device is not the model's")
        return Linear(weight, bias)

    def layer(self, at: int, shape: Shape, window: int | None) -> Layer:
        own, hidden = f"model.layers.{at}.", shape.hidden
        queries, keys = shape.heads * shape.head_dim, shape.key_heads * shape.head_dim
        norms = [
            name for name in ("q_norm", "k_norm") if hasattr(self.part(own + "self_attn"), name)
        ]
        gains = {name: self.gain(f"{own}self_attn.{name}", shape.head_dim) for name in norms}
        return Layer(
            attention_gain=self.gain(own + "input_layernorm", hidden),
            q=self.linear(own + "self_attn.q_proj", queries, hidden),
            k=self.linear(own + "self_attn.k_proj", keys, hidden),
            v=self.linear(own + "self_attn.v_proj", keys, hidden),
            output=self.linear(own + "self_attn.o_proj", hidden, queries),
            mlp_gain=self.gain(own + "post_attention_layernorm", hidden),
            gate=self.linear(own + "mlp.gate_proj", shape.intermediate, hidden),
            up=self.linear(own + "mlp.up_proj", shape.intermediate, hidden),
            down=self.linear(own + "mlp.down_proj", hidden, shape.intermediate),
            q_gain=gains.get("q_norm"),
            k_gain=gains.get("k_norm"),
            window=window,
        )


def _check_hooks(model: nn.Module) -> None:
    """Those that transformers itself leaves behind only record outputs."""
    for name, module in model.named_modules():
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        if any(
            not (getattr(hook, "__module__", "") or "").startswith("transformers.")
            for hook in hooks
        ):
            raise _refuse(f"the forward hook on {name or 'the model'}")


def read_model(model: nn.Module) -> Model:
    """The result shares the model's weights."""
    config: Any = getattr(model, "config", None)
    check_config(config)
    _check_hooks(model)
    reader, sizes = _Reader(model), shape_of(config)
    if (dtype := dtype_name(reader.like.dtype)) not in DTYPES:
        raise _refuse(f"weights in {dtype}")
    embedding = reader.tensor("the embedding", reader.like, sizes.vocabulary, sizes.hidden)
    layers = tuple(reader.layer(at, sizes, _window(config, at)) for at in range(sizes.layers))
    gain, head = reader.gain("model.norm", sizes.hidden), reader.linear("lm_head", *embedding.shape)
    formats = {each.format for layer in layers for each in layer.linears.values()}
    scales = {reader.part(f"model.layers.{at}.self_attn").scaling for at in range(sizes.layers)}
    if len(formats) > 1:
        raise _refuse(f"layers in several formats: {', '.join(sorted(formats))}")
    if len(scales) > 1 or len(reader.epsilons) > 1:
        raise _refuse("layers that differ in attention's scaling or in a norm's epsilon")
    if reader.unread:
        raise _refuse(f"the parameter {min(reader.unread.values())}")
    rotary = reader.part("model.rotary_emb")
    if rotary.inv_freq.shape != (sizes.head_dim // 2,):
        raise _refuse("a rotary embedding of part of each head")
    return Model(
        shape_of(config, dtype=dtype, weights=formats.pop(), head_weights=head.format),
        embedding,
        layers,
        gain,
        head,
        frequencies=rotary.inv_freq.to(embedding.device, torch.float32),
        rotary_scale=float(rotary.attention_scaling),
        epsilon=float(reader.epsilons.pop()),
        score_scale=float(scales.pop()),
        most_positions=config.max_position_embeddings,
    )
