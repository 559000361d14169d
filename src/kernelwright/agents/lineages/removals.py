"""Which mechanism can go from a schedule next, and which numbers suit what is left."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from kernelwright.agents.lineages.fragments import code_of
from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import Target
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.schedule import Schedule, Step
from kernelwright.compiler.schedule.space import neighbours, starting_points
from kernelwright.search.candidates import Candidate, Novelties
from kernelwright.search.cost import CostModel

PLAIN = Schedule(pipeline=1)
# In the order of removal: dependents before what they build on. The other steps are numbers.
MECHANISMS = (
    *("overlap", "staged", "persistent", "recompute", "split", "resident", "parts", "tma"),
    *("pack_input", "pack_weight", "swap", "merge", "unpacked", "halo", "pipeline"),
    *("direct", "triple"),
)


def mechanisms_of(schedule: Schedule) -> list[str]:
    return [name for name in MECHANISMS if getattr(schedule, name) != getattr(PLAIN, name)]


def without(schedule: Schedule, mechanism: str) -> Schedule:
    return schedule.after(Step(mechanism, getattr(PLAIN, mechanism)))


def _with_numbers_of(other: Schedule, schedule: Schedule) -> Schedule:
    """Not the stages of a direct kernel, which decide whether its rows are unrolled at all."""
    is_a_number = min(other.pipeline, schedule.pipeline) > 1 and not schedule.direct
    stages = other.pipeline if is_a_number else schedule.pipeline
    return replace(schedule, tile=other.tile, warps=other.warps, pipeline=stages, halo=other.halo)


class Removals:
    """Of one region on one card. The validator and the generator say what is legal."""

    def __init__(self, region: Region, target: Target) -> None:
        self.region, self.target = region, target
        self._costs = CostModel(region.computation, target)
        self._starts = [*starting_points(region.computation, target), PLAIN]

    def in_effect(self, schedule: Schedule) -> Schedule:
        """Without the mechanisms that change neither its kernels nor their launches."""
        code = code_of(self.region, schedule)
        for mechanism in mechanisms_of(schedule):
            with contextlib.suppress(IllegalSchedule):
                if code_of(self.region, bare := without(schedule, mechanism)) == code:
                    schedule = bare
        return schedule

    def fitted(self, schedule: Schedule) -> Iterator[Candidate]:
        """With its own numbers first, and then with others in the cost model's order.

        A tile that suited a mechanism may not suit its absence, which would inflate the effect.
        """
        alike = (
            s for s in self._starts if (s.direct, s.triple) == (schedule.direct, schedule.triple)
        )
        others = [_with_numbers_of(each, schedule) for each in alike]
        others += neighbours(self.region.computation, schedule, self.target)
        estimates, wanted = {}, mechanisms_of(schedule)
        for each in dict.fromkeys([schedule, *others]):
            if mechanisms_of(each) == wanted and each.merge == schedule.merge:
                with contextlib.suppress(IllegalSchedule):
                    estimates[each] = self._costs.ms(each)
        ranked = sorted(estimates, key=lambda each: (each != schedule, estimates[each]))
        return filter(None, map(Novelties(self.region).candidate, ranked))
