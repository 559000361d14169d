"""Splits a region into passes. A pass ends only where a value needs results from other tiles."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kernelwright.base.errors import IllegalSchedule
from kernelwright.compiler.graph.ir import (
    UNIFORM,
    Anchor,
    Computation,
    Map,
    Operand,
    Reduce,
    Span,
    Value,
    Window,
    ancestry,
)
from kernelwright.compiler.schedule.cells import cells_of
from kernelwright.compiler.schedule.halo import halo_of
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.tile import (
    SMALLEST_PRODUCT_SIDE,
    Side,
    Tile,
    product_tile,
    sweep_tile,
)

MOST_PADDING = 1.5  # what holding a reduction whole may add to the product's work
LEAST_PARTIAL_GAIN = 4  # below this, partial results are hardly smaller than their source
# What the values of one pass share: their space, and the spare axes that computing them spans.
# Others would be computed again at each position along those axes.
Realm = tuple[int | None, frozenset[int]]


@dataclass(frozen=True)
class Pass:
    tile: Tile
    has_anchor: bool
    stored_before: frozenset[Value]  # what it may read from memory
    stores: tuple[Value, ...]
    partials: tuple[tuple[Reduce, ...], ...]  # a reduction, then any centred on it
    finishes: tuple[Value, ...] = ()  # results that are maps of one such group, as a mean is

    @functools.cached_property
    def values(self) -> list[Value]:
        """All that it reads or computes."""
        sinks = [*self.stores, *(reduction for group in self.partials for reduction in group)]
        return ancestry(sinks, self.stored_before.__contains__)


def is_map_of(value: Value, group: tuple[Reduce, ...]) -> bool:
    behind = ancestry([value], group.__contains__)
    return value not in group and all(isinstance(v, Map) or v in group for v in behind)


def _realm(value: Value, anchor: Anchor) -> Realm:
    spare = range(anchor.rank, len(anchor.axes))
    varying = (a for a in spare for v in (value, *value.args) if v.spans[a] != UNIFORM)
    return value.space, frozenset(varying)


def shape_of_passes(schedule: Schedule) -> Schedule:
    """A schedule with the same cells and passes, and none of the steps that leave those alone."""
    if schedule.halo:
        tile = (*schedule.tile[:2], SMALLEST_PRODUCT_SIDE)
        plain = replace(schedule, pipeline=2, persistent=0, staged=False, overlap=False)
        return replace(plain, tile=tile, pack_input=False)
    return Schedule(
        (*schedule.tile[:2], SMALLEST_PRODUCT_SIDE),
        merge=schedule.merge,
        split=schedule.split,
        recompute=schedule.recompute,
        sweep=schedule.sweep,
        direct=schedule.direct,
        tma=schedule.tma,
        parts=min(schedule.parts, 2),
    )


def plan_passes(computation: Computation, schedule: Schedule) -> list[Pass]:
    """With ``parts``, the computation must be one ``behind_a_copy``."""
    stored: set[Value] = set()
    passes = []
    if schedule.parts > 1:
        anchor = computation.anchor
        alone = _Planner(computation, schedule, frozenset(), [anchor], _realm(anchor, anchor))
        passes.append(Pass(alone.tile([], [], [anchor]), True, frozenset(), (anchor,), ()))
        stored.add(anchor)
    while pending := [r.value for r in computation.results if r.value not in stored]:
        live = [v for v in ancestry(pending, stored.__contains__) if v not in stored]
        realms = (_realm(value, computation.anchor) for value in live if value.space is not None)
        for realm in dict.fromkeys(realms):
            planner = _Planner(computation, schedule, frozenset(stored), live, realm)
            if step := planner.plan(pending):
                break
        else:
            raise IllegalSchedule("no pass makes progress")
        passes.append(step)
        stored.update(step.stores, step.finishes, *step.partials)
    return passes


class _Planner:
    """Plans one pass, taking in every value that can be had without leaving the tile."""

    def __init__(
        self,
        computation: Computation,
        schedule: Schedule,
        stored: frozenset[Value],
        live: list[Value],
        realm: Realm,
    ) -> None:
        self.anchor, self.schedule = computation.anchor, schedule
        self.transposes = computation.mixes_layouts
        self.stored, self.live, self.realm = stored, live, realm
        self.has_anchor = self.anchor in live and realm == _realm(self.anchor, self.anchor)
        self.cells = cells_of(computation, schedule)
        self.halo = halo_of(self.anchor, self.cells, schedule) if schedule.halo else None
        self.local: list[Reduce] = []
        self.partial: list[Reduce] = []

    def plan(self, pending: list[Value]) -> Pass | None:
        ready = set(self.stored)
        from_memory = self._pointwise_from(self.stored)
        for value in self.live:
            at_hand = () if isinstance(value, Window) else ready
            possible = all(arg in at_hand or arg in from_memory for arg in value.args) and (
                value.space is None or _realm(value, self.anchor) == self.realm
            )
            if possible and isinstance(value, Reduce) and len(value.args) == 1:
                possible = self._place(value)
            if possible:
                ready.add(value)

        groups = tuple(
            (first, *(v for v in self.live if isinstance(v, Reduce) and v.args[1:] == (first,)))
            for first in self.partial
        )
        finished = [value for value in dict.fromkeys(pending) if value in ready]
        stores = finished + self._handed_on(ready.union(*groups), ready, finished)
        sinks = [*stores, *self.partial]
        if not sinks:
            return None
        used = ancestry(sinks, self.stored.__contains__)
        tile = self.tile([r for r in self.local if r in used], self.partial, sinks)
        finishes = tuple(v for v in dict.fromkeys(pending) if any(is_map_of(v, g) for g in groups))
        has_anchor = self.anchor in used and self.has_anchor
        return Pass(tile, has_anchor, self.stored, tuple(stores), groups, finishes)

    def _pointwise_from(self, sources: Iterable[Value]) -> set[Value]:
        """Values that a later pass can rebuild for less than a store and a load would cost."""
        known = set(sources)
        for value in self.live:
            if isinstance(value, (Operand, Map)) and known.issuperset(value.args):
                known.add(value)
        return known

    def _handed_on(self, done: set[Value], ready: set[Value], finished: list[Value]) -> list[Value]:
        """The ready values that later passes need from memory."""
        wanted = {arg for value in self.live if value not in done for arg in value.args} & ready
        recompute = self.has_anchor and self.schedule.recompute and self.partial
        stores: list[Value] = []
        for value in self.live:
            if value not in wanted or (recompute and value.numel * 2 > self.anchor.numel):
                continue
            if value not in self._pointwise_from([*self.stored, *finished, *stores]):
                stores.append(value)
        return stores

    def _place(self, reduction: Reduce) -> bool:
        """Make the reduction local and say so, or else make it partial or leave it for later."""
        try:
            tile = self.tile([*self.local, reduction], self.partial)
            if self._worth_holding(tile, reduction):
                self.local.append(reduction)
                return True
        except IllegalSchedule:
            pass
        try:
            tile = self.tile(self.local, [*self.partial, reduction])
        except IllegalSchedule:
            return False
        gain = reduction.length / tile.parts(reduction)
        if gain >= LEAST_PARTIAL_GAIN or not (self.has_anchor or self.local or self.partial):
            self.partial.append(reduction)
        return False

    def _worth_holding(self, tile: Tile, reduction: Reduce) -> bool:
        held = [dim for dim in tile.dims if dim.reduced_by(reduction)]
        if self.schedule.split and any(reduction.spans[a] == UNIFORM for a in reduction.limits):
            return False
        rows = [dim for dim in held if dim.side == Side.ROW]
        padding = math.prod(dim.block / dim.size for dim in rows)
        return not self.has_anchor or padding <= MOST_PADDING

    def tile(
        self, local: list[Reduce], partial: list[Reduce], sinks: list[Value] | None = None
    ) -> Tile:
        domain, loads = self._domain([*local, *partial] if sinks is None else sinks)
        if self.has_anchor and self.anchor in loads:
            if self.halo:
                return self.halo.tile(domain, local, partial)
            return product_tile(self.anchor, self.cells, domain, local, partial, self.schedule)
        order, budget = self.anchor.memory_order, self.schedule.sweep
        return sweep_tile(order, domain, local, partial, loads, budget, self.transposes)

    def _domain(self, sinks: list[Value]) -> tuple[list[Span], list[Value]]:
        """The positions that the sinks depend on, and the values that the pass starts from."""

        def is_leaf(value: Value) -> bool:
            return value in self.stored or isinstance(value, (Anchor, Operand, Window))

        values = ancestry(sinks, is_leaf)
        domain = []
        for axis in range(len(self.anchor.axes)):
            # A pool drops the elements past its last window, and nothing need compute those.
            needed = {value: value.spans[axis].extent for value in sinks}
            for value in reversed(values):
                extent = needed[value]
                if isinstance(value, Reduce) and value.spans[axis] == UNIFORM:
                    extent = value.limits.get(axis, 0)
                for arg in () if is_leaf(value) else value.args:
                    needed[arg] = max(needed.get(arg, 0), min(extent, arg.spans[axis].extent))
            grain = math.gcd(*(value.spans[axis].grain for value in values))
            extent = max(needed.values())
            domain.append(Span(grain, -(-extent // grain)) if extent else UNIFORM)
        return domain, [value for value in values if is_leaf(value)]
