"""Seeded regions of the kinds that models have. None is taken from a model or a problem set."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.settings import Settings
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.graph.regions import Region, find_regions

MOST_PRODUCTS = 2**37  # multiply-adds of a region, which a card does in about a millisecond
MOST_ELEMENTS = 2**28
REPLAYED_BELOW = 2**26  # results; the host could set the pace of such a layer
Tail = Callable[[Tensor, Tensor, Tensor], Tensor]  # of the product, one like it, and a vector
ACTIVATIONS = (F.relu, F.gelu, F.silu, F.mish, F.hardswish, torch.tanh, torch.clone)


@dataclass(frozen=True)
class Drawn:
    region: Region
    settings: Settings

    @property
    def is_replayed(self) -> bool:
        return self.region.computation.anchor.numel < REPLAYED_BELOW


class _Layer(torch.nn.Module):
    def __init__(self, product: Callable[..., Tensor], tail: Tail) -> None:
        super().__init__()
        self.product, self.tail = product, tail

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor, like: Tensor) -> Tensor:
        return self.tail(self.product(x, weight, bias), like, bias)


def _tail(rng: random.Random, rank: int, plain_share: float) -> Tail:
    """``rank`` counts the spatial axes."""
    act, spatial = rng.choice(ACTIVATIONS), tuple(range(2, 2 + rank))
    if rng.random() < plain_share:
        return (lambda h, like, _: act(h + like)) if rng.random() < 0.3 else lambda h, *_: act(h)
    tails: list[Tail] = [
        lambda h, *_: act(h).amax(1),
        lambda h, *_: h.softmax(1),
        lambda h, *_: act(h).logsumexp(1),
        lambda h, _, scale: act(F.group_norm(h, 4, scale)),
        lambda h, _, scale: act(F.batch_norm(h, None, None, scale, training=True)),
    ]
    if rank:
        tails += [
            lambda h, *_: getattr(F, f"max_pool{rank}d")(act(h), 2),
            lambda h, *_: act(getattr(F, f"avg_pool{rank}d")(act(h), 2)),
            lambda h, *_: act(h).mean(spatial),
            lambda h, *_: F.group_norm(act(h), 8).mean(spatial),
        ]
    return rng.choice(tails)


def _convolution(rank: int, transposed: bool, **options: int) -> Callable[..., Tensor]:
    return partial(getattr(F, f"conv{'_transpose' * transposed}{rank}d"), **options)


def _large_image(rng: random.Random) -> tuple[_Layer, Tensor, Tensor, int]:
    """Channels-first, in float32."""
    rank, transposed = rng.choice([1, 2, 2, 2, 2, 3, 3, 3]), rng.random() < 0.4
    inputs = rng.choice([3, 4, 8, 8, 16, 24, 32, 32, 48, 64, 64, 96, 128])
    outputs, size = (
        rng.choice([16, 24, 32, 48, 64, 64, 96, 128, 128]),
        rng.choice([1, 3, 3, 3, 3, 4, 5]),
    )
    stride = min(rng.choice([1, 2, 2] if transposed else [1, 1, 1, 1, 2]), size)
    groups = inputs if not transposed and inputs >= 16 and rng.random() < 0.15 else 1
    outputs = outputs if groups == 1 else inputs
    lengths = {1: [4096, 16000], 2: [48, 64, 96, 128, 224, 256], 3: [16, 24, 32, 48, 64]}[rank]
    image = sorted(rng.choice(lengths) for _ in range(rank))
    results = outputs * math.prod(image) * stride ** (rank if transposed else -rank)
    batch = max(round(2 ** rng.uniform(24, 28) / results), 1)
    channels = (inputs, outputs) if transposed else (outputs, inputs // groups)
    padding = rng.choice([0, size // 2])
    product = _convolution(rank, transposed, stride=stride, padding=padding, groups=groups)
    given = torch.empty(batch, inputs, *image), torch.empty(*channels, *[size] * rank)
    return _Layer(product, _tail(rng, rank, 0.4)), *given, outputs


def _network_layer(rng: random.Random) -> tuple[_Layer, Tensor, Tensor, int]:
    """Channels-last. Smaller images have more channels."""
    side, batch = rng.choice([7, 14, 28, 56, 112]), rng.choice([1, 4, 16, 32, 64])
    inputs, outputs = (round(224 / side) * rng.choice([8, 12, 16, 24, 32, 64]) for _ in range(2))
    size, groups = rng.choice(
        [(1, 1), (1, 1), (3, 1), (3, 1), (3, inputs), (5, inputs), (7, inputs)]
    )
    outputs = outputs if groups == 1 else inputs
    product = _convolution(
        2, False, stride=rng.choice([1, 1, 1, 2]), padding=size // 2, groups=groups
    )
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    x = torch.empty(batch, inputs, side, side, dtype=dtype, memory_format=torch.channels_last)
    weight = torch.empty(outputs, inputs // groups, size, size, dtype=dtype)
    return _Layer(product, _tail(rng, 2, 0.8)), x, weight, outputs


def _matrix_product(rng: random.Random) -> tuple[_Layer, Tensor, Tensor, int]:
    rows = rng.choice([1, 8, 64, 200, 512, 1024, 2048, 6000, 16384, 50000])
    depth, columns = (rng.choice([96, 256, 384, 768, 1000, 2048, 3072, 6144]) for _ in range(2))
    dtype = rng.choice([torch.float32, torch.float32, torch.float32, torch.bfloat16])
    x, weight = torch.empty(rows, depth, dtype=dtype), torch.empty(columns, depth, dtype=dtype)
    weight = weight.mT.contiguous().mT if rng.random() < 0.25 else weight
    return _Layer(F.linear, _tail(rng, 0, 0.7 if rows > 1 else 1)), x, weight, columns


def drawn_region(seed: int, device: torch.device) -> Drawn:
    rng = random.Random(seed)
    kind = (_large_image, _network_layer, _large_image, _matrix_product)[seed % 4]
    settings = Settings(matmul_tf32=seed % 12 != 3, conv_tf32=True)
    while True:
        with torch.device("meta"):
            layer, x, weight, channels = kind(rng)
            bias = torch.empty(channels, dtype=x.dtype)
            like = layer.product(x, weight, bias)
        if like.numel() * weight.numel() // channels > MOST_PRODUCTS:
            continue
        if max(like.numel(), x.numel()) <= MOST_ELEMENTS:
            if kind is _network_layer:
                like = like.contiguous(memory_format=torch.channels_last)
            given = [torch.empty_like(each, device=device) for each in (x, weight, bias, like)]
            return Drawn(find_regions(to_aten(layer, given), settings)[0][0].region, settings)
