"""The page of a folder of problems. It links to theirs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from kernelwright.optimizer.pages.figures import MUTED, OURS, logarithmic, svg
from kernelwright.optimizer.pages.markup import PAGE_FILE, filled

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def bench_page(summary: Mapping[str, Any], name: str, device: str, out: Path) -> str:
    rows = summary["rows"]
    speedups = sorted(row["speedup"] for row in rows if row.get("speedup"))
    correct = sorted(row["speedup"] for row in rows if row.get("speedup") and row["verified"])
    attempted = summary["problems"] - summary["pending"]
    links = {
        row["problem"]: f"./{quote(os.fsencode(row['problem']), safe='')}/{PAGE_FILE}"
        for row in rows
        if row["status"] == "done" and (out / row["problem"] / PAGE_FILE).is_file()
    }
    return filled(
        "bench.html",
        summary=summary,
        name=name,
        device=device,
        links=links,
        speedups=speedups,
        curve=svg(lambda axes: _draw_fast_p(axes, correct, attempted)) if correct else None,
    )


def _draw_fast_p(axes: "Axes", speedups: list[float], attempted: int) -> None:
    low, high = min(speedups[0], 1) / 1.15, max(speedups[-1], 2) * 1.15
    shares = [left / attempted for left in range(len(speedups), -1, -1)]
    logarithmic(axes.xaxis, low, high, lambda value: f"{value:g}\N{MULTIPLICATION SIGN}")
    axes.stairs(shares, [low, *speedups, high], fill=True, color=OURS, alpha=0.12)
    axes.stairs(shares, [low, *speedups, high], baseline=None, color=OURS, linewidth=1.8)
    axes.axvline(1, color=MUTED, linewidth=0.8)
    axes.set(
        xlabel="speedup p over the best peer", ylabel="right and faster than p", ylim=(0, 1.03)
    )
    axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
