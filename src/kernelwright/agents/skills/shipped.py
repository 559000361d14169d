"""The skills that come with the package: the starters' Markdown, and the lineages' cards."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from kernelwright.agents.skills.skill import CATEGORIES, NO_REQUIREMENT, Preconditions, Scope, Skill
from kernelwright.base.errors import BadInput

STARTERS = Path(__file__).with_name("starters")
CARDS = Path(__file__).parents[1] / "lineages" / "shipped"
_REQUIRED = {"languages", "tags", "source", *CATEGORIES}
_OPTIONAL = {"operations", "dtypes", "capability", "prerequisites"}
_SECTION = re.compile(r"([a-z0-9-]+)\n\n(.+)\n\n((?:- [a-z ]+: .+\n)+)\n((?s:.+))")


def _starter(section: str, direction: str) -> Skill:
    if not (parts := _SECTION.fullmatch(section)):
        raise BadInput("it needs a name, a line of description, a list of fields and a body")
    name, description, listed, body = parts.groups()
    pairs = [line[2:].split(": ", 1) for line in listed.splitlines()]
    said = {key.replace(" ", "_"): value for key, value in pairs}
    if wrong := (said.keys() - _OPTIONAL) ^ _REQUIRED:
        raise BadInput(f"these fields are missing or unknown: {', '.join(sorted(wrong))}")
    if len(said) < len(pairs):
        raise BadInput("a field is given twice")
    if not (capability := re.fullmatch(r"(\d+)(?: to (\d+))?", said.get("capability", "0"))):
        raise BadInput("its capability must be like 80, or like 90 to 90")

    def items(key: str) -> tuple[str, ...]:
        return tuple(said[key].split(", ")) if key in said else ()

    least, most = int(capability[1]), int(capability[2]) if capability[2] else None
    needs = {key: NO_REQUIREMENT if said[key] == "none" else said[key] for key in CATEGORIES}
    return Skill(
        name=name,
        description=description,
        direction=direction,
        body=body.strip(),
        tags=items("tags"),
        scope=Scope(items("operations"), items("languages"), least, most, items("dtypes")),
        preconditions=Preconditions(**needs),
        status="starter",
        provenance=f"Model-written, from {said['source']}",
        prerequisites=items("prerequisites"),
    )


def starters_in(path: Path) -> list[Skill]:
    """The file is named after its direction, and has a second-level heading for each skill."""
    found = []
    for section in path.read_text(encoding="utf-8").split("\n## ")[1:]:
        try:
            found.append(_starter(section, path.stem))
        except BadInput as error:
            raise BadInput(f"{path.name}, {section.splitlines()[0]}: {error}") from None
    return found


def starters() -> list[Skill]:
    return [each for path in sorted(STARTERS.glob("*.md")) for each in starters_in(path)]


@functools.cache
def shipped() -> dict[str, Skill]:
    """By name. Of cards that several lineages share, the first is served."""
    skills = starters()
    for path in sorted(CARDS.glob("*.json")):
        cards: list[dict[str, Any]] = json.loads(path.read_text(encoding="utf-8"))["skills"]
        skills += map(Skill.from_json, cards)
    found: dict[str, Skill] = {}
    for skill in skills:
        found.setdefault(skill.name, skill)
    return found
