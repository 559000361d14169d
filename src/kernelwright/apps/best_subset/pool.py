"""The open nodes of the tree, on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

BEST_FIRST_BYTES = 2**30  # beyond which the deepest nodes go first, so that the pool stops growing


class Nodes(NamedTuple):
    states: Tensor  # of each column: in, out or free
    points: Tensor  # where the relaxation's iterations go on
    bounds: Tensor  # under the objective of each of its models
    depths: Tensor

    def at(self, chosen: Tensor) -> "Nodes":
        return Nodes(*(each[chosen] for each in self))


class Pool:
    """A place without a node has an infinite bound."""

    def __init__(self, root: Nodes) -> None:
        self._places, self._most = root, BEST_FIRST_BYTES // sum(each.nbytes for each in root)

    def least_bound(self) -> Tensor:
        return self._places.bounds.min()

    def close_from(self, cutoff: Tensor) -> Tensor:
        """Gives the least bound that was closed."""
        bounds = self._places.bounds
        is_closed = bounds >= cutoff
        least = bounds.where(is_closed, torch.inf).min()
        bounds.masked_fill_(is_closed, torch.inf)
        return least

    def take(self, most: int) -> Nodes:
        places, is_open = self._places, self._places.bounds < torch.inf
        count = int(is_open.sum())
        keys = places.bounds if count <= self._most else (-places.depths).where(is_open, 1)
        chosen = keys.topk(min(most, count), largest=False).indices
        nodes = places.at(chosen)
        places.bounds.index_fill_(0, chosen, torch.inf)
        return nodes

    def put(self, nodes: Nodes) -> None:
        empty, count = self._places.bounds.isposinf().nonzero()[:, 0], len(nodes.bounds)
        if len(empty) < count:
            more = max(count, len(self._places.bounds) // 2)
            grown = (torch.cat([t, t.new_zeros(more, *t.shape[1:])]) for t in self._places)
            self._places = Nodes(*grown)
            self._places.bounds[-more:] = torch.inf
            empty = self._places.bounds.isposinf().nonzero()[:, 0]
        for places, values in zip(self._places, nodes, strict=True):
            places[empty[:count]] = values
