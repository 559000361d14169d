"""The lineages of a problem's heaviest regions, from the tuner's best schedules."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from kernelwright.agents.ledger import Ledger
from kernelwright.agents.lineages.record import Lineage, stored_folder
from kernelwright.agents.lineages.removals import Removals
from kernelwright.agents.lineages.rungs import Compiling, Measuring, Settles
from kernelwright.agents.lineages.schedules import walk
from kernelwright.agents.skills.library import Library
from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.progress import progress
from kernelwright.base.target import Target, card_for
from kernelwright.compiler.codegen.generate import program_name
from kernelwright.compiler.graph.regions import Region
from kernelwright.optimizer.problems import regions_of
from kernelwright.search.candidates import Candidate, Proposer
from kernelwright.search.tuner import Tuner
from kernelwright.search.unmeasured import MOST_ATTEMPTS
from kernelwright.search.work import region_size
from kernelwright.search.workshop import Workshop


def keep(lineage: Lineage) -> None:
    """Only cards with a measured gain enter the library."""
    lineage.write(stored_folder())
    library = Library(Ledger())
    for skill in (each for each in lineage.skills if each.is_usable):
        if (kept := library.add(skill)).status == "proposed":  # a shipped twin that had no gain
            library.update(replace(kept, status=skill.status, effect=skill.effect))


def _winners(
    tuner: Tuner, regions: Sequence[Region], budget: float
) -> dict[Region, list[Candidate]]:
    tuner.search(dict.fromkeys(regions, 1), budget)
    found = tuner.winners(regions, guess=lambda _: True)
    return {region: [winner] for region, winner in found.items()}


def _favourites(region: Region, target: Target) -> list[Candidate]:
    proposer = Proposer(region, target)
    return [*filter(None, (proposer.propose({}, None) for _ in range(MOST_ATTEMPTS)))]


def lineages_of(
    problem: Path, device: torch.device, tf32: bool | None, most: int, budget: float
) -> list[Lineage]:
    """They are kept. Without a card they begin at the cost model's favourite, and have no times."""
    regions, settings = regions_of(problem, device, tf32)
    if not (regions := sorted(regions, key=region_size, reverse=True)[:most]):
        raise BadInput(f"{problem} has no convolution or product that takes a schedule")
    with Workshop() as workshop:
        settler: Settles
        if device.type == "cuda":
            # In a graph, the host's time for a further launch does not hide a step's effect.
            tuner = Tuner(device, settings, workshop, force=True, device_time=True)
            settler, starts = Measuring(tuner), _winners(tuner, regions, budget)
        else:
            settler = Compiling(card_for(device), settings, workshop)
            starts = {region: _favourites(region, settler.target) for region in regions}
        walks = (
            walk(
                program_name(each),
                Removals(each, settler.target),
                settler,
                iter(starts.get(each, ())),
            )
            for each in regions
        )
        found = workshop.interleaved(walks)
    for region, lineage in zip(regions, found, strict=True):
        if lineage:
            keep(lineage)
        else:
            progress(f"{program_name(region)} is left out: no generated kernel is right")
    if not any(found):
        raise KernelwrightError("no region has a verified kernel to start from")
    return [*filter(None, found)]
