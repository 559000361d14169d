"""Seeded PyTorch programs: single operators, fused chains and random graphs."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

OPERATORS = {"single": (1, 1), "chain": (2, 3), "graph": (4, 8)}  # by level: fewest and most
LONGEST_ROW = 4096  # that one program holds
Shape = tuple[int, ...]
_UNARY = (
    *(torch.relu, torch.sigmoid, torch.tanh, torch.abs, torch.neg, torch.square, torch.erf),
    *(torch.sin, torch.cos, F.silu, F.gelu, F.hardswish, F.softplus),
)
_WITH_NUMBER: tuple[Callable[[Tensor, float], Tensor], ...] = (
    *(torch.add, torch.sub, torch.mul, torch.clamp_max),
    lambda x, number: F.leaky_relu(x, round(number / 10, 3)),
    lambda x, number: F.hardtanh(x, -number, number),
)
_BINARY = torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum
_NUMBERS = 0.25, 0.3, 0.5, 0.75, 1.5, 2.0, 2.5, 3.0, 4.0
# Each with how many vectors it takes.
_ALONG_ROWS: tuple[tuple[Callable[..., Tensor], int], ...] = (
    (lambda x: x.softmax(-1), 0),
    (lambda x: x.log_softmax(-1), 0),
    (lambda x: x - x.mean(-1, keepdim=True), 0),
    (lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias), 2),
    (lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-5), 1),
)
_REDUCTIONS = torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp, torch.var


class _Step(NamedTuple):
    function: Callable[..., Tensor]
    reads: tuple[int, ...]  # earlier values
    numbers: tuple[Any, ...] = ()


class Drawn(torch.nn.Module):
    """Every value is used, and the last is the result."""

    def __init__(self, family: str, level: str, elements: int, rng: random.Random) -> None:
        super().__init__()
        self._rng, self._branches = rng, level == "graph"
        self._values: list[_Step | Shape] = []  # an input is its shape
        self._like_result: list[int] = []
        count, special = rng.randint(*OPERATORS[level]), None
        if family == "products":
            self._shape, count = self._product(elements), count - 1
        else:
            self._shape = self._sizes(elements, rng.randint(1 + (family == "rows"), 3))
            self._like_result.append(self._input(self._shape))
        if count and (family == "rows" or (family == "products" and rng.random() < 0.3)):
            special = rng.randrange(count)
        for number in range(count):
            step = self._row_step(number == count - 1) if number == special else self._pointwise()
            self._add(step)

    @property
    def shapes(self) -> list[Shape]:
        return [each for each in self._values if not isinstance(each, _Step)]

    def forward(self, *inputs: Tensor) -> Tensor:
        given, values = iter(inputs), list[Tensor]()
        for each in self._values:
            if isinstance(each, _Step):
                values.append(each.function(*(values[at] for at in each.reads), *each.numbers))
            else:
                values.append(next(given))
        return values[-1]

    def _input(self, shape: Sequence[int]) -> int:
        self._values.append(tuple(shape))
        return len(self._values) - 1

    def _add(self, step: _Step) -> None:
        self._values.append(step)
        self._like_result.append(len(self._values) - 1)

    def _sizes(self, elements: float, rank: int) -> Shape:
        """Most are no multiple of a tile, so that a kernel without its masks is wrong."""
        side = elements ** (1 / rank)
        sizes = [max(round(side * self._rng.uniform(0.7, 1.4)), 2) for _ in range(rank)]
        return (*sizes[:-1], min(sizes[-1], LONGEST_ROW) if rank > 1 else sizes[-1])

    def _product(self, elements: int) -> Shape:
        rng, (rows, columns) = self._rng, self._sizes(elements, 2)
        depth, kind = 8 * math.ceil(self._sizes(elements, 2)[0] / 8), rng.randrange(4)
        function: Callable[..., Tensor] = F.linear if kind else torch.matmul
        shapes: list[Shape] = [(rows, depth), (columns, depth) if kind else (depth, columns)]
        if (rank := kind - 1) > 0:
            inputs, columns, size = map(rng.choice, ([3, 8, 16, 32], [16, 32], [1, 3]))
            image = [side + size for side in self._sizes(elements / columns / 2, rank)]
            shapes = [(2, inputs, *image), (columns, inputs, *[size] * rank)]
            function = getattr(F, f"conv{rank}d")
        shapes += [(columns,)] * (kind > 0 and rng.random() < 0.7)
        self._add(_Step(function, tuple(map(self._input, shapes))))
        return tuple(function(*(torch.empty(each, device="meta") for each in shapes)).shape)

    def _pointwise(self) -> _Step:
        rng, (*earlier, last) = self._rng, self._like_result
        kind = rng.random()
        if kind < (0.45 if self._branches else 0.2):
            is_known = self._branches and earlier and rng.random() < 0.7
            other = rng.choice(earlier) if is_known else self._input(self._shape)
            return _Step(rng.choice(_BINARY), (last, other))
        if kind < 0.75:
            return _Step(rng.choice(_UNARY), (last,))
        return _Step(rng.choice(_WITH_NUMBER), (last,), (rng.choice(_NUMBERS),))

    def _row_step(self, is_last: bool) -> _Step:
        rng, last = self._rng, self._like_result[-1]
        if is_last and rng.random() < 0.5:
            return _Step(rng.choice(_REDUCTIONS), (last,), (-1,))
        function, vectors = rng.choice(_ALONG_ROWS)
        return _Step(function, (last, *(self._input(self._shape[-1:]) for _ in range(vectors))))
