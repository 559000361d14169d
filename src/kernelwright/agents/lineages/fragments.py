"""The part of a change that a card shows, cut from the two real sources."""

import difflib
import re
from collections.abc import Iterator

from kernelwright.agents import form
from kernelwright.compiler.codegen.generate import generate, program_name
from kernelwright.compiler.graph.regions import Region
from kernelwright.compiler.schedule.schedule import Schedule

MOST_LINES, LINES_BEFORE_MARK, MOST_WIDTH = 36, 12, 160
GAP = "..."


def code_of(region: Region, schedule: Schedule) -> str:
    """In the written form, without the lines that differ even where the code does not."""
    source = form.as_source(generate(region, schedule)).replace(program_name(region), "region")
    return re.sub(r"^ *Schedule: .*\n", "", source, flags=re.MULTILINE)


def _changes(before: list[str], after: list[str]) -> Iterator[str]:
    """A line that only moved into a loop or out of one has not changed."""
    old, new = ([line.strip() for line in lines] for lines in (before, after))
    for group in difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(1):
        for kind, old_from, old_to, new_from, new_to in group:
            if kind != "equal":
                yield from (f"-{line}" for line in before[old_from:old_to])
            sign = " " if kind == "equal" else "+"
            yield from (f"{sign}{line}" for line in after[new_from:new_to])
        yield GAP


def fragment(simpler: str, optimized: str, mark: str = "") -> str:
    """A diff. A long one is cut around the first changed line that matches ``mark``."""
    sides = ([line for line in each.splitlines() if line.strip()] for each in (simpler, optimized))
    lines = [*_changes(*sides)][:-1]
    marked = (at for at, line in enumerate(lines) if line[0] in "+-" and re.search(mark, line))
    first = max(min(next(marked, 0) - LINES_BEFORE_MARK, len(lines) - MOST_LINES), 0)
    shown = [GAP] * bool(first) + lines[first : first + MOST_LINES]
    shown += [GAP] * (first + MOST_LINES < len(lines))
    return "\n".join(line[:MOST_WIDTH] + GAP * (len(line) > MOST_WIDTH) for line in shown)
