"""Diffusion transformer blocks with adaptive layer norm.

FULL has the width and heads of DiT-XL/2 (Peebles and Xie; models.py of facebookresearch/DiT), and
the 256 tokens of an image of 256 pixels. Two of its 28 blocks are built.
"""

import math

import torch
from timm.layers import Mlp
from timm.models.vision_transformer import Attention
from torch import nn

FULL = {"width": 1152, "heads": 16, "tokens": 256, "frequencies": 128, "batch": 16}
SMALL = {"width": 32, "heads": 2, "tokens": 6, "frequencies": 8, "batch": 3}
SIZE = FULL


class TimestepEmbedding(nn.Module):
    rates: torch.Tensor

    def __init__(self, frequencies: int, width: int) -> None:
        super().__init__()
        rates = torch.exp(torch.arange(frequencies) * (-math.log(10000) / frequencies))
        self.register_buffer("rates", rates, persistent=False)
        self.up, self.activation = nn.Linear(2 * frequencies, width), nn.SiLU()
        self.out = nn.Linear(width, width)

    def forward(self, timesteps: torch.Tensor) -> torch.Tensor:
        angles = timesteps.unsqueeze(1) * self.rates
        return self.out(self.activation(self.up(torch.cat([angles.cos(), angles.sin()], dim=1))))


class AdaLayerNorm(nn.Module):
    """Returns the modulated tokens, and the gate for the branch that they enter."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.activation, self.linear = nn.SiLU(), nn.Linear(width, 3 * width)

    def forward(self, tokens: torch.Tensor, condition: torch.Tensor) -> tuple[torch.Tensor, ...]:
        shift, scale, gate = self.linear(self.activation(condition)).unsqueeze(1).chunk(3, dim=2)
        return self.norm(tokens) * (1 + scale) + shift, gate


class TanhGELU(nn.GELU):
    def __init__(self) -> None:
        super().__init__(approximate="tanh")


class DiffusionBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.attention = AdaLayerNorm(width), Attention(width, heads, qkv_bias=True)
        self.norm2, self.mlp = AdaLayerNorm(width), Mlp(width, 4 * width, act_layer=TanhGELU)

    def forward(self, tokens: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        for norm, branch in ((self.norm1, self.attention), (self.norm2, self.mlp)):
            modulated, gate = norm(tokens, condition)
            tokens = tokens + gate * branch(modulated)
        return tokens


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time = TimestepEmbedding(SIZE["frequencies"], SIZE["width"])
        self.blocks = nn.ModuleList(DiffusionBlock(SIZE["width"], SIZE["heads"]) for _ in range(2))
        self.eval()

    def forward(self, tokens: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        condition = self.time(timesteps)
        for block in self.blocks:
            tokens = block(tokens, condition)
        return tokens


def get_inputs(batch: int = SIZE["batch"]) -> list[torch.Tensor]:
    return [torch.randn(batch, SIZE["tokens"], SIZE["width"]), torch.randint(1000, (batch,))]


def get_latency_inputs() -> list[torch.Tensor]:
    return get_inputs(1)
