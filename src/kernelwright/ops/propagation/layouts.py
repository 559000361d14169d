"""How maps lie in memory. Their last three dimensions are channels, rows and columns."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.rounding import rounded_up

VECTOR_BYTES = 16  # what a thread copies at once


def is_channels_last(maps: Tensor) -> bool:
    return maps.stride(-3) == 1 and maps.shape[-3] > 1


def new_maps(like: Tensor, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Channels-last puts all that a pixel has side by side, as a convolution or linear layer."""
    if not channels_last:
        return like.new_empty(like.shape, dtype=dtype)
    batch, *inner, height, width = like.shape
    return like.new_empty(batch, height, width, *inner, dtype=dtype).movedim((1, 2), (-2, -1))


def laid_out(maps: Tensor, channels_last: bool, dtype: torch.dtype) -> Tensor:
    return new_maps(maps, channels_last, dtype).copy_(maps)


def has_vectors(maps: Tensor, along: int) -> bool:
    """Whether whole, aligned vectors run along that dimension."""
    size = VECTOR_BYTES // maps.itemsize
    strides = [
        step if count > 1 else 0 for count, step in zip(maps.shape, maps.stride(), strict=True)
    ]
    return (
        strides.pop(along) == 1
        and not any(each % size for each in (maps.shape[along], *strides))
        and maps.data_ptr() % VECTOR_BYTES == 0
    )


def among_whole_vectors(maps: Tensor) -> Tensor:
    """The same tensor, or a copy, such that the vector around any of its values may be read."""
    storage = maps.untyped_storage()
    if storage.data_ptr() % VECTOR_BYTES == storage.nbytes() % VECTOR_BYTES == 0:
        return maps
    room = maps.new_empty(rounded_up(maps.numel(), VECTOR_BYTES))
    return room[: maps.numel()].view(maps.shape).copy_(maps)


def with_channel_vectors(maps: Tensor) -> Tensor:
    """The same tensor, or a channels-last copy whose last vector is filled up with zeros."""
    if has_vectors(maps, -3):
        return maps
    if missing := -maps.shape[-3] % (VECTOR_BYTES // maps.itemsize):
        maps = F.pad(maps, (0, 0, 0, 0, 0, missing))
    return laid_out(maps, True, maps.dtype)
