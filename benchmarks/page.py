"""Writes the generated part of docs/performance.md from the result files."""

import json
from pathlib import Path

from benchmarks.figures import BENCHMARKS

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "benchmarks" / "results", ROOT / "docs" / "performance.md"
MARKER = "<!-- The rest is written by `python -m benchmarks`. -->\n"


def page_text() -> str:
    files = {name: RESULTS / f"{name}.json" for name in BENCHMARKS}
    results = {name: json.loads(path.read_bytes()) for name, path in files.items() if path.exists()}
    lines = [""]
    for section in dict.fromkeys(BENCHMARKS[name].section for name in results):
        lines += section([results[name] for name in results if BENCHMARKS[name].section is section])
    method = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return method + MARKER + "\n".join(lines)
