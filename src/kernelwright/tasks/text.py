"""Captures and scores, as the command line prints them."""

from collections.abc import Mapping
from typing import Any

from kernelwright.tasks.folder import Manifest


def manifest_text(manifest: Manifest) -> str:
    width = max(len(task.name) for task in manifest.tasks)
    lines = [f"{'task':{width}}  scenarios  calls  class"]
    for task in manifest.tasks:
        calls = sum(sum(scenario.calls.values()) for scenario in task.scenarios)
        lines.append(f"{task.name:{width}}  {len(task.scenarios):9}  {calls:5}  {task.class_name}")
    return "\n".join(
        lines + [f"left out: {path}: {why}" for path, why in manifest.left_out.items()]
    )


def _line(name: str, result: Mapping[str, Any]) -> str:
    speedup = f", {result['speedup']:.2f}x" if result["speedup"] else ", not timed"
    if interval := result.get("verdict", {}).get("speedup_interval"):
        speedup += " ({:.2f} to {:.2f})".format(*interval)
    detail = speedup if result["status"] == "accepted" else f": {result['reason']}"
    return f"  {name}: {result['status']}{detail}"


def score_text(report: Mapping[str, Any]) -> str:
    lines = []
    for model in report["models"]:
        counts = f"{len(model['swapped'])} of {model['task_count']}"
        lines.append(f"{model['name']}: candidates are swapped in for {counts} tasks")
        lines += [_line(name, task) for name, task in model["tasks"].items()]
        for mode, runs in model["end_to_end"].items():
            lines += [_line(f"{mode}, {workload}", run) for workload, run in runs.items()]
    if report["unmatched"]:
        lines.append(f"No task has these files' names: {', '.join(report['unmatched'])}")
    for mode, total in report["scores"].items():
        if not total["models"]:
            lines.append(f"{mode}: not scored")
            continue
        score, speedup, correctness, coverage = (
            "none" if total[key] is None else f"{total[key]:.2f}"
            for key in ("score", "speedup", "correctness", "coverage")
        )
        factors = f"speedup {speedup} x correctness {correctness} x coverage {coverage}"
        lines.append(f"{mode}: score {score} = {factors}")
    return "\n".join(lines)
