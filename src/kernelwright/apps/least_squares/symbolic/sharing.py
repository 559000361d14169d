"""Finds the parts that long sums or products share, such as a * c in a * b * c and a * d * c."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from kernelwright.apps.least_squares.symbolic.expressions import Expr, applied, ordered

MOST_TERMS = 12  # in a chain, whose pairs are all counted
Pair = tuple[Expr, ...]


def _chains(nodes: list[Expr], uses: Counter[Expr], kept: set[Expr]) -> dict[Expr, list[Expr]]:
    """The terms of each sum and product, with those of the parts that nothing else reads."""
    chains: dict[Expr, list[Expr]] = {}
    for node in nodes:
        if node.operation in ("add", "multiply") and node not in kept:
            chains[node] = []
            for part in node.operands:
                is_own = part.operation == node.operation and uses[part] == 1
                if is_own and part in chains and len(chains[part]) < MOST_TERMS // 2:
                    chains[node] += chains.pop(part)
                else:
                    chains[node].append(part)
    return chains


def _pairs(terms: list[Expr]) -> dict[Pair, None]:
    return dict.fromkeys(itertools.combinations(sorted(terms, key=lambda each: each.rank), 2))


def _without(terms: list[Expr], pair: Pair) -> list[Expr]:
    left = Counter(terms)
    left.subtract(pair)
    return [*left.elements()]


def with_shared_parts(results: Sequence[Expr], written: Sequence[Expr] = ()) -> list[Expr]:
    """What the user has ``written`` keeps its order, which may be there to avoid cancellation."""
    nodes = ordered(results)
    uses = Counter([*results, *(operand for node in nodes for operand in node.operands)])
    chains = _chains(nodes, uses, set(ordered(written)))
    holders = defaultdict[tuple[str, Pair], list[Expr]](list)
    for node, terms in chains.items():
        for pair in _pairs(terms):
            holders[node.operation, pair].append(node)

    joined = defaultdict[Expr, list[Pair]](list)
    for (_, pair), candidates in sorted(holders.items(), key=lambda each: -len(each[1])):
        still = [node for node in candidates if pair in _pairs(chains[node])]
        for node in still if len(still) > 1 else ():
            chains[node] = _without(chains[node], pair)
            joined[node].append(pair)

    new: dict[Expr, Expr] = {}
    for node in nodes:
        combine = functools.partial(applied, node.operation)
        if node in joined:
            terms = [combine(new[a], new[b]) for a, b in joined[node]]
            new[node] = functools.reduce(combine, terms + [new[each] for each in chains[node]])
        else:
            new[node] = combine(*(new[each] for each in node.operands)) if node.operands else node
    return [new[each] for each in results]
