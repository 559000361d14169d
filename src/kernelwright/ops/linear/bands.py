"""The order in which a warp reads a weight, which all layouts share. See kernels/stream.cuh."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

BAND = 32  # rows of a record
UNIT = 16  # bytes; every record is a whole number of them
CHUNK = 2**24  # weights that are packed at once, which bounds the memory that it takes


def reordered(tensor: Tensor, given: str, wanted: str) -> Tensor:
    """Permutes dimensions that are named by words."""
    return tensor.permute([given.split().index(name) for name in wanted.split()])


# A lane is a row of its eighth and a quarter of the step's columns.
_MATRIX = "band tile half row step quarter column"
_LANES = "band step tile half row quarter column"


def by_lanes(matrix: Tensor, columns: int) -> Tensor:
    """As [record, tile, half, lane, column], padded with zeros. A step has ``columns``."""
    matrix = F.pad(matrix, (0, -matrix.shape[1] % columns, 0, -len(matrix) % BAND))
    split = matrix.reshape(len(matrix) // BAND, 2, 2, 8, -1, 4, columns // 4)
    return reordered(split, _MATRIX, _LANES).reshape(-1, 2, 2, 32, columns // 4)


def by_rows(lanes: Tensor, steps: int) -> Tensor:
    """The padded matrix again."""
    split = lanes.reshape(-1, steps, 2, 2, 8, 4, lanes.shape[-1])
    return reordered(split, _LANES, _MATRIX).reshape(len(split) * BAND, -1)


def in_chunks(
    function: Callable[..., Sequence[Tensor]], *matrices: Tensor, columns: int, rows: int = BAND
) -> list[Tensor]:
    """The function's results on a few bands at a time, joined. A band is so many ``rows``."""
    rows *= max(CHUNK // (BAND * columns), 1)
    parts = [function(*each) for each in zip(*(m.split(rows) for m in matrices), strict=True)]
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def joined_bits(fields: Tensor, shifts: Sequence[int], dtype: torch.dtype) -> Tensor:
    """One number from the last dimension."""
    amounts = torch.tensor(shifts, dtype=dtype, device=fields.device)
    return (fields.to(dtype) << amounts).sum(-1, dtype=dtype)


def split_bits(numbers: Tensor, shifts: Sequence[int], width: int) -> Tensor:
    amounts = torch.tensor(shifts, dtype=numbers.dtype, device=numbers.device)
    return numbers[..., None] >> amounts & (1 << width) - 1
