"""``kernelwright doctor``."""

from dataclasses import asdict

import typer

from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson


def doctor(as_json: AsJson = False) -> None:
    """Say what this machine can do, and what is missing."""
    with reporting(as_json) as show:
        from kernelwright.checkup import findings

        found = findings()
        width = max(len(each.name) for each in found)
        lines = [
            f"{'ok' if each.works else 'MISSING' if each.is_required else 'missing':8}"
            f"{each.name:{width}}  {each.detail}"
            + f"\n{'':{width + 10}}Needed for {each.needed_for}."
            * (not each.works)
            for each in found
        ]
        is_ready = all(each.works for each in found if each.is_required)
        lines.append("\noptimize can run here." if is_ready else "\noptimize cannot run here.")
        show({"ready": is_ready, "checks": [*map(asdict, found)]}, "\n".join(lines))
    if not is_ready:
        raise typer.Exit(1)
