"""A denoising diffusion U-Net, for images of 32 pixels: 35.7 million parameters.

It has four resolutions, residual blocks with group norm and a time embedding, and self-attention at
the second resolution and in the middle.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

SIZE: dict[str, Any] = {
    "batch": 1,
    "pixels": 32,
    "widths": (128, 256, 256, 256),
    "blocks": 2,
    "groups": 32,
}
LEVEL_WITH_ATTENTION = 1


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(SIZE["groups"], width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2).unsqueeze(1)  # one head
        projected = self.query(tokens), self.key(tokens), self.value(tokens)
        mixed = self.out(F.scaled_dot_product_attention(*projected))
        return x + mixed.squeeze(1).transpose(1, 2).reshape(x.shape)


class Block(nn.Module):
    def __init__(self, before: int, width: int, attends: bool) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(SIZE["groups"], before)
        self.conv1 = nn.Conv2d(before, width, 3, padding=1)
        self.time = nn.Linear(4 * SIZE["widths"][0], width)
        self.norm2 = nn.GroupNorm(SIZE["groups"], width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.shortcut = nn.Identity() if before == width else nn.Conv2d(before, width, 1)
        self.attention = Attention(width) if attends else nn.Identity()

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        hidden = self.conv1(F.silu(self.norm1(x))) + self.time(F.silu(time))[:, :, None, None]
        return self.attention(self.shortcut(x) + self.conv2(F.silu(self.norm2(hidden))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths, last = SIZE["widths"], len(SIZE["widths"]) - 1
        first = widths[0]
        self.frequencies = first // 2
        self.time = nn.Sequential(
            nn.Linear(first, 4 * first), nn.SiLU(), nn.Linear(4 * first, 4 * first)
        )
        self.stem = nn.Conv2d(3, first, 3, padding=1)
        self.down, self.up, skips = nn.ModuleList(), nn.ModuleList(), [first]
        for level, width in enumerate(widths):
            for _ in range(SIZE["blocks"]):
                self.down.append(Block(skips[-1], width, level == LEVEL_WITH_ATTENTION))
                skips.append(width)
            if level < last:
                self.down.append(nn.Conv2d(width, width, 3, stride=2, padding=1))
                skips.append(width)
        before = skips[-1]
        self.middle = nn.ModuleList(Block(before, before, attends) for attends in (True, False))
        for level, width in reversed(list(enumerate(widths))):
            for _ in range(SIZE["blocks"] + 1):
                self.up.append(Block(before + skips.pop(), width, level == LEVEL_WITH_ATTENTION))
                before = width
            if level > 0:
                smooth = nn.Conv2d(width, width, 3, padding=1)
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), smooth))
        self.head = nn.Sequential(
            nn.GroupNorm(SIZE["groups"], first), nn.SiLU(), nn.Conv2d(first, 3, 3, padding=1)
        )
        self.bfloat16().eval()

    def forward(self, images: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        exponents = torch.arange(self.frequencies, device=steps.device).float() / self.frequencies
        angles = steps.unsqueeze(1) * torch.exp(-math.log(10000) * exponents)
        time = self.time(torch.cat([angles.sin(), angles.cos()], dim=1).to(images.dtype))
        x = self.stem(images)
        skips = [x]
        for layer in self.down:
            x = layer(x, time) if isinstance(layer, Block) else layer(x)
            skips.append(x)
        for layer in self.middle:
            x = layer(x, time)
        for layer in self.up:
            is_block = isinstance(layer, Block)
            x = layer(torch.cat([x, skips.pop()], dim=1), time) if is_block else layer(x)
        return self.head(x)


def get_inputs() -> list[torch.Tensor]:
    images = torch.randn(SIZE["batch"], 3, SIZE["pixels"], SIZE["pixels"])
    return [images.bfloat16(), torch.randint(1000, (SIZE["batch"],))]
