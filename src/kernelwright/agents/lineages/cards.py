"""The forward card of one schedule step."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from kernelwright.agents import prompts
from kernelwright.agents.lineages.fragments import code_of, fragment
from kernelwright.agents.lineages.mechanisms import mechanism_in
from kernelwright.agents.lineages.record import Rung, effect_between, is_gain
from kernelwright.agents.lineages.removals import without
from kernelwright.agents.settings import CUDA, TRITON
from kernelwright.agents.skills.skill import CATEGORIES, Preconditions, Scope, Skill
from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.target import OVERLAPS_FROM
from kernelwright.compiler.graph.anchors import CONVOLUTIONS, PRODUCTS
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.runtime.cuda_kernel import CUDA_CAPABILITY

_LEAST_CAPABILITY = {"overlap": OVERLAPS_FROM, "tma": OVERLAPS_FROM, "pipeline": 80, "triple": 80}


class Removal(NamedTuple):
    step: str
    schedule: Schedule  # that still has it
    optimized: Rung
    simpler: Rung


def _scope(mechanism: str) -> Scope:
    """By the mechanism alone, so that all lineages that have it can share one card."""
    if mechanism.startswith("halo"):
        return Scope(CONVOLUTIONS, (CUDA,), CUDA_CAPABILITY, CUDA_CAPABILITY, ("float32",))
    operations = (*CONVOLUTIONS, *PRODUCTS)
    if mechanism.startswith("direct") or mechanism in ("merge", "unpacked"):
        operations = CONVOLUTIONS
    elif mechanism == "pack-input":
        operations = (*PRODUCTS,)
    dtypes = ("float32",) if mechanism == "triple" else ()
    return Scope(operations, (TRITON,), _LEAST_CAPABILITY.get(mechanism, 0), dtypes=dtypes)


def _fragment(region: Region, removal: Removal, mark: str) -> str:
    """Between equal numbers where those are legal, so that it shows the mechanism alone."""
    optimized = code_of(region, removal.schedule)
    with contextlib.suppress(IllegalSchedule):
        return fragment(code_of(region, without(removal.schedule, removal.step)), optimized, mark)
    return fragment(code_of(region, Schedule.parse(removal.simpler.kernel)), optimized, mark)


def card_of(
    region: Region, removal: Removal, lineage: str, card: str, earlier: Mapping[str, Skill]
) -> Skill:
    """``earlier`` has the cards of the simpler kernel's own steps, by step.

    The library serves the first card of a name. One that showed no gain here has a name of its
    own, so that it does not hide another lineage's that did.
    """
    name, said = mechanism_in(removal.schedule, removal.step)
    effect = effect_between(removal.simpler, removal.optimized, card)
    example = prompts.fenced(_fragment(region, removal, said.mark), "diff")
    return Skill(
        name=f"step-{name}" if is_gain(effect) else f"step-{name}-in-{lineage}",
        description=said.intent,
        direction=said.direction,
        body=f"{said.steps}\n\nFrom {', '.join(region.operations[:6])}, at its sizes:\n{example}",
        tags=("lineage", *name.split("-")),
        scope=_scope(name),
        preconditions=Preconditions(*(getattr(said, each) for each in CATEGORIES)),
        # Its gain is measured, but no writer has yet been shown to get there from its words.
        status="starter" if is_gain(effect) else "proposed",
        provenance=f"Model-written, with the generator's code, from the lineage {lineage}",
        effect=effect,
        prerequisites=tuple(earlier[step].name for step in said.needs if step in earlier),
    )
