"""Sums launches up by kernel and by module, beside the time that their work has to take."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelwright.base.errors import KernelwrightError
from kernelwright.measure.floor import BANDWIDTH
from kernelwright.measure.hardware.ceilings import GRAPH_LAUNCH, LAUNCH, ceiling
from kernelwright.optimizer.profiling import names
from kernelwright.optimizer.profiling.attribution import Launch, Step
from kernelwright.optimizer.profiling.ledger import Work

PRODUCTS = ("product", "attention")  # among the groups
Counters = Mapping[str, float]


class Ceilings:
    """Remembers those that were asked for. Not for use within a ``DeviceLock``."""

    def __init__(self, device: torch.device) -> None:
        self.used: dict[str, float] = {}
        self._device, self._unknown = device, set[str]()

    def rate(self, name: str) -> float:
        """Infinite for an arithmetic that cannot be measured here, so a floor stays a floor."""
        if name not in self.used and name not in self._unknown:
            try:
                self.used[name] = ceiling(name, self._device)
            except KernelwrightError:
                self._unknown.add(name)
        return self.used.get(name, math.inf)

    def ms(self, name: str | None, amount: float | None) -> float:
        return 1e3 * amount / self.rate(name) if name and amount else 0.0


@dataclass(frozen=True)
class Charge:
    """A launch with its share of its operator's work."""

    launch: Launch
    group: str
    tensor_cores: bool | None
    work: Work | None = None  # None if unknown, or if it only serves its operator's main kernels
    floor_ms: float | None = None
    bound: str | None = None

    @property
    def ms(self) -> float:
        return self.launch.ns / 1e6

    @property
    def module(self) -> str:
        return self.launch.place.modules[-1]

    @property
    def operator(self) -> str | None:
        return self.launch.place.operator_name


def charges_of(
    step: Step, ceilings: Ceilings, on_card: bool, tensor_cores: Mapping[str, bool] = {}
) -> list[Charge]:
    """An operator's work is shared among its main kernels by their time, and so counts once.

    ``tensor_cores`` is for the kernels whose names do not tell.
    """
    by_call: dict[int, list[Launch]] = defaultdict(list)
    for launch in step.launches:
        by_call[id(launch.place.operator)].append(launch)
    shares: dict[int, float] = {}
    for launches in by_call.values():
        main = [launch for launch in launches if _is_main(launch)] or launches
        total = sum(launch.ns for launch in main)
        shares |= {id(launch): launch.ns / total if total else 1 / len(main) for launch in main}
    charges = [_charge(each, shares.get(id(each)), ceilings, on_card) for each in step.launches]
    return [
        replace(each, tensor_cores=tensor_cores.get(each.launch.event.name))
        if each.tensor_cores is None
        else each
        for each in charges
    ]


def _is_main(launch: Launch) -> bool:
    work, name = launch.place.work, launch.event.name
    if work and work.group in PRODUCTS:
        return names.may_multiply(name)
    return not launch.place.in_copy and names.group_of(name) not in ("copy", "layout")


def _charge(launch: Launch, share: float | None, ceilings: Ceilings, on_card: bool) -> Charge:
    name, work = launch.event.name, launch.place.work
    tensor_cores = names.uses_tensor_cores(name) if on_card else None
    if work is None or share is None:
        is_conversion = launch.place.in_copy and "copy_kernel" in name
        return Charge(launch, "layout" if is_conversion else names.group_of(name), tensor_cores)
    if on_card and work.flops == 0:
        tensor_cores = False
    flops = work.flops and round(share * work.flops)
    work = replace(work, bytes=round(share * work.bytes), flops=flops)
    floors = {
        "memory": ceilings.ms(BANDWIDTH, work.bytes),
        "compute": ceilings.ms(work.arithmetic, work.flops),
        "launch": ceilings.ms(GRAPH_LAUNCH if on_card else LAUNCH, 1),
    }
    bound = max(floors, key=floors.__getitem__)
    outruns_host = launch.ns / 1e6 < ceilings.ms(LAUNCH, 1)
    bound, floor_ms = "launch" if outruns_host else bound, floors[bound]
    return Charge(launch, work.group, tensor_cores, work, floor_ms, bound)


def _sums(charges: Sequence[Charge], steps: int) -> dict[str, Any]:
    def per_step(amounts: Iterable[float | None]) -> float | None:
        known = [amount for amount in amounts if amount is not None]
        return sum(known) / steps if known else None

    works = [charge.work for charge in charges if charge.work]
    moved, flops = per_step(work.bytes for work in works), per_step(work.flops for work in works)
    bounds: dict[str, float] = defaultdict(float)
    for charge in charges:
        if charge.bound:
            bounds[charge.bound] += charge.ms
    return {
        "ms": sum(charge.ms for charge in charges) / steps,
        "bytes": None if moved is None else round(moved),
        "flops": None if flops is None else round(flops),
        "floor_ms": per_step(charge.floor_ms for charge in charges),
        "bound": max(bounds, key=bounds.__getitem__, default=None),
    }


def _count(total: int, steps: int) -> int:
    return -(-total // steps)


def _row_key(launch: Launch) -> tuple[str, str | None, str, str]:
    place = launch.place
    return launch.event.name, place.operator_name, place.modules[-1], place.phase


def kernel_rows(
    charges: Sequence[Charge], steps: int, counted: Iterable[tuple[Launch, Counters]] = ()
) -> list[dict[str, Any]]:
    alike: dict[Any, list[Charge]] = defaultdict(list)
    for charge in charges:
        arithmetic = charge.work and charge.work.arithmetic
        alike[_row_key(charge.launch), charge.group, arithmetic].append(charge)
    counters: dict[Any, list[Counters]] = defaultdict(list)
    for launch, readings in counted:
        counters[_row_key(launch)].append(readings)
    rows = [
        dict(zip(("name", "operator", "module", "phase"), key, strict=True))
        | {"group": group, "calls": _count(len(found), steps), **_sums(found, steps)}
        | {"arithmetic": arithmetic, "tensor_cores": found[0].tensor_cores}
        | {"counters": _means(counters[key])}
        for (key, group, arithmetic), found in alike.items()
    ]
    return sorted(rows, key=lambda row: -row["ms"])


def _means(readings: Sequence[Counters]) -> dict[str, float] | None:
    values: dict[str, list[float]] = defaultdict(list)
    for reading in readings:
        for name, value in reading.items():
            values[name].append(value)
    return {name: sum(each) / len(each) for name, each in values.items()} or None


def module_rows(
    charges: Sequence[Charge], steps: Sequence[Step], types: Mapping[str, str]
) -> list[dict[str, Any]]:
    """A module includes those that it calls, and a container that is never called its children."""
    calls = Counter(span.name for step in steps for span in step.spans if span.kind == "module")

    @functools.cache
    def owners(modules: tuple[str, ...]) -> set[str]:
        paths = [name.split(".") for name in modules]
        above = {".".join(path[:end]) for path in paths for end in range(1, len(path))}
        return {*modules, *(name for name in above if name not in calls)}

    within: dict[str, list[Charge]] = defaultdict(list)
    for charge in charges:
        for name in owners(charge.launch.place.modules):
            within[name].append(charge)
    return [
        {"name": name, "type": kind, "calls": _count(calls[name], len(steps))}
        | {"kernels": _count(len(within[name]), len(steps)), **_sums(within[name], len(steps))}
        for name, kind in types.items()
        if name in calls or name in within or not name
    ]
