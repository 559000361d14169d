"""The fenced blocks of the README and the docs, and the commands in them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *(`{3,}|~{3,})(\w*)\n(.*?)^ *\1 *$", re.M | re.S)

# By how they start, the commands that no test follows. They are only parsed.
NOT_RUN = {
    "pip install": "It needs a package index. tests/install tries each extra alone.",
    "make": "It needs a package index. tests/install runs the demo, and the rest is this suite.",
    "pytest": "It is this suite.",
    "compute-sanitizer pytest": "It is this suite, on a card.",
    "python -m benchmarks": "It takes many minutes, and rewrites the results. Each has a test.",
    "transformers serve": "It is another project's server, and downloads a model.",
    "python scripts/benchmark_eval_analysis.py": "It is KernelBench's script.",
}


class Block(NamedTuple):
    page: str
    line: int
    language: str  # empty for a diagram, a formula or a list of files
    text: str

    def __repr__(self):
        return f"{self.page}:{self.line}"

    @property
    def commands(self):
        """Of a shell block, without comments, and with the optional parts given."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [command_in(line) for line in lines if line.strip()]

    @property
    def is_runnable(self):
        if self.language != "sh":
            return bool(self.language)
        return any(is_run(each) and words_of(each)[0] != "export" for each in self.commands)


def command_in(line):
    return re.sub(r"\[(--[^]]*)]", r"\1", re.sub(r" +#.*", "", line))


def words_of(command):
    """Without the variables that it sets for its program."""
    return shlex.split(re.sub(r"^(\w+=\S* +)*", "", command))


def is_run(command):
    return not any(words_of(command)[: len(each.split())] == each.split() for each in NOT_RUN)


def _blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for found in FENCE.finditer(text):
        yield Block(page.name, text.count("\n", 0, found.start()) + 1, found[2], found[3])


BLOCKS = [block for page in PAGES for block in _blocks_of(page)]
