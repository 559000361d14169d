"""The tiled matrix product that several patterns start with."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.target import Target
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen.writer import all_of, masked, times, total
from kernelwright.compiler.graph.anchors import PRODUCTS
from kernelwright.compiler.graph.builder import arguments, operation, tensor_of
from kernelwright.compiler.patterns.draft import Draft, Lines, below, flat_offset
from kernelwright.compiler.patterns.pattern import Choice, Pattern

TILE_KNOBS = ("rows", "columns", "depth", "warps", "pipeline", "pack")
GROUPED_ROW_TILES = 8  # programs that run together share this many, and so find them in L2
PACK_BLOCK = 64


@dataclass(frozen=True)
class Matrix:
    """A factor: a tensor whose last dimension is the depth, and whose others are flattened."""

    name: str
    spec: TensorSpec
    start: int = 0  # offset of its first element
    is_rounded: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.spec.shape[:-1])

    @property
    def depth(self) -> int:
        return self.spec.shape[-1]

    def load(self, draft: Draft, row: str, k: str, *conditions: str) -> str:
        rows = flat_offset(row, self.spec.shape[:-1], self.spec.strides[:-1])
        # A single row, or a broadcast depth, must still give a whole tile.
        steps = times(k, self.spec.strides[-1]) if self.spec.strides[-1] else f"{k} * 0"
        offsets = total([rows if rows != "0" else f"{row} * 0", steps, self.start])
        loaded = f"tl.load({self.name}_ptr + ({offsets}){masked(all_of(conditions), '0.0')})"
        return loaded if self.is_rounded else draft.rounded(loaded)


@dataclass(frozen=True)
class Linear:
    """A product of rows with one matrix. Its factors bear the names of their nodes."""

    x: Matrix
    weight: Matrix  # a row for each column of the result

    def inputs_of(self, pattern: Pattern) -> "Linear":
        """With the names of the pattern's inputs."""
        x, weight = (replace(m, name=pattern.names[m.name]) for m in (self.x, self.weight))
        return Linear(x, weight)


def linear_factors(node: Node) -> tuple[Node, Node, Linear]:
    """The nodes of the input and the weight, and what is made of them."""
    if operation(node) not in ("linear", "matmul", "mm", "addmm"):
        raise Unsupported("not a linear layer")
    x, weight = (getattr(arguments(node), field) for field in PRODUCTS[operation(node)][:2])
    if tensor_of(weight).dim() != 2 or not tensor_of(node).is_floating_point():
        raise Unsupported("not a linear layer")
    if any(tensor_of(arg).dtype != tensor_of(node).dtype for arg in node.all_input_nodes):
        raise Unsupported("operands of different dtypes")
    matrix = tensor_of(weight) if operation(node) == "linear" else tensor_of(weight).mT
    factors = (
        Matrix(x.name, TensorSpec.of(tensor_of(x))),
        Matrix(weight.name, TensorSpec.of(matrix)),
    )
    return x, weight, Linear(*factors)


def stored(draft: Draft, value: str, n: str, tests: Sequence[str], out: str = "out") -> str:
    """Writes a tile of a result, whose rows are ``m``."""
    spec = draft.specs[out]
    rows = flat_offset("m", spec.shape[:-1], spec.strides[:-1])
    offsets = total([rows if rows != "0" else "m * 0", f"{n} * {spec.strides[-1]}"])
    return f"tl.store({out}_ptr + ({offsets}), {value}{masked(all_of(tests))})"


def packed(draft: Draft, matrix: Matrix) -> Matrix:
    """A rounded copy with the depth contiguous, which tensor cores can read as it arrives."""
    name, count, depth = draft.names.fresh(f"packed_{matrix.name}"), matrix.count, matrix.depth
    draft.allocate(name, TensorSpec.dense((count, depth), matrix.spec.dtype))
    across = ceil_div(depth, PACK_BLOCK)
    tests = below("row", count, PACK_BLOCK), below("k", depth, PACK_BLOCK)
    body = [
        draft.program_id,
        f"row = ({draft.arange(PACK_BLOCK, f'program // {across} * {PACK_BLOCK}')})[:, None]",
        f"k = ({draft.arange(PACK_BLOCK, f'program % {across} * {PACK_BLOCK}')})[None, :]",
        f"values = {matrix.load(draft, 'row', 'k', *tests)}",
        f"tl.store({name}_ptr + (row * {depth} + k), values{masked(all_of(tests))})",
    ]
    programs = ceil_div(count, PACK_BLOCK) * across
    draft.launch(name, "Rounds a factor to TF32.", body, programs)
    return Matrix(name, draft.specs[name], is_rounded=True)


def tile_indices(draft: Draft, rows: int, columns: int, tile: Choice) -> tuple[list[str], int]:
    """Lines that set the column ``m`` and the row ``n`` of indices, and the number of programs."""
    down, across = ceil_div(rows, tile["rows"]), ceil_div(columns, tile["columns"])
    group = min(GROUPED_ROW_TILES, down)
    top = f"program // {group * across} * {group}"
    height = f"tl.minimum({down} - top, {group})" if down % group else group
    lines = [
        draft.program_id,
        f"top = {top}",
        f"height = {height}",
        f"row_tile = top + program % {group * across} % height",
        f"column_tile = program % {group * across} // height",
        f"m = ({draft.arange(tile['rows'], times('row_tile', tile['rows']))})[:, None]",
        f"n = ({draft.arange(tile['columns'], times('column_tile', tile['columns']))})[None, :]",
    ]
    return lines, down * across


def awaits(draft: Draft, left: Matrix, accumulators: Iterable[str]) -> list[str]:
    """The last lines of a loop, if its left factor is rounded in registers."""
    is_rounded_here = draft.pattern.tf32 and not left.is_rounded
    return [f"{acc} = awaited({acc})" for acc in accumulators if is_rounded_here]


def product_loop(
    draft: Draft, x: Matrix, weights: Mapping[str, Matrix], columns: int, tile: Choice
) -> Lines:
    """Sets an accumulator of each name in ``weights`` to that weight's product with ``x``."""
    step, shape = tile["depth"], (tile["rows"], tile["columns"])
    rows_test, columns_test = below("m", x.count, shape[0]), below("n", columns, shape[1])
    across, down = below("k[None, :]", x.depth, step), below("k[:, None]", x.depth, step)
    body = [
        f"k = {draft.arange(step, 'start')}",
        f"left = {x.load(draft, 'm', 'k[None, :]', rows_test, across)}",
    ]
    for acc, weight in weights.items():
        body.append(f"{acc}_factor = {weight.load(draft, 'n', 'k[:, None]', columns_test, down)}")
    body += [f"{acc} = {draft.dot('left', f'{acc}_factor', acc)}" for acc in weights]
    body += awaits(draft, x, weights)
    zeros = [f"{acc} = tl.zeros({shape}, tl.float32)" for acc in weights]
    return [*zeros, f"for start in range(0, {x.depth}, {step}):", body]


def tile_choices(
    pattern: Pattern, target: Target, shape: tuple[int, int, int], accumulators: int
) -> list[Choice]:
    """For rows, columns and depth. Large tiles come first, as long as they fill the card."""
    rows, columns, depth = shape
    size = 4 if pattern.dtype == "float32" else 2
    # Rows, columns of all accumulators together, bytes along the depth, warps and stages.
    tiles = [(128, 256, 128, 8, 3), (128, 256, 128, 8, 4), (128, 128, 128, 8, 4)]
    tiles += [(128, 128, 128, 4, 3), (64, 256, 128, 4, 4), (64, 128, 128, 4, 4)]
    tiles += [(64, 64, 256, 4, 4), (64, 64, 128, 4, 5), (64, 32, 256, 4, 4)]
    tiles += [(32, 64, 512, 4, 4), (16, 32, 512, 2, 4)]
    if pattern.is_strict:
        tiles = [(128, 128, 64, 8, 3), (64, 128, 64, 4, 3), (64, 64, 64, 4, 3), (32, 32, 128, 4, 3)]
    # Packing costs a pass over both factors, which many tiles must share.
    packs = [0] if not pattern.tf32 else [1, 0] if min(rows, columns) >= 512 else [0]
    found: dict[tuple[int, ...], float] = {}
    for height, width, step, warps, stages in tiles:
        height, width = min(height, padded(rows)), min(width // accumulators, padded(columns))
        step, wide = min(step // size, padded(depth)), width * accumulators
        if stages * (height + wide) * step * size > target.shared_bytes:
            continue
        programs = ceil_div(rows, height) * ceil_div(columns, width)
        waves = ceil_div(programs, target.multiprocessors)
        cost = waves * (height * wide + 64 * (height + wide))  # products, and loads
        for pack in packs:
            knobs = (height, width, step, warps if height * wide > 8192 else min(warps, 4))
            found.setdefault((*knobs, stages, pack), cost * (1 if pack == packs[0] else 1.2))
    ranked = sorted(found, key=found.__getitem__)
    return [dict(zip(TILE_KNOBS, knobs, strict=True)) for knobs in ranked]
