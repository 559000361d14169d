"""The page of a profile."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelwright.optimizer.pages.figures import OURS, PEER, WARM
from kernelwright.optimizer.pages.markup import filled
from kernelwright.optimizer.pages.roofline import Point, Series, roofline

MOST_KERNELS, MOST_MODULES = 200, 300
_BY_BOUND = {
    "compute": Series("compute", OURS),
    "memory": Series("memory", WARM),
    "launch": Series("launch", PEER),
}


def profile_page(profile: Mapping[str, Any]) -> str:
    kernels = profile["kernels"][:MOST_KERNELS]
    points = [
        Point(number, row["flops"], row["bytes"], row["arithmetic"], {series: row["ms"]})
        for number, row in enumerate(kernels, 1)
        if (series := _BY_BOUND.get(row["bound"]))
    ]
    return filled(
        "profile.html",
        profile=profile,
        kernels=kernels,
        modules=_slowest(profile["modules"]),
        roofline=roofline(points, profile["ceilings"]),
    )


def _slowest(modules: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """In the model's order. A parent includes its children, so it is kept whenever they are."""
    ranked = sorted(range(len(modules)), key=lambda at: -modules[at]["ms"])
    return [modules[at] for at in sorted(ranked[:MOST_MODULES])]
