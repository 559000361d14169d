"""A residual 3D U-Net that predicts the noise in a volume, given two masks: as in Med-DDPM.

It has four resolutions, blocks with group norm and a time embedding, and attention in the middle.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

SIZE: dict[str, Any] = {"side": 64, "widths": (64, 128, 192, 256), "groups": 32, "heads": 4}
MASKS = 2


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(SIZE["groups"], width)
        self.heads = SIZE["heads"]
        self.project, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.project(self.norm(x).flatten(2).transpose(1, 2))
        query, key, value = tokens.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return x + self.out(mixed).transpose(1, 2).reshape(x.shape)


class Block(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(SIZE["groups"], before)
        self.conv1 = nn.Conv3d(before, width, 3, padding=1)
        self.time = nn.Linear(4 * SIZE["widths"][0], width)
        self.norm2 = nn.GroupNorm(SIZE["groups"], width)
        self.conv2 = nn.Conv3d(width, width, 3, padding=1)
        self.shortcut = nn.Identity() if before == width else nn.Conv3d(before, width, 1)

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        shift = self.time(F.silu(time))[:, :, None, None, None]
        hidden = self.conv1(F.silu(self.norm1(x))) + shift
        hidden = self.conv2(F.silu(self.norm2(hidden)))
        return self.shortcut(x) + hidden


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths, last = SIZE["widths"], len(SIZE["widths"]) - 1
        first = widths[0]
        self.frequencies = first // 2
        self.time = nn.Sequential(
            nn.Linear(first, 4 * first), nn.SiLU(), nn.Linear(4 * first, 4 * first)
        )
        self.stem = nn.Conv3d(1 + MASKS, first, 3, padding=1)
        self.down, self.up, skips = nn.ModuleList(), nn.ModuleList(), [first]
        for level, width in enumerate(widths):
            self.down.append(Block(skips[-1], width))
            skips.append(width)
            if level < last:
                self.down.append(nn.Conv3d(width, width, 3, stride=2, padding=1))
                skips.append(width)
        before = skips[-1]
        self.middle = nn.ModuleList([Block(before, before), Block(before, before)])
        self.attention = Attention(before)
        for level, width in reversed(list(enumerate(widths))):
            for _ in range(2):
                self.up.append(Block(before + skips.pop(), width))
                before = width
            if level > 0:
                smooth = nn.Conv3d(width, width, 3, padding=1)
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), smooth))
        self.head = nn.Sequential(
            nn.GroupNorm(SIZE["groups"], first), nn.SiLU(), nn.Conv3d(first, 1, 3, padding=1)
        )
        self.eval()

    def forward(self, volumes: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        counts = torch.arange(self.frequencies, device=steps.device, dtype=volumes.dtype)
        angles = steps.unsqueeze(1) * torch.exp(-math.log(10000) * counts / self.frequencies)
        time = self.time(torch.cat([angles.sin(), angles.cos()], dim=1))
        x = self.stem(volumes)
        skips = [x]
        for layer in self.down:
            x = layer(x, time) if isinstance(layer, Block) else layer(x)
            skips.append(x)
        x = self.middle[1](self.attention(self.middle[0](x, time)), time)
        for layer in self.up:
            is_block = isinstance(layer, Block)
            x = layer(torch.cat([x, skips.pop()], dim=1), time) if is_block else layer(x)
        return self.head(x)


def get_inputs() -> list[torch.Tensor]:
    space = [SIZE["side"]] * 3
    noisy, masks = torch.randn(1, 1, *space), (torch.rand(1, MASKS, *space) < 0.5).float()
    return [torch.cat([noisy, masks], dim=1), torch.randint(1000, (1,))]
