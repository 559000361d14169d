"""What one decode step computes: operations, each of which fills a buffer of its own name.

A schedule only cuts these into tasks and places them. It cannot say what a task reads, so one that
covers every operation without a race computes the model.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

DENSE = "dense"  # as a weight's format: the model's own type
EMBEDDING, PRODUCT, ATTENTION, MERGE = "embedding", "product", "attention", "merge"  # kinds
LOGITS = "logits"
MOST_BUNDLED = 8  # query heads; they are the columns of a tensor-core instruction


@dataclass(frozen=True)
class Shape:
    """All of a model that a schedule depends on."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_dim: int
    vocabulary: int
    dtype: str = "bfloat16"
    weights: str = DENSE
    head_weights: str = DENSE

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def bundle(self) -> int:
        """Query heads that one task attends for. They share a key head."""
        return max(size for size in range(1, MOST_BUNDLED + 1) if self.group % size == 0)

    @property
    def bundles(self) -> int:
        return self.heads // self.bundle


class Access(NamedTuple):
    """Of float32 values."""

    buffer: str
    begin: int
    end: int


@dataclass(frozen=True)
class Operation:
    """A task computes some of its ``units``, each of which is ``width`` values of its buffer.

    | Kind      | A unit                          | ``sources``                          |
    | embedding | the token's row                 |                                      |
    | product   | a row                           | its input, and perhaps the residual  |
    | attention | a bundle over a split of keys   | queries, keys and values             |
    | merge     | a head                          | attention's partial results          |
    """

    name: str
    kind: str
    units: int
    width: int = 1
    sources: tuple[str, ...] = ()
    columns: int = 0  # this and the following are a product's
    matrices: int = 1  # with two, the first is a SiLU gate
    weights: str = DENSE

    @property
    def role(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def layer(self) -> int:
        return int(self.name.partition(".")[0])

    @property
    def size(self) -> int:
        return self.units * self.width


class Step:
    """Attention's keys are dealt out to so many ``splits``, a page at a time.

    The cache is no buffer: a step reads only earlier positions, and writes only its own.
    """

    def __init__(self, shape: Shape, splits: int) -> None:
        self.shape, self.splits = shape, splits
        found = [Operation(EMBEDDING, EMBEDDING, 1, shape.hidden)]
        for layer in range(shape.layers):
            found += self._layer(f"{layer}.", found[-1].name)
        last = (found[-1].name,), shape.hidden, 1, shape.head_weights
        found.append(Operation(LOGITS, PRODUCT, shape.vocabulary, 1, *last))
        self.operations = {each.name: each for each in found}  # in a running order

    def _layer(self, prefix: str, stream: str) -> list[Operation]:
        shape, (q, k, v) = self.shape, (prefix + role for role in "qkv")
        queries, keys = shape.heads * shape.head_dim, shape.key_heads * shape.head_dim
        # Each head's weighted mean of values, and then the logarithms of their total weights.
        partial = shape.bundle * shape.head_dim + MOST_BUNDLED

        def product(role: str, rows: int, columns: int, *sources: str, count: int = 1) -> Operation:
            given = sources, columns, count, shape.weights
            return Operation(prefix + role, PRODUCT, rows, 1, *given)

        return [
            product("q", queries, shape.hidden, stream),
            product("k", keys, shape.hidden, stream),
            product("v", keys, shape.hidden, stream),
            Operation(
                prefix + ATTENTION, ATTENTION, shape.bundles * self.splits, partial, (q, k, v)
            ),
            Operation(prefix + MERGE, MERGE, shape.heads, shape.head_dim, (prefix + ATTENTION,)),
            product("output", shape.hidden, queries, prefix + MERGE, stream),
            product("gated", shape.intermediate, shape.hidden, prefix + "output", count=2),
            product("down", shape.hidden, shape.intermediate, prefix + "gated", prefix + "output"),
        ]

    def reads(self, operation: Operation, first: int, count: int) -> list[Access]:
        shape, sources = self.shape, operation.sources
        if operation.kind == PRODUCT:
            residual = [Access(name, first, first + count) for name in sources[1:]]
            return [Access(sources[0], 0, operation.columns), *residual]
        if operation.kind == ATTENTION:
            head = first // self.splits * shape.bundle
            query, key = head * shape.head_dim, head // shape.group * shape.head_dim
            own = [Access(name, key, key + shape.head_dim) for name in sources[1:]]
            return [Access(sources[0], query, query + shape.bundle * shape.head_dim), *own]
        if operation.kind == MERGE:
            size = self.splits * self.operations[sources[0]].width
            begin, last = first // shape.bundle, (first + count - 1) // shape.bundle
            return [Access(sources[0], begin * size, (last + 1) * size)]
        return []


step_of = functools.lru_cache(maxsize=64)(Step)
