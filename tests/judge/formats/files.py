"""Small files in each project's form, and the commands that read them."""

import json
from pathlib import Path

import typer
from typer.testing import CliRunner

from kernelwright.cli import formats

REFERENCE = """
import torch

def get_inputs(axes, device):
    x = torch.randn(axes["rows"], axes["width"], device=device)
    return {"x": x, "gain": torch.rand(axes["width"], device=device), "shift": 0.25}

def run(x, gain, shift):
    y = x * gain + shift
    return y, y.sum(1)
"""
DEFINITION = {
    "name": "affine",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 4},
        "width": {"type": "expr", "expression": "half * 2"},
    },
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "gain": {"shape": ["8"], "dtype": "float32"},
        "shift": {"shape": None, "dtype": "float32"},
    },
    "outputs": {
        "y": {"shape": ["rows", "width"], "dtype": "float32"},
        "sums": {"shape": ["rows"], "dtype": "float32"},
    },
    "custom_inputs_entrypoint": "get_inputs",
    "reference": REFERENCE,
}


def workload(rows=3, **inputs):
    given = {"x": {"type": "random"}, "shift": {"type": "scalar", "value": 0.5}} | inputs
    return {"uuid": f"rows-{rows}", "axes": {"rows": rows}, "inputs": given}


def wrapped(fields):
    return {"definition": "affine", "solution": None, "workload": fields, "evaluation": None}


def solution(sources, **spec):
    languages = {} if "language" in spec else {"languages": ["pytorch"]}
    entry = {"entry_point": f"{next(iter(sources))}::run", "target_hardware": ["LOCAL"]}
    return {
        "name": "mine",
        "definition": "affine",
        "author": "test",
        "spec": languages | entry | spec,
        "sources": [{"path": path, "content": text} for path, text in sources.items()],
    }


def save(path: Path, *objects) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(each)}\n" for each in objects))
    return path


def command(*arguments, status=0):
    app = typer.Typer()
    for function in (formats.check_run, formats.check_solution, formats.solve):
        app.command()(function)
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)
