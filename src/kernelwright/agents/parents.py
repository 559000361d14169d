"""Which kernel the next round starts from."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from kernelwright.agents.ledger import Attempt
from kernelwright.agents.settings import Switches

BROKEN = "compile", "runtime", "mismatch"


def fastest(attempts: Sequence[Attempt]) -> Attempt:
    """The first is the start, which stands in while nothing is timed."""
    return min(attempts, key=lambda attempt: attempt.ms or math.inf)


def _ancestry(attempt: Attempt, attempts: Sequence[Attempt]) -> list[Attempt]:
    """Itself first."""
    known, line = {each.id: each for each in attempts}, [attempt]
    while line[-1].parent in known:
        line.append(known[line[-1].parent or ""])
    return line


def most_promising(attempts: Sequence[Attempt]) -> Attempt:
    """By its best child's speed, plus a bonus for a good rank that fades with its expansions."""
    timed = sorted((each for each in attempts if each.ms), key=lambda each: each.ms or 0.0)
    if len(timed) < 2:
        return fastest(attempts)
    reward = {each.id: (timed[0].ms or 1) / (each.ms or 1) for each in timed}
    written = [reward[each.id] for each in timed if each.parent]
    expansions = {each.round: each for each in attempts if each.parent}
    visits = Counter(above.id for e in expansions.values() for above in _ancestry(e, attempts)[1:])
    bonus = (max(written) - min(written)) * math.sqrt(1 + len(expansions))

    def score(rank: int) -> float:
        node = timed[rank]
        value = max((reward[c.id] for c in timed if c.parent == node.id), default=reward[node.id])
        prior = 2 * (len(timed) - rank) / (len(timed) * (len(timed) + 1))
        return value + bonus * prior / (1 + visits[node.id])

    return timed[max(range(len(timed)), key=score)]


def next_parent(attempts: Sequence[Attempt], switches: Switches) -> Attempt:
    """A round that gave only broken kernels is repaired, but only so many times in a row."""
    coded = [each for each in attempts if each.state in ("correct", *BROKEN)]
    latest = [each for each in coded if each.round == coded[-1].round]
    if all(each.state in BROKEN for each in latest):
        *_, first = takewhile(lambda each: each.state in BROKEN, _ancestry(latest[0], attempts))
        if attempts[-1].round - first.round < switches.repairs:
            return latest[0]
    if switches.parents == "start":
        return attempts[0]
    return most_promising(attempts) if switches.parents == "puct" else fastest(attempts)
