"""The cache in the order of kernels/attention.cuh: [layer, key head, tile, keys or values, ...]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.rounding import ceil_div
from kernelwright.decode.model import Model
from kernelwright.decode.schedule.launch import TILE
from kernelwright.ops.linear.bands import reordered


def new_cache(model: Model, context: int) -> Tensor:
    """Unused positions get a weight of zero, and so must hold nothing that is not finite."""
    shape = model.shape
    size = shape.layers, shape.key_heads, ceil_div(context, TILE), 2, TILE * shape.head_dim
    return torch.zeros(size, dtype=model.dtype, device=model.device)


def store(of_layer: Tensor, keys: Tensor, values: Tensor) -> None:
    """Both are [head, token, channel], from the first position on."""
    keys, values = (F.pad(each, (0, 0, 0, -each.shape[1] % TILE)) for each in (keys, values))
    heads, tiles = len(keys), keys.shape[1] // TILE
    of_layer[:, :tiles, 0] = reordered(
        keys.reshape(heads, tiles, 2, 8, -1, 4, 4),
        "head tile half token chunk quarter channel",
        "head tile chunk token quarter half channel",
    ).flatten(2)
    of_layer[:, :tiles, 1] = reordered(
        values.reshape(heads, tiles, 2, 4, 2, -1, 2, 8),
        "head tile half pair odd chunk upper channel",
        "head tile chunk channel pair half upper odd",
    ).flatten(2)
