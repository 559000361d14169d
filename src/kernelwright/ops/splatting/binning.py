"""The operator that lists each tile's splats from front to back.

It sorts the splats by depth, and then their far more numerous entries by tile alone. A key of
16 bits takes a radix sort two passes, where one of tile and depth takes six.
"""

from typing import Any

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.ops import settings
from kernelwright.ops.splatting import records
from kernelwright.ops.splatting.kernels import cuda
from kernelwright.ops.splatting.records import Bins, tile_grid

SHORT_KEYS = 2**16


@torch.library.custom_op(
    "kernelwright::splat_bin", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _binned(
    radii: Tensor,
    means2d: Tensor,
    depths: Tensor,
    colors: Tensor,
    image_ids: Tensor | None,
    images: int,
    width: int,
    height: int,
) -> tuple[Tensor, Tensor, Tensor]:
    splats, (columns, rows) = len(radii), tile_grid(width, height)
    counts, boxes = radii.new_empty(splats), radii.new_empty(splats, 2)
    with settings.current(radii.device):
        if settings.is_capturing(radii):
            raise BadInput("splatting sizes its lists on the host, so no CUDA graph can capture it")
        status = radii.new_zeros(2, dtype=torch.int64)
        given = means2d, radii, colors, image_ids
        sizes = splats, splats // images, colors.shape[1], columns, rows
        cuda.launch(cuda.COUNT_TILES, splats, *given, *sizes, counts, boxes, status)
        torch.sum(counts, 0, out=status[0])
        report = settings.Arriving(status)
        # The card sorts while the host waits for the total.
        order = depths.argsort(stable=True)
        ends = counts[order].cumsum(0, dtype=torch.int32)
    entries, fault = report.waited_for().tolist()
    records.require_finite(not fault)
    records.require_listable(entries)

    tiles = images * rows * columns
    key, bias = (torch.int16, SHORT_KEYS // 2) if tiles < SHORT_KEYS else (torch.int32, 0)
    keys, owners = radii.new_empty(entries, dtype=key), radii.new_empty(entries)
    listing = order, ends, boxes, splats, entries, columns, bias, keys, owners
    cuda.launch(cuda.LIST_TILES, entries, *listing)
    keys, by_tile = keys.sort(stable=True)
    every = torch.arange(-bias, tiles + 1 - bias, dtype=torch.int32, device=keys.device).to(key)
    return owners[by_tile], torch.searchsorted(keys, every, out_int32=True), counts


@_binned.register_fake
def _(radii: Tensor, *given: Any) -> tuple[Tensor, ...]:
    images, (columns, rows) = given[-3], tile_grid(*given[-2:])
    sizes = torch.library.get_ctx().new_dynamic_size(), images * rows * columns + 1, radii.shape[0]
    return tuple(map(radii.new_empty, sizes))


def binned(
    radii: Tensor,
    means2d: Tensor,
    depths: Tensor,
    colors: Tensor,
    image_ids: Tensor | None,
    images: int,
    width: int,
    height: int,
) -> Bins:
    splats = radii, means2d.detach(), depths.detach(), colors.detach()
    return Bins(*_binned(*splats, image_ids, images, width, height))
