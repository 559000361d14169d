"""Branch and bound over supports of exactly k features, a batch of nodes at a time."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from kernelwright.apps.best_subset.losses import Problem
from kernelwright.apps.best_subset.pool import Nodes, Pool
from kernelwright.apps.best_subset.prox import FREE, IN, OUT
from kernelwright.apps.best_subset.refit import Models, good_model, joined, refitted
from kernelwright.apps.best_subset.relaxation import Relaxation
from kernelwright.base.progress import progress
from kernelwright.base.rounding import ceil_div

ITERATIONS, ROOT_ITERATIONS = 15, 60  # then bounds are within about 0.2% of the relaxations'
MOST_NODES, BATCH_ELEMENTS = {"cpu": 1024, "cuda": 8192}, {"cpu": 2**18, "cuda": 2**23}
ROUNDED_NODES, ROUNDING_GROWTH = 256, 1.5
PROGRESS_SECONDS = 2.0


class Goal(NamedTuple):
    gap: float
    deadline: float
    slack: float | None  # of the Rashomon set
    most_models: int


class Outcome(NamedTuple):
    best: Models
    lower_bound: float
    nodes: int
    is_finished: bool
    rashomon: Models
    is_capped: bool


def batch_size(problem: Problem) -> int:
    x = problem.loss.x
    widest = max(x.shape[1], problem.loss.rows_of_work)
    return min(max(BATCH_ELEMENTS[x.device.type] // widest, 1), MOST_NODES[x.device.type])


class Search:
    """Every support is in an open node, or else its objective is at least ``closed``."""

    def __init__(self, problem: Problem, goal: Goal) -> None:
        self.problem, self.goal, x = problem, goal, problem.loss.x
        self.best = good_model(problem, goal.deadline)
        self.found = self.best.best(0)
        self.relaxation, self.closed = Relaxation(problem), self.best.objectives[0].clone()
        states = torch.full((1, x.shape[1]), FREE, dtype=torch.int8, device=x.device)
        states[:, problem.features :] = IN
        points, depths = states.new_zeros(states.shape, dtype=torch.float32), x.new_zeros(1)
        self.pool = Pool(Nodes(states, points, x.new_zeros(1), depths))
        self.nodes = self._rounded_at = 0

    def _limit(self) -> Tensor:
        """The greatest objective in the Rashomon set."""
        return self.best.objectives[0] * (1 + (self.goal.slack or 0))

    def _cutoff(self) -> Tensor:
        """A node with this bound has nothing that is wanted."""
        if self.goal.slack is None:  # with room for the rounding of the final objective
            return self.best.objectives[0] * (1 - 0.999 * self.goal.gap)
        is_capped = len(self.found.objectives) > self.goal.most_models
        worst = self.found.objectives[-1] if is_capped else self._limit()
        return worst.minimum(self._limit()).nextafter(worst.new_tensor(torch.inf))

    def _close(self, bounds: Tensor, is_closed: Tensor) -> None:
        self.closed = self.closed.minimum(bounds.where(is_closed, torch.inf).min())

    def _rounded(self, nodes: Nodes, sparse: Tensor) -> Models:
        """Those that are in, and the largest of the free."""
        states = nodes.states[:, : self.problem.features]
        sizes = (sparse * self.problem.loss.norms)[:, : self.problem.features].abs().nan_to_num()
        sizes = sizes.masked_fill(states == IN, torch.inf).masked_fill(states == OUT, -1)
        models = refitted(self.problem, sizes.topk(self.problem.k).indices, sparse)
        self.best = joined(self.best, models).best()
        return models

    def _settle(self, leaves: Nodes, sparse: Tensor) -> None:
        models = self._rounded(leaves, sparse)
        self.closed = self.closed.minimum(models.bounds.fmax(leaves.bounds).min())
        if self.goal.slack is not None:
            every = joined(self.found, models)
            every = every.at(every.objectives <= self._limit())
            # One more than are wanted shows that the set has more.
            self.found = every.best(self.goal.most_models + 1)

    def _bounded(self, nodes: Nodes, smooth: Tensor, room: Tensor) -> Nodes:
        """With new bounds, and without the features whose use alone would close the node."""
        problem, states = self.problem, nodes.states[:, : self.problem.features]
        height, slopes = problem.loss.plane(smooth.double())
        savings, is_free = problem.savings(slopes), states == FREE
        largest = savings.where(is_free, 0).topk(problem.k).values
        is_counted = torch.arange(problem.k, device=room.device) < room[:, None]
        saved = savings.where(states == IN, 0).sum(1) + largest.where(is_counted, 0).sum(1)
        # Where iterates have overflowed, the parent's bound still holds.
        bounds = (height - saved).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        displaced = largest.gather(1, (room[:, None] - 1).clamp(min=0))
        if_used = bounds[:, None] + (displaced - savings).clamp_(min=0)
        bounds, cutoff = bounds.maximum(nodes.bounds), self._cutoff()
        is_useless = is_free & (if_used >= cutoff) & (bounds < cutoff)[:, None]
        self._close(if_used, is_useless)
        states.masked_fill_(is_useless, OUT)
        return nodes._replace(bounds=bounds)

    def _branch(self, nodes: Nodes, sparse: Tensor) -> None:
        sizes = (sparse * self.problem.loss.norms).abs().nan_to_num()
        chosen = sizes.masked_fill(nodes.states != FREE, -1).argmax(1, keepdim=True)
        states = torch.cat([nodes.states.scatter(1, chosen, each) for each in (IN, OUT)])
        rest = nodes.points, nodes.bounds, nodes.depths + 1
        self.pool.put(Nodes(states, *(torch.cat([each, each]) for each in rest)))

    def _expand(self, nodes: Nodes) -> None:
        k, features = self.problem.k, self.problem.features
        room = k - (nodes.states[:, :features] == IN).sum(1)
        iterations = ITERATIONS if self.nodes else ROOT_ITERATIONS
        smooth, sparse = self.relaxation.iterate(nodes.points, nodes.states, room, iterations)
        self.nodes += len(room)
        if self.nodes >= ROUNDING_GROWTH * self._rounded_at:
            some = torch.arange(
                0, len(room), ceil_div(len(room), ROUNDED_NODES), device=room.device
            )
            self._rounded(nodes.at(some), sparse[some])
            self._rounded_at = self.nodes

        nodes = self._bounded(nodes, smooth, room)
        is_open = nodes.bounds < self._cutoff()
        self._close(nodes.bounds, ~is_open)
        is_leaf = (room == 0) | ((nodes.states == FREE).sum(1) == room)
        if len(leaves := (is_open & is_leaf).nonzero()[:, 0]):
            self._settle(nodes.at(leaves), sparse[leaves])
        if len(inner := (is_open & ~is_leaf).nonzero()[:, 0]):
            self._branch(nodes.at(inner), sparse[inner])

    def _lower_bound(self) -> float:
        least = self.closed.minimum(self.pool.least_bound()).minimum(self.best.objectives[0])
        return max(float(least), 0.0)

    def run(self, batch: int) -> Outcome:
        shown = time.monotonic()
        while (now := time.monotonic()) < self.goal.deadline:
            self.closed = self.closed.minimum(self.pool.close_from(self._cutoff()))
            nodes = self.pool.take(batch)
            if not len(nodes.bounds):
                break
            self._expand(nodes)
            if now - shown > PROGRESS_SECONDS:
                best, shown = float(self.best.objectives), now
                progress(f"{self.nodes:,} nodes: best {best:.8g}, bound {self._lower_bound():.8g}")
        is_finished = bool(self.pool.least_bound() >= self._cutoff())
        found = self.found.at(self.found.objectives <= self._limit())
        if not (found.supports == self.best.supports).all(1).any():  # its leaf is still open
            found = joined(self.best, found)
        is_capped, kept = len(found.supports) > self.goal.most_models, self.goal.most_models
        return Outcome(
            self.best, self._lower_bound(), self.nodes, is_finished, found.best(kept), is_capped
        )
