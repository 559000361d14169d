"""What the report says of the search: each region's work and trials, and their progress."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from kernelwright.compiler.graph.regions import Region
from kernelwright.judge.workers import WorkerError
from kernelwright.measure.floor import BANDWIDTH
from kernelwright.optimizer.plan import Plan
from kernelwright.optimizer.planner import Planner
from kernelwright.runtime.edits import CHANNELS_LAST
from kernelwright.search.candidates import ESTIMATE
from kernelwright.search.tuner import Tuner
from kernelwright.search.work import bounding_work


def regions_in(plan: Plan, planner: Planner) -> Counter[Region]:
    """Without those that were only searched for the layout that the plan does not have."""
    keys: dict[bool, set[str]] = {True: {*plan.choices}, False: set()}
    for graph in planner.capture.graphs.values():
        for form in graph.forms:
            is_laid_out_alike = (CHANNELS_LAST in form.edits) == (CHANNELS_LAST in plan.edits)
            sites = [site for aten in form.stages.values() if aten for site in planner.sites[aten]]
            keys[is_laid_out_alike or len(graph.forms) == 1] |= {site.region.key for site in sites}
    others = keys[False] - keys[True]
    return Counter({r: uses for r, uses in planner.uses_in(plan).items() if r.key not in others})


def ceilings_of(names: Iterable[str], regions: Iterable[Region], tuner: Tuner) -> dict[str, float]:
    """Per second: those that are named, and those that the regions need."""
    ceilings = {}
    for name in dict.fromkeys([*names, *(name for r in regions for name in bounding_work(r))]):
        with contextlib.suppress(WorkerError):  # its regions then have no floor
            ceilings[name] = tuner.ceiling(name)
    return ceilings


def describe_trials(
    region: Region, choice: str | None, tuner: Tuner, ceilings: Mapping[str, float]
) -> dict[str, Any]:
    trials, amounts = tuner.store.trials(region.key), bounding_work(region)
    generated, libraries = (tuner.ranked(region, library) for library in (False, True))
    arithmetic = next((name for name in amounts if name != BANDWIDTH), None)
    faults = ("wrong", "failed", "timeout", "crashed")
    return {
        "bytes": amounts[BANDWIDTH],
        "flops": amounts[arithmetic] if arithmetic else 0,
        "arithmetic": arithmetic,
        "floor": asdict(tuner.floor(amounts)) if amounts.keys() <= ceilings.keys() else None,
        "chosen_ms": trials[choice].ms if choice and choice in trials else None,
        "library_ms": {trial.candidate: trial.ms for trial in libraries},
        "fastest_ms": {
            "generated": generated[0].ms if generated else None,
            "library": libraries[0].ms if libraries else None,
        },
        "library_is_estimated": ESTIMATE in trials,
        "trials": dict(Counter(trial.outcome for trial in trials.values())),
        "failures": {
            name: f"{t.outcome}: {t.detail}" for name, t in trials.items() if t.outcome in faults
        },
    }


def search_progress(regions: Mapping[Region, int], tuner: Tuner) -> dict[str, Any]:
    """The sum of each region's best time so far, by its uses, against the count of measurements.

    A region counts with its first time until it has one, so the sum only falls. Measurements of
    earlier runs have no order, and come first as a single step.
    """
    uses = {region.key: count for region, count in regions.items()}
    times: dict[tuple[str, str], float | None] = {  # None for one that could not win
        (key, name): trial.ms if tuner.could_win(trial) else None
        for key in uses
        for name, trial in tuner.store.trials(key).items()
        if trial.ms is not None
    }
    fresh = dict.fromkeys(timing for timing in [*tuner.timings] if timing in times)
    stored = [timing for timing in times if timing not in fresh]
    steps = [(len(stored), timing) for timing in stored] + [*enumerate(fresh, len(stored) + 1)]
    valid = [(count, timing[0], ms) for count, timing in steps if (ms := times[timing])]
    best = {key: ms for _, key, ms in reversed(valid)}
    curve: dict[int, float] = {}
    for count, key, ms in valid:
        if ms < best[key] or not curve:
            best[key] = ms
            curve[count] = sum(uses[key] * ms for key, ms in best.items())
    return {
        "measurements": len(times),
        "from_store": len(stored),
        "progress": [[count, ms] for count, ms in curve.items()],
    }
