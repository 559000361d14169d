"""Users' arrays and numbers on their way in, and results on their way out."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.base.target import device_or_current
from kernelwright.base.tensors import is_strided

Matrix = Tensor | np.ndarray
Device = str | torch.device | None


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Neither the caller's autocast nor its autograd reaches the arithmetic."""
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


@contextlib.contextmanager
def refusals_as_bad_input() -> Iterator[None]:
    """For the checks of NumPy and scikit-learn."""
    try:
        yield
    except ValueError as error:
        raise BadInput(str(error)) from error


def is_dense_and_real(given: Tensor) -> bool:
    return is_strided(given) and not (given.is_complex() or given.is_meta or given.is_quantized)


def as_tensor(matrix: Matrix) -> Tensor:
    """Shares memory where it can. The result is only read."""
    if isinstance(matrix, Tensor):
        return matrix
    if matrix.dtype.kind not in "fiub" or matrix.itemsize > 8:
        with refusals_as_bad_input():
            matrix = matrix.astype(np.float64)
    if not matrix.dtype.isnative or any(s < 0 or s % matrix.itemsize for s in matrix.strides):
        matrix = matrix.astype(matrix.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings(action="ignore"):  # of read-only arrays
        return torch.from_numpy(matrix)


def device_for(asked: Device, given: Any = None) -> torch.device:
    if asked is None and isinstance(given, Tensor) and given.is_cuda:
        return given.device
    return device_or_current(asked)


def returned_like(given: Any, result: Tensor) -> Any:
    """A tensor on the device of a given tensor, and otherwise an array."""
    return result.to(given.device) if isinstance(given, Tensor) else result.cpu().numpy()


def check_count(name: str, count: Any, least: int = 1) -> None:
    is_whole = isinstance(count, (int, np.integer, torch.SymInt)) and not isinstance(count, bool)
    if not is_whole or count < least:
        raise BadInput(f"{name} must be an integer of at least {least}, not {count!r}")
