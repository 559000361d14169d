"""docs/api.md says what the code offers, and the docs' links lead somewhere."""

import inspect
import math
import re
from collections import Counter
from importlib import import_module
from pathlib import Path
from urllib.parse import unquote

import pytest
import typer

from kernelwright.cli.main import app

ROOT = Path(__file__).parents[1]
APPS = sorted(path.parent.name for path in ROOT.glob("src/kernelwright/apps/*/__init__.py"))
MODULES = [
    "kernelwright",
    "kernelwright.decode",
    "kernelwright.ops",
    "kernelwright.ops.gnn",
    "kernelwright.overlap",
    *(f"kernelwright.apps.{name}" for name in APPS),
]


def prose(page):
    """A page's text without its fenced code."""
    fenced = r"^ *(`{3,}|~{3,}).*?^ *\1 *$"
    return re.sub(fenced, "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def reference():
    """By section of the page, the code in the first cell of each row."""
    _, *parts = re.split(r"^## `?(.+?)`?$", prose(ROOT / "docs/api.md"), flags=re.M)
    return {
        title: re.findall(r"^\| `(.+?)` \|", body, flags=re.M)
        for title, body in zip(parts[::2], parts[1::2], strict=True)
    }


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in listed]


def has_public_signature(value):
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return False
    return not any(name.startswith("_") for name in inspect.signature(value).parameters)


def usages(command, path=()):
    """Each command below this one with what it requires, but without its options' values."""
    if hasattr(command, "commands"):
        for name, subcommand in command.commands.items():
            yield from usages(subcommand, (*path, name))
        return
    arguments, options = [], []
    for parameter in command.params:
        if parameter.required and parameter.param_type_name == "argument":
            arguments.append(parameter.name.upper() + ("..." if parameter.nargs == -1 else ""))
        elif parameter.required:
            options.append(parameter.opts[0])
    yield " ".join([*path, *arguments, *options])


def anchors(page):
    """The anchors that GitHub gives a page's headings. It numbers those that repeat."""
    found, seen = set(), Counter()
    for heading in re.findall(r"^#{1,6} +(.+?) *$", prose(page), flags=re.M):
        text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def broken_links(page):
    text = re.sub(r"(`+).+?\1", "code", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)[^)]*\)", text):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        has_anchor = anchor and target.suffix == ".md"
        if not target.exists() or (has_anchor and anchor not in anchors(target)):
            yield link


def test_the_page_has_a_section_for_each_public_module():
    assert sorted(reference()) == sorted([*MODULES, "Commands"])


@pytest.mark.parametrize("module", MODULES)
def test_the_page_lists_a_modules_public_names(module):
    listed = [entry.partition("(")[0] for entry in reference()[module]]
    assert sorted(listed) == sorted(import_module(module).__all__)


@pytest.mark.parametrize("module", MODULES)
def test_the_pages_signatures_are_the_codes(module):
    imported = import_module(module)
    for entry in reference()[module]:
        name, bracket, written = entry.removesuffix(")").partition("(")
        value = getattr(imported, name)
        assert bool(bracket) == has_public_signature(value), name
        if bracket:
            described = eval(f"lambda {written}: None", {**vars(imported), "inf": math.inf})
            assert parameters(described) == parameters(value), name


def test_the_page_lists_each_command_with_what_it_requires():
    listed = [re.sub(r"(--\S+) [A-Z]+", r"\1", entry) for entry in reference()["Commands"]]
    assert sorted(listed) == sorted(usages(typer.main.get_command(app)))


def test_relative_links_and_anchors_resolve():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    broken = [f"{page.name}: {link}" for page in pages for link in broken_links(page)]
    assert not broken, "\n".join(broken)
