"""The search's progress as a plot."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from kernelwright.optimizer.pages.figures import FLOOR, MUTED, OURS, RULE, svg
from kernelwright.optimizer.pages.regions import RegionRow

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def progress_plot(search: Mapping[str, Any], rows: Sequence[RegionRow]) -> Markup | None:
    if not search["progress"]:
        return None
    timed = [row for row in rows if row.libraries or row.generated_ms]
    library = "library, estimated" if any(row.is_estimated for row in timed) else "library"
    levels = {
        (library, MUTED): [min(row.libraries.values(), default=None) for row in timed],
        ("floor", FLOOR): [row.floor_ms for row in timed],
    }
    # A sum can only be compared with the curve if it is over the same regions.
    sums = {
        style: sum(row.fields["uses"] * (ms or 0) for row, ms in zip(timed, times, strict=True))
        for style, times in levels.items()
        if times and all(times)
    }
    return svg(lambda axes: _draw(axes, search, sums))


def _draw(axes: "Axes", search: Mapping[str, Any], sums: Mapping[tuple[str, str], float]) -> None:
    from matplotlib.ticker import MaxNLocator

    counts, times = zip(*search["progress"], strict=True)
    last, most = search["measurements"], max(times[0], *sums.values(), 0)
    unit, scale = ("ms", 1) if most >= 1 else ("µs", 1e3)
    axes.step(
        [*counts, last],
        [ms * scale for ms in (*times, times[-1])],
        "o-",
        where="post",
        color=OURS,
        markersize=4 if len(counts) < 30 else 0,
        markevery=slice(len(counts)),
        label="best so far",
        zorder=3,
    )
    for (label, color), ms in sums.items():
        axes.axhline(ms * scale, color=color, linestyle="--", linewidth=1.1, label=label)
    if stored := search["from_store"]:
        axes.axvspan(0, stored, color=RULE, alpha=0.6, linewidth=0)
        axes.annotate("earlier runs", (0, 0), (4, 4), textcoords="offset points", color=MUTED)
    axes.set(
        xlabel="measurements", ylabel=unit, xlim=(0, last * 1.04), ylim=(0, 1.1 * most * scale)
    )
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
