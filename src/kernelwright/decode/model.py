"""The weights of a decoder, as the engines read them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.decode.schedule.step import DENSE, LOGITS, Operation, Shape
from kernelwright.ops.linear.formats import INT8, NVFP4
from kernelwright.ops.linear.functional import PackedWeight, pack, packed_linear
from kernelwright.ops.linear.packed import as_floats, plain

EPSILON = 1e-6  # of a random model


@dataclass(frozen=True)
class Linear:
    weight: Tensor | PackedWeight
    bias: Tensor | None = None

    @property
    def format(self) -> str:
        return DENSE if isinstance(self.weight, Tensor) else self.weight._matrix.layout

    @property
    def stored(self) -> tuple[Tensor, Tensor | None]:
        """What a step streams, and the scale of each row."""
        if isinstance(self.weight, Tensor):
            return self.weight, None
        return self.weight._matrix.records, as_floats(self.weight._matrix.row_scales)

    def dense(self, dtype: torch.dtype) -> Tensor:
        if isinstance(self.weight, Tensor):
            return self.weight.to(dtype)
        weight = plain(self.weight._matrix)
        if self.format == INT8:  # in one pass
            assert weight.scales is not None
            out = torch.empty_like(weight.codes, dtype=dtype)
            return torch.mul(weight.codes, weight.scales, out=out)
        return weight.dequantized()[:, : weight.columns].to(dtype)

    def packed(self, format: str) -> "Linear":
        assert isinstance(self.weight, Tensor)
        return replace(self, weight=pack(self.weight, format))

    def __call__(self, x: Tensor) -> Tensor:
        """Activations are never quantized."""
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if isinstance(self.weight, PackedWeight) and self.format == NVFP4 and x.itemsize == 2:
            return packed_linear(x, self.weight, bias)
        return F.linear(x, self.dense(x.dtype), bias)


@dataclass(frozen=True)
class Layer:
    attention_gain: Tensor
    q: Linear
    k: Linear
    v: Linear
    output: Linear
    mlp_gain: Tensor
    gate: Linear
    up: Linear
    down: Linear
    q_gain: Tensor | None = None  # these two are of a norm within each head
    k_gain: Tensor | None = None
    window: int | None = None  # the tokens that a query sees, with its own

    @property
    def linears(self) -> dict[str, Linear]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Linear)}


@dataclass(frozen=True)
class Model:
    shape: Shape
    embedding: Tensor
    layers: tuple[Layer, ...]
    gain: Tensor
    head: Linear
    frequencies: Tensor  # float32, of each pair of a head's channels
    rotary_scale: float
    epsilon: float
    score_scale: float
    most_positions: int

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    def factors(self, product: Operation) -> tuple[list[Linear], Tensor | None]:
        """The matrices, and the gain of the norm before them."""
        if product.name == LOGITS:
            return [self.head], self.gain
        layer = self.layers[product.layer]
        if product.role == "gated":
            return [layer.gate, layer.up], layer.mlp_gain
        gain = layer.attention_gain if product.role in ("q", "k", "v") else None
        return [layer.linears[product.role]], gain

    def turns(self, positions: int) -> Tensor:
        """Cosines and sines, as [position, 2, pair]. Angles are float32, as in transformers."""
        angles = torch.arange(positions, device=self.device)[:, None].float() * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], 1) * self.rotary_scale

    def _with_layers(self, change: Callable[[Linear], Linear]) -> "Model":
        layers = (
            replace(layer, **{name: change(each) for name, each in layer.linears.items()})  # type: ignore[arg-type]
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))

    def packed(self, format: str) -> "Model":
        """The head keeps its type, as under ``ops.convert``."""
        found = self._with_layers(lambda linear: linear.packed(format))
        return replace(found, shape=replace(self.shape, weights=format))

    def widened(self) -> "Model":
        """With the same values in float32 matrices, but its shape as it is."""

        def wide(linear: Linear) -> Linear:
            return replace(linear, weight=linear.dense(torch.float32))

        return replace(self._with_layers(wide), head=wide(self.head))

    def step_bytes(self, position: int) -> int:
        """What a step must read: the matrices with their scales, a token's row, and the cache."""
        linears = [self.head, *(each for layer in self.layers for each in layer.linears.values())]
        weights = sum(part.nbytes for each in linears for part in each.stored if part is not None)
        seen = sum(min(position, layer.window or position) for layer in self.layers)
        cached = 2 * seen * self.shape.key_heads * self.shape.head_dim
        return weights + (cached + self.shape.hidden) * self.dtype.itemsize


def random_model(shape: Shape, device: torch.device, seed: int = 0) -> Model:
    """Every stage keeps the size of its input, so that a fault in any shows in the logits."""
    draw, dtype = torch.Generator(device).manual_seed(seed), getattr(torch, shape.dtype)

    def normal(*size: int, deviation: float = 1.0, mean: float = 0.0) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device).normal_(
            mean, deviation, generator=draw
        )

    def linear(rows: int, columns: int, format: str = shape.weights) -> Linear:
        dense = Linear(normal(rows, columns, deviation=columns**-0.5), normal(rows, deviation=0.1))
        return dense if format == DENSE else dense.packed(format)

    def gain(size: int = shape.hidden) -> Tensor:
        return normal(size, deviation=0.2, mean=1.0)

    def layer() -> Layer:
        queries, keys = shape.heads * shape.head_dim, shape.key_heads * shape.head_dim
        attention = [linear(rows, shape.hidden) for rows in (queries, keys, keys)]
        mlp = [linear(shape.intermediate, shape.hidden) for _ in range(2)]
        ends = linear(shape.hidden, queries), linear(shape.hidden, shape.intermediate)
        return Layer(gain(), *attention, ends[0], gain(), *mlp, ends[1])  # type: ignore[arg-type, call-arg]

    return Model(
        shape,
        embedding=normal(shape.vocabulary, shape.hidden),
        layers=tuple(layer() for _ in range(shape.layers)),
        gain=gain(),
        head=linear(shape.vocabulary, shape.hidden, shape.head_weights),
        frequencies=1e4 ** -(torch.arange(0, shape.head_dim, 2, device=device) / shape.head_dim),
        rotary_scale=1.0,
        epsilon=EPSILON,
        score_scale=shape.head_dim**-0.5,
        most_positions=2**20,
    )
