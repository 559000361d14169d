"""One step in Chrome's trace format, which Perfetto opens."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kernelwright.optimizer.profiling.attribution import Step
from kernelwright.optimizer.profiling.rows import Charge

MODULES, CARD, HOST = 1, 2, 3  # the trace's processes
_TITLES = {MODULES: "Modules, by their kernels", CARD: "Card", HOST: "Host"}
Slice = tuple[int, int, dict[str, Any]]  # its start and end in nanoseconds, and its other fields


def trace_of(step: Step, charges: Sequence[Charge], types: Mapping[str, str]) -> dict[str, Any]:
    def label(module: str) -> str:
        return f"{module}: {types[module]}" if module else types[module]

    tracks: dict[tuple[int, int], list[Slice]] = defaultdict(list)
    for span in step.spans:
        if span.kind != "other":
            name = label(span.name) if span.kind == "module" else span.name
            tracks[HOST, span.lane].append((span.start, span.end, {"name": name, "cat": span.kind}))
    for start, end, (phase, *modules) in _module_runs(charges):
        name = label(modules[-1]) if modules else phase
        tracks[MODULES, 0].append((start, end, {"name": name, "cat": "module"}))
    for charge in charges:
        if (kernel := charge.launch.event).kind == "kernel":
            fields = {"name": kernel.name, "cat": "kernel", "args": _facts(charge)}
            tracks[CARD, kernel.lane].append((kernel.start, kernel.end, fields))

    origin = min(start for slices in tracks.values() for start, _, _ in slices)
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": process, "tid": 0, "args": {"name": title}}
        for process, title in _TITLES.items()
        if any(process == owner for owner, _ in tracks)
    ]
    for number, ((process, lane), slices) in enumerate(sorted(tracks.items()), 10):
        where = {"pid": process, "tid": number}
        title = {MODULES: "modules", CARD: f"stream {lane}", HOST: f"thread {lane}"}[process]
        events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": title}})
        events += [
            {"ph": "X", **fields, **where, "ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
            for start, end, fields in _nested(slices, flat=process == CARD)
        ]
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _facts(charge: Charge) -> dict[str, Any]:
    work = charge.work
    facts = {"module": charge.module, "operator": charge.operator, "group": charge.group}
    counted = {"bytes": work.bytes, "flops": work.flops, "bound": charge.bound} if work else {}
    return {name: value for name, value in (facts | counted).items() if value is not None}


def _module_runs(charges: Sequence[Charge]) -> Iterator[tuple[int, int, tuple[str, ...]]]:
    """For each phase and module, the unbroken runs of its kernels. Outer ones come first."""
    runs: list[list[Any]] = []
    ongoing: dict[tuple[str, ...], list[Any]] = {}
    reached = 0
    for launch in sorted((each.launch for each in charges), key=lambda each: each.event.start):
        path = (launch.place.phase, *launch.place.modules)
        start, reached = max(launch.event.start, reached), max(launch.event.end, reached)
        before, ongoing = ongoing, {}
        for depth in range(1, len(path) + 1):
            if not (run := before.get(path[:depth])):
                runs.append(run := [start, reached, path[:depth]])
            run[1], ongoing[path[:depth]] = reached, run
    return ((start, end, path) for start, end, path in runs)


def _nested(slices: Sequence[Slice], flat: bool) -> Iterator[Slice]:
    """The format forbids partial overlaps, but a kernel may start before the last has ended."""
    ends: list[int] = []
    for start, end, fields in sorted(slices, key=lambda each: (each[0], -each[1])):
        while ends and ends[-1] <= start:
            ends.pop()
        if ends and flat:
            start = ends.pop()
        end = max(min([end, *ends[-1:]]), start)
        ends.append(end)
        yield start, end, fields
