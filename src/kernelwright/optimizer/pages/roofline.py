"""The roofline: each piece of work's rate against its operations per byte, under the ceilings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from markupsafe import Markup

from kernelwright.measure.floor import BANDWIDTH
from kernelwright.optimizer.pages.figures import FLOOR, MUTED, PEER, logarithmic, svg
from kernelwright.optimizer.pages.text import amount, visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS, MOST_LABELS = 60, 10
LEAST_DISTANCE = 0.045  # between two labels, as a share of the plot


@dataclass(frozen=True)
class Series:
    name: str
    color: str
    hollow: bool = False


@dataclass(frozen=True)
class Point:
    number: int  # of its row on the page; names are too long for a plot
    flops: float
    bytes: float
    arithmetic: str | None
    ms: Mapping[Series, float]  # a line joins them

    @property
    def intensity(self) -> float:
        return self.flops / self.bytes

    @property
    def rates(self) -> dict[Series, float]:
        return {series: 1e3 * self.flops / ms for series, ms in self.ms.items()}


def roofline(points: Sequence[Point], ceilings: Mapping[str, float]) -> Markup | None:
    """Of the first points that have operations, bytes and a time. None if there is none."""
    shown = [p for p in points if p.flops and p.bytes and p.ms and all(p.ms.values())][:MOST_POINTS]
    used = {point.arithmetic for point in shown}
    roofs = {name: rate for name, rate in ceilings.items() if name in used and rate}
    if not shown or not ceilings.get(BANDWIDTH):
        return None
    return svg(lambda axes: _draw(axes, shown, ceilings[BANDWIDTH], roofs))


def _draw(axes: "Axes", points: list[Point], bandwidth: float, roofs: dict[str, float]) -> None:
    xs = [*(point.intensity for point in points), *(rate / bandwidth for rate in roofs.values())]
    left, right = min(xs) / 4, max(xs) * 6
    ys = [*(rate for point in points for rate in point.rates.values()), *roofs.values()]
    logarithmic(axes.xaxis, left, right, lambda value: f"{value:g}")
    low, high = min(*ys, left * bandwidth) / 2, max(ys) * 2.5
    logarithmic(axes.yaxis, low, high, lambda value: amount(value, ""))
    axes.set(xlabel="FLOPs per byte", ylabel="FLOP/s")
    ridge = max(roofs.values()) / bandwidth if roofs else right
    limits = f"limit ({amount(bandwidth, 'B/s')})"
    axes.plot([left, ridge], [left * bandwidth, ridge * bandwidth], color=FLOOR, label=limits)
    for at, (name, rate) in enumerate(sorted(roofs.items(), key=lambda roof: -roof[1])):
        axes.plot([rate / bandwidth, right], [rate, rate], color=FLOOR)
        label = f"{visible(name)[:24]} {amount(rate, 'FLOP/s')}"
        offset = 0, -10 if at else 4  # two types often have the same ceiling
        axes.annotate(
            label, (right, rate), offset, textcoords="offset points", ha="right", color=FLOOR
        )
    _draw_points(axes, points)
    _number(axes, points)


def _draw_points(axes: "Axes", points: list[Point]) -> None:
    spans = [(p.intensity, min(p.rates.values()), max(p.rates.values())) for p in points]
    axes.vlines(*zip(*spans, strict=True), color=PEER, linewidth=0.8)
    for series in dict.fromkeys(series for point in points for series in point.ms):
        places = [(p.intensity, p.rates[series]) for p in points if series in p.ms]
        axes.plot(
            *zip(*places, strict=True),
            "o",
            color=series.color,
            markerfacecolor="white" if series.hollow else series.color,
            markersize=6 if len(points) < 20 else 4.5,
            label=series.name,
        )


def _number(axes: "Axes", points: list[Point]) -> None:
    taken: list[complex] = []
    for point in points[:MOST_LABELS]:
        place = point.intensity, [*point.rates.values()][-1]
        spot = complex(*(axes.transScale + axes.transLimits).transform(place))
        if all(abs(spot - other) > LEAST_DISTANCE for other in taken):
            taken.append(spot)
            axes.annotate(str(point.number), place, (5, -3), textcoords="offset points", c=MUTED)
