"""The agents' loop against a real server, with a model too small to write a good kernel."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.markdown import provenance, table
from benchmarks.request import Request, Result
from kernelwright.agents.ledger import GENERATOR, Ledger
from kernelwright.agents.settings import LLM
from kernelwright.base.errors import KernelwrightError
from kernelwright.optimizer.bench import Row

MODEL, PROBLEM = "HuggingFaceTB/SmolLM2-135M-Instruct", "examples/conv_block.py"
SETTINGS: dict[str, Any] = {"preset": "guided", "regions": 1, "rounds": 3, "reply_tokens": 384}
CALL_FIELDS = "role", "outcome", "finish_reason", "prompt_tokens", "reply_tokens", "seconds"


def _optimized(name: str, flags: list[str], request: Request, out: Path) -> Row:
    command = [sys.executable, "-m", "kernelwright", "optimize", PROBLEM, "--json", *flags]
    command += ["--out", str(out), "--device", request.device, "--budget", str(request.budget)]
    store, began = Ledger().store, time.monotonic()
    earlier = len(store.records("calls"))
    ended = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE)
    report = json.loads(ended.stdout or "{}")
    if not report.get("verified"):
        why = report.get("error") or report.get("verification_failure")
        raise KernelwrightError(why or f"the command ended with status {ended.returncode}")
    calls, agents = store.records("calls")[earlier:], report["agents"] or {}
    return {
        "problem": name,
        "seconds": time.monotonic() - began,
        "plan": report["plan"],
        "speedup": report["speedup"],
        "schedules": [region["schedule"] for region in report["regions"]],
        "offered": sum(region["offered"] for region in agents.get("regions", ())),
        "lines": agents.get("lines", []),
        "calls": [{field: call[field] for field in CALL_FIELDS} for call in calls],
        "tokens": sum(call["prompt_tokens"] + call["reply_tokens"] for call in calls),
    }


def _gist(detail: str, home: str) -> str:
    """Without the traceback, and without one machine's folder."""
    return detail.partition("\n")[0].replace(home, "")


def measure(request: Request) -> Result:
    """Three commands share one new store, so all start from the same search."""
    flags = [f"--llm={MODEL}", f"--llm-url={LLM(MODEL).url}"]
    flags += [f"--llm-{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    runs = {"without the model": [], "with it": flags, "with it again": flags}
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, KERNELWRIGHT_HOME=home):
        rows = [_optimized(name, runs[name], request, Path(home, name)) for name in runs]
        attempts = [
            {"round": each.round, "state": each.state, "detail": _gist(each.detail, home)}
            for each in Ledger().attempts()
            if each.origin != GENERATOR
        ]
    if not attempts:
        raise KernelwrightError("the model was given no region")
    chosen = [(row["plan"], row["schedules"]) for row in rows]
    return {
        "value": sum(attempt["state"] == "correct" for attempt in attempts),
        "model": MODEL,
        "settings": SETTINGS,
        "budget_seconds": request.budget,
        "is_same_result": all(each == chosen[0] for each in chosen),
        "attempts": attempts,
        "rows": rows,
    }


def headline(result: Result) -> str:
    outcome = "the same as" if result["is_same_result"] else "not the same as"
    return (
        f"{result['value']} of {len(result['attempts'])} attempts are correct, "
        f"and the plan is {outcome} without the model"
    )


def _cells(row: Row) -> dict[str, object]:
    roles = Counter(call["role"] for call in row["calls"])
    return {
        "Run": row["problem"],
        "New calls": ", ".join(f"{count} {role}" for role, count in roles.items()) or "-",
        "Tokens": f"{row['tokens']:,}",
        "Seconds": f"{row['seconds']:.0f}",
        "Plan": row["plan"],
    }


def section(results: list[Result]) -> list[str]:
    [result] = results
    settings = ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in result["settings"].items())
    return [
        "## A small language model as the writer",
        "",
        f"`{result['name']}`: {headline(result)}. {provenance(result)}.",
        f"{result['model']} on `{PROBLEM}`; {settings}. This shows that the loop survives a weak"
        " model, and nothing about a strong one. The report says:",
        "",
        *(f"> {line}" for line in result["rows"][1]["lines"]),
        "",
        *table([*map(_cells, result["rows"])]),
    ]
