"""``python -m benchmarks.prior`` measures the examples that a first search learns from."""

import itertools
import random
from collections.abc import Sequence

import torch

from benchmarks.drawn_regions import Drawn, drawn_region
from benchmarks.search import random_candidates, searched
from kernelwright.base.progress import progress
from kernelwright.base.settings import Settings
from kernelwright.base.store import Example, Trial
from kernelwright.cli.console import reporting
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.search.cost import CostModel
from kernelwright.search.guided import GuidedProposer
from kernelwright.search.lab import Lab
from kernelwright.search.models import MOST_EXAMPLES, Model, fitted
from kernelwright.search.models.features import features_of
from kernelwright.search.models.prior import write_prior
from kernelwright.search.workshop import Errand, Workshop

REGIONS, REGIONS_PER_FIT = 192, 16
GUIDED_TRIALS, TRIALS = 20, 26  # of a region; random ones show what the search would not try


def lab_for(drawn: Drawn, workshop: Workshop) -> Lab:
    return Lab(drawn.region.device, drawn.settings, workshop, device_time=drawn.is_replayed)


def _measured(lab: Lab, drawn: Drawn, model: Model) -> Errand[dict[str, Trial]]:
    """What the store has already is kept, so a run that was cut short goes on."""
    region, trials = drawn.region, lab.store.trials(drawn.region.key)
    if len(trials) >= TRIALS:
        return trials
    proposer = GuidedProposer(region, lab.target, model, drawn.is_replayed)
    yield from searched(lab, proposer, trials, GUIDED_TRIALS)
    others = (c for c in random_candidates(region, lab, random.Random(0)) if c.name not in trials)
    for candidate in itertools.islice(others, max(TRIALS - len(trials), 0)):
        trials[candidate.name] = yield from lab.tried(region, candidate)
    return trials


def examples_of(seeds: Sequence[int], device: torch.device, workshop: Workshop) -> list[Example]:
    """The regions are searched side by side, guided by all that the store holds so far."""
    model = fitted("forest", Lab(device, Settings(), workshop).store.examples(MOST_EXAMPLES))
    regions = [drawn_region(seed, device) for seed in seeds]
    labs = [lab_for(drawn, workshop) for drawn in regions]
    errands = (_measured(lab, drawn, model) for lab, drawn in zip(labs, regions, strict=True))
    examples = []
    for seed, lab, drawn, trials in zip(
        seeds, labs, regions, workshop.interleaved(errands), strict=True
    ):
        costs = CostModel(drawn.region.computation, lab.target)
        for trial in (t for t in trials.values() if t.outcome in ("timed", "verified", "pruned")):
            features = features_of(costs, Schedule.parse(trial.candidate), drawn.is_replayed)
            examples.append(Example(f"prior {seed}", trial.candidate, features, trial.ms))
    return examples


def main() -> None:
    examples: list[Example] = []
    with reporting(as_json=False), Workshop() as workshop:
        for first in range(0, REGIONS, REGIONS_PER_FIT):
            seeds = range(first, first + REGIONS_PER_FIT)
            examples += examples_of(seeds, torch.device("cuda:0"), workshop)
            progress(f"{seeds.stop} of {REGIONS} regions")
    write_prior(examples)


if __name__ == "__main__":
    main()
