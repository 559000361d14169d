"""The passes of one step of Levenberg-Marquardt, which solves (JᵀWJ + λD) x = -JᵀWr.

D is the diagonal of JᵀWJ. One set of variables, of which no factor has two, may be *eliminated*:
its blocks are inverted exactly, and conjugate gradients run on the Schur complement for the rest.

Of a set's arrays, factors read ``probe`` and add to ``product`` and ``blocks``. Whichever pass
reads those sums leaves zeros. ``kernels/step.cuh`` has the order of the stages.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kernelwright.apps.least_squares import blocks
from kernelwright.apps.least_squares.layout import Block, Layout, Slot, Term
from kernelwright.apps.least_squares.linearized import Derived, Stored
from kernelwright.apps.least_squares.symbolic.expressions import (
    ZERO,
    Expr,
    dot,
    ordered,
    substituted,
    symbol,
)
from kernelwright.apps.least_squares.symbolic.geometry import vector
from kernelwright.apps.least_squares.symbolic.kinds import Values, unit
from kernelwright.apps.least_squares.symbolic.passes import Pass, Row

STAGES = (
    *("linearize_eliminated", "invert_eliminated", "linearize", "invert"),
    *("advance", "multiply_eliminated", "solve_eliminated", "multiply"),
    *("move", "move_eliminated", "judge"),
)
DAMPING, ALPHA, BETA = map(symbol, ("damping", "alpha", "beta"))
Stages = dict[str, tuple[Pass, ...]]


class Structure(NamedTuple):
    """All that the passes depend on."""

    free: tuple[Block, ...]
    terms: tuple[Term, ...]
    eliminated: Block | None

    @classmethod
    def of(cls, layout: Layout) -> "Structure":
        free = tuple(block for block in layout.blocks.values() if block.is_free)
        sizes = {b: layout.counts[f"variables_{b.number}"] * b.kind.freedoms for b in free}
        # Elimination doubles an iteration's passes, so it must remove much of the problem.
        largest = max(sizes, key=lambda block: sizes[block], default=None)
        pays = largest is not None and 2 * sizes[largest] >= sum(sizes.values())
        is_alone = all(sum(s.block == largest for s in term.slots) <= 1 for term in layout.terms)
        is_whole = largest is not None and largest.kind.freedoms <= blocks.MOST_SIDE
        return cls(free, tuple(layout.terms), largest if pays and is_alone and is_whole else None)


def _triangle_row(slot: Slot, what: str, extra: int = 0) -> Row:
    return slot.row(what, len(blocks.pairs(slot.block.kind.freedoms)) + extra)


def _factor(slot: Slot) -> blocks.Triangle:
    return blocks.triangle(slot.block.kind.freedoms, _triangle_row(slot, "inverse").read())


def _zeros(*rows: Row) -> dict[Row, Values]:
    return {row: [ZERO] * row.width for row in rows}


def _set_passes(block: Block, is_eliminated: bool) -> dict[str, Pass]:
    """Those with an item for each variable."""
    own, freedoms = Slot(block), block.kind.freedoms
    new = functools.partial(Pass, f"variables {block.number}", f"variables_{block.number}")
    names = "probe", "product", "residual", "damping", "step", "direction", "image"
    probe, product, residual, damping, step, direction, image = map(own.row, names)
    summed = _triangle_row(own, "blocks", 0 if is_eliminated else freedoms)
    matrix = blocks.triangle(freedoms, summed.read())
    diagonal = [matrix[i, i] for i in range(freedoms)]
    diagonal = diagonal if is_eliminated else summed.read()[-freedoms:]
    fixed = own.row("fixed").read() if block.has_flags else [ZERO] * freedoms
    damped = [DAMPING * each for each in diagonal]
    factor = blocks.inverse_factor(matrix, damped, fixed)
    inverted = {_triangle_row(own, "inverse"): [*factor.values()], damping: damped}
    inverted_stores = inverted | {residual: product.read()} | _zeros(summed, product)
    sizes = vector(block.kind.magnitudes(own.values()))
    rounding = {"rounding": dot(diagonal, sizes**2)}

    def curvature(of: Values) -> dict[str, Expr]:
        return {"curvature": dot(damping.read(), vector(of) ** 2)}

    def moved(by: Values) -> Pass:
        trial = {own.row("trial", block.kind.size): block.kind.moved(own.values(), by)}
        return new({**trial, probe: by} | _zeros(product))

    if is_eliminated:
        answer = [*-vector(blocks.solved(_factor(own), product.read()))]
        rest = [*vector(residual.read()) - vector(product.read())]
        first = {probe: blocks.solved(factor, product.read())}
        return {
            "invert_eliminated": new({**inverted_stores, **first}, sums=rounding),
            "solve_eliminated": new({probe: answer} | _zeros(product), sums=curvature(answer)),
            "move_eliminated": moved(blocks.solved(_factor(own), rest)),
        }

    # Conjugate gradients as Chronopoulos and Gear arrange them, with one pass over the variables.
    z, w, r, d, x, p, s = (vector(own.row(name).read()) for name in names)
    p, s = z + BETA * p, w + d * z + BETA * s
    x, r = x + ALPHA * p, r - ALPHA * s
    whitened = blocks.whitened(_factor(own), [*r])
    next_probe = blocks.whitened(_factor(own), whitened, transposed=True)
    advanced = {direction: [*p], image: [*s], step: [*x], residual: [*r], probe: next_probe}
    sums = {"remaining": dot(whitened, whitened)} | curvature(next_probe)
    return {
        "invert": new({**inverted_stores} | _zeros(probe, step, direction, image), sums=rounding),
        "advance": new({**advanced} | _zeros(product), sums=sums),
        "move": moved(step.read()),
    }


def _normal_blocks(derived: Derived, kept: Sequence[Slot], gone: Slot | None) -> dict[Row, Values]:
    """Each kept variable's block of the Schur complement, D, and the right-hand side."""
    results, weight = vector(derived.term.results), derived.weight
    # The weights that are left for the residuals once the eliminated variable has followed.
    metric = [vector(unit(len(results), at)) * weight for at in range(len(results))]
    if gone is not None:
        rows = [*zip(*derived.jacobian(gone), strict=True)]
        taken = [vector(blocks.whitened(_factor(gone), row)) * weight for row in rows]
        metric = [row - [dot(a, b) for b in taken] for row, a in zip(metric, taken, strict=True)]
        results = results + [dot(row, gone.row("probe").read()) for row in rows]
    adds: dict[Row, Values] = {}
    for slot in kept:
        columns = derived.jacobian(slot)
        weighted = [[dot(row, column) for row in metric] for column in columns]
        entries = [dot(columns[i], weighted[j]) for i, j in blocks.pairs(len(columns))]
        diagonal = [weight * dot(column, column) for column in columns]
        adds[_triangle_row(slot, "blocks", len(columns))] = entries + diagonal
        adds[slot.row("product")] = [-dot(column, weight * results) for column in columns]
    return adds


def _term_passes(term: Term, eliminated: Block | None, stores_above: float) -> dict[str, Pass]:
    """Those with an item for each factor."""
    new = functools.partial(Pass, term.name, f"factors_{term.number}", written=term.results)
    derived, kept = Derived(term), [slot for slot in term.slots if slot.block != eliminated]
    gone = next((slot for slot in term.slots if slot.block == eliminated), None)
    probes = {slot: slot.row("probe").read() for slot in term.slots}

    change = derived.times(probes)
    trial = {
        now: then
        for slot in term.slots
        for now, then in zip(slot.values(), slot.values("trial"), strict=True)
    }
    predicted = -derived.weight * dot(change, vector(term.results) + vector(change) / 2)
    cost, *written = substituted([derived.cost, *term.results], trial)
    judged = {"predicted": predicted, "cost": cost}
    passes = {"judge": new(sums=judged, written=[*written, *term.results])}
    if gone is not None:
        columns = derived.jacobian(gone)
        weighted = [vector(column) * derived.weight for column in columns]
        entries = [dot(columns[i], weighted[j]) for i, j in blocks.pairs(len(columns))]
        gradient = [-dot(column, term.results) for column in weighted]
        sums = {_triangle_row(gone, "blocks"): entries, gone.row("product"): gradient}
        passes["linearize_eliminated"] = new(adds={**sums})
    if not kept:
        return passes

    def multiplied(linear: Derived | Stored, read: Sequence[Slot], to: Sequence[Slot]) -> Pass:
        change = linear.times({slot: probes[slot] for slot in read})
        weighted = [linear.weight * each for each in change]
        adds = {slot.row("product"): linear.transposed_times(slot, weighted) for slot in to}
        sums = {"curvature": dot(change, weighted)} if to is kept else {}
        return new(adds={**adds}, sums=sums)

    stored = Stored(derived)
    operations = len(ordered(multiplied(derived, term.slots, kept).results()))
    linear = stored if operations > stores_above * stored.row.width else derived
    passes["linearize"] = new(
        {stored.row: stored.values} if linear is stored else {}, _normal_blocks(derived, kept, gone)
    )
    passes["multiply"] = multiplied(linear, term.slots, kept)
    if gone is not None:
        passes["multiply_eliminated"] = multiplied(linear, kept, [gone])
    return passes


@functools.lru_cache(maxsize=32)
def stages_of(structure: Structure, stores_above: float) -> Stages:
    """A Jacobian is stored if a product would take more operations than that for each entry."""
    groups = [_set_passes(block, block == structure.eliminated) for block in structure.free]
    groups += [_term_passes(term, structure.eliminated, stores_above) for term in structure.terms]
    stages = defaultdict(list)
    for group in groups:
        for stage, each in group.items():
            stages[stage].append(each.optimized())
    return {stage: tuple(stages[stage]) for stage in STAGES}
