"""How many measurements each way of searching needs, on regions that it has not learnt from."""

import contextlib
import functools
import itertools
import math
import multiprocessing
import random
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import speed
from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result, require_every_row
from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.memory import release_unused_memory
from kernelwright.base.progress import progress
from kernelwright.base.store import Trial
from kernelwright.base.target import OVERLAPS_FROM
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.space import neighbours, starting_points
from kernelwright.optimizer.problems import regions_of
from kernelwright.search.candidates import Candidate, Novelties, Proposer
from kernelwright.search.cost import CostModel
from kernelwright.search.guided import GuidedProposer
from kernelwright.search.lab import Lab
from kernelwright.search.models import DEFAULT, MODELS, Model, fitted
from kernelwright.search.models.prior import prior
from kernelwright.search.workshop import Errand, Workshop, usable_cores

TARGET, NEAR = 4.0, 1.03
EVERY_NTH_PROBLEM, CORES_PER_REGION = 8, 6
CHECKPOINTS = (16, 32, 64)
RANDOM_DRAWS, LONGEST_WALK = 128, 3
RANDOM, WALK = "random", "walk"
Curve = list[float]  # the time of each measurement in turn; infinite for one that could not run


def random_candidates(region: Region, lab: Lab, rng: random.Random) -> Iterator[Candidate]:
    """Distinct and legal: a starting point and then up to three steps, which is our own space."""
    starts, novelties = [*starting_points(region.computation, lab.target)], Novelties(region)
    costs = CostModel(region.computation, lab.target)
    for _ in range(100 * RANDOM_DRAWS):
        schedule = replace(rng.choice(starts), overlap=lab.target.capability >= OVERLAPS_FROM)
        with contextlib.suppress(IllegalSchedule):
            for _ in range(rng.randint(0, LONGEST_WALK)):
                costs.ms(schedule)
                schedule = rng.choice(
                    [*neighbours(region.computation, schedule, lab.target)] or [schedule]
                )
            costs.ms(schedule)  # refuses what is too large for the card, as it does for ours
            if candidate := novelties.candidate(schedule):
                yield candidate


def measured(lab: Lab, region: Region, candidate: Candidate) -> Errand[Trial]:
    known = lab.store.trials(region.key).get(candidate.name)
    return known or (yield from lab.tried(region, candidate))


def searched(
    lab: Lab, proposer: Proposer | GuidedProposer, trials: dict[str, Trial], most: int
) -> Errand[None]:
    """Adds to ``trials``, one measurement after the other."""
    while len(trials) < most:
        timed = (name for name, trial in trials.items() if trial.ms)
        leader = min(timed, key=lambda name: trials[name].ms or 0.0, default=None)
        if not (candidate := proposer.propose(trials, leader)):
            return
        trials[candidate.name] = yield from measured(lab, proposer.region, candidate)


def _until(deadline: float, errand: Errand[Any]) -> Errand[None]:
    for task in errand:
        if time.time() > deadline:
            raise TimeoutError
        yield task


def curves_of(
    lab: Lab, region: Region, models: dict[str, Model], seed: str, deadline: float = math.inf
) -> dict[str, Curve]:
    """By the way of searching. All of them see one time for a schedule."""
    proposers: dict[str, Proposer | GuidedProposer] = {WALK: Proposer(region, lab.target, True)}
    for kind, model in models.items():
        proposers[kind] = GuidedProposer(region, lab.target, model, lab.device_time)
    drawn = random_candidates(region, lab, random.Random(seed))
    sample = {each.name: each for each in itertools.islice(drawn, RANDOM_DRAWS)}
    tried: dict[str, dict[str, Trial]] = {kind: {} for kind in proposers}
    searches = [searched(lab, proposers[kind], tried[kind], CHECKPOINTS[-1]) for kind in tried]
    errands: list[Errand[Any]] = [*searches, *(measured(lab, region, c) for c in sample.values())]
    lab.workshop.interleaved(_until(deadline, errand) for errand in errands)
    times = {name: trial.ms for name, trial in lab.store.trials(region.key).items()}
    orders: dict[str, Iterable[str]] = {RANDOM: sample, **tried}
    return {kind: [times.get(name) or math.inf for name in orders[kind]] for kind in orders}


def _expected_best(times: Sequence[float], draws: int) -> float:
    """The median of the best among so many, drawn without replacement."""
    ordered, all_missed = sorted(times), 1.0
    for rank, ms in enumerate(ordered):
        all_missed *= max(1 - draws / (len(ordered) - rank), 0)
        if all_missed <= 0.5:
            return ms
    return math.inf


def row_of(problem: str, curves: dict[str, Curve]) -> dict[str, Any]:
    """Where random search never comes near, its need is understated: one more than it drew.

    A search of ours that never does is charged as if it then began a random one.
    """
    best, sample = min(ms for curve in curves.values() for ms in curve), curves[RANDOM]
    needed = {RANDOM: (len(sample) + 1) / (sum(ms <= NEAR * best for ms in sample) + 1)}
    reached = {RANDOM: [_expected_best(sample, count) for count in CHECKPOINTS]}
    for kind, curve in curves.items():
        if kind != RANDOM:
            hits = (at for at, ms in enumerate(curve, start=1) if ms <= NEAR * best)
            needed[kind] = next(hits, len(curve) + needed[RANDOM])
            reached[kind] = [min(curve[:count], default=math.inf) for count in CHECKPOINTS]
    shares = {kind: [best / ms for ms in times] for kind, times in reached.items()}
    return {"problem": problem, "best_ms": best, "needed": needed, "share_of_best": shares}


def result_of(rows: Sequence[dict[str, Any]], default: str) -> Result:
    mean, kinds = statistics.geometric_mean, rows[0]["needed"]
    leads = {k: mean(row["needed"][RANDOM] / row["needed"][k] for row in rows) for k in kinds}
    shares = {
        kind: [
            *map(statistics.mean, zip(*(row["share_of_best"][kind] for row in rows), strict=True))
        ]
        for kind in kinds
    }
    summary = {"default": default, "over_random": leads, "share_of_best": shares}
    return {"value": leads[default], "target": TARGET, **summary, "rows": rows}


def _row(
    device: torch.device, models: dict[str, Model], deadline: float, path: Path
) -> dict[str, Any]:
    """Its trials stay in the store, so a row that was cut short goes on from them."""
    pending = {"problem": path.stem, "status": "pending"}
    if time.time() > deadline:
        return pending
    [region, *_], settings = regions_of(path, device, True)
    release_unused_memory()
    with Workshop(CORES_PER_REGION) as workshop:
        # The other regions' compilers load the host, so its share is left out.
        lab = Lab(device, settings, workshop, device_time=True)
        try:
            curves = curves_of(lab, region, models, path.stem, deadline)
        except TimeoutError:
            return pending
    return row_of(path.stem, curves) | {"status": "done"}


def measure(request: Request) -> Result:
    device = request.card("search")
    paths = speed.kernelbench_problems("level2", request)[::EVERY_NTH_PROBLEM]
    jobs = request.jobs or max(usable_cores() // 2 - 1, 1)
    deadline = math.inf if request.timeout is None else time.time() + request.timeout
    # They learn from the prior alone, which has none of the regions that are measured.
    models, rows = {kind: fitted(kind, prior()) for kind in MODELS}, []
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as processes:
        for row in processes.map(functools.partial(_row, device, models, deadline), paths):
            rows.append(row)
            progress(f"[{len(rows)}/{len(paths)}] {row['problem']}: {row['status']}")
    require_every_row(rows)
    return result_of([{k: v for k, v in row.items() if k != "status"} for row in rows], DEFAULT)


def headline(result: Result) -> str:
    return f"random search needs {result['value']:.1f} times our measurements (target {TARGET:g})"


def section(results: list[Result]) -> list[str]:
    [result] = results
    cells = [
        {
            "Search": kind + " (the default)" * (kind == result["default"]),
            "Random needs": f"{lead:.1f}x",
        }
        | {
            f"Speed after {n}": f"{share:.1%}"
            for n, share in zip(CHECKPOINTS, result["share_of_best"][kind], strict=True)
        }
        for kind, lead in result["over_random"].items()
    ]
    line = (
        f"`search`: {headline(result)}, over {len(result['rows'])} regions. {provenance(result)}."
    )
    return ["## The search", "", line, "", *table(cells)]
