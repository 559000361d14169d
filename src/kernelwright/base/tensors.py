"""A tensor's metadata as a value that can be hashed, stored and sent to a worker."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether a shape and strides describe it, unlike a sparse or a nested one."""
    return tensor.layout == torch.strided and not tensor.is_nested


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tuple(tensor.stride()), dtype_name(tensor.dtype))

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: str) -> "TensorSpec":
        return cls(shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), dtype)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TensorSpec":
        return cls(tuple(fields["shape"]), tuple(fields["strides"]), fields["dtype"])

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> int:
        """Elements of storage from the first that the tensor touches to the last."""
        if self.numel == 0:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return min(self.numel, self.reach) * self.torch_dtype.itemsize

    def empty(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.torch_dtype, device=device)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Draw(NamedTuple):
    """How to make up an input's values."""

    # Normal with a deviation of `number`; classes below it; or true where a key is not past its
    # query, and the opposite if it is 0.
    kind: Literal["normal", "classes", "causal"]
    number: float
    ignored: int | None = None  # a class that stands for no class
    zeros: float = 0.0  # the share of normal values that are pruned
