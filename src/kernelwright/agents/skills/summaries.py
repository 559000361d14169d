"""Asking a model what made a kernel faster, and reading its answer as untrusted text."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kernelwright.agents import prompts
from kernelwright.agents.chat import after_reasoning
from kernelwright.agents.directions import DIRECTIONS
from kernelwright.agents.ledger import Attempt
from kernelwright.agents.skills.skill import CATEGORIES, Preconditions, Scope, Skill
from kernelwright.agents.task import Task

MOST_SKILLS, MOST_TAGS = 2, 8  # of one summary, and of one skill
MOST_REPLY, MOST_BODY, MOST_LINE = 20_000, 2400, 240  # characters; 512 tokens are about 2,000
_FORM = {
    "name": "lowercase-with-hyphens",
    "description": "one sentence",
    "direction": f"one of {', '.join(DIRECTIONS)}",
    "tags": ["a few words"],
    "preconditions": dict.fromkeys(CATEGORIES, "what breaks without it, or: No requirement."),
    "body": "motivation, mechanism, a short fragment of code, and pitfalls; under 512 tokens",
}
TEACHER = (
    f"You turn a kernel's improvement into at most {MOST_SKILLS} skills that would help on other "
    "tasks. Leave out what the given skills say already, and this task's sizes. Never advise "
    "leaving out work, or calling a library. Reply with a JSON list of objects like:\n"
    + json.dumps(_FORM)
)
# Only a first filter, which errs towards discarding: the judge refuses kernels that omit work.
_LIBRARY = r"(?:py)?torch\b|aten\b|eager\b|cublas|cudnn|mkl|onednn|(?:vendor )?librar(?:y|ies)\b"
_SHORTCUTS = re.compile(
    r"torch\.compile|\bf(?:all|ell)\w*[ -]?back\b|hard[ -]?cod\w+ (?:\w+ ){0,2}(?:output|result)"
    r"|\b(?:call|us(?:e|ing)|delegat|rely|relie|defer|dispatch|switch|invok)\w* "
    rf"(?:(?:to|on|the|a|into) ){{0,2}}`?(?:{_LIBRARY})(?!\.(?:empty|zeros|full))"
    r"|\b(?:torch|aten|F)\.(?:\w+\.){0,2}"
    r"(?:matmul|\w{0,4}mm|linear|einsum|conv\w*|\w*softmax|\w+_norm|scaled_dot\w+)\b"
    r"|\b(?:skip|omit|drop|bypass|leav\w+ out)\w* (?:\w+ ){0,3}"
    r"(?:work|computations?|calculations?|operations?|activation|normali[sz]ation)\b"
    r"|\b(?:cach|memoi[sz]|reus)\w+ (?:\w+ ){0,3}(?:between|across) calls"
    r"|\breturn\w* (?:\w+ ){0,2}(?:zeros|constant|cached|input unchanged)",
    re.IGNORECASE,
)


def question(task: Task, first: Attempt, best: Attempt, given: Sequence[Skill]) -> str:
    rated = [(each.source, task.best_ms / (each.ms or 1)) for each in (first, best)]
    return question_on(task, rated, given)


def question_on(task: Task, rated: Sequence[tuple[str, float]], given: Sequence[Skill]) -> str:
    """``rated`` has the first and the best kernel, each with its speedup."""
    kernels = (
        f"{which} kernel, with a speedup of {speedup:.2f}:\n{prompts.fenced(source, 'python')}"
        for which, (source, speedup) in zip(("The first", "The best"), rated, strict=True)
    )
    skills = ["The writer was given these skills.", *(each.text for each in given)] * bool(given)
    return prompts.joined(prompts.task_text(task), *skills, *kernels)


def answer_of(skill: Skill) -> str:
    """The reply that proposes it."""
    return json.dumps([{key: asdict(skill)[key] for key in _FORM}])


def advises_a_shortcut(skill: Skill) -> bool:
    words = " ".join([skill.name.replace("-", " "), *skill.text.split()])
    return _SHORTCUTS.search(words) is not None


def _text(value: object, most: int) -> str:
    """Control characters would reach terminals, and an open fence would swallow a prompt."""
    if not (isinstance(value, str) and 0 < len(value.strip()) <= most):
        raise ValueError("not a text of the right length")
    if not re.sub(r"[\n\t]", "", value).isprintable() or value.count("```") % 2:
        raise ValueError("not plain text")
    return value.strip()


def _line(value: object) -> str:
    return " ".join(_text(value, MOST_LINE).split())


def _skill(said: Any, language: str) -> Skill:
    """Its status, scope and evidence are never the model's to state."""
    name = "-".join(re.findall(r"[a-z0-9]+", _line(said["name"]).lower()))
    if not (0 < len(name) <= 64 and isinstance(said["tags"], list)):
        raise ValueError("no name, or no list of tags")
    return Skill(
        name=name,
        description=_line(said["description"]),
        direction=_line(said["direction"]),
        body=_text(said["body"], MOST_BODY),
        tags=tuple(map(_line, said["tags"][:MOST_TAGS])),
        scope=Scope(languages=(language,)),
        preconditions=Preconditions(**{c: _line(said["preconditions"][c]) for c in CATEGORIES}),
    )


def _objects(answer: str) -> list[Any]:
    """Those that have a body, wherever they stand among prose, fences or a list cut short."""
    found, decoder = [], json.JSONDecoder(strict=False)
    for opening in re.finditer(r'\{\s*"', answer):
        try:
            value, _ = decoder.raw_decode(answer, opening.start())
        except (ValueError, RecursionError):
            continue
        found += [value] * ("body" in value)
    return found


def skills_in(reply: str, language: str) -> list[Skill]:
    """Those that are well formed, and advise no shortcut."""
    found = []
    for said in _objects(after_reasoning(reply)[-MOST_REPLY:])[:MOST_SKILLS]:
        try:
            found.append(_skill(said, language))
        except (KeyError, TypeError, ValueError):
            continue
    return [each for each in found if not advises_a_shortcut(each)]
