"""Writes single steps of schedules as records to train on, split by their source programs."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kernelwright.base.errors import KernelwrightError, Unsupported
from kernelwright.base.files import digest, write_atomically
from kernelwright.base.progress import progress
from kernelwright.base.settings import Settings
from kernelwright.base.target import Target
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.schedule import Schedule
from kernelwright.optimizer.export import check_destination
from kernelwright.optimizer.problems import regions_of
from kernelwright.search.candidates import candidate_named
from kernelwright.search.moves import Move, balanced, measured_moves, reasoning, untimed_moves
from kernelwright.search.tuner import Tuner
from kernelwright.search.unmeasured import AbsentCard
from kernelwright.search.workshop import Workshop

FORMAT = 1
TRAIN, TEST = "train", "test"
HELD_OUT_ONE_IN = 8


@dataclass(frozen=True)
class _Source:
    """Of one region's moves."""

    program: str
    moves: Iterable[Move]
    is_right: Callable[[Schedule], bool]


def split_of(program: str) -> str:
    """By its name alone, so that a program stays on its side as the dataset grows."""
    return TRAIN if int(digest(program), 16) % HELD_OUT_ONE_IN else TEST


@dataclass(frozen=True)
class StepDataset:
    device: torch.device
    target: Target
    workshop: Workshop
    budget: float  # seconds of search for each problem, on a card
    tf32: bool | None = None

    def write(self, problems: Sequence[Path], folder: Path, per_step: int) -> dict[str, Any]:
        """Returns a summary."""
        check_destination(folder)
        sources: dict[Region, _Source] = {}
        known: set[str] = set()  # a region in two programs would join the splits
        for path in problems:
            progress(f"reading {path.stem}")
            regions, settings = regions_of(path, self.device, self.tf32)
            fresh = [region for region in regions if region.key not in known]
            known.update(region.key for region in fresh)
            find = self._measured if self.device.type == "cuda" else self._interpreted
            sources |= find(path.stem, fresh, settings)

        def is_right(move: Move) -> bool:
            return all(map(sources[move.region].is_right, (move.before, move.after)))

        moves = [move for source in sources.values() for move in source.moves]
        progress(f"choosing among {len(moves)} steps, and verifying those")
        if not (chosen := balanced(moves, per_step, is_right)):
            raise KernelwrightError("no step was found between two verified schedules")
        lines: dict[str, list[str]] = {TRAIN: [], TEST: []}
        for move in chosen:
            program = sources[move.region].program
            lines[split_of(program)].append(json.dumps(self._record(program, move)) + "\n")
        _write(folder, lines)
        return {
            "records": {split: len(each) for split, each in lines.items()},
            "steps": dict(Counter(move.step.name for move in chosen)),
            "evidence": "measured" if chosen[0].ms else "interpreted",
        }

    def _measured(
        self, program: str, regions: Sequence[Region], settings: Settings
    ) -> dict[Region, _Source]:
        tuner = Tuner(self.device, settings, self.workshop, force=True)
        tuner.search(dict.fromkeys(regions, 1), self.budget)

        def is_right(region: Region, schedule: Schedule) -> bool:
            trial = tuner.store.trials(region.key)[str(schedule)]
            if trial.outcome != "timed":
                return trial.outcome == "verified"
            given = region, candidate_named(region, trial.candidate), trial
            return self.workshop.runner.submit(functools.partial(tuner.verify, *given)).result()

        moves = {r: measured_moves(r, tuner.store.trials(r.key)) for r in regions}
        return {r: _Source(program, moves[r], functools.partial(is_right, r)) for r in regions}

    def _interpreted(
        self, program: str, regions: Sequence[Region], settings: Settings
    ) -> dict[Region, _Source]:
        @functools.cache
        def is_right(region: Region, card: AbsentCard, schedule: Schedule) -> bool:
            return not card.flaw(candidate_named(region, str(schedule)))

        sources = {}
        for region in regions:
            try:
                card = AbsentCard(region, self.target, settings, self.workshop)
            except Unsupported as reason:
                progress(f"{program}: {region.operations[0]} is left out: {reason}")
                continue
            check = functools.partial(is_right, region, card)
            sources[region] = _Source(program, untimed_moves(region, self.target), check)
        return sources

    def _record(self, program: str, move: Move) -> dict[str, Any]:
        region, (before, after) = move.region, move.ms or (None, None)
        inputs = (
            f"# {name}: {spec}, strides {spec.strides}\n" for name, spec in region.inputs.items()
        )
        return {
            "format": FORMAT,
            "program": program,
            "region": "".join(inputs)
            + "# TF32 is allowed\n" * region.tf32
            + region.source("region"),
            "device": self.target.name,
            "state": str(move.before),
            "reasoning": reasoning(move, self.target),
            "action": str(move.step),
            "next_state": str(move.after),
            "evidence": "measured" if move.ms else "interpreted",
            "ms_before": before,
            "ms_after": after,
            "speedup": before / after if before and after else None,
        }


def _write(folder: Path, lines: dict[str, list[str]]) -> None:
    """``datasets`` refuses an empty split, and an earlier run's would not belong to these."""
    write_atomically({folder / f"{s}.jsonl": "".join(each) or None for s, each in lines.items()})
