"""The kernels' settings and launchers. Densities and peaks are in bits here."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelwright.base.rounding import ceil_div, padded, rounded_up
from kernelwright.base.target import Target
from kernelwright.ops import settings
from kernelwright.ops.mixture.kernels import passes
from kernelwright.ops.mixture.kernels.distances import measure_candidates
from kernelwright.ops.mixture.values import Components, Frame

PANEL_WIDTH, MOST_PANELS = 128, 2
MOST_COMPONENTS = 2**21  # so that 32 bits reach every coefficient
LARGEST_TILE = 128  # of rows or of components, and a multiple of all others
SCRATCH_BYTES = 68 * 2**20  # for the features of the rows that are between the passes
PACKED_COMPONENTS = 8
CANDIDATE_ELEMENTS, CANDIDATE_COLUMNS = 4096, 128
INTERPRETED = Target("interpreter", 90, 0, 2)


class Tile(NamedTuple):
    rows: int
    components: int
    warps: int
    stages: int
    resident: int  # programs on each multiprocessor
    width: int = PANEL_WIDTH  # the second pass may cut panels narrower, which takes fewer registers

    def constants(self) -> dict[str, Any]:
        registers = min(2**16 // (32 * self.warps * self.resident) // 8 * 8, 255)
        launch = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}
        return launch | {"ROWS": self.rows, "COMPONENTS": self.components}


# The first pass's tile and the second's, by panels and parts.
HOPPER_TILES = {
    (1, 1): (Tile(128, 64, 8, 3, 2), Tile(64, 64, 4, 3, 3, 64)),
    (1, 2): (Tile(128, 64, 4, 3, 2), Tile(64, 64, 4, 2, 2)),
    (2, 1): (Tile(128, 64, 4, 3, 2), Tile(64, 128, 8, 3, 1, 64)),
    (2, 2): (Tile(128, 64, 8, 3, 1), Tile(32, 128, 8, 3, 1, 64)),
}
PORTABLE_TILES = Tile(64, 32, 4, 2, 2), Tile(32, 32, 4, 2, 2)  # within 99 kB of shared memory


def _panels(depth: int, is_spherical: bool) -> int:
    return ceil_div(depth, PANEL_WIDTH) * (1 if is_spherical else 2)


def covers(components: Components) -> bool:
    means, factors, _ = components
    is_narrow = _panels(means.shape[1], factors.shape[1] == 1) <= MOST_PANELS
    return factors.dim() == 2 and is_narrow and len(means) <= MOST_COMPONENTS


def target_for(x: Tensor) -> Target:
    return settings.target_of(x.device) if x.is_cuda else INTERPRETED


class _Passes:
    """The packed components, and the launches that read them."""

    def __init__(self, x: Tensor, frame: Frame, components: Components, tf32: bool) -> None:
        self.x, self.target = x.contiguous(), target_for(x)
        self.count, self.depth = components.means.shape
        self.is_spherical = components.factors.shape[1] == 1
        self.panels, self.parts = _panels(self.depth, self.is_spherical), 1 if tf32 else 2
        self.width = min(padded(self.depth), PANEL_WIDTH)
        is_hopper = self.target.capability == 90
        tiles = HOPPER_TILES[self.panels, self.parts] if is_hopper else PORTABLE_TILES
        self.first, self.second = tiles
        self.layout = self.is_spherical, self.panels, self.parts, self.width
        units = frame.units.amax().expand(self.depth) if self.is_spherical else frame.units
        self.frame = frame.centre.contiguous(), units.contiguous()

        room = rounded_up(self.count, LARGEST_TILE)
        self.packed = self.new_features(room), x.new_empty(room), x.new_empty(room)
        at_once = LARGEST_TILE if x.is_cpu else PACKED_COMPONENTS
        passes.pack_components[(room // at_once,)](
            *(each.contiguous() for each in components),
            *(*self.frame, *self.packed, self.count, self.depth, *self.layout, at_once),
        )

    def new_features(self, rows: int) -> Tensor:
        return self.x.new_empty(rows, self.panels * self.parts * self.width, dtype=torch.float16)

    def score(self, first_row: int, rows: int, *tensors: Any) -> None:
        passes.score_rows[(rounded_up(rows, LARGEST_TILE) // self.first.rows,)](
            *(self.x, *self.frame, *self.packed, *tensors),
            *(first_row, len(self.x), self.count, self.depth, *self.layout),
            **self.first.constants(),
        )

    def _chunk_rows(self) -> int:
        """Whole waves of the first pass."""
        wave = self.target.multiprocessors * self.first.resident * self.first.rows
        room = SCRATCH_BYTES // (2 * self.panels * self.parts * self.width + 8)
        rows = max(room // wave, 1) * wave
        return rounded_up(min(rows, len(self.x)), LARGEST_TILE)

    def partial_sums(self, outside: Tensor | None, densities: Tensor) -> tuple[Tensor, Tensor]:
        x, tile, chunk = self.x, self.second, self._chunk_rows()
        owners = ceil_div(self.count, tile.components)
        slabs = max(self.target.multiprocessors * tile.resident // owners, 1)
        slabs, width = min(slabs, chunk // tile.rows), min(self.width, tile.width)
        features, notes = self.new_features(chunk), (x.new_empty(chunk), x.new_empty(chunk))
        sums = x.new_zeros(slabs, owners * tile.components, self.panels * self.width)
        totals = x.new_zeros(slabs, owners * tile.components, 2)
        for first_row in range(0, len(x), chunk):
            rows = min(chunk, len(x) - first_row)
            self.score(first_row, rows, outside, densities, None, None, features, notes)
            passes.sum_moments[owners, slabs](
                *(features, notes, *self.packed, sums, totals, ceil_div(rows, tile.rows)),
                *(self.is_spherical, self.panels * self.width // width, self.parts, width),
                **tile.constants(),
            )
        return sums, totals


def scores(
    x: Tensor, frame: Frame, components: Components, tf32: bool
) -> tuple[Tensor, Tensor, Tensor]:
    found = x.new_empty(len(x)), x.new_empty(len(x)), x.new_empty(len(x), dtype=torch.int64)
    if len(x):
        with settings.launched_on(x):
            _Passes(x, frame, components, tf32).score(0, len(x), None, *found, None, None)
    return found


def sums(
    x: Tensor, frame: Frame, components: Components, outside: Tensor | None, tf32: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    densities = x.new_empty(len(x))
    with settings.launched_on(x):
        launches = _Passes(x, frame, components, tf32)
        partial = launches.partial_sums(outside, densities)
    whole, totals = (each.sum(0)[: launches.count].double() for each in partial)
    depth, steps = launches.depth, launches.frame[1] / passes.FEATURE_RANGE.value
    if launches.is_spherical:
        second = totals[:, 1:] * (2 * steps[0].square())
    else:
        second = whole[:, launches.width :][:, :depth] * (steps * launches.frame[1])
    return densities, totals[:, 0].clone(), whole[:, :depth] * steps, second


def candidate_distances(queries: Tensor, vectors: Tensor, candidates: Tensor) -> Tensor:
    (count, slots), depth = candidates.shape, queries.shape[1]
    distances = queries.new_empty(count, slots)
    columns = min(padded(depth, 4), CANDIDATE_COLUMNS)
    at_once = CANDIDATE_ELEMENTS // columns
    if distances.numel():
        with settings.launched_on(queries):
            measure_candidates[(count * ceil_div(slots, at_once),)](
                *(queries.contiguous(), vectors.contiguous(), candidates.contiguous(), distances),
                *(slots, len(vectors), depth, at_once, columns),
            )
    return distances
