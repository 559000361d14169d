"""Single steps between two schedules of a region: found, balanced and explained."""

import contextlib
import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.rounding import ceil_div
from kernelwright.base.store import Trial
from kernelwright.base.target import Target
from kernelwright.compiler.codegen.generate import generate
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.schedule import Schedule, Step
from kernelwright.compiler.schedule.space import neighbours
from kernelwright.compiler.schedule.tile import Side
from kernelwright.search.candidates import Proposer, is_library
from kernelwright.search.cost import CostModel

Item = TypeVar("Item")
PURPOSES = {
    "tile": "sets the positions, channels and depth that a program multiplies at once",
    "warps": "sets the warps that share a tile",
    "pipeline": "sets how many stages of loads are in flight",
    "swap": "makes the weights the left factor, so that positions lie along a thread",
    "merge": "computes neighbouring outputs as more channels",
    "resident": "sets how many tiles share one load of the weights",
    "pack_input": "copies the input into the order that the product reads",
    "pack_weight": "copies the weights into the order that the product reads",
    "split": "reduces through partial results, so that no tile has to hold a whole axis",
    "recompute": "computes the product again for a later pass, in place of storing it",
    "sweep": "sets the elements per program in the later passes",
    "unpacked": "reads the image where it lies, with masks for the padding",
    "direct": "computes a depthwise convolution tap by tap",
    "parts": "sets how many programs share a tile's depth",
    "triple": "multiplies strict float32 as three TF32 products on tensor cores",
    "tma": "has the tensor memory accelerator load whole tiles, without pointers or masks",
    "persistent": "sets how many programs take all tiles in turn, loading ahead during a tail",
    "halo": "keeps a tile of the image, so many cells wide, in shared memory for all taps",
    "staged": "passes results through shared memory, so that they are stored as whole rows",
    "overlap": "lets each kernel start as the one before it ends",
}
STARTS = 2  # from which moves are made where nothing is timed
LEAST_CHANGE = 1.02  # for a move to count as faster


@dataclass(frozen=True)
class Move:
    region: Region
    before: Schedule
    step: Step
    ms: tuple[float, float] | None = None  # before and after

    @property
    def after(self) -> Schedule:
        return self.before.after(self.step)

    @property
    def is_faster(self) -> bool:
        return bool(self.ms and self.ms[0] > LEAST_CHANGE * self.ms[1])


def measured_moves(region: Region, trials: Mapping[str, Trial]) -> Iterator[Move]:
    """Between any two timed schedules that are one step apart, in both directions."""
    times = {
        Schedule.parse(name): trial.ms
        for name, trial in trials.items()
        if trial.ms and trial.outcome in ("timed", "verified") and not is_library(name)
    }
    for before, after in itertools.permutations(sorted(times, key=str), 2):
        if len(steps := before.steps_to(after)) == 1:
            yield Move(region, before, steps[0], (times[before], times[after]))


def untimed_moves(region: Region, target: Target) -> Iterator[Move]:
    """From the cost model's favourites, those that change the kernels."""
    proposer, costs = Proposer(region, target), CostModel(region.computation, target)
    for start in filter(None, (proposer.propose({}, None) for _ in range(STARTS))):
        before = Schedule.parse(start.name)
        for after in dict.fromkeys(neighbours(region.computation, before, target)):
            if len(steps := before.steps_to(after)) == 1:
                with contextlib.suppress(IllegalSchedule):
                    costs.ms(after)
                    if generate(region, after).kernels != start.program.kernels:
                        yield Move(region, before, steps[0])


def _in_turn(groups: Iterable[Iterable[Item]]) -> Iterator[Item]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*groups)))


def balanced(moves: Sequence[Move], most: int, is_right: Callable[[Move], bool]) -> list[Move]:
    """No kind of step gets more than ``most``, or than twice the median kind's number.

    Within a kind, gains alternate with the other moves, and regions take turns.
    """
    kinds: dict[str, dict[bool, dict[Region, list[Move]]]] = {}
    for move in random.Random(0).sample(moves, len(moves)):
        outcomes = kinds.setdefault(
            move.step.name, {True: defaultdict(list), False: defaultdict(list)}
        )
        outcomes[move.is_faster][move.region].append(move)
    ordered = [
        [*_in_turn(_in_turn(regions.values()) for regions in kinds[name].values())]
        for name in sorted(kinds)
    ]
    most = min(most, 2 * statistics.median_high([*map(len, ordered)] or [0]))
    return [move for kind in ordered for move in itertools.islice(filter(is_right, kind), most)]


def _facts(costs: CostModel, region: Region, schedule: Schedule) -> dict[str, str]:
    tile = costs.anchor_tile(schedule)
    program = generate(region, schedule)
    kernels = (kernel.name.removeprefix(f"{program.name}_") for kernel in program.kernels)
    groups = schedule.warps // 4 if schedule.halo else 1  # each has a tile of its own
    rows, columns = tile.block(Side.ROW) * groups, tile.block(Side.COLUMN)
    tiles = ceil_div(tile.programs * schedule.parts, schedule.resident * groups)
    return {
        "kernels": ", ".join(kernels),
        "tile": f"{rows} positions by {columns} channels",
        "programs": str(min(schedule.persistent or tiles, tiles)),
        "accumulators per thread": f"{rows * columns / (32 * schedule.warps):g}",
    }


def reasoning(move: Move, target: Target) -> str:
    """From the lowering alone, so that it gives away nothing that was measured."""
    costs, step = CostModel(move.region.computation, target), move.step
    before, after = (_facts(costs, move.region, each) for each in (move.before, move.after))
    sentences = [
        f"Now: {'; '.join(f'{name} {fact}' for name, fact in before.items())}.",
        f"The card has {target.multiprocessors} multiprocessors.",
        f"`{step.name}` {PURPOSES[step.name]}{'' if step.value else '; this takes it back'}.",
        *(
            f"After `{step}`: {name} {fact}."
            for name, fact in after.items()
            if fact != before[name]
        ),
    ]
    with contextlib.suppress(IllegalSchedule):
        ratio = costs.ms(move.after) / costs.ms(move.before)
        sentences.append(f"The analytic estimate is {ratio:.2f} times the present time.")
    return " ".join(sentences)
