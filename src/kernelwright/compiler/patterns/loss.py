"""A linear layer and its cross-entropy, without storing the logits."""

from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.tensors import Draw, TensorSpec
from kernelwright.compiler.codegen.writer import all_of, masked, times
from kernelwright.compiler.graph import views
from kernelwright.compiler.graph.builder import arguments, operation, tensor_of
from kernelwright.compiler.graph.capture import to_aten
from kernelwright.compiler.graph.ir import Operand, Value, ancestry
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.draft import Draft, below, flat_offset
from kernelwright.compiler.patterns.pattern import Choice, Pattern, cut
from kernelwright.compiler.patterns.products import (
    TILE_KNOBS,
    Linear,
    Matrix,
    linear_factors,
    packed,
    product_loop,
    tile_choices,
    tile_indices,
)
from kernelwright.compiler.patterns.tail import Tail, is_passive, value_lines
from kernelwright.runtime.program import Program

NONE, MEAN = 0, 1  # ATen's numbers for a reduction
MERGED_ROWS, MERGED_TILES, SUMMED_ROWS = 32, 64, 2048  # per program and step
SHORT_SIZES = (150, 600, 150)  # rows, classes and depth that still span several tiles
_PLAIN = {"acc", "biased", "to_copy"}  # the values of a loss with no pointwise work of its own


@dataclass(frozen=True, eq=False, kw_only=True)
class Loss(Pattern):
    kind = "loss"
    knobs = TILE_KNOBS
    layer: Linear
    product: Value
    logits: Value
    ignored: int
    reduction: int

    @property
    def products(self) -> int:
        return self.elements * self.layer.x.depth

    @property
    def elements(self) -> int:
        return self.layer.x.count * self.layer.weight.count

    def draws(self) -> dict[str, Draw]:
        weight = self.layer.weight
        return {
            self.names[weight.name]: Draw("normal", weight.depth**-0.5),
            "target": Draw("classes", weight.count, self.ignored),
        }

    def choices(self, target: Target) -> list[Choice]:
        x, weight = self.layer.x, self.layer.weight
        return tile_choices(self, target, (x.count, weight.count, x.depth), accumulators=1)

    def shortened(self) -> Pattern | None:
        """Views spell out their sizes, so a plain loss is traced anew without them."""
        values = ancestry([self.logits])
        added = [value for value in values if isinstance(value, Operand)]
        if any(value.name not in _PLAIN for value in values if value not in added):
            return None
        x, weight = self.layer.x, self.layer.weight
        rows, classes, depth = map(min, (x.count, weight.count, x.depth), SHORT_SIZES)
        shapes = [(rows, depth), (classes, depth), *[(classes,)] * len(added)]
        inputs = [torch.empty(shape, dtype=x.spec.torch_dtype, device="cpu") for shape in shapes]
        target = torch.empty(rows, dtype=torch.int64, device="cpu")
        graph = to_aten(_PlainLoss(self), [target, *inputs]).graph
        [node] = (node for node in graph.nodes if operation(node) == "linear")
        site = match_loss(node, Settings(matmul_tf32=self.tf32))
        return site.region if site and isinstance(site.region, Pattern) else None

    def _target(self, test: str) -> str:
        spec = self.inputs["target"]
        offsets = flat_offset("m", spec.shape, spec.strides)
        address = f"target_ptr + ({offsets if offsets != '0' else 'm * 0'})"
        return f"target = tl.load({address}{masked(test, str(self.ignored))})"

    def write(self, choice: Choice) -> Program:
        layer = self.layer.inputs_of(self)
        x, weight, rows, classes = layer.x, layer.weight, layer.x.count, layer.weight.count
        tiles = ceil_div(classes, choice["columns"])
        draft = Draft(self, choice, max(rows * tiles, max(rows, classes) * x.depth))
        if choice["pack"]:
            x, weight = packed(draft, x), packed(draft, weight)
        for name, shape in (("peaks", (tiles, rows)), ("sums", (tiles, rows)), ("picked", (rows,))):
            draft.allocate(name, TensorSpec.dense(shape, "float32"))
        indices, programs = tile_indices(draft, rows, classes, choice)
        tests = below("m", rows, choice["rows"]), below("n", classes, choice["columns"])
        lines, logits = value_lines(draft, self.logits, {self.product: "acc"}, ("m", "n"), tests)
        logits = f'tl.where({tests[1]}, {logits}, float("-inf"))' if tests[1] else logits
        is_here = f"(place >= 0) & (place < {choice['columns']})"
        body = [
            *indices,
            *product_loop(draft, x, {"acc": weight}, classes, choice),
            *lines,
            f"logits = {logits}",
            "peak = tl.max(logits, 1)",
            'shift = tl.where(peak == float("-inf"), 0.0, peak)',
            "total = tl.sum(exp(logits - shift[:, None]), 1)",
            # As a column, each row's value would be loaded once for every register of that row.
            f"m = {draft.arange(choice['rows'], times('row_tile', choice['rows']))}",
            f"tl.store(peaks_ptr + (column_tile * {rows} + m), peak{masked(tests[0])})",
            f"tl.store(sums_ptr + (column_tile * {rows} + m), total{masked(tests[0])})",
            self._target(tests[0]),
            "picked = tl.sum(tl.where(n == target.to(tl.int32)[:, None], logits, 0.0), 1)",
            f"place = target - {times('column_tile', choice['columns'])}",
            f"tl.store(picked_ptr + m, picked, mask={all_of([is_here, tests[0]])})",
        ]
        summary = "A tile of logits leaves each row's peak and sum, and its target's logit."
        draft.launch("logits", summary, body, programs, choice["warps"], choice["pipeline"])
        draft.allocate("out", self.outputs[0])
        self._write_merge(draft, tiles)
        self._write_total(draft)
        draft.lines.append('torch._assert_async(is_valid, "a target is out of bounds")')
        return draft.finish(["out"])

    def _write_merge(self, draft: Draft, tiles: int) -> None:
        rows, block = self.layer.x.count, min(padded(tiles, 1), MERGED_TILES)
        spec, test = self.outputs[0], f"m < {rows}"
        place = "picked_ptr + m"  # each loss replaces the logit that it was made from
        if self.reduction == NONE:
            place = f"out_ptr + ({flat_offset('m', spec.shape, spec.strides)} + m * 0)"
        loop = [
            f"tile = ({draft.arange(block, 'start')})[:, None]",
            f"offsets, is_there = tile * {rows} + m, (tile < {tiles}) & ({test})",
            'peaks = tl.load(peaks_ptr + offsets, mask=is_there, other=float("-inf"))',
            "sums = tl.load(sums_ptr + offsets, mask=is_there, other=0.0)",
            "new_peak = tl.maximum(peak, tl.max(peaks, 0)[None, :])",
            'shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)',
            "total = total * exp(peak - shift) + tl.sum(sums * exp(peaks - shift), 0)[None, :]",
            "peak = new_peak",
        ]
        body = [
            draft.program_id,
            f"m = ({draft.arange(MERGED_ROWS, times('program', MERGED_ROWS))})[None, :]",
            self._target(test),
            f"picked = tl.load(picked_ptr + m, mask={test})",
            f'peak = tl.full((1, {MERGED_ROWS}), float("-inf"), tl.float32)',
            f"total = tl.zeros((1, {MERGED_ROWS}), tl.float32)",
            f"for start in range(0, {tiles}, {block}):",
            loop,
            f"loss = tl.where(target == {self.ignored}, 0.0, (peak - picked) + tl.log(total))",
            "tl.debug_barrier()  # several threads read each logit",
            f"tl.store({place}, loss, mask={test})",
        ]
        summary = "Merges the tiles of each row into its loss."
        draft.launch("merge", summary, body, ceil_div(rows, MERGED_ROWS))

    def _write_total(self, draft: Draft) -> None:
        rows, classes = self.layer.x.count, self.layer.weight.count
        block, test = min(padded(rows), SUMMED_ROWS), f"m < {rows}"
        draft.allocate("is_valid", TensorSpec.dense((), "int32"))
        loop = [
            f"m = {draft.arange(block, 'start')}",
            self._target(test),
            f"counts = target != {self.ignored}",
            f"strays |= (counts & ((target < 0) | (target >= {classes}))).to(tl.int32)",
        ]
        body = [f"strays = tl.zeros(({block},), tl.int32)"]
        last = ["tl.store(is_valid_ptr, 1 - tl.max(strays))"]
        if self.reduction != NONE:
            body.append(f"total = tl.zeros(({block},), tl.float32)")
            loop.append(f"total += tl.load(picked_ptr + m, mask={test}, other=0.0)")
            last.append(
                f"tl.store(out_ptr, tl.sum(total){' / tl.sum(count)' * (self.reduction == MEAN)})"
            )
        if self.reduction == MEAN:
            body.append(f"count = tl.zeros(({block},), tl.int32)")
            loop.append("count += counts.to(tl.int32)")
        lines = [*body, f"for start in range(0, {rows}, {block}):", loop, *last]
        draft.launch("total", "Checks the targets, and reduces the losses.", lines, 1, 8)


class _PlainLoss(torch.nn.Module):
    def __init__(self, like: Loss) -> None:
        super().__init__()
        self.settings, self.result = (like.reduction, like.ignored), like.outputs[0].torch_dtype

    def forward(self, target: torch.Tensor, *layer: torch.Tensor) -> torch.Tensor:
        logits = torch.ops.aten.linear(*layer).to(self.result)
        return torch.ops.aten.cross_entropy_loss(logits, target, None, *self.settings)


def _used_rows(node: Node, x: Matrix) -> tuple[list[Node], Matrix]:
    """Slices of the logits, as a language model shifts them, become slices of the input."""
    nodes, kept, rows = [node], 1, x.spec.empty("meta")
    bias = getattr(arguments(node), "bias", None)
    is_uniform = operation(node) != "addmm" and (bias is None or tensor_of(bias).dim() <= 1)
    while len(nodes[-1].users) == 1 and is_uniform:
        [user] = nodes[-1].users
        if operation(user) == "slice":
            given = arguments(user)
            if (given.dim + 1) % rows.dim():
                rows = torch.ops.aten.slice(rows, given.dim, given.start, given.end, given.step)
            elif tensor_of(user).shape != tensor_of(nodes[-1]).shape:
                break
            kept = len(nodes) + 1
        elif operation(user) != "_to_copy" or tensor_of(user).dtype != torch.float32:
            break
        nodes.append(user)
    return nodes[:kept], replace(x, spec=TensorSpec.of(rows), start=int(rows.storage_offset()))


def match_loss(node: Node, settings: Settings) -> Site | None:
    x, weight, layer = linear_factors(node)
    before, rows = _used_rows(node, layer.x)
    tail = Tail((rows.count, layer.weight.count), tensor_of(node).device)
    product = tail.tile("acc")
    tail.start(node, product, at=before[-1])
    logits, loss = tail.stop(permutes=True)
    view = tail.builder.views[logits]
    between: list[Node] = []
    shape, dims = list(view.shape), list(view.dims)
    if operation(loss) in ("log_softmax", "_log_softmax"):
        position = arguments(loss).dim % len(shape)
        while not between or is_passive(loss):
            if len(loss.users) != 1 or tensor_of(loss).dtype not in (torch.float32, _dtype(node)):
                return None
            between.append(loss)
            [loss] = loss.users
        if operation(loss) not in ("nll_loss", "nll_loss_nd"):
            return None
        taken = tensor_of(between[-1]).shape
        is_flattened = position == len(shape) - 1 and taken == tail.sizes
        if not (is_flattened or (position == 1 and list(taken) == shape)):
            return None
    elif operation(loss) == "cross_entropy_loss" and len(shape) > 1:
        position = 1
    else:
        return None
    shape.append(shape.pop(position))
    dims.append(dims.pop(position))
    given = arguments(loss)
    target = given.target.meta["val"]
    if shape[-1] != tail.sizes[1] or tuple(dims) != views.reshaped(tail.dims, shape):
        raise Unsupported("classes that are not the layer's columns")
    if given.weight is not None or vars(given).get("label_smoothing"):
        raise Unsupported("weighted classes, or smoothed labels")
    if target.dtype != torch.int64 or target.numel() != rows.count:
        raise Unsupported("targets that are not one class for each row")
    return cut(
        Loss,
        sorted({*before, *tail.nodes, *between, loss}),
        {x: "x"} | {weight: "weight", given.target: "target"},
        settings.matmul_tf32,
        layer=Linear(rows, layer.weight),
        product=product,
        logits=tail.value(logits),
        ignored=given.ignore_index,
        reduction=given.reduction,
    )


def _dtype(node: Node) -> torch.dtype:
    return tensor_of(node).dtype
