"""The gather as an operator."""

import torch
from torch import Tensor

from kernelwright.base.errors import BadInput
from kernelwright.ops import settings
from kernelwright.ops.table import pinned, reference
from kernelwright.ops.table.kernels import cuda
from kernelwright.ops.table.layout import Contents, Layout

# A CUDA graph holds only addresses, and PyTorch does not tell when one is destroyed.
_captured: dict[int, tuple[Tensor, ...]] = {}


class OutOfRange(BadInput, IndexError):
    """An index names no row."""


def check_index(index: int, rows: int) -> None:
    if not -rows <= index < rows:
        raise OutOfRange(f"index {index} is out of range for a table of {rows} rows")


def _keep_alive(contents: Contents, strayed: Tensor, is_captured: bool) -> None:
    """The records look after themselves on any stream."""
    if is_captured:
        _captured[strayed.data_ptr()] = *contents, strayed
        return
    stream = torch.cuda.current_stream()
    for tensor in (contents.directory, contents.masks, strayed):
        if tensor.numel():
            tensor.record_stream(stream)


def _empty_rows(
    indices: Tensor, strayed: Tensor, shape: list[int], dtype: torch.dtype, *_: object
) -> Tensor:
    return strayed.new_empty(*indices.shape, *shape[1:], dtype=dtype)


# The tag keeps it out of Inductor's CUDA graphs, so that compiled code raises like eager code.
@torch.library.custom_op(
    "kernelwright::gather_rows", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def gather_rows(
    indices: Tensor,
    strayed: Tensor,
    shape: list[int],
    dtype: torch.dtype,
    stride: int,
    piece_words: int,
    records: Tensor,
    directory: Tensor,
    masks: Tensor,
    longest: int,
    checks: bool,
) -> Tensor:
    """Of a vector of indices. Only the replay of a CUDA graph can set ``strayed``."""
    layout, device = Layout(tuple(shape), dtype, stride, piece_words), strayed.device
    with settings.current(device):
        is_captured = settings.is_capturing(strayed)
        if is_captured and indices.device != device:
            raise BadInput(f"a CUDA graph needs its indices on {device}, not on {indices.device}")
        if checks and len(indices) and not is_captured:
            for index in torch.stack(indices.aminmax()).tolist():
                check_index(index, shape[0])
        out = _empty_rows(indices, strayed, shape, dtype)
        if not out.numel():
            return out
        # Pageable memory is staged at once, while pinned indices might change before they are read.
        is_staged = strayed.is_cuda and indices.is_cpu and not indices.is_pinned()
        indices = indices.to(device, torch.int64, non_blocking=is_staged).contiguous()
        as_bytes = out.view(-1).view(torch.uint8).view(len(indices), -1)
        contents = Contents(records, directory, masks)
        if not settings.has_kernels(device):
            reference.gather(as_bytes, indices, layout, contents)
            return out
        if strayed.is_cuda:
            if not pinned.is_pinned(records):  # a copy, such as those of PyTorch's own checks
                contents = contents._replace(records=records.to(device))
            _keep_alive(contents, strayed, is_captured)
        cuda.gather(
            as_bytes, indices, layout, contents, longest, strayed, settings.target_of(device)
        )
        return out


gather_rows.register_fake(_empty_rows)
