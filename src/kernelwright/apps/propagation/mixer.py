"""C-GSPN's block: the scan in a compressed latent space, in place of an attention sublayer."""

import torch
from torch import Tensor, nn

from kernelwright.apps.arrays import check_count
from kernelwright.apps.propagation.scan import line_scan
from kernelwright.base.errors import BadInput
from kernelwright.base.rounding import rounded_up
from kernelwright.ops.propagation.reference import DIRECTIONS, NEIGHBOURS

COMPRESSION = 16
SECTOR_CHANNELS = 16  # of two bytes each


def _lines_passed(height: int, width: int, chunk: int | None, device: torch.device) -> Tensor:
    """[H, W, 4, 1]: how many lines each direction has summed when it leaves a pixel."""
    sides = (torch.arange(side, device=device) for side in (height, width))
    rows, columns = torch.meshgrid(*sides, indexing="ij")
    steps = torch.stack([columns, rows, width - 1 - columns, height - 1 - rows], -1)
    return (steps if chunk is None else steps % chunk).add(1).unsqueeze(-1)


class PropagationMixer(nn.Module):
    """Mixes tokens [B, N, dim] in time linear in N.

    The first ``extra_tokens``, such as class and register tokens, write to the map and read from
    it by attention in the latent space. The others are the map, row by row.
    """

    def __init__(
        self,
        dim: int,
        *,
        latent: int | None = None,
        extra_tokens: int = 0,
        chunk: int | None = None,
    ) -> None:
        super().__init__()
        check_count("dim", dim)
        check_count("extra_tokens", extra_tokens, 0)
        if latent is None:
            latent = rounded_up(max(dim // COMPRESSION, 1), SECTOR_CHANNELS)
        check_count("latent", latent)
        if chunk is not None:
            check_count("chunk", chunk)
        self.dim, self.latent, self.extra_tokens, self.chunk = dim, latent, extra_tokens, chunk
        self.down = nn.Linear(dim, latent)
        self.local = nn.Conv2d(latent, latent, 3, padding=1, groups=latent)
        self.gates = nn.Linear(latent, DIRECTIONS * NEIGHBOURS)
        # For each direction what enters the scan and what leaves it, and then what passes it by.
        self.factors = nn.Linear(latent, (2 * DIRECTIONS + 1) * latent)
        if extra_tokens:
            self.extra = nn.Linear(latent, 4 * latent)
        self.norm = nn.LayerNorm(latent)
        self.up = nn.Linear(latent, dim)
        nn.init.ones_(self.factors.bias)

    def extra_repr(self) -> str:
        names = ("dim", "latent", "extra_tokens", "chunk")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def forward(self, tokens: Tensor, grid: tuple[int, int]) -> Tensor:
        """``grid`` is the map's H and W."""
        self._check(tokens, grid)
        extra, pixels = self.down(tokens).split([self.extra_tokens, grid[0] * grid[1]], 1)
        maps = pixels.unflatten(1, grid)
        maps = maps + self.local(maps.movedim(-1, 1)).movedim(1, -1)
        if not self.extra_tokens:
            return self.up(self.norm(self._propagated(maps)))
        keys, values, queries, own = self.extra(extra).chunk(4, -1)
        # A sigmoid, since a softmax over a lone class token would give every pixel the same.
        shares = torch.sigmoid(maps.flatten(1, 2) @ keys.mT * self.latent**-0.5)
        pixels = self._propagated(maps + (shares @ values).unflatten(1, grid))
        read = torch.softmax(queries @ maps.flatten(1, 2).mT * self.latent**-0.5, -1) @ pixels
        # Normalised apart: torch 2.11's Inductor fails on a norm over a dynamic sum of sizes.
        return self.up(torch.cat([self.norm(own + read), self.norm(pixels)], 1))

    def _check(self, tokens: Tensor, grid: tuple[int, int]) -> None:
        if tokens.dim() != 3 or tokens.shape[2] != self.dim:
            raise BadInput(f"tokens must be [B, N, {self.dim}], not {list(tokens.shape)}")
        if not isinstance(grid, (tuple, list)) or len(grid) != 2:
            raise BadInput(f"grid must be the map's (H, W), not {grid!r}")
        for side in grid:
            check_count("a side of grid", side)
        if tokens.shape[1] != self.extra_tokens + grid[0] * grid[1]:
            raise BadInput(
                f"{tokens.shape[1]} tokens are not {self.extra_tokens} extra tokens and a whole "
                f"map of {grid[0]} x {grid[1]}"
            )

    def _propagated(self, maps: Tensor) -> Tensor:
        """[B, H, W, latent] to [B, H * W, latent]."""
        factors = self.factors(maps).unflatten(-1, (-1, self.latent))
        entering, leaving, passing = factors.split(DIRECTIONS, -2)
        gates = self.gates(maps).unflatten(-1, (DIRECTIONS, NEIGHBOURS, 1))
        given = (each.movedim((1, 2), (-2, -1)) for each in (maps, gates, entering))
        sums = line_scan(*given, chunk=self.chunk).movedim((-2, -1), (1, 2))
        # As means, like attention's results, they keep their size when the map grows.
        means = sums / _lines_passed(maps.shape[1], maps.shape[2], self.chunk, maps.device)
        return ((leaving * means).sum(-2) + passing.squeeze(-2) * maps).flatten(1, 2)
