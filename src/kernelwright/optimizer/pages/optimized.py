"""The page of an optimized model."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelwright.optimizer.pages.figures import MUTED, OURS, PEER
from kernelwright.optimizer.pages.markup import filled
from kernelwright.optimizer.pages.progress import progress_plot
from kernelwright.optimizer.pages.regions import RegionRow
from kernelwright.optimizer.pages.roofline import Point, Series, roofline
from kernelwright.optimizer.plan import Plan
from kernelwright.optimizer.report import region_of
from kernelwright.runtime.program import Program, device_functions

MOST_CASES_PLOTTED = 4
_BEFORE, _AFTER = Series("before", PEER), Series("after", OURS)
_ESTIMATED = Series("estimated", MUTED, hollow=True)


def optimize_page(report: Mapping[str, Any], plans: Sequence[Plan]) -> str:
    reports = [report, *report.get("others", ())]
    cases = [_case(each, at < MOST_CASES_PLOTTED) for at, each in enumerate(reports)]
    programs = dict.fromkeys(each.program for plan in plans for each in plan.operators)
    regions = [row.fields for case in cases for row in (*case["rows"], *case["target_rows"])]
    sources = [(program, _operations(program, regions)) for program in programs]
    in_triton = [k.source for program in programs for k in program.kernels if not k.is_cuda]
    shared = device_functions(in_triton)
    return filled("optimize.html", cases=cases, sources=sources, device_functions=shared)


def _operations(program: Program, regions: Sequence[Mapping[str, Any]]) -> list[str]:
    region = region_of(program, regions)
    return region["operations"] if region else []


def _case(report: Mapping[str, Any], is_plotted: bool) -> dict[str, Any]:
    is_measured = report["evidence"] == "measured"
    every_row = [RegionRow.of(region, is_measured) for region in report["regions"]]
    rows = [row for row in every_row if not row.fields["in_other_layout"]]
    rows.sort(key=lambda row: -row.total_ms)
    points = [_point(number, row) for number, row in enumerate(rows, 1)]
    is_plotted &= is_measured
    target_regions = report["target"]["regions"] if report["target"] else []
    return {
        "report": report,
        "rows": rows,
        "in_other_layout": len(every_row) - len(rows),
        "target_rows": [RegionRow.of(region, is_measured=False) for region in target_regions],
        "roofline": roofline(points, report["ceilings"]) if is_plotted else None,
        "progress": progress_plot(report["search"], rows) if is_plotted else None,
    }


def _point(number: int, row: RegionRow) -> Point:
    times = {_ESTIMATED if row.is_estimated else _BEFORE: row.before_ms, _AFTER: row.after_ms}
    work = row.fields["flops"], row.fields["bytes"], row.fields["arithmetic"]
    return Point(number, *work, {series: ms for series, ms in times.items() if ms})
