"""The bytes that exact attention moves, counted from its shapes."""

from dataclasses import dataclass

from torch import Tensor

from kernelwright.base.rounding import ceil_div
from kernelwright.base.target import Target
from kernelwright.base.tensors import TensorSpec
from kernelwright.ops.attention import dense
from kernelwright.ops.attention.problems import Dense

SCORE_PASSES = 4  # the scores are written and read, and so are the weights


@dataclass(frozen=True)
class Traffic:
    compulsory: int  # each input that matters read once, and the result written
    tiled: int  # what our kernel's programs read and write, much of which the L2 cache serves
    materialized: int  # if scores and weights were arrays

    def __str__(self) -> str:
        lines = (
            f"{name:<12} {size / 1e6:>12,.1f} MB {size / max(self.compulsory, 1):>8.1f}x"
            for name, size in vars(self).items()
        )
        return "\n".join(lines)


def traffic_of(problem: Dense, mask: Tensor | None, target: Target) -> Traffic:
    if problem.is_empty:
        return Traffic(0, 0, 0)
    size, streams = problem.dtype.itemsize, problem.batch * problem.key_heads
    vectors = problem.rows * problem.group
    token_bytes = (
        problem.depth + problem.width
    ) * size  # a query and its result, or a key and value
    mask_bytes = 0 if mask is None else TensorSpec.of(mask).nbytes

    def once_each(keys: int) -> int:
        return (vectors + streams * keys) * token_bytes + mask_bytes

    compulsory = once_each(min(problem.keys, problem.queries + problem.reach))
    materialized = once_each(problem.keys) + SCORE_PASSES * vectors * problem.keys * size

    choice = dense.choice_for(problem, target)
    together = 1 if choice["tma"] else problem.group  # heads in one tile
    tiled, packed = vectors * token_bytes, problem.queries * together
    for first in range(0, packed, choice["rows"]):
        rows = min(choice["rows"], packed - first)
        seen = max((first + rows - 1) // together + problem.reach + 1, 0)
        keys = min(ceil_div(seen, choice["keys"]) * choice["keys"], problem.keys)
        tiled += vectors // packed * keys * (token_bytes + rows * problem.mask_bytes)
    if (splits := choice.get("splits", 1)) > 1:
        part_bytes = (problem.width + 2) * max(size, 4)
        tiled += vectors * ((splits - 1) * problem.depth * size + 2 * splits * part_bytes)
    return Traffic(compulsory, tiled, materialized)
