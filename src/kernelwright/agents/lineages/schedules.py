"""The walk without a model: a schedule's mechanisms are undone one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelwright.agents.lineages.cards import Removal, card_of
from kernelwright.agents.lineages.record import Lineage, Rung
from kernelwright.agents.lineages.removals import Removals, mechanisms_of, without
from kernelwright.agents.lineages.rungs import Settles
from kernelwright.agents.skills.skill import Skill
from kernelwright.base.progress import progress
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.search.candidates import Candidate
from kernelwright.search.workshop import Errand


def in_words(region: Region) -> str:
    inputs = ", ".join(f"{name} {spec}" for name, spec in region.inputs.items())
    return f"{', '.join(region.operations)} of {inputs}" + ", in TF32" * region.tf32


def _next_removal(
    removals: Removals, settler: Settles, schedule: Schedule, rung: Rung
) -> Errand[Removal | None]:
    """Of the first mechanism without which some kernel is legal and right."""
    for step in mechanisms_of(schedule):
        candidates = removals.fitted(without(schedule, step))
        if simpler := (yield from settler.settle(removals.region, candidates)):
            return Removal(step, schedule, rung, simpler)
    return None


def _lineage(
    name: str, region: Region, card: str, steps: Sequence[Removal], plainest: Rung, ended: str
) -> Lineage:
    cards: dict[str, Skill] = {}
    for removal in reversed(steps):
        cards[removal.step] = card_of(region, removal, name, card, cards)
    chain = (*(replace(each.optimized, skill=cards[each.step].name) for each in steps), plainest)
    return Lineage(name, in_words(region), card, chain, (*cards.values(),), ended)


def walk(
    name: str, removals: Removals, settler: Settles, starts: Iterator[Candidate]
) -> Errand[Lineage | None]:
    """From the best of the first ``starts`` that is right. None if there is none."""
    region, steps = removals.region, list[Removal]()
    if not (rung := (yield from settler.settle(region, starts))):
        return None
    while True:
        progress(f"{name}: {f'{rung.ms:.4g} ms' if rung.ms else rung.evidence} with {rung.kernel}")
        schedule = removals.in_effect(Schedule.parse(rung.kernel))
        if not (removal := (yield from _next_removal(removals, settler, schedule, rung))):
            break
        steps.append(removal)
        rung = removal.simpler
    left = " or ".join(mechanisms_of(schedule))
    ended = f"no kernel without {left} is legal and right" if left else "no mechanism is left"
    return _lineage(name, region, settler.target.name, steps, rung, ended)
