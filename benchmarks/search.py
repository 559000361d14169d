"""How many measurements each way of searching needs, on regions that it has not learnt from."""

import contextlib
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks import speed
from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from kernelwright.base.errors import BadInput, IllegalSchedule
from kernelwright.base.settings import Settings
from kernelwright.base.store import Trial
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.schedule import OVERLAPS_FROM
from kernelwright.compiler.schedule.space import neighbours, starting_points
from kernelwright.optimizer.problems import regions_of
from kernelwright.search.candidates import Candidate, Novelties, Proposer
from kernelwright.search.cost import CostModel
from kernelwright.search.guided import GuidedProposer
from kernelwright.search.lab import Lab
from kernelwright.search.models import MODELS, MOST_EXAMPLES, fitted
from kernelwright.search.workshop import Errand, Workshop

TARGET, NEAR = 4.0, 1.03
EVERY_NTH_PROBLEM, FOLDS = 8, 3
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


@dataclass(frozen=True)
class Contest:
    lab: Lab
    regions: dict[str, Region]

    def _measured(self, region: Region, candidate: Candidate) -> Errand[Trial]:
        """All searches see one time for a schedule."""
        known = self.lab.store.trials(region.key).get(candidate.name)
        return known or (yield from self.lab.tried(region, candidate))

    def _sample(self, name: str) -> Curve:
        region = self.regions[name]
        drawn = zip(
            range(RANDOM_DRAWS),
            random_candidates(region, self.lab, random.Random(name)),
            strict=False,
        )
        trials = self.lab.workshop.interleaved(self._measured(region, each) for _, each in drawn)
        return [trial.ms or math.inf for trial in trials]

    def _search(self, region: Region, proposer: Proposer | GuidedProposer) -> Errand[Curve]:
        trials: dict[str, Trial] = {}
        leader = None
        while len(trials) < CHECKPOINTS[-1] and (candidate := proposer.propose(trials, leader)):
            trials[candidate.name] = yield from self._measured(region, candidate)
            timed = (name for name, trial in trials.items() if trial.ms)
            leader = min(timed, key=lambda name: trials[name].ms or 0.0, default=None)
        return [trial.ms or math.inf for trial in trials.values()]

    def curves(self) -> dict[str, dict[str, Curve]]:
        """By region and by the way of searching."""
        lab, names = self.lab, [*self.regions]
        curves = {name: {RANDOM: self._sample(name)} for name in names}
        examples, proposers = lab.store.examples(MOST_EXAMPLES), dict[tuple[str, str], Any]()
        for fold in (names[first::FOLDS] for first in range(FOLDS)):
            held_out = tuple(self.regions[name].key for name in fold)
            others = [each for each in examples if not each.group.startswith(held_out)]
            models = {kind: fitted(kind, others) for kind in MODELS}
            for name in fold:
                proposers[name, WALK] = Proposer(self.regions[name], lab.target, True)
                for kind, model in models.items():
                    proposers[name, kind] = GuidedProposer(
                        self.regions[name], lab.target, model, False
                    )
        errands = (self._search(self.regions[name], each) for (name, _), each in proposers.items())
        for (name, kind), curve in zip(proposers, lab.workshop.interleaved(errands), strict=True):
            curves[name][kind] = curve
        return curves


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


def measure(request: Request) -> Result:
    if (device := torch.device(request.device)).type != "cuda":
        raise BadInput("search is measured on a GPU")
    paths = speed.kernelbench_problems("level2", request)[::EVERY_NTH_PROBLEM]
    regions = {path.stem: regions_of(path, device, True)[0][0] for path in paths}
    torch.cuda.empty_cache()
    with Workshop() as workshop:
        lab = Lab(device, Settings(True, True, True), workshop)
        curves = Contest(lab, regions).curves()
    return result_of([row_of(*each) for each in curves.items()], lab.model or WALK)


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
