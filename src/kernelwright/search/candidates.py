"""The ways to run a region: the vendor's library with an Inductor tail, or generated kernels."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from kernelwright.base.errors import IllegalSchedule
from kernelwright.base.store import Trial
from kernelwright.base.target import Target
from kernelwright.compiler.codegen.generate import generate, program_name
from kernelwright.compiler.graph.ir import Convolution
from kernelwright.compiler.graph.printer import as_tuple
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.compiler.schedule.space import neighbours, starting_points
from kernelwright.runtime.program import Kernel, Program
from kernelwright.search.cost import estimate_ms

LIBRARY = "library"
OPENING = 5  # starting points that are tried before any neighbour
STARTING_POINTS = 16
WORST_ESTIMATE = 1.5  # of a neighbour that is still worth a trial, over the leader's
_LAYOUTS = {4: "channels_last", 5: "channels_last_3d"}


@dataclass(frozen=True)
class Candidate:
    name: str  # a schedule's steps, or "library" and a layout
    program: Program


def is_library(name: str) -> bool:
    return name.startswith(LIBRARY)


def library_candidates(region: Region) -> list[Candidate]:
    anchor, name = region.computation.anchor, program_name(region)
    rank = len(region.inputs[anchor.rows].shape)
    if not (isinstance(anchor, Convolution) and rank == anchor.rank and rank in _LAYOUTS):
        layouts = {LIBRARY: ""}
    else:
        layouts = {f"{LIBRARY}(channels_last)": _LAYOUTS[rank]}
        layouts[f"{LIBRARY}(channels_first)"] = "contiguous_format"
    # In another layout a view may need a copy.
    specification = region.source(f"{name}_reference").replace("aten.view.", "aten.reshape.")
    given = ", ".join(region.inputs)
    results = [
        f"{anchor.rows}.new_empty_strided({out.shape}, {out.strides}, dtype=torch.{out.dtype})"
        f".copy_(results[{index}])"
        for index, out in enumerate(region.outputs)
    ]
    candidates = []
    for label, layout in layouts.items():
        factors = dict.fromkeys((anchor.rows, anchor.columns) if layout else ())
        lines = [
            f"def {name}({given}):",
            *(
                f"{factor} = {factor}.contiguous(memory_format=torch.{layout})"
                for factor in factors
            ),
            f"results = {name}_reference({given})",
            f"return {as_tuple(results)}",
        ]
        options = 'dynamic=False, fullgraph=True, options={"layout_optimization": False}'
        launcher = f"{specification}\n\n@torch.compile({options})\n" + "\n    ".join(lines) + "\n"
        candidates.append(Candidate(label, Program(name, launcher)))
    return candidates


def candidate_named(region: Region, name: str) -> Candidate:
    if is_library(name):
        return next(each for each in library_candidates(region) if each.name == name)
    return Candidate(name, generate(region, Schedule.parse(name)))


class Proposer:
    """Starts from a spread of the cost model's favourites, then walks around the fastest so far."""

    def __init__(self, region: Region, target: Target) -> None:
        self.region, self.target = region, target
        self._starts = self._spread()
        self._started = 0
        self._turn = itertools.count()
        self._around: dict[str, Iterator[Schedule]] = {}
        self._seen: set[tuple[Kernel, ...]] = set()

    def _ranked(self, schedules: Iterable[Schedule]) -> list[tuple[float, Schedule]]:
        estimates = []
        for schedule in schedules:
            try:
                ms = estimate_ms(self.region.computation, schedule, self.target)
            except IllegalSchedule:
                continue
            estimates.append((ms, schedule))
        return sorted(estimates, key=lambda pair: pair[0])

    def _spread(self) -> Iterator[Schedule]:
        """The model is best within a family, so each further member of one must look better."""
        members: dict[object, int] = {}
        handicapped = []
        for ms, s in self._ranked(starting_points(self.region.computation)):
            family = (s.merge, s.swap, s.resident, s.recompute, s.pack_input, s.pack_weight)
            members[family] = members.get(family, 0) + 1
            handicapped.append((ms * 1.15 ** members[family], s))
        yield from (schedule for _, schedule in sorted(handicapped, key=lambda pair: pair[0]))

    def _neighbours(self, leader: str) -> Iterator[Schedule]:
        schedule = Schedule.parse(leader)
        limit = WORST_ESTIMATE * estimate_ms(self.region.computation, schedule, self.target)
        ranked = self._ranked(neighbours(self.region.computation, schedule))
        return (neighbour for ms, neighbour in ranked if ms <= limit)

    def _first_new(self, schedules: Iterator[Schedule]) -> Candidate | None:
        for schedule in schedules:
            try:
                program = generate(self.region, schedule)
            except IllegalSchedule:
                continue
            if program.kernels not in self._seen:  # a step may change nothing in this region
                self._seen.add(program.kernels)
                return Candidate(str(schedule), program)
        return None

    def _next_start(self) -> Candidate | None:
        self._started += 1
        return self._first_new(self._starts) if self._started <= STARTING_POINTS else None

    def propose(self, trials: Mapping[str, Trial], leader: str | None) -> Candidate | None:
        """None, unless another leader emerges."""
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
