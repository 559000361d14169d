"""How well a skill's words match a query, or another skill."""

import re
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from kernelwright.agents.skills.skill import Skill
from kernelwright.base.extras import require

ALIKE = 0.7  # the share of their pairs of words that near-duplicates have in common
HEADING_WEIGHT = 3  # a body also mentions what its skill is not about


def tokens(text: str) -> list[str]:
    return re.sub(r"[^\w\s]", "", re.sub(r"[_/-]", " ", text.lower())).split()


def _bm25s() -> Any:
    """On import it runs a JAX operation if it can, and JAX then keeps 75% of the card."""
    require("searching skills", "agents", "bm25s")
    hidden, sys.modules["jax.lax"] = sys.modules.get("jax.lax"), None  # type: ignore[assignment]
    try:
        import bm25s
    finally:
        del sys.modules["jax.lax"]
        sys.modules.update({"jax.lax": hidden} if hidden else {})
    return bm25s


def matching(query: str, skills: Sequence[Skill]) -> list[Skill]:
    """Those with a positive BM25 score, the best first."""
    bm25s = _bm25s()
    if not (skills and (words := tokens(query))):
        return []
    headings = (tokens(" ".join([each.name, each.description, *each.tags])) for each in skills)
    documents = [h * HEADING_WEIGHT + tokens(s.body) for h, s in zip(headings, skills, strict=True)]
    index = bm25s.BM25()
    index.index(documents, show_progress=False)
    scores = index.get_scores(words)
    return [skills[at] for at in (-scores).argsort(kind="stable") if scores[at] > 0]


def are_alike(one: Skill, other: Skill) -> bool:
    """The same words for another language are another skill."""
    ours, theirs = ({*pairwise(tokens(f"{s.description} {s.body}"))} for s in (one, other))
    shares_language = any(map(one.scope.admits_language, other.scope.languages or [None]))
    return shares_language and len(ours & theirs) >= ALIKE * max(len(ours | theirs), 1)
