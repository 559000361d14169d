"""What pyproject.toml declares."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src" / "kernelwright"
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
CORE = [*map(Requirement, _PROJECT["dependencies"])]
EXTRAS = {
    name: [*map(Requirement, listed)]
    for name, listed in _PROJECT["optional-dependencies"].items()
    if name != "dev"
}
