"""The ways to run a region: the vendor's library with an Inductor tail, or generated kernels."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.store import Trial
from kernelwright.base.target import OVERLAPS_FROM, Target
from kernelwright.compiler.codegen.generate import generate, program_name
from kernelwright.compiler.graph.ir import Convolution
from kernelwright.compiler.graph.printer import as_tuple
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.patterns.pattern import OVERLAP_KNOB, Pattern, choice_name
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.space import later_passes, neighbours, starting_points
from kernelwright.runtime.program import Kernel, Program
from kernelwright.search.baseline import anchor_alone
from kernelwright.search.choices import OPENING, ChoiceOrder
from kernelwright.search.cost import CostModel

LIBRARY = "library"
ESTIMATE = f"{LIBRARY}(estimated)"  # it runs the anchor alone, so no plan may use it
STARTING_POINTS = 16
WORST_ESTIMATE = 1.5  # of a neighbour that is still worth a trial, over the leader's
_LAYOUTS = {4: "channels_last", 5: "channels_last_3d"}


@dataclass(frozen=True)
class Candidate:
    name: str  # a schedule's steps, a pattern's choice, or "library" and a layout
    program: Program


def is_library(name: str) -> bool:
    return name.startswith(LIBRARY)


def _layouts(region: Region) -> dict[str, list[str]]:
    """By candidate, the lines that put the factors into its layout."""
    anchor = region.computation.anchor
    rank = len(region.inputs[anchor.rows].shape)
    if not (isinstance(anchor, Convolution) and rank == anchor.rank and rank in _LAYOUTS):
        return {LIBRARY: []}
    formats = {"channels_last": _LAYOUTS[rank], "channels_first": "contiguous_format"}
    return {
        f"{LIBRARY}({label})": [
            f"{factor} = {factor}.contiguous(memory_format=torch.{layout})"
            for factor in dict.fromkeys((anchor.rows, anchor.columns))
        ]
        for label, layout in formats.items()
    }


def library_candidates(region: Region, estimated: bool = False) -> list[Candidate]:
    name, given = program_name(region), ", ".join(region.inputs)
    if estimated and not isinstance(region, Pattern):
        return [Candidate(ESTIMATE, Program(name, anchor_alone(region).source(name)))]
    # In another layout a view may need a copy.
    specification = region.source(f"{name}_reference").replace("aten.view.", "aten.reshape.")
    call = f"results = {name}_reference({given})"
    options = 'dynamic=False, fullgraph=True, options={"layout_optimization": False}'
    decorator = f"@torch.compile({options})\n"
    if isinstance(region, Pattern):
        bodies = {LIBRARY: [call]}
        bodies |= {f"{LIBRARY}({label})": lines for label, lines in region.library_calls().items()}
        decorator *= region.compiles_library
    else:
        bodies = {label: [*lines, call] for label, lines in _layouts(region).items()}
    results = [
        f"results[{index}].new_empty_strided({out.shape}, {out.strides}, dtype=torch.{out.dtype})"
        f".copy_(results[{index}])"
        for index, out in enumerate(region.outputs)
    ]
    candidates = []
    for label, body in bodies.items():
        lines = [f"def {name}({given}):", *body, f"return {as_tuple(results)}"]
        launcher = f"{specification}\n\n{decorator}" + "\n    ".join(lines) + "\n"
        candidates.append(Candidate(label, Program(name, launcher)))
    return candidates


def candidate_named(region: Region, name: str) -> Candidate:
    if is_library(name):
        return next(c for c in library_candidates(region, name == ESTIMATE) if c.name == name)
    if isinstance(region, Pattern):
        return Candidate(name, region.write(region.choice_named(name)))
    return Candidate(name, generate(region, Schedule.parse(name)))


class Novelties:
    """A region's candidates, each only once: a step may change nothing in this region."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._seen: set[tuple[Kernel, ...]] = set()

    def candidate(self, schedule: Schedule) -> Candidate | None:
        """None if the schedule is illegal, or if an earlier one gave the same kernels."""
        try:
            program = generate(self.region, schedule)
        except IllegalSchedule:
            return None
        if program.kernels in self._seen:
            return None
        self._seen.add(program.kernels)
        return Candidate(str(schedule), program)


class Proposer:
    """Starts from a spread of the cost model's favourites, then walks around the fastest so far.

    A pattern has few choices. They are tried in its own order, those nearest the fastest first.
    """

    def __init__(self, region: Region, target: Target, on_card: bool = False) -> None:
        self.region, self.target, self._card = region, target, target if on_card else None
        self._starts = self._spread()
        self._started = 0
        self._turn = itertools.count()
        self._around: dict[str, Iterator[Schedule]] = {}
        self._novelties = Novelties(region)
        self._overlap = target.capability >= OVERLAPS_FROM
        choices = region.choices(target) if isinstance(region, Pattern) else []
        self._order = ChoiceOrder(c | {OVERLAP_KNOB: 1} if self._overlap else c for c in choices)

    @functools.cached_property
    def _costs(self) -> CostModel:
        return CostModel(self.region.computation, self.target)

    def _ranked(self, schedules: Iterable[Schedule]) -> list[tuple[float, Schedule]]:
        estimates = []
        for schedule in schedules:
            try:
                ms = self._costs.ms(schedule)
            except IllegalSchedule:
                continue
            estimates.append((ms, schedule))
        return sorted(estimates, key=lambda pair: pair[0])

    def _spread(self) -> Iterator[Schedule]:
        """The model is best within a family, so each further member of one must look better."""
        members: dict[object, int] = {}
        handicapped = []
        for ms, s in self._ranked(starting_points(self.region.computation, self._card)):
            reads = s.pack_input, s.pack_weight, s.unpacked, s.direct
            family = (
                "halo" if s.halo else (s.merge, s.swap, s.resident, s.recompute, s.triple, reads)
            )
            members[family] = members.get(family, 0) + 1
            handicapped.append((ms * 1.15 ** members[family], s))
        ordered = [schedule for _, schedule in sorted(handicapped, key=lambda pair: pair[0])]
        # Halos have prices of their own, so the best other schedule is always tried early.
        if (at := next((at for at, s in enumerate(ordered) if not s.halo), 0)) > 1:
            ordered.insert(1, ordered.pop(at))
        for schedule in ordered:
            yield self._ranked(later_passes(schedule))[0][1]

    def _neighbours(self, leader: str) -> Iterator[Schedule]:
        schedule = Schedule.parse(leader)
        limit = WORST_ESTIMATE * self._costs.ms(schedule)
        ranked = self._ranked(neighbours(self.region.computation, schedule, self.target))
        return (neighbour for ms, neighbour in ranked if ms <= limit)

    def _first_new(self, schedules: Iterator[Schedule]) -> Candidate | None:
        overlapping = (replace(each, overlap=self._overlap) for each in schedules)
        return next(filter(None, map(self._novelties.candidate, overlapping)), None)

    def _next_start(self) -> Candidate | None:
        self._started += 1
        return self._first_new(self._starts) if self._started <= STARTING_POINTS else None

    def _next_choice(
        self, pattern: Pattern, trials: Mapping[str, Trial], leader: str | None
    ) -> Candidate | None:
        order = self._order
        order.waiting = [choice for choice in order.waiting if choice_name(choice) not in trials]
        if not order.waiting:
            return None
        choice = order.next(pattern.choice_named(leader) if leader else None)
        return Candidate(choice_name(choice), pattern.write(choice))

    def propose(self, trials: Mapping[str, Trial], leader: str | None) -> Candidate | None:
        """None, unless another leader emerges."""
        if isinstance(self.region, Pattern):
            return self._next_choice(self.region, trials, leader)
        while True:
            if leader is None:
                candidate = self._next_start()
            else:
                around = self._around.get(leader) or self._neighbours(leader)
                self._around[leader] = around
                if self._started < OPENING or next(self._turn) % 3 == 2:
                    candidate = self._next_start() or self._first_new(around)
                else:
                    candidate = self._first_new(around) or self._next_start()
            if candidate is None or candidate.name not in trials:
                return candidate
