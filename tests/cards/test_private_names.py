"""Much of the code that uses torch's and Triton's insides runs only on a card. Its names exist."""

import ast
import importlib
import re
from pathlib import Path

import kernelwright

LIBRARIES = "torch", "triton", "cuda"


def names_in(text):
    """What it imports from the libraries, and each chain of attributes that starts there."""
    nodes, imported = [*ast.walk(ast.parse(text))], {"torch": "torch"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in LIBRARIES:
            imported |= {n.asname or n.name: f"{node.module}.{n.name}" for n in node.names}
    yield from imported.values()
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            parts = []
            while isinstance(node, ast.Attribute):
                parts.insert(0, node.attr)
                node = node.value
            if isinstance(node, ast.Name) and node.id in imported:
                yield ".".join([imported[node.id], *parts])


def exists(name):
    """An attribute hides a module of its name, as Triton's ``driver`` does."""
    parts, found = name.split("."), None
    try:
        for count, part in enumerate(parts, 1):
            path = ".".join(parts[:count])
            found = getattr(found, part) if hasattr(found, part) else importlib.import_module(path)
    except ImportError:
        return False
    return True


def test_each_private_name_exists_in_the_installed_versions():
    texts = (path.read_text("utf-8") for path in Path(kernelwright.__file__).parent.rglob("*.py"))
    is_inside = re.compile(r"torch[\w.]*\._[a-zA-Z]|triton\.[brt]|cuda\.bindings").search
    names = {
        name for text in texts if is_inside(text) for name in names_in(text) if is_inside(name)
    }
    assert len(names) > 100 and not exists("torch._inductor.absent")
    assert not sorted(name for name in names if not exists(name))
