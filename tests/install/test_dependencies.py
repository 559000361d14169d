"""What the source imports is what is declared, and an extra's library is asked for first."""

import functools
import re
import subprocess
import sys

import pytest

from kernelwright import BadInput
from kernelwright.base.extras import require
from tests.install.project import CORE, EXTRAS, SOURCE

IMPORT_NAMES = {
    "apache-tvm-ffi": "tvm_ffi",
    "cuda-bindings": "cuda",
    "pillow": "PIL",
    "scikit-learn": "sklearn",
    "torch-geometric": "torch_geometric",
}
IMPORTED_BY_TORCH = {"ninja", "setuptools", "tensorboard"}
# These are never imported. They are copied out as problem files, once their library is found.
COPIED = "kernelwright.tasks.recipes."
_IMPORT = re.compile(
    r"^ *(?:import ([\w.]+)(?: as \w+)?|from ([\w.]+) import (\([^)]*\)|[\w, ]+))(?: +#.*)?$", re.M
)


def libraries_of(requirements):
    return {IMPORT_NAMES.get(each.name, each.name) for each in requirements}


@functools.cache
def sources():
    """By module. One that holds a package's name is its ``__init__``."""
    found = {}
    for path in SOURCE.rglob("*.py"):
        name = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
        found[name.removesuffix(".__init__")] = path.read_text(encoding="utf-8")
    return found


@functools.cache
def imports(module):
    """With those in functions and in generated code, but without those for a type checker."""
    text = re.sub(r"^if TYPE_CHECKING:\n(?: .*\n|\n)*", "", sources()[module], flags=re.M)
    found = set()
    for plain, parent, names in _IMPORT.findall(text):
        found |= {plain or parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))}
    return found


def libraries_in(module):
    return {name.partition(".")[0] for name in imports(module)} - sys.stdlib_module_names


def extras_asked_for(module):
    return re.findall(r'^ *require\(.+?, "(\w+)", ', sources()[module], flags=re.M)


def is_guarded(module, library, seen=()):
    """It, a package above it or each module that imports it names an extra with that library."""
    if f'find_spec("{library}") is None' in sources()[module]:  # it does without
        return True
    above = [module.rsplit(".", up)[0] for up in range(module.count(".") + 1)]
    if any(library in libraries_of(EXTRAS[e]) for each in above for e in extras_asked_for(each)):
        return True
    users = [each for each in sources() if module in imports(each) and each not in seen]
    return bool(users) and all(is_guarded(each, library, (*seen, module)) for each in users)


def test_the_declared_libraries_are_the_imported_ones():
    declared = libraries_of(CORE).union(*map(libraries_of, EXTRAS.values()))
    imported = set().union(*map(libraries_in, sources())) - {"kernelwright", "", "task_source"}
    assert imported | IMPORTED_BY_TORCH == declared


def test_each_optional_library_is_behind_a_message_with_its_extra():
    optional = set().union(*map(libraries_of, EXTRAS.values())) - libraries_of(CORE)
    uses = [(module, each) for module in sources() for each in libraries_in(module) & optional]
    assert len(uses) > 20
    assert not [use for use in uses if not (use[0].startswith(COPIED) or is_guarded(*use))]


def test_the_message_has_the_first_missing_library_and_the_command():
    require("counting", "ray", "json")
    with pytest.raises(BadInput, match=r"^counting needs absent: pip install 'kernelwright\[ray]'"):
        require("counting", "ray", "json", "absent", "absent_too")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "kernelwright", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, flags=re.M))
    declared = libraries_of(CORE).union(*map(libraries_of, EXTRAS.values()))
    assert "optimize" in done.stdout and imported & declared == {"psutil", "typer"}
