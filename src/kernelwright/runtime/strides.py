"""Gives a tensor the strides that a kernel was written for.

This file needs only torch: every export includes it, and a judged kernel imports no Dynamo for it.
"""

from collections.abc import Sequence

import torch


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    actual = tensor.stride()
    if actual == strides or all(
        a == b or size == 1 for size, a, b in zip(tensor.shape, actual, strides, strict=True)
    ):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if step else 1) for step in strides)  # a broadcast cannot be written
    copy[once] = tensor[once]
    return copy
