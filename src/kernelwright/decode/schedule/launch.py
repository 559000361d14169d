"""A block's warps and shared memory, and how weights are cut into the pages of its ring."""

from dataclasses import dataclass
from typing import NamedTuple

from kernelwright.base.errors import BadInput
from kernelwright.base.rounding import ceil_div, rounded_up
from kernelwright.decode.schedule.step import ATTENTION, DENSE, PRODUCT, Operation, Shape
from kernelwright.ops.linear.bands import BAND
from kernelwright.ops.linear.formats import GROUP, INT8, NVFP4
from kernelwright.ops.linear.quantized_layouts import NVFP4_BYTES, NVFP4_COLUMNS

PERSISTENT, GRAPH = RUNTIMES = "persistent", "graph"
TILE = 16  # tokens whose keys and values lie together in the cache
WARP_BYTES = 512  # that a warp loads from shared memory at once
MOST_SUMS = 2048  # partial sums of a task: one for each row of each page
MOST_SPLITS = 32  # a lane merges each
BARRIER_BYTES = 1024  # two barriers for each page, and a sum of squares for each warp
MOST_PAGES, MOST_WARPS = 56, 16
_PADDING = {DENSE: 8, INT8: GROUP, NVFP4: NVFP4_COLUMNS}  # columns


class Paging(NamedTuple):
    rows: int  # of a page
    chunks: int  # pages that those rows take


@dataclass(frozen=True)
class Launch:
    """Loaders fill a ring of pages in order, and each page is one warp's to compute."""

    runtime: str
    warps: int  # that compute
    depth: int  # pages for each of them
    loaders: int  # further warps
    flight: int  # pages that a loader may have asked for and not yet got; 0 for any number
    page_bytes: int
    page_rows: int  # of a row-major weight

    @property
    def pages(self) -> int:
        return self.warps * self.depth

    def flaws(self, shape: Shape) -> list[str]:
        """Beyond these, the ring's own protocol is right for any tasks."""
        most_pages = f"the ring holds 1 to {MOST_PAGES} pages"
        ranges = {
            f"runtime must be {' or '.join(RUNTIMES)}": self.runtime in RUNTIMES,
            f"warps must be 1 to {MOST_WARPS}": 1 <= self.warps <= MOST_WARPS,
            most_pages: self.depth >= 1 and self.pages <= MOST_PAGES,
            "loaders must be 1, 2 or 4": self.loaders in (1, 2, 4),
            "page_rows must be 2 or 4": self.page_rows in (2, 4),
        }
        if not all(ranges.values()):
            return [rule for rule, holds in ranges.items() if not holds]
        # A barrier's parity tells two laps apart only for a warp that has seen every lap.
        rules = {
            "the pages must divide among the loaders": self.pages % self.loaders == 0,
            "flight must be under a loader's pages": 0 <= self.flight < self.pages // self.loaders,
            f"a page holds a multiple of {WARP_BYTES} bytes of each row, and at most 32 KiB": (
                self.page_bytes % (WARP_BYTES * self.page_rows) == 0 and self.page_bytes <= 2**15
            ),
            f"a page must hold the keys and values of {TILE} tokens, and a record of NVFP4": (
                self.page_bytes >= max(tile_bytes(shape), NVFP4_BYTES)
            ),
        }
        return [rule for rule, holds in rules.items() if not holds]

    def paging(self, product: Operation) -> Paging:
        columns = _padded_columns(product.columns, product.weights)
        if product.weights == NVFP4:
            return Paging(BAND, ceil_div(columns // NVFP4_COLUMNS, self.page_bytes // NVFP4_BYTES))
        size = columns * (2 if product.weights == DENSE else 1)
        return Paging(self.page_rows, ceil_div(size, self.page_bytes // self.page_rows))

    def most_units(self, operation: Operation) -> int:
        """Of one task. A thread finishes each of a product's rows."""
        if operation.kind != PRODUCT:
            return 1 if operation.kind == ATTENTION else operation.units
        rows, chunks = self.paging(operation)
        return min(32 * self.warps, MOST_SUMS // (chunks * operation.matrices)) // rows * rows

    def page_tokens(self, shape: Shape) -> int:
        return self.page_bytes // tile_bytes(shape) * TILE

    def scratch_bytes(self, shape: Shape) -> int:
        """A product's sums and input, or attention's vectors and each warp's result."""
        widest = max(shape.hidden, shape.intermediate, shape.heads * shape.head_dim)
        inputs = _input_bytes(widest, shape.weights), _input_bytes(shape.hidden, shape.head_weights)
        results = self.warps * shape.bundle * (shape.head_dim + 4) * 4
        attention = (shape.bundle + 2) * shape.head_dim * 2 + results
        return rounded_up(max(4 * MOST_SUMS + max(inputs), attention), 128)

    def shared_bytes(self, shape: Shape) -> int:
        return BARRIER_BYTES + self.scratch_bytes(shape) + self.pages * self.page_bytes


def check_runtime(runtime: str | None) -> None:
    if runtime not in (None, *RUNTIMES):
        raise BadInput(f"runtime must be {' or '.join(RUNTIMES)}, not {runtime!r}")


def _padded_columns(columns: int, weights: str) -> int:
    return rounded_up(columns, _PADDING[weights])


def tile_bytes(shape: Shape) -> int:
    return 2 * TILE * shape.head_dim * 2


def _input_bytes(columns: int, weights: str) -> int:
    """In 16 bits. For INT8 they are integers, with a scale for each 16."""
    return _padded_columns(columns, weights) * (9 if weights == INT8 else 8) // 4
