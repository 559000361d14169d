"""Writes the generated part of docs/performance.md from the result files."""

import json
from pathlib import Path
from typing import Any

from benchmarks.level2 import FIGURES

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "benchmarks" / "results", ROOT / "docs" / "performance.md"
MARKER = "<!-- The rest is written by `python -m benchmarks`. -->\n"


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _table(heads: list[str], rows: list[str]) -> list[str]:
    return [_line(*heads), _line(*["---"] * len(heads)), *rows, ""]


def _figure(result: dict[str, Any]) -> str:
    return _line(
        f"`{result['name']}`",
        f"**{result['value']:.2f}x**",
        f"{result['target']}x",
        f"{result['over_eager']:.2f}x",
        f"{result['correct']} of {len(result['rows'])}",
        f"{result['slowest']:.2f}x",
        len(result["more_memory"]),
    )


def _problem(row: dict[str, Any]) -> str:
    ms, peaks = row["ms"], row["peak_bytes"]
    return _line(
        row["problem"].replace("_", " ") + ("" if row["counted"] else " (not counted)"),
        f"{ms[row['best_peer']]:.3f} ({row['best_peer']})",
        f"{ms['kernelwright']:.3f}",
        f"{row['floor_ms']:.3f}" if row["floor_ms"] else "-",
        f"{row['speedup']:.2f}x",
        f"{peaks['kernelwright'] / peaks['eager']:.2f}" if peaks["eager"] else "-",
        row["plan"],
    )


def page_text() -> str:
    files = (RESULTS / f"{name}.json" for name in FIGURES)
    results = [json.loads(path.read_bytes()) for path in files if path.exists()]
    heads = ["Benchmark", "Over the best peer", "Target", "Over eager", "Correct", "Slowest row"]
    lines = ["", "## Figures", ""]
    lines += _table([*heads, "Rows above eager's memory"], [*map(_figure, results)])
    for result in results:
        versions = ", ".join(f"{name} {version}" for name, version in result["software"].items())
        lines.append(
            f"- `{result['name']}`: {result['description']}. {result['device']}; {versions}; "
            f"commit {result['commit'][:10]}; {result['budget_seconds']:g} s of search each, "
            f"{result['jobs']} searches at once on {result['cores']} cores."
        )
    rows = {row["problem"]: row for result in reversed(results) for row in result["rows"]}
    ordered = sorted(rows.values(), key=lambda row: row["problem"].partition("_")[0].zfill(6))
    heads = [
        "Problem",
        "Best peer, ms",
        "Ours, ms",
        "Floor, ms",
        "Speedup",
        "Peak memory over eager's",
    ]
    lines += ["", "## Rows", "", *_table([*heads, "Runs"], [*map(_problem, ordered)])]
    method = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return method + MARKER + "\n".join(lines)
