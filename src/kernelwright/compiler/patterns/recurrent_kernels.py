"""Writes a recurrence as one launch for all steps, with the weights kept on the chip.

A program owns some hidden units of one *lane*: a direction, or one of several stacked layers that
run a step apart. Programs pass hidden states through a buffer with a slot for every step, which
starts out full of ``EMPTY``. A reader reads its slot until none is left. Each word is its own flag,
so a step needs neither a fence nor a counter, and no slot is ever written twice.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from kernelwright.base.rounding import ceil_div, padded
from kernelwright.base.tensors import TensorSpec
from kernelwright.compiler.codegen.writer import all_of, masked
from kernelwright.compiler.patterns.draft import Draft, Lines, below, pieces
from kernelwright.compiler.patterns.pattern import Choice, Pattern
from kernelwright.compiler.patterns.products import Matrix, product_loop, tile_indices
from kernelwright.runtime.program import COOPERATIVE, Kernel, Program

EMPTY = 0x7FFFFFFF  # a NaN, and the largest int32. Writers turn it into the NaN below it.
_GATES = {"lstm": "ifgo", "gru": "rzn", "rnn_tanh": "a", "rnn_relu": "a"}
# From each gate's share of the input, x_*, and of the previous state, h_*.
_CELLS = {
    "lstm": [
        "c = sigmoid(x_f + h_f) * c + sigmoid(x_i + h_i) * tanh(x_g + h_g)",
        "h = sigmoid(x_o + h_o) * tanh(c)",
    ],
    "gru": [
        "new = tanh(x_n + sigmoid(x_r + h_r) * h_n)",
        "h = new + sigmoid(x_z + h_z) * (h - new)",
    ],
    "rnn_tanh": ["h = tanh(x_a + h_a)"],
    "rnn_relu": ["h = max_nan(x_a + h_a, 0.0)"],
}


@dataclass(frozen=True)
class Layers:
    cell: str
    steps: int
    batch: int
    hidden: int
    count: int
    directions: int
    biased: bool

    @property
    def gates(self) -> int:
        return len(_GATES[self.cell])

    @property
    def slots(self) -> int:
        """Rows of a weight tile per hidden unit."""
        return padded(self.gates, 1)

    @property
    def states(self) -> list[str]:
        return ["h0", "c0"] if self.cell == "lstm" else ["h0"]

    @property
    def kinds(self) -> list[str]:
        return ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.biased]

    @property
    def weights(self) -> list[str]:
        """In PyTorch's order, and numbered like the states: by layer, then direction."""
        numbers = range(self.count * self.directions)
        return [f"{kind}{number}" for number in numbers for kind in self.kinds]


@dataclass(frozen=True)
class Split:
    """How one launch's work is shared among programs."""

    layers: Layers
    units: int
    batch: int
    depth: int  # stacked layers
    warps: int
    is_strict: bool = False

    @property
    def parts(self) -> int:
        return ceil_div(self.layers.hidden, self.units)

    @property
    def groups(self) -> int:
        return ceil_div(self.layers.batch, self.batch)

    @property
    def lanes(self) -> int:
        return self.depth * self.layers.directions

    @property
    def programs(self) -> int:
        return self.parts * self.groups * self.lanes

    @property
    def exchanges(self) -> bool:
        return self.parts > 1 or self.depth > 1

    @property
    def rows(self) -> int:
        return self.units * self.layers.slots

    @property
    def chunks(self) -> list[tuple[int, int]]:
        """The starts and widths of the pieces in which a product reads the hidden state.

        If two threads held the same word of a slot, only one of them might have waited for it.
        So each piece has a vector for every thread.
        """
        if not self.exchanges:
            return [(0, self.units)]
        least = max(4 * 32 * self.warps // self.batch, 16)
        return pieces(self.layers.hidden, 32 if self.is_strict else 256, least)

    @property
    def width(self) -> int:
        return sum(width for _, width in self.chunks)


def write_recurrence(
    pattern: Pattern, layers: Layers, choice: Choice, returned: Sequence[int]
) -> Program:
    n, dtype = layers, pattern.dtype
    units, batch, depth, warps = (choice[knob] for knob in pattern.knobs)
    split = Split(n, units, batch, depth, warps, pattern.is_strict)
    gate_shape = (n.directions, n.steps, n.batch, n.gates * n.hidden)
    projected = TensorSpec.dense(gate_shape, dtype)
    exchange = TensorSpec.dense((split.lanes, n.steps + 1, n.batch, n.hidden), "int32")
    draft = Draft(pattern, choice, max(projected.reach, exchange.reach))
    finals = [state.replace("0", "n") for state in n.states]
    for final, state in zip(finals, n.states, strict=True):
        draft.allocate(final, TensorSpec.dense(draft.specs[state].shape, dtype))
        draft.lines.append(f"{final}.copy_({state})")
    draft.allocate("projected", projected)
    # A layer's input is spent once it is projected, so its output can take its place.
    draft.allocate("out", TensorSpec.dense((n.steps, n.batch, n.directions * n.hidden), dtype))
    if split.exchanges:
        draft.allocate("exchange", exchange)
        ticks = n.steps + split.depth
        draft.lines += [
            "# If not all programs can run at once, each launch takes one tick and none waits.",
            "card = torch.cuda.get_device_properties(x.device) if x.is_cuda else None",
            f"stride = {ticks} if card and card.multi_processor_count >= {split.programs} else 1",
            f"ticks = torch.arange(0, {ticks + 1}, stride, dtype=torch.int32, device=x.device)",
        ]

    steps = _steps_kernel(draft, split)
    sources = ["x", "out"][: n.count // split.depth]
    projections = {source: _projection_kernel(draft, n, source) for source in sources}
    for first in range(0, n.count * n.directions, split.lanes):
        kernel, programs = projections["out" if first else "x"]
        for lane in range(n.directions):
            given = {"weight": f"weight_ih{first + lane}", "bias": f"bias_ih{first + lane}"}
            draft.lines.append(
                draft.call(kernel, programs, given | {"gates": f"projected[{lane}]"})
            )
        given = {final: f"{final}[{first}:]" for final in finals}
        given |= {f"{k}{i}": f"{k}{first + i}" for k in n.kinds for i in range(split.lanes)}
        if not split.exchanges:
            draft.lines.append(draft.call(steps, split.programs, given))
            continue
        call = draft.call(steps, split.programs, given | {"ticks": "ticks[tick:]"})
        draft.lines += [
            f"exchange.fill_({EMPTY:#x})",
            "for tick in range(len(ticks) - 1):",
            [call.replace(f"{COOPERATIVE}=True", f"{COOPERATIVE}=stride > 1")],
        ]
    return draft.finish([["out", *finals][index] for index in returned])


def _projection_kernel(draft: Draft, n: Layers, source: str) -> tuple[Kernel, int]:
    """Not cuBLAS, which would follow another TF32 flag than the layer does."""
    x, columns, dtype = Matrix(source, draft.specs[source]), n.gates * n.hidden, draft.pattern.dtype
    weight = Matrix("weight", TensorSpec.dense((columns, x.depth), dtype))
    side = 64 if draft.pattern.is_strict else 128
    tile = {"rows": min(side, padded(x.count)), "columns": min(side, padded(columns))}
    tile["depth"] = min(side // (4 if dtype == "float32" else 2), padded(x.depth))
    indices, programs = tile_indices(draft, x.count, columns, tile)
    tests = below("m", x.count, tile["rows"]), below("n", columns, tile["columns"])
    body = [
        *indices,
        *product_loop(draft, x, {"acc": weight}, columns, tile),
        *[f"acc += tl.load(bias_ptr + n{masked(tests[1])}).to(tl.float32)"] * n.biased,
        f"tl.store(gates_ptr + (m * {columns} + n), acc{masked(all_of(tests))})",
    ]
    warps = 8 if tile["rows"] * tile["columns"] > 8192 else 4
    dtypes = dict.fromkeys(("weight", "bias", "gates"), dtype)
    summary = "The input's share of the gates, for all steps."
    return draft.kernel(f"project_{source}", summary, body, warps, 3, dtypes), programs


def _lane_pointer(kind: str, lanes: Sequence[int]) -> Lines:
    lines: list[str | Lines] = [f"{kind} = {kind}{lanes[0]}_ptr"]
    for lane in lanes[1:]:
        lines += [f"if lane == {lane}:", [f"{kind} = {kind}{lane}_ptr"]]
    return lines


def _weight_lines(draft: Draft, split: Split, side: str, lanes: Sequence[int]) -> Lines:
    """Loads what a program keeps for all steps. ``side`` is "hh" or "ih"."""
    n = split.layers
    used = f"(lane >= {lanes[0]}) & " * bool(lanes[0])
    lines = list(_lane_pointer(f"weight_{side}", lanes))
    for start, _ in split.chunks:
        k = f"k{start}[None, :]"
        address = f"weight_{side} + ((gate * {n.hidden} + owner) * {n.hidden} + {k})"
        loaded = f"tl.load({address}, mask={used}is_row & ({k} < {n.hidden}), other=0.0)"
        lines.append(f"{side}{start} = {draft.rounded(loaded)}")
    if n.biased:
        lines += _lane_pointer(f"bias_{side}", lanes)
        for index, gate in enumerate(_GATES[n.cell]):
            address = f"bias_{side} + ({index * n.hidden} + unit)"
            loaded = f"tl.load({address}, mask={used}(unit < {n.hidden}), other=0.0)"
            lines.append(f"bias_{side}_{gate} = {loaded}.to(tl.float32)")
    return lines


def _gate_lines(split: Split, prefix: str, side: str) -> list[str]:
    """Takes ``product`` apart into one tile of batch by units for each gate."""
    n = split.layers
    names = [f"{prefix}_{gate}" for gate in _GATES[n.cell]]
    if n.slots == 1:
        lines = [f"{names[0]} = tl.trans(product)"]
    else:
        first, second, third, fourth = [*names, "_"][:4]
        shape = (split.batch, split.units, 2, 2)
        lines = [
            f"even, odd = tl.split(tl.reshape(tl.trans(product), {shape}))",
            f"{first}, {third} = tl.split(even)",
            f"{second}, {fourth} = tl.split(odd)",
        ]
    return lines + [f"{prefix}_{g} += bias_{side}_{g}" for g in _GATES[n.cell] if n.biased]


def _product_lines(draft: Draft, split: Split, side: str, slot: str) -> Lines:
    """Sets ``product`` from a hidden state, once every program has written its part of that."""
    n, dtype = split.layers, draft.pattern.dtype
    narrowing = f".to(tl.{dtype})" * (dtype != "float32")
    starts, reads = [start for start, _ in split.chunks], []
    for start in starts:
        k = f"k{start}[:, None]"
        tests = f"(samples[None, :] < {n.batch}) & ({k} < {n.hidden})"
        address = f"slot + (samples[None, :] * {n.hidden} + {k})"
        reads.append(f"bits{start} = tl.load({address}, mask={tests}, other=0, volatile=True)")
    largest = []  # pieces of one width share a reduction
    for _, group in itertools.groupby(split.chunks, key=lambda chunk: chunk[1]):
        words = (f"bits{start}" for start, _ in group)
        largest.append(f"tl.max({functools.reduce('tl.maximum({}, {})'.format, words)})")
    lines = [
        f"slot = exchange_ptr + {draft.index(f'({slot})')} * {n.batch * n.hidden}",
        *reads,
        f"while {functools.reduce('tl.maximum({}, {})'.format, largest)} == {EMPTY:#x}:",
        reads,
    ]
    for start in starts:
        state = f"bits{start}.to(tl.float32, bitcast=True){narrowing}"
        lines.append(
            f"product = {draft.dot(f'{side}{start}', state, 'product' if start else None)}"
        )
    return lines


def _publish_lines(draft: Draft, n: Layers, slot: str) -> list[str]:
    bits = f"{draft.rounded('h')}.to(tl.int32, bitcast=True)"
    address = f"exchange_ptr + {draft.index(f'({slot})')} * {n.batch * n.hidden} + own"
    word = f"tl.minimum({bits}, {EMPTY - 1:#x})"
    return [f'tl.atomic_xchg({address}, {word}, mask=is_own, sem="relaxed")']


def _steps_kernel(draft: Draft, split: Split) -> Kernel:
    n, stacked = split.layers, split.depth > 1
    gates, plane, last = _GATES[n.cell], n.batch * n.hidden, n.steps - 1
    states = [state[0] for state in n.states]

    def moment(step: str) -> str:
        time = f"tl.where(lane == 0, {step}, {last} - ({step}))" if n.directions == 2 else step
        return draft.index(f"({time})")

    def prefetch(step: str) -> list[str]:
        lane = f"lane * {n.steps} + " * (n.directions == 2)
        start = f"({lane}{moment(step)}) * {plane * n.gates} + b * {n.gates * n.hidden} + unit"
        tests = all_of(["is_own", f"{step} < {n.steps}", "lane == 0" * stacked])
        return [
            f"ahead = projected_ptr + ({start})",
            *(
                f"next_{gate} = tl.load(ahead + {index * n.hidden}, mask={tests}, other=0.0)"
                for index, gate in enumerate(gates)
            ),
        ]

    body: list[str | Lines] = [
        draft.program_id,
        f"lane = program // {split.parts * split.groups}",
        f"first_unit = program % {split.parts} * {split.units}",
        f"samples = {draft.arange(split.batch)}",
        f"samples += program // {split.parts} % {split.groups} * {split.batch}",
        f"b, unit = samples[:, None], ({draft.arange(split.units, 'first_unit')})[None, :]",
        f"own, is_own = b * {n.hidden} + unit, (b < {n.batch}) & (unit < {n.hidden})",
        *(f"k{start} = {draft.arange(width, start)}" for start, width in split.chunks),
        f"row = {draft.arange(split.rows)}[:, None]",
        f"gate, owner = row % {n.slots}, first_unit + row // {n.slots}",
        f"is_row = (gate < {n.gates}) & (owner < {n.hidden})",
        *_weight_lines(draft, split, "hh", range(split.lanes)),
        *(_weight_lines(draft, split, "ih", range(1, split.lanes)) if stacked else ()),
        *(
            f"{s} = tl.load({s}n_ptr + lane * {plane} + own, mask=is_own, other=0.0).to(tl.float32)"
            for s in states
        ),
    ]
    step: list[str | Lines] = [f"x_{gate} = next_{gate}.to(tl.float32)" for gate in gates]
    step += prefetch("t + 1")
    if split.exchanges:
        body += [
            f"slots = lane * {n.steps + 1}",
            "# A lane publishes its initial state as step -1, a tick after the layer below it.",
            f"delay = {'tl.program_id(0) // ' + str(split.parts * split.groups) if stacked else 0}",
            "begin, end = tl.load(ticks_ptr) - delay - 1, tl.load(ticks_ptr + 1) - delay - 1",
            "if (begin < 0) & (end >= 0):",
            _publish_lines(draft, n, "slots"),
            f"begin, end = tl.maximum(begin, 0), tl.minimum(end, {n.steps})",
        ]
    else:
        body.append(f"begin, end = 0, {n.steps}")
    if stacked:
        lower = _product_lines(draft, split, "ih", f"slots + t - {n.steps}")
        step += ["if lane > 0:", [*lower, *_gate_lines(split, "x", "ih")]]
    if split.exchanges:
        step += _product_lines(draft, split, "hh", "slots + t")
    else:
        previous = f"tl.trans({draft.narrowed('h')})"
        step.append(f"product = {draft.dot('hh0', previous)}")
    step += [*_gate_lines(split, "h", "hh"), *_CELLS[n.cell]]
    if split.exchanges:
        step += _publish_lines(draft, n, "slots + t + 1")
    elif n.hidden < split.units:  # zero times infinity would leave NaN in the padding
        step.append(f"h = tl.where(unit < {n.hidden}, h, 0.0)")
    across = f"b * {n.directions * n.hidden} + unit" + f" + lane * {n.hidden}" * (n.directions - 1)
    written = all_of(["is_own", f"lane == {split.depth - 1}" * stacked])
    place = f"{moment('t')} * {plane * n.directions} + {across}"
    step.append(f"tl.store(out_ptr + ({place}), h, mask={written})")
    body += [
        *prefetch("begin"),
        "for t in range(begin, end):",
        step,
        "tl.debug_barrier()  # another thread may hold a copy of the state that it has yet to read",
        *(f"tl.store({s}n_ptr + lane * {plane} + own, {s}, mask=is_own)" for s in states),
    ]
    summary = f"All steps of {split.lanes} {n.cell} lane(s), in {split.parts} part(s) each."
    flags = (COOPERATIVE,) * split.exchanges
    return draft.kernel("steps", summary, body, split.warps, 1, {"ticks": "int32"}, flags)
