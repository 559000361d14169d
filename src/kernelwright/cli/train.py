"""``kernelwright train``: one recipe, from its config file."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelwright.cli.console import reporting
from kernelwright.cli.options import AsJson


def _lines(result: Mapping[str, Any], depth: int = 0) -> Iterator[str]:
    for name, value in result.items():
        if isinstance(value, dict) and any(isinstance(each, dict) for each in value.values()):
            yield from ("  " * depth + f"{name}:", *_lines(value, depth + 1))
        elif name != "format":
            rounded = json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 4))
            shown = value if isinstance(value, str) else json.dumps(rounded).replace('"', "")
            yield "  " * depth + f"{name}: {shown}"


def train(
    config: Annotated[Path, typer.Argument(help="A TOML file that names a recipe.")],
    as_json: AsJson = False,
) -> None:
    """Make data for a model that writes kernels, train it or evaluate it. Run again to go on."""
    is_first = os.environ.get("RANK", "0") == "0"  # of the processes that Accelerate has launched
    with reporting(as_json, is_quiet=not is_first) as show:
        from kernelwright.training.reading import read_config

        chosen = read_config(config)
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from kernelwright.training.recipes import run

        show(result := run(chosen), "\n".join(_lines(result)))
