"""The order in which a kernel's numbers are tried."""

import itertools
from collections.abc import Iterable

from kernelwright.ops.settings import Choice

OPENING = 5  # starting points that are tried before any neighbour


class ChoiceOrder:
    """As they are given, but after the opening two in three are the nearest to the fastest."""

    def __init__(self, choices: Iterable[Choice]) -> None:
        self.waiting, self._started, self._turn = list(choices), 0, itertools.count()

    def next(self, fastest: Choice | None) -> Choice:
        choice = self.waiting[0]
        if fastest is not None and self._started >= OPENING and next(self._turn) % 3 != 2:
            choice = min(self.waiting, key=lambda other: len(other.items() - fastest.items()))
        self._started += 1
        self.waiting.remove(choice)
        return choice
