"""How maps lie in memory. Their last three dimensions are channels, rows and columns.

The host can set a scan's pace, so what follows from sizes and strides alone is remembered.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.base.rounding import rounded_up

VECTOR_BYTES = 16  # what a thread copies at once
Sizes = tuple[int, ...]


def is_channels_last(maps: Tensor) -> bool:
    return maps.stride(-3) == 1 and maps.shape[-3] > 1


def empty_maps(like: Tensor, channels_last: bool) -> Tensor:
    """Channels-last puts all that a pixel has side by side, as a convolution or linear layer."""
    if not channels_last:
        return like.new_empty(like.shape)
    batch, *inner, height, width = like.shape
    return like.new_empty(batch, height, width, *inner).movedim((1, 2), (-2, -1))


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Sizes, channels_last: bool) -> Sizes:
    return empty_maps(torch.empty(shape, device="meta"), channels_last).stride()


def new_maps(
    like: Tensor, channels_last: bool, dtype: torch.dtype | None = None, shape: Sizes | None = None
) -> Tensor:
    """As ``empty_maps``, for sizes that are not symbolic."""
    shape = shape or like.shape
    return like.new_empty_strided(shape, dense_strides(shape, channels_last), dtype=dtype)


def laid_out(maps: Tensor, channels_last: bool, dtype: torch.dtype) -> Tensor:
    return new_maps(maps, channels_last, dtype).copy_(maps)


def has_vectors(maps: Tensor, along: int) -> bool:
    """Whether whole, aligned vectors run along that dimension."""
    is_aligned = maps.data_ptr() % VECTOR_BYTES == 0
    return is_aligned and _runs_of(VECTOR_BYTES // maps.itemsize, along, maps.shape, maps.stride())


@functools.lru_cache(maxsize=1024)
def _runs_of(size: int, along: int, shape: Sizes, strides: Sizes) -> bool:
    steps = [step if count > 1 else 0 for count, step in zip(shape, strides, strict=True)]
    return steps.pop(along) == 1 and not any(each % size for each in (shape[along], *steps))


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
