"""Drops chats that teach little beyond earlier ones."""

import re
from collections import Counter, defaultdict

from kernelwright.training.config import Data
from kernelwright.training.records import Chat

GRAM = 5


def grams_of(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+|[^\w\s]", text)
    return {tuple(words[at : at + GRAM]) for at in range(max(len(words) - GRAM, 0) + 1)}


def similarity(one: set[tuple[str, ...]], other: set[tuple[str, ...]]) -> float:
    return len(one & other) / len(one | other)


class Diversity:
    """Chats are compared within a program and kind. Their cap keeps the cost linear."""

    def __init__(self, config: Data) -> None:
        self._config, self._skills = config, Counter[tuple[str, str]]()
        self._kept: dict[tuple[str, str], list[set[tuple[str, ...]]]] = defaultdict(list)

    def objection(self, chat: Chat) -> str | None:
        """None admits it, and then it counts against later ones."""
        kept, skills = self._kept[chat.program, chat.kind], [(chat.kind, s) for s in chat.skills]
        if len(kept) >= self._config.per_program:
            return "enough of its program"
        if any(self._skills[each] >= self._config.per_skill for each in skills):
            return "enough of its skill"
        grams = grams_of("\n".join(text for role, text in chat.messages if role != "system"))
        if any(similarity(grams, each) > self._config.most_similarity for each in kept):
            return "too similar"
        kept.append(grams)
        self._skills.update(skills)
        return None
