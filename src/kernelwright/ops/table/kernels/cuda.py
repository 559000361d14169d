"""Launches the templates in ``gather.cuh``."""

import functools
import math

from torch import Tensor

from kernelwright.base.rounding import ceil_div
from kernelwright.base.target import Target
from kernelwright.ops.table.layout import SECTOR_BYTES, Contents, Layout
from kernelwright.ops.templates import headers_beside, kernel_calling
from kernelwright.runtime.cuda_kernel import CudaKernel

# The link is kept full by about 100 kB in flight, which takes 500 short records or more.
WARPS = 8
BLOCKS_PER_MULTIPROCESSOR = 8.0
TURN = 8  # records that a warp looks up at once
LOADS = 4  # that a thread has in flight, of a long record
WARP_LOAD_BYTES = 512
PLAIN_LOADS = 4  # that a thread has in flight
PLAIN_BLOCKS_PER_MULTIPROCESSOR = 2.0
# An H100 translates the addresses of about 1 GB of host memory at once. A miss takes as long as
# 1,300 bytes on the link, so short rows of a larger table are read in the order of their places.
TRANSLATED_BYTES, MISS_BYTES = 2**29, 1300
LEAST_SORTED = 2**14  # for fewer rows, the sort costs what it saves

_PARAMETERS = (
    "char* out, const long long* indices, const long long* order, const char* records,"
    " int* strayed, long long count, long long rows, long long row_bytes"
)
_AS_GATHER = "{out, indices, order, records, strayed, count, rows, row_bytes}"


@functools.cache
def _kernel(
    template: str, parameters: str, arguments: str, warps: int, shared_bytes: int, capability: int
) -> CudaKernel:
    name = f"kernelwright_{template.partition('<')[0]}"
    entry = name, f"{_PARAMETERS}, {parameters}", f"{template}({_AS_GATHER}, {arguments})"
    source = headers_beside(__file__, "gather.cuh")
    return kernel_calling(source, *entry, warps, shared_bytes, capability)


def by_place(indices: Tensor, rows: int) -> Tensor:
    """The positions of ``indices``. Sorting by their upper bits is enough, and quicker."""
    return (indices >> max(rows.bit_length() - 15, 0)).short().argsort()


def _order(indices: Tensor, rows: int, records: Tensor) -> Tensor | None:
    pays = len(indices) >= LEAST_SORTED and TRANSLATED_BYTES < len(records) < MISS_BYTES * rows
    return by_place(indices, rows) if pays else None


def gather_plain(
    out: Tensor,
    indices: Tensor,
    order: Tensor | None,
    layout: Layout,
    records: Tensor,
    strayed: Tensor,
    target: Target,
    loads: int,
    blocks_per_multiprocessor: float,
) -> None:
    aligned, size = math.gcd(layout.row_bytes, 16), math.gcd(layout.stride, 16)
    template = f"gather_plain<{min(aligned, size)}, {WARPS}, {loads}, {size}>"
    kernel = _kernel(template, "long long vectors", "vectors", WARPS, 0, target.capability)
    vectors = layout.stride // size
    blocks = math.ceil(blocks_per_multiprocessor * target.multiprocessors)
    kernel[min(ceil_div(len(indices) * vectors, 32 * WARPS * loads), blocks),](
        *(out, indices, order, records, strayed, len(indices), layout.shape[0], layout.row_bytes),
        vectors,
        num_warps=WARPS,
    )


def gather(
    out: Tensor,
    indices: Tensor,
    layout: Layout,
    contents: Contents,
    longest: int,
    strayed: Tensor,
    target: Target,
) -> None:
    """``indices`` are int64 and contiguous. The ``longest`` record's length is in sectors."""
    records, directory, masks = contents
    order = _order(indices, layout.shape[0], records)
    if not layout.piece_words:
        choice = PLAIN_LOADS, PLAIN_BLOCKS_PER_MULTIPROCESSOR
        gather_plain(out, indices, order, layout, records, strayed, target, *choice)
        return
    slot_bytes = (longest + 1) * SECTOR_BYTES  # fields are read as pairs of words
    warps = min(WARPS, target.shared_bytes // slot_bytes)
    loads = min(LOADS, ceil_div(slot_bytes, WARP_LOAD_BYTES))
    kernel = _kernel(
        f"gather_packed<{math.gcd(layout.row_bytes, 4)}, {warps}, {loads}>",
        "const long long* directory, const unsigned* masks, long long sectors, long long pieces,"
        " long long words, long long group_step, long long slot_bytes, long long turn",
        "{directory, masks, sectors, (int)pieces, (int)words, (int)group_step, (int)slot_bytes},"
        " turn",
        *(warps, warps * slot_bytes, target.capability),
    )
    tasks = len(indices) * layout.pieces
    blocks = math.ceil(BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors)
    turn = min(TURN, ceil_div(tasks, blocks * warps))
    group_step = 3 * layout.piece_words * (len(masks) > 1)
    kernel[min(ceil_div(tasks, warps * turn), blocks),](
        *(out, indices, order, records, strayed, len(indices), layout.shape[0], layout.row_bytes),
        *(directory, masks, len(records) // SECTOR_BYTES, layout.pieces, layout.piece_words),
        *(group_step, slot_bytes, turn),
        num_warps=warps,
    )
