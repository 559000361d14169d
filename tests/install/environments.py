"""Environments that hold the built wheel, and nothing that it does not declare."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.install.project import CORE, EXTRAS, ROOT


def _pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def built_wheel(folder):
    """From a copy, since a build leaves files in the tree, and would take stale ones from it."""
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", folder / "src", ignore=leftovers)
    for name in ("LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    _pip("wheel", "--no-index", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, folder)
    return next(folder.glob("*.whl"))


def _distributions(requirements):
    """Those that are installed here for these requirements, and for theirs."""
    found, waiting, seen = {}, [(each, "") for each in requirements], set()
    while waiting:
        wanted, for_extra = waiting.pop()
        if wanted.marker and not wanted.marker.evaluate({"extra": for_extra}):
            continue
        distribution = metadata.distribution(wanted.name)
        name = distribution.name
        found[name] = distribution
        for extra in {"", *wanted.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += [(Requirement(each), extra) for each in distribution.requires or ()]
    return found.values()


def installed(folder, wheel, extra=None):
    """Libraries are linked from this environment, so that no network is needed."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in _distributions([*CORE, *EXTRAS.get(extra, ())]):
        tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        programs = {file for file in distribution.files if file.parent.name == "bin"}
        for name in {*tops, *(str(file) for file in programs if file.parts[0] == "..")}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    _pip("--python", folder / "bin" / "python", "install", "--no-index", "--no-deps", wheel)
    return folder


def run_in(environment, *command):
    """As in a shell that has activated it, and knows nothing of the checkout."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"PATH": f"{environment / 'bin'}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    given = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run([*map(str, command)], env=variables, **given)
