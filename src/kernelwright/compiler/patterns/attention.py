"""Attention that is written as two products, with pointwise work and a softmax between them."""

import itertools
import math
import re
from dataclasses import dataclass

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.tensors import Draw, TensorSpec
from kernelwright.compiler.graph.anchors import PRODUCTS
from kernelwright.compiler.graph.builder import apply, arguments, operation, tensor_of
from kernelwright.compiler.graph.ir import Map, Operand, Value, ancestry
from kernelwright.compiler.graph.lowering import PERMUTES, permutation
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.attention_kernels import Heads, Hidden, write_attention
from kernelwright.compiler.patterns.pattern import Choice, Pattern, cut
from kernelwright.compiler.patterns.tail import Tail, is_passive
from kernelwright.runtime.program import Program

WIDEST_HEAD = 256
_BATCHED_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
# Queries, keys, warps and stages, in the order that suits large problems.
_TILES = [(128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 3), (128, 64, 4, 3), (128, 64, 8, 2)]
_TILES += [(128, 32, 8, 3), (64, 128, 4, 2), (64, 64, 4, 2), (64, 32, 4, 2), (32, 32, 4, 2)]
_STRICT_TILES = [(64, 32, 8, 2), (32, 32, 4, 2), (64, 16, 4, 2), (16, 16, 4, 2)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Pattern):
    kind = "attention"
    knobs = ("queries", "keys", "warps", "pipeline", "pack", "skip")
    heads: Heads
    is_plain: bool  # its factors and all between them have the same leading dimensions

    @property
    def products(self) -> int:
        return self.elements * (self.heads.depth + self.heads.width)

    @property
    def elements(self) -> int:
        return self.heads.count * self.heads.queries * self.heads.keys

    def draws(self) -> dict[str, Draw]:
        heads = self.heads
        deviation = 1 / (abs(heads.scale) * heads.depth**0.5) if heads.scale else 1.0
        draws = {self.names[heads.q.node]: Draw("normal", min(deviation, 1.0))}
        if heads.hidden:  # the commonest mask, and the one whose time depends on it
            name, spec = self.operand(heads.hidden.mask.tensor)
            if len(spec.shape) > 1 and min(spec.shape[-2:]) > 1:
                draws[name] = Draw("causal", not heads.hidden.where_true)
        return draws

    def choices(self, target: Target) -> list[Choice]:
        heads, size = self.heads, 4 if self.dtype == "float32" else 2
        operands = [v for v in ancestry([heads.scores]) if isinstance(v, Operand)]
        square = [v for v in operands if {1, 2} <= {term.axis for term in v.terms}]
        operand_bytes = sum(self.operand(v.tensor)[1].torch_dtype.itemsize for v in square)
        packs = [0] if not self.tf32 else [1, 0] if heads.queries > 128 else [0, 1]
        skips = [1, 0] if heads.hidden and heads.keys > 128 else [0]
        found: dict[tuple[int, ...], float] = {}
        for rank, (queries, keys, warps, stages) in enumerate(
            _STRICT_TILES if self.is_strict else _TILES
        ):
            queries, keys = min(queries, padded(heads.queries)), min(keys, padded(heads.keys))
            warps = warps if self.is_strict or queries > 64 else 4
            stages = min(stages, ceil_div(heads.keys, keys))
            per_key = (heads.depth + heads.width) * size + queries * operand_bytes
            shared = queries * heads.depth * size + stages * keys * per_key
            registers = queries * (heads.width + keys * size // 2) // (32 * warps)
            if shared > target.shared_bytes or registers > 160:
                continue
            tiles = ceil_div(heads.queries, queries), ceil_div(heads.keys, keys)
            waves = max(heads.count * tiles[0] / target.multiprocessors, 1)
            # A smaller tile leaves part of a multiprocessor idle, and takes as long.
            cost = waves * max(queries, 64) * tiles[1] * max(keys, 32) * (1 + rank / 20)
            for (a, pack), (b, skip) in itertools.product(enumerate(packs), enumerate(skips)):
                knobs = (queries, keys, warps, stages, pack, skip)
                found.setdefault(knobs, cost * (1 + a / 8 + b / 6))
        ranked = sorted(found, key=found.__getitem__)
        return [dict(zip(self.knobs, knobs, strict=True)) for knobs in ranked]

    def write(self, choice: Choice) -> Program:
        return write_attention(self, self.heads, choice)

    def library_calls(self) -> dict[str, list[str]]:
        """Not where a mask replaces scores: PyTorch's kernels add theirs, which keeps a NaN."""
        heads, scores, added = self.heads, self.heads.scores, None
        if isinstance(scores, Map) and re.fullmatch(r"\{\d\} \+ \{\d\}", scores.expression):
            operands = [arg for arg in scores.args if isinstance(arg, Operand)]
            if len(operands) == 1:
                added, mask = self.operand(operands[0].tensor)
                [scores] = (arg for arg in scores.args if arg not in operands)
                if mask.dtype != self.dtype or mask.shape[-1:] != (heads.keys,):
                    return {}
        scale, rank = _scale_of(scores), len(heads.q.spec.shape)
        if not (heads.normalises and self.is_plain and scale and scale > 0 and rank <= 4):
            return {}
        lift = "[None]" * (4 - rank)
        q, k, v = (f"{self.names[f.node]}.permute({f.order}){lift}" for f in heads.factors)
        out = self.outputs[0]
        lines = [f"q, k, v = {q}, {k}.mT, {v}", "mask = None"]
        lines.append("faulty = ~(q.isfinite().all(-1, True) & k.isfinite().all((-2, -1), True))")
        if added:
            lines[1] = f"mask = {added}{'[None]' * (4 - len(self.inputs[added].shape))}"
            lines.append('faulty = faulty | (mask == float("-inf")).all(-1, True)')
        call = f"torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale={scale!r})"
        lines += [
            f"mixed = {call}",
            "# It gives zeros for a row whose scores are all -inf, where a softmax gives NaN.",
            'mixed = mixed.masked_fill(faulty & (mixed == 0).all(-1, True), float("nan"))',
            f"results = [mixed{'[0]' * (4 - rank)}.permute({heads.out_order})]",
        ]
        return {"attention": lines} if len(out.shape) == rank else {}


def _scale_of(value: Value) -> float | None:
    """The constant by which the value is a multiple of the product, if it is one."""
    if not isinstance(value, Map):
        return None if isinstance(value, Operand) else 1.0
    found = re.fullmatch(r"\{0\}(?: \* (-?[\d.]+(?:e[-+]\d+)?))?", value.expression)
    inner = _scale_of(value.args[0]) if found else None
    return None if found is None or inner is None else inner * float(found[1] or 1)


def _factors(node: Node) -> tuple[list[Node], list[list[int]]]:
    """A batched product's factors, and the permutations that make them and it a ``matmul``."""
    if operation(node) not in _BATCHED_PRODUCTS:
        raise Unsupported("not a batched matrix product")
    name, given, rank = operation(node), arguments(node), tensor_of(node).dim()
    if name != "einsum":
        nodes = [getattr(given, field) for field in PRODUCTS[name][:2]]
        orders = [list(range(rank))] * 3
    elif len(given.tensors) == 2:
        nodes, equation = list(given.tensors), given.equation.replace(" ", "")
        if "..." in equation:
            equation = equation.replace("...", "0123456789"[: max(rank - 2, 0)])
        left, right, result = [*re.split(",|->", equation), ""][:3]
        batch = [letter for letter in left if letter in right and letter in result]
        rows, columns = set(left) - set(right), set(right) - set(left)
        depth = set(left) & set(right) - set(result)
        wanted = [[*batch, *rows, *depth], [*batch, *depth, *columns], [*batch, *rows, *columns]]
        pairs = list(zip((left, right, result), wanted, strict=True))
        if {len(rows), len(columns), len(depth)} != {1} or any(
            sorted(letters) != sorted(order) or len(set(letters)) < rank for letters, order in pairs
        ):
            raise Unsupported("not a batched matrix product")
        orders = [[letters.index(letter) for letter in order] for letters, order in pairs]
    else:
        raise Unsupported("not a batched matrix product")
    if rank < 3 or any(tensor_of(factor).dim() != rank for factor in nodes):
        raise Unsupported("factors of different ranks")
    return nodes, orders


def _number(given: object) -> float | None:
    number = given.meta.get("scalar") if isinstance(given, Node) else given
    return float(number) if isinstance(number, (int, float)) else None


def _unscaled(factor: Node) -> tuple[Node, float]:
    """What a factor was made from, if only this product needs it multiplied by a constant."""
    if operation(factor) in ("mul", "div") and len(factor.users) == 1 and not factor.kwargs:
        source, number = factor.args[0], factor.args[1]
        is_number = isinstance(number, (int, float)) and 1e-6 < number < 1e6
        if is_number and isinstance(source, Node) and tensor_of(source).dtype == _dtype(factor):
            return source, float(number) ** (1 if operation(factor) == "mul" else -1)  # type: ignore[arg-type]
    return factor, 1.0


def _dtype(node: Node) -> torch.dtype:
    return tensor_of(node).dtype


def _hidden(tail: Tail, node: Node, normalises: bool) -> Hidden | None:
    """A mask where the weights are zero, whatever the scores."""
    is_rectified = False
    while is_passive(node) or (operation(node) == "relu" and not normalises):
        is_rectified |= operation(node) == "relu"
        node = arguments(node).input
    if operation(node) not in ("masked_fill", "where"):
        return None
    given = arguments(node)
    if operation(node) == "masked_fill":
        mask, fill, where_true = given.mask, given.value, True
    else:
        where_true = not tail.holds(given.input)
        mask, fill = given.condition, given.input if where_true else given.other
    number = _number(fill)
    if number is None or tail.holds(mask):
        return None
    if not (number == -math.inf if normalises else number <= 0 if is_rectified else number == 0):
        return None
    operand = tail.builder.operand(mask, tail.builder.views[node].dims)
    is_useful = isinstance(operand, Operand) and any(term.axis == 2 for term in operand.terms)
    return Hidden(operand, where_true) if is_useful else None  # type: ignore[arg-type]


def _copy_after(product: Node) -> tuple[list[Node], list[int]]:
    """The nodes that put the heads side by side, which a kernel does by its strides."""
    rank = tensor_of(product).dim()
    [permute, *others] = product.users or [product]
    if others or operation(permute) not in PERMUTES or len(permute.users) != 1:
        return [], list(range(rank))
    [copy] = permute.users
    if operation(copy) not in ("clone", "contiguous"):
        return [], list(range(rank))
    return [permute, copy], permutation(arguments(permute), rank)


def match_attention(first: Node, settings: Settings) -> Site | None:
    (scaled_q, scaled_k), (q_order, k_order, order) = _factors(first)
    *batch, queries, keys = tensor_of(first).shape
    if order != sorted(order):
        return None
    (q, q_scale), (k, k_scale) = _unscaled(scaled_q), _unscaled(scaled_k)
    tail = Tail((math.prod(batch), queries, keys), tensor_of(first).device)
    product = tail.tile("product")
    scale = q_scale * k_scale
    tail.start(first, product if scale == 1 else apply("scaled", "{0} * {1}", product, scale))
    scores, second = tail.stop()
    normalises = operation(second) in ("softmax", "_softmax")
    weights = scores
    between: list[Node] = []
    if normalises:
        if arguments(second).dim % tensor_of(second).dim() != tensor_of(second).dim() - 1:
            return None
        while not between or is_passive(second):
            if len(second.users) != 1:
                return None
            between.append(weights := second)
            [second] = second.users
    (left, v), (left_order, v_order, out_order) = _factors(second)
    shape = tensor_of(weights).shape
    result = tensor_of(second).permute(out_order)
    if (
        left is not weights
        or tail.holds(v)
        or operation(second) == "baddbmm"
        or left_order != sorted(left_order)
        or not tail.is_in_order(scores)
        or shape[-2:] != (queries, keys)
        or result.shape[:-1] != shape[:-1]
        or len({_dtype(node) for node in (q, k, v, second)}) > 1
        or _dtype(q) == torch.bool
        or any(_dtype(node) not in (_dtype(q), torch.float32) for node in between)
        or max(tensor_of(q).permute(q_order).shape[-1], result.shape[-1]) > WIDEST_HEAD
    ):
        return None

    after, copy_order = _copy_after(second)
    # For each dimension of the site's result, the one of the second product that it is.
    placed = [out_order.index(dim) for dim in copy_order]
    out = tensor_of([second, *after][-1]).permute([placed.index(d) for d in range(len(placed))])
    heads = Heads.of(
        [(q, q_order, batch), (k, k_order, batch), (v, v_order, shape[:-2])],
        TensorSpec.of(out),
        placed,
        product=product,
        scores=tail.value(scores),
        scale=_scale_of(tail.value(scores)),
        normalises=normalises,
        hidden=_hidden(tail, scores, normalises),
    )
    shapes = {tensor_of(node).shape for node in (*tail.nodes, *between)}
    batches = {tensor_of(f).permute(o).shape[:-2] for f, o in ((k, k_order), (v, v_order))}
    is_plain = len(shapes) == 1 and batches == {tensor_of(q).permute(q_order).shape[:-2]}
    scalings = {scaled_q, scaled_k} - {q, k}
    nodes = sorted({*scalings, *tail.nodes, *between, second, *after})
    roles = {q: "query"} | {k: "key"} | {v: "value"}
    return cut(Attention, nodes, roles, settings.matmul_tf32, heads=heads, is_plain=is_plain)
