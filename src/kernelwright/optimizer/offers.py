"""Candidates from outside the tuner's search. The optimizer knows nothing of their sources."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kernelwright.compiler.graph.regions import Region
from kernelwright.search.candidates import Candidate
from kernelwright.search.tuner import Tuner

MODEL_WRITTEN = "model-written"  # the name of such a candidate begins with this


@dataclass(frozen=True)
class Offers:
    candidates: dict[Region, Candidate]  # each judged, and faster than the region's winner
    report: dict[str, Any]  # its ``lines`` are printed


# Given the tuner after its search, and the uses of each region.
Source = Callable[[Tuner, Mapping[Region, int]], Offers]
