"""The pieces of the performance page."""

from collections.abc import Mapping, Sequence

from benchmarks.request import Result


def table(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """The keys are the columns' heads."""
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return [*(f"| {' | '.join(map(str, cells))} |" for cells in lines), ""]


def provenance(result: Result) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result["software"].items())
    return f"{result['device']}; {versions}; commit {result['commit'][:10]}"
