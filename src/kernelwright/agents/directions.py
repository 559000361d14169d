"""Which kind of change to try next. The memory is a query over the measured attempts."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelwright.agents.ledger import Attempt, Ledger
from kernelwright.agents.task import Task
from kernelwright.base.errors import BadInput


class Direction(NamedTuple):
    meaning: str
    bottlenecks: tuple[str, ...]  # that it addresses


DIRECTIONS = {
    "algorithm": Direction("do less work, by algebra or another method", ("compute", "memory")),
    "fusion": Direction("keep intermediate results out of memory", ("memory", "launches")),
    "access": Direction("read and write memory in wide, contiguous runs", ("memory",)),
    "reuse": Direction("load each value once, and use it many times", ("memory", "compute")),
    "parallelism": Direction("keep every core busy, with even shares", ("launches", "registers")),
    "pipelining": Direction("overlap loads, arithmetic and launches", ("launches",)),
    "instructions": Direction("use fewer or wider instructions", ("compute", "registers")),
    "boundaries": Direction("take masks and edge cases out of the inner loop", ("compute",)),
}
FAILED_GAIN, REMEMBERED, FADING = -0.2, 3, 0.7
MATCH_WEIGHT, CURIOSITY, EDGE_PRIOR = 0.3, 0.2, 2


def check_direction(direction: str | None) -> None:
    if direction not in (None, *DIRECTIONS):
        raise BadInput(f"direction must be one of {', '.join(DIRECTIONS)}, not {direction!r}")


def history(attempt: Attempt, known: Mapping[str, Attempt]) -> list[str]:
    """The directions that led to it, the latest first. A repair goes on in its parent's."""
    found, at = [], known.get(attempt.id, attempt)
    while (parent := known.get(at.parent or "")) is not None:
        if at.direction and parent.state == "correct":
            found.append(at.direction)
        at = parent
    return found


def _steps(known: Mapping[str, Attempt]) -> Iterator[tuple[str | None, str, float]]:
    """The direction before, the direction and its gain, once any repairs have ended."""
    repaired = {a.parent for a in known.values() if a.state not in ("no_code", "duplicate")}
    for child in known.values():
        is_open = child.state != "correct" and child.id in repaired
        if not child.direction or is_open or child.state in ("no_code", "duplicate", "unmeasured"):
            continue
        origin = known.get(child.parent or "")
        while origin and origin.state != "correct":
            origin = known.get(origin.parent or "")
        if origin and origin.ms and (child.ms or child.state != "correct"):
            gain = max(min(math.log(origin.ms / child.ms), 1), -1) if child.ms else FAILED_GAIN
            yield next(iter(history(origin, known)), None), child.direction, gain


def scores(known: Mapping[str, Attempt], parent: Attempt) -> dict[str, float]:
    gains, edges = defaultdict[str, list[float]](list), defaultdict[object, list[float]](list)
    for before, direction, gain in _steps(known):
        gains[direction].append(gain)
        edges[before, direction].append(gain)
    total, recent = sum(map(len, gains.values())), history(parent, known)[:REMEMBERED]
    weights = [math.exp(-FADING * age) for age in range(len(recent))]

    def score(name: str) -> float:
        mean = sum(gains[name]) / (len(gains[name]) + 1)
        after = [
            (sum(e) + EDGE_PRIOR * mean) / (len(e) + EDGE_PRIOR)
            for e in (edges[u, name] for u in recent)
        ]
        transition = sum(w * each for w, each in zip(weights, after, strict=True)) / (
            sum(weights) or 1
        )
        fits = parent.bottleneck in DIRECTIONS[name].bottlenecks
        novelty = math.sqrt(math.log(1 + total) / (1 + len(gains[name])))
        return mean + transition + MATCH_WEIGHT * fits + CURIOSITY * novelty

    return {name: score(name) for name in DIRECTIONS}


def next_direction(ledger: Ledger, task: Task, language: str, parent: Attempt) -> str:
    """Only runs in this language, on this kind of card, are remembered."""
    alike = {each.id for each in ledger.tasks() if each.capability == task.capability}
    known = {
        each.id: each
        for each in ledger.outlines()
        if each.task in alike and each.language == language and not each.is_study
    }
    found = scores(known, parent)
    return max(found, key=lambda name: found[name])
