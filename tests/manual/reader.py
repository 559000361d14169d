"""Follows the docs' blocks as a reader would, in a scratch folder."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer
from typer.testing import CliRunner

import kernelwright as kw
from kernelwright.cli.main import app
from tests.manual.blocks import BLOCKS, is_run, words_of

BUDGET = 2  # seconds, in place of any search's own
NEEDS_A_CARD = ("kernelwright decode-tune",)
FOLLOWED = []  # the page and the quote of each block that a test follows


def quoted(page, quote):
    found = [block for block in BLOCKS if block.page == page and quote in block.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} hold {quote!r}"
    return found[0]


def follows(page, *quotes):
    """The test's reader takes the blocks that hold these quotes, in turn, and must take all."""
    FOLLOWED.extend((page, quote) for quote in quotes)

    def decorate(test):
        @functools.wraps(test)
        def following(reader, **fixtures):
            reader.waiting = [quoted(page, quote) for quote in quotes]
            test(reader, **fixtures)
            assert not reader.waiting

        return following

    return decorate


@functools.cache
def _root_command():
    return typer.main.get_command(app)


def command_named(words):
    """Ours that these words start with, and the words that are left."""
    command = _root_command()
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def kernelwright(line, budget=BUDGET):
    """In this process, which has imported torch already. Gives what it printed."""
    words = shlex.split(line)
    if any(each.name == "budget" for each in command_named(words)[0].params):
        words += ["--budget", str(budget)]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.stdout


def _shell(command):
    folders = {"PATH": Path(sys.executable).parent, "PYTHONPATH": Path(kw.__file__).parents[1]}
    variables = {name: f"{first}:{os.environ.get(name, '')}" for name, first in folders.items()}
    if not shutil.which(program := words_of(command)[0], path=variables["PATH"]):
        pytest.skip(f"needs {program}")
    given = {"env": os.environ | variables, "capture_output": True, "text": True}
    done = subprocess.run(command, shell=True, **given)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


class Reader:
    """Any endpoint that the docs name becomes ``url``. Without a card, cuda becomes the CPU."""

    def __init__(self, device, url, monkeypatch):
        self.device, self.waiting, self.budget = device, [], BUDGET
        self._url, self._monkeypatch = url, monkeypatch
        self._names = {"torch": torch, "kw": kw}  # as the README imports them

    def text(self):
        return self.waiting.pop(0).text

    def _changed(self, text, changes):
        text = re.sub(r"https?://[\w.:]+/v1", self._url, text)
        if self.device.type == "cpu":
            text = text.replace(".cuda()", ".cpu()").replace('"cuda"', '"cpu"')
        for old, new in changes.items():
            if old in text:
                text = text.replace(old, new() if callable(new) else new)
        return text

    def run(self, changes=None, **names):
        """``changes`` replace texts, each by a text or by what a function gives once it is reached.

        A Python block gets ``names`` and those of earlier blocks, and all of them are returned.
        For a shell block it is what each command printed.
        """
        block, changes = self.waiting.pop(0), changes or {}
        assert not [old for old in changes if old not in block.text]
        if block.language == "sh":
            return [self._command(each, changes) for each in block.commands if is_run(each)]
        self._names |= names
        source = "\n" * block.line + self._changed(block.text, changes)
        exec(compile(source, block.page, "exec"), self._names)
        return SimpleNamespace(**self._names)

    def _command(self, command, changes):
        program, _, rest = (command := self._changed(command, changes)).partition(" ")
        if command.startswith(NEEDS_A_CARD) and self.device.type == "cpu":
            return None
        if program == "export":
            return self._monkeypatch.setenv(*rest.split("=", 1))
        return kernelwright(rest, self.budget) if program == "kernelwright" else _shell(command)
