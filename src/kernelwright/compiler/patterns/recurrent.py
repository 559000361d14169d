"""LSTM, GRU and plain recurrent layers: the pattern, and which of its forms fit a card."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from kernelwright.base.errors import Unsupported
from kernelwright.base.rounding import padded
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.base.tensors import Draw, TensorSpec
from kernelwright.compiler.graph.builder import tensor_of
from kernelwright.compiler.graph.regions import Site
from kernelwright.compiler.patterns.pattern import Choice, Pattern
from kernelwright.compiler.patterns.recurrent_kernels import Layers, Split, write_recurrence
from kernelwright.runtime.program import Program

SHORT_STEPS, SHORT_BATCH = 3, 3  # for the interpreter
# A guess at the time of a step, in units of a byte of factors read from shared memory.
EXCHANGE_COST, GATES_COST = 200_000, 40_000


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrence(Pattern):
    kind = "recurrence"
    knobs = ("units", "batch", "layers", "warps")
    compiles_library = False  # Dynamo would unroll it
    layers: Layers
    returned: tuple[int, ...]  # of the output, the last hidden state and the last cell state

    @property
    def convolves(self) -> bool:
        """Like a convolution, it follows cuDNN's TF32 flag."""
        return True

    @property
    def products(self) -> int:
        each = self.layers.steps * self.layers.batch
        return each * sum(s.numel for name, s in self.inputs.items() if name.startswith("weight"))

    @property
    def elements(self) -> int:
        # A step costs the interpreter what a tile of this size does, however narrow it is.
        n = self.layers
        return n.steps * n.count * n.directions * max(n.batch * n.gates * n.hidden, 4096)

    def draws(self) -> dict[str, Draw]:
        """As small as PyTorch's initial weights. Larger ones make a recurrence chaotic."""
        draw = Draw("normal", 0.5 * self.layers.hidden**-0.5)
        return {name: draw for name in self.inputs if name.startswith(("weight", "bias"))}

    def choices(self, target: Target) -> list[Choice]:
        n, size = self.layers, 4 if self.dtype == "float32" else 2
        widths = {min(rows // n.slots, padded(n.hidden)) for rows in (32, 64, 128, 256, 512)}
        # A program that holds all units multiplies by just those, and a product is 16 deep.
        widths = {units for units in widths if units >= 16 or units < n.hidden}
        depths = [d for d in range(1, n.count + 1) if n.count % d == 0 and n.directions == 1] or [1]
        batches = {min(block, padded(n.batch)) for block in (16, 32, 64)}
        costs = []
        for units, batch, depth, warps in itertools.product(
            sorted(widths), sorted(batches), depths, (4, 8)
        ):
            split = Split(n, units, batch, depth, warps, self.is_strict)
            held = (split.rows + batch) * split.width * size * min(depth, 2)
            per_thread = max(split.rows, split.width) * batch // (32 * warps)
            if held > target.shared_bytes or per_thread > 64 or (per_thread < 4 and warps > 4):
                continue
            if self.is_strict and split.chunks[0][1] > 32:
                continue
            # Programs that wait for each other must all be on the card at once.
            if split.exchanges and split.programs > target.multiprocessors:
                continue
            idle = 1.5 if split.rows < 64 * (warps // 4) else 1  # some warps have nothing to do
            step = (held + GATES_COST + EXCHANGE_COST * split.exchanges) * idle
            waves = max(split.programs / target.multiprocessors, 1)
            choice = dict(zip(self.knobs, (units, batch, depth, warps), strict=True))
            costs.append((step * waves * (n.steps + depth) * n.count / depth, choice))
        return [choice for _, choice in sorted(costs, key=operator.itemgetter(0))]

    def write(self, choice: Choice) -> Program:
        return write_recurrence(self, self.layers, choice, self.returned)

    def shortened(self) -> "Recurrence":
        specs = list(self.inputs.values())
        steps, batch = min(self.layers.steps, SHORT_STEPS), min(self.layers.batch, SHORT_BATCH)
        for index, spec in enumerate(specs[: 1 + len(self.layers.states)]):
            shape = (spec.shape[0] if index else steps, batch, spec.shape[2])
            specs[index] = TensorSpec.dense(shape, spec.dtype)
        n = self.layers
        settings = (n.cell, n.biased, n.count, n.directions)
        return _recurrence(specs, *settings, self.returned, self.device, self.tf32)


def _recurrence(
    specs: Sequence[TensorSpec],
    cell: str,
    biased: bool,
    count: int,
    directions: int,
    returned: tuple[int, ...],
    device: torch.device,
    tf32: bool,
) -> Recurrence:
    """Its graph holds PyTorch's own operator, so that it runs without ours."""
    x, state = specs[:2]
    layers = Layers(cell, x.shape[0], x.shape[1], state.shape[2], count, directions, biased)
    graph, inputs = Graph(), []
    for name, spec in zip(["x", *layers.states, *layers.weights], specs, strict=True):
        inputs.append(graph.placeholder(name))
        inputs[-1].meta["val"] = spec.empty("meta")
    states, weights = inputs[1 : 1 + len(layers.states)], inputs[1 + len(layers.states) :]
    given = (inputs[0], states if cell == "lstm" else states[0], weights, biased, count)
    whole = graph.call_function(
        getattr(torch.ops.aten, cell).input, (*given, 0.0, False, directions == 2, False)
    )
    results = []
    for index in returned:
        shape = state.shape if index else (*x.shape[:2], layers.hidden * directions)
        results.append(graph.call_function(operator.getitem, (whole, index)))
        results[-1].meta["val"] = TensorSpec.dense(shape, x.dtype).empty("meta")
    graph.output(tuple(results))
    return Recurrence(graph, device, tf32, names={}, layers=layers, returned=returned)


def match_recurrence(node: Node, settings: Settings) -> Site | None:
    if str(node.target) != "kernelwright.recurrent.default":
        return None
    cell, x, state, weights, biased, count, bidirectional = node.args
    inputs: list[Node] = [x, *state, *weights]  # type: ignore[list-item, misc]
    tensors = [tensor_of(each) for each in inputs]
    if len({tensor.device for tensor in tensors}) > 1:
        raise Unsupported("tensors on different devices")
    if not all(tensor.is_contiguous() for tensor in tensors[-len(weights) :]):  # type: ignore[arg-type]
        raise Unsupported("strided weights")
    # The results are unpacked at once, so nothing can need one before the site has run.
    results = [node.next]
    while results[-1].next in node.users:
        results.append(results[-1].next)
    if set(results) != set(node.users):
        raise Unsupported("results that are unpacked later")
    allowed = settings.conv_tf32 and torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]
    region = _recurrence(
        [TensorSpec.of(tensor) for tensor in tensors],
        str(cell),
        bool(biased),
        int(count),  # type: ignore[arg-type]
        2 if bidirectional else 1,
        tuple(int(result.args[1]) for result in results),  # type: ignore[arg-type]
        tensors[0].device,
        allowed and tensors[0].dtype == torch.float32,
    )
    return Site(region, (node, *results), tuple(inputs), tuple(results), None)
