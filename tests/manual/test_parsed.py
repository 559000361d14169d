"""What is quick to check of every example: that a test follows it, and that it fits the code."""

import ast
import functools
import inspect
import json
import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import typer

import kernelwright as kw
from benchmarks.__main__ import main as benchmarks_main
from benchmarks.figures import BENCHMARKS
from tests.install.project import EXTRAS, SOURCE
from tests.manual.blocks import BLOCKS, FENCE, NOT_RUN, PAGES, ROOT, command_in, words_of
from tests.manual.reader import FOLLOWED, command_named, quoted

NUMBERS = {"N": "1", "SECONDS": "1"}  # the placeholders that must have a type
PROGRAMS = "kernelwright", "make", "pip", "pytest", "python", "torchrun"


@functools.cache
def benchmarks_command():
    (app := typer.Typer()).command()(benchmarks_main)
    return typer.main.get_command(app)


def parsed(command, words, is_whole):
    """A command that prose mentions may lack what it requires, and be a group."""
    if hasattr(command, "commands"):
        assert not is_whole and all(word.startswith("--") for word in words), words
        return {}
    try:
        return command.make_context("", [NUMBERS.get(word, word) for word in words]).params
    except typer.BadParameter as error:
        if is_whole or type(error).__name__ != "MissingParameter":
            raise
        return {}


def check_command(words, is_whole=True):
    match words:
        case ["kernelwright", *rest] | ["accelerate", "launch", "-m", "kernelwright", *rest]:
            parsed(*command_named(rest), is_whole)
        case ["python", "-m", "benchmarks", *rest]:
            names = parsed(benchmarks_command(), rest, is_whole)["names"]
            assert {*(names or ())} <= {*BENCHMARKS, "NAME"}
        case ["python", "-m", module, *_]:
            path = ROOT / module.replace(".", "/")
            assert path.is_dir() or path.with_suffix(".py").exists()
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", wanted]:
            name, *extras = re.split(r"[\[,]", wanted.removesuffix("]"))
            assert name != "kernelwright", "it is installed from a clone, as '.[extra]'"
            assert name != "." or {*extras} <= EXTRAS.keys()
    paths = (word for word in words if word.startswith(("examples/", "tests/")))
    assert not [path for path in paths if not (ROOT / path).exists()]


def spans_of(page):
    return re.findall(r"`([^`\n]+)`", FENCE.sub("", page.read_text(encoding="utf-8")))


def public_calls(tree):
    """Each call of a name that the block imports from us or of one in ``kw``, with its callee."""
    names = {"kw": kw}
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("kernelwright"):
            exec(ast.unparse(node), names)
    for node in (each for each in ast.walk(tree) if isinstance(each, ast.Call)):
        called = ast.unparse(node.func)
        if re.fullmatch(r"[\w.]+", called) and called.partition(".")[0] in names:
            yield node, eval(called, names)


def test_a_test_follows_each_block():
    for path in Path(__file__).parent.glob("test_*.py"):
        import_module(f"tests.manual.{path.stem}")
    followed = {quoted(*each) for each in FOLLOWED}
    assert [block for block in BLOCKS if block.is_runnable and block not in followed] == []


def test_each_block_with_code_names_its_language():
    assert {block.language for block in BLOCKS} <= {"", "json", "markdown", "python", "sh", "toml"}
    starts = tuple(f"{word} " for word in (*PROGRAMS, "from", "import"))
    assert [block for block in BLOCKS if not block.language and block.text.startswith(starts)] == []


def test_each_command_that_is_not_run_is_still_in_the_docs():
    commands = [" ".join(words_of(each)) for block in BLOCKS for each in block.commands]
    assert not [start for start in NOT_RUN if not any(each.startswith(start) for each in commands)]


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.language], ids=repr)
def test_a_block_fits_the_code(block):
    for command in block.commands:
        check_command(words_of(command))
    if block.language == "python":
        for call, callee in public_calls(ast.parse(block.text)):
            inspect.signature(callee).bind(*call.args, **{each.arg: 0 for each in call.keywords})
    elif read := {"json": json.loads, "toml": tomllib.loads}.get(block.language):
        assert read(block.text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_in_prose_fit_the_code(page):
    for span in spans_of(page):
        if span.partition(" ")[0] in PROGRAMS:
            check_command(words_of(command_in(span)), is_whole=False)


@pytest.mark.parametrize(
    "command",
    [
        "kernelwright optimise model.py --out out",
        "kernelwright optimize model.py",
        "kernelwright optimize model.py --out out --seconds 3",
        "kernelwright optimize examples/absent.py --out out",
        "python -m benchmarks level9",
        "pip install .[everything]",
    ],
)
def test_a_wrong_command_is_noticed(command):
    with pytest.raises(Exception, match=r"optimise|out|--seconds|absent|level9|everything"):
        check_command(words_of(command))


def options_of(command):
    for parameter in command.params:
        yield from (*parameter.opts, *parameter.secondary_opts)
    for each in getattr(command, "commands", {}).values():
        yield from options_of(each)


def test_the_flags_in_prose_exist():
    known = {*options_of(command_named([])[0]), *options_of(benchmarks_command())}
    known |= {"--help", "--long"}
    named = [(page.name, span) for page in PAGES for span in spans_of(page) if span[:2] == "--"]
    assert not [each for each in named if not {*re.findall(r"--[\w-]+", each[1])} <= known]


def test_the_source_files_in_prose_exist():
    """A path is ours if it starts in one of these folders, or in one of the package."""
    ours = [ROOT / name for name in ("benchmarks", "docs", "examples", "src", "tests")]
    folders, missing = [*ours, *SOURCE.iterdir()], []
    for page in PAGES:
        for span in (each for each in spans_of(page) if re.fullmatch(r"\w+/[a-z\d_/.]+", each)):
            paths = [each.parent / span for each in folders if span.startswith(f"{each.name}/")]
            if paths and not any(p.exists() or p.with_suffix(".py").exists() for p in paths):
                missing.append((page.name, span))
    assert not missing
