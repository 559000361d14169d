"""Writes attention as one pass over the keys, with a running softmax."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen.writer import all_of, masked, times, total
from kernelwright.compiler.graph.builder import tensor_of
from kernelwright.compiler.graph.ir import Operand, Value
from kernelwright.compiler.patterns.draft import Draft, Lines, below, flat_offset, pieces
from kernelwright.compiler.patterns.pattern import Choice, Pattern
from kernelwright.compiler.patterns.tail import value_lines
from kernelwright.runtime.program import Program

LOG2_E = math.log2(math.e)
SURVEYED_KEYS = 64  # per program that packs or surveys


class Factor(NamedTuple):
    node: str
    order: list[int]  # the permutation that makes it a factor of a ``matmul``
    spec: TensorSpec  # after that, and broadcast


class Hidden(NamedTuple):
    mask: Operand
    where_true: bool


@dataclass(frozen=True)
class Heads:
    """Values lie on three axes: the heads of all samples, the queries and the keys."""

    q: Factor  # queries by depth
    k: Factor  # depth by keys
    v: Factor  # keys by width
    out: TensorSpec  # queries by width
    out_order: list[int]  # the permutation that makes that the result
    product: Value
    scores: Value  # what the softmax takes, or the weights if there is none
    scale: float | None  # if the scores are just a multiple of the product
    normalises: bool
    hidden: Hidden | None

    @classmethod
    def of(
        cls,
        factors: Sequence[tuple[Node, list[int], Sequence[int]]],
        out: TensorSpec,
        out_order: list[int],
        **fields: Any,
    ) -> "Heads":
        made = []
        for node, order, batch in factors:
            tensor = tensor_of(node).permute(order)
            spec = TensorSpec.of(tensor.expand(*batch, *tensor.shape[-2:]))
            made.append(Factor(node.name, order, spec))
        q, k, v = made
        if q.spec.shape[-1] != k.spec.shape[-2] or k.spec.shape[-1] != v.spec.shape[-2]:
            raise Unsupported("a depth that is broadcast")
        return cls(q, k, v, out, out_order, **fields)

    @property
    def factors(self) -> tuple[Factor, Factor, Factor]:
        return self.q, self.k, self.v

    @property
    def count(self) -> int:
        return math.prod(self.q.spec.shape[:-2])

    @property
    def queries(self) -> int:
        return self.q.spec.shape[-2]

    @property
    def depth(self) -> int:
        return self.q.spec.shape[-1]

    @property
    def keys(self) -> int:
        return self.v.spec.shape[-2]

    @property
    def width(self) -> int:
        return self.v.spec.shape[-1]


@dataclass(frozen=True)
class _Source:
    """A matrix for each head."""

    name: str
    spec: TensorSpec
    is_rounded: bool = False

    def at(self, rows: str, columns: str, blocks: tuple[int, int]) -> tuple[str, str]:
        """A tile's address and its mask. ``blocks`` divide all indices past the tile's."""
        shape, strides = self.spec.shape, self.spec.strides
        indices = f"{rows}[:, None]", f"{columns}[None, :]"
        steps = [f"{index} * {step}" for index, step in zip(indices, strides[-2:], strict=True)]
        head = flat_offset("head", shape[:-2], strides[:-2])
        tests = map(below, indices, shape[-2:], blocks)
        return f"{self.name}_ptr + ({total([head, *steps])})", all_of(tests)

    def load(self, draft: Draft, rows: str, columns: str, blocks: tuple[int, int]) -> str:
        address, mask = self.at(rows, columns, blocks)
        loaded = f"tl.load({address}{masked(mask, '0.0')})"
        return loaded if self.is_rounded else draft.rounded(loaded)

    def store(self, rows: str, columns: str, blocks: tuple[int, int], value: str) -> str:
        address, mask = self.at(rows, columns, blocks)
        return f"tl.store({address}, {value}{masked(mask)})"


class _Kernels:
    def __init__(self, pattern: Pattern, heads: Heads, choice: Choice) -> None:
        self.heads, self.choice = heads, choice
        widest = 32 if pattern.is_strict else 256
        self.depths, self.widths = pieces(heads.depth, widest), pieces(heads.width, widest)
        block = max(choice["keys"], SURVEYED_KEYS)
        self.padded_keys = ceil_div(heads.keys, block) * block
        self.surveys = self.padded_keys // SURVEYED_KEYS
        self.tiles = ceil_div(heads.queries, choice["queries"])
        self.draft = Draft(pattern, choice, heads.count * self.padded_keys * 256)
        self.q, self.k, self.v = (_Source(pattern.names[f.node], f.spec) for f in heads.factors)
        self.hidden = heads.hidden if choice["skip"] else None

    def _pieces(self) -> list[str]:
        lines = [f"d{start} = {self.draft.arange(size, start)}" for start, size in self.depths]
        return lines + [f"w{s} = {self.draft.arange(size, s)}" for s, size in self.widths]

    def prepare(self) -> None:
        """Tensor cores read TF32 only along the depth, so values are packed transposed."""
        draft, heads, keys, block = self.draft, self.heads, self.padded_keys, SURVEYED_KEYS
        body = [
            draft.program_id,
            f"head = program // {self.surveys}",
            f"n = {draft.arange(block, f'program % {self.surveys} * {block}')}",
            *self._pieces(),
        ]
        # Padding may reach past keys that fill whole blocks of this size, and needs a mask then.
        reach = block if keys == ceil_div(heads.keys, block) * block else keys
        for start, size in self.widths:
            body.append(f"v{start} = {self.v.load(draft, 'n', f'w{start}', (reach, size))}")
        if self.hidden:
            draft.allocate("non_finite", TensorSpec.dense((heads.count, self.surveys), "int32"))
            tests = [f'tl.max(tl.where(tl.abs(v{s}) < float("inf"), 0, 1))' for s, _ in self.widths]
            body.append(f"tl.store(non_finite_ptr + program, {' | '.join(tests)})")
        if self.choice["pack"]:
            depth, width = sum(self.depths[-1]), sum(self.widths[-1])
            dtype = draft.pattern.dtype
            k_spec = TensorSpec((heads.count, depth, keys), (depth * keys, 1, depth), dtype)
            v_spec = TensorSpec((heads.count, keys, width), (width * keys, 1, keys), dtype)
            k, v = _Source("packed_keys", k_spec, True), _Source("packed_values", v_spec, True)
            draft.allocate(k.name, k_spec)
            draft.allocate(v.name, v_spec)
            for start, size in self.depths:
                loaded = self.k.load(draft, f"d{start}", "n", (size, reach))
                body.append(k.store(f"d{start}", "n", (1, 1), loaded))
            body += [v.store("n", f"w{start}", (1, 1), f"v{start}") for start, _ in self.widths]
            self.k, self.v = k, v
        jobs = ["rounds keys and values to TF32"] * self.choice["pack"]
        jobs += ["notes where a value is not finite"] * bool(self.hidden)
        draft.launch("prepare", f"It {' and '.join(jobs)}.", body, heads.count * self.surveys)

    def _indices(self, keys: int) -> tuple[list[str], list[str]]:
        heads, indices = self.heads, ["head", "m[:, None]", "n[None, :]"]
        rows = below(indices[1], heads.queries, self.choice["queries"])
        return indices, ["", rows, below(indices[2], heads.keys, keys)]

    def _position(self) -> list[str]:
        """Late queries see the most keys under a causal mask, so they start first."""
        block = self.choice["queries"]
        return [
            self.draft.program_id,
            f"head, tile = program // {self.tiles}, {self.tiles - 1} - program % {self.tiles}",
            f"m = {self.draft.arange(block, times('tile', block))}",
        ]

    def bound(self, hidden: Hidden) -> Lines:
        """Launches a survey of the mask, and returns the lines that read its result."""
        draft, heads, keys = self.draft, self.heads, self.choice["keys"]
        count = heads.count if any(term.axis == 0 for term in hidden.mask.terms) else 1
        draft.allocate("bounds", TensorSpec.dense((count * self.tiles, 2), "int32"))
        block = min(padded(heads.keys), 256)
        indices, tests = self._indices(block)
        lines, mask = value_lines(draft, hidden.mask, {}, indices, tests)
        varies = any(term.axis == 1 for term in hidden.mask.terms)
        seen = all_of([f"~{mask}" if hidden.where_true else mask, tests[1] * varies, tests[2]])
        loop = [
            f"n = {draft.arange(block, 'start')}",
            *lines,
            f"seen = tl.max(tl.where({seen}, 1, 0), 0) > 0",
            f"first = tl.minimum(first, tl.min(tl.where(seen, n, {heads.keys})).to(tl.int32))",
            "last = tl.maximum(last, tl.max(tl.where(seen, n, -1)).to(tl.int32))",
        ]
        body = [
            *self._position(),
            f"first, last = {heads.keys}, -1",
            f"for start in range(0, {heads.keys}, {block}):",
            loop,
            f"tl.store(bounds_ptr + program * 2, first // {keys})",
            f"tl.store(bounds_ptr + program * 2 + 1, (last + {keys}) // {keys})",
        ]
        summary = "Finds the tiles of keys between which a tile of queries sees any."
        draft.launch("bounds", summary, body, count * self.tiles, 8)
        place = f"bounds_ptr + program % {count * self.tiles} * 2"
        flags = f"non_finite_ptr + head * {self.surveys} + survey"
        return [
            "# A hidden value still counts if it is not finite, since zero times it is NaN.",
            f"survey = tl.arange(0, {padded(self.surveys, 1)})",
            f"skips = tl.max(tl.load({flags}, mask=survey < {self.surveys}, other=0)) == 0",
            f"begin = tl.where(skips, tl.load({place}), 0)",
            f"end = tl.where(skips, tl.load({place} + 1), {ceil_div(heads.keys, keys)})",
        ]

    def _weights(self) -> list[str]:
        """From ``product`` to ``weights``, with the sums so far brought to the new peak."""
        draft, heads = self.draft, self.heads
        indices, tests = self._indices(self.choice["keys"])
        is_folded = heads.normalises and heads.scale is not None and 1e-6 < heads.scale <= 1
        lines: list[str] = []
        scores = "product"
        if not is_folded:
            lines, scores = value_lines(
                draft, heads.scores, {heads.product: scores}, indices, tests
            )
        if tests[2]:
            absent = 'float("-inf")' if heads.normalises else "0.0"
            lines.append(f"scores = tl.where({tests[2]}, {scores}, {absent})")
            scores = "scores"
        if not heads.normalises:
            return [*lines, f"weights = {draft.narrowed(scores)}"]
        factor = LOG2_E * (heads.scale if is_folded and heads.scale else 1)
        narrowed = draft.narrowed("powers")
        if draft.pattern.tf32:  # a NaN may be lost here, since the total keeps it
            bits = "(powers.to(tl.int32, bitcast=True) + 0x1000) & -0x2000"
            narrowed = f"({bits}).to(tl.float32, bitcast=True)"
        return [
            *lines,
            f"new_peak = tl.maximum(peak, tl.max({scores}, 1))",
            'shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)',
            # A mask's huge values would overflow, or round the rest away, if scaled first.
            f"powers = tl.exp2(({scores} - shift[:, None]) * {factor!r})",
            f"decay = tl.exp2((peak - shift) * {factor!r})",
            "peak, total = new_peak, total * decay + tl.sum(powers, 1)",
            *(f"acc{start} *= decay[:, None]" for start, _ in self.widths),
            f"weights = {narrowed}",
        ]

    def attend(self) -> None:
        draft, heads = self.draft, self.heads
        queries, keys = self.choice["queries"], self.choice["keys"]
        bounds = [f"begin, end = 0, {ceil_div(heads.keys, keys)}"]
        body = [
            *self._position(),
            *self._pieces(),
            *(self.bound(self.hidden) if self.hidden else bounds),
        ]
        loop = [f"n = {draft.arange(keys, times(draft.index('step'), keys))}"]
        for start, size in self.depths:
            body.append(f"q{start} = {self.q.load(draft, 'm', f'd{start}', (queries, size))}")
            loop.append(f"k{start} = {self.k.load(draft, f'd{start}', 'n', (size, keys))}")
            earlier = "product" if start else None
            loop.append(f"product = {draft.dot(f'q{start}', f'k{start}', earlier)}")
        loop += self._weights()
        draft.allocate("out", draft.pattern.outputs[0])
        out, stores = _Source("out", heads.out), []
        for start, size in self.widths:
            body.append(f"acc{start} = tl.zeros(({queries}, {size}), tl.float32)")
            loop.append(f"v{start} = {self.v.load(draft, 'n', f'w{start}', (keys, size))}")
            loop.append(f"acc{start} = {draft.dot('weights', f'v{start}', f'acc{start}')}")
            result = f"acc{start}" + " * (1.0 / total)[:, None]" * heads.normalises
            stores.append(out.store("m", f"w{start}", (queries, size), result))
        if heads.normalises:
            body.append(f'peak = tl.full(({queries},), float("-inf"), tl.float32)')
            body.append(f"total = tl.zeros(({queries},), tl.float32)")
        body += ["for step in range(begin, end):", loop, *stores]
        summary = "A tile of queries meets the keys a tile at a time, so no score is ever stored."
        programs, warps = heads.count * self.tiles, self.choice["warps"]
        draft.launch("attend", summary, body, programs, warps, self.choice["pipeline"])


def write_attention(pattern: Pattern, heads: Heads, choice: Choice) -> Program:
    kernels = _Kernels(pattern, heads, choice)
    if choice["pack"] or kernels.hidden:
        kernels.prepare()
    kernels.attend()
    return kernels.draft.finish(["out"])
