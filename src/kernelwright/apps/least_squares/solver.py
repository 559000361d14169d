"""Levenberg-Marquardt: the damping, and when to stop."""

import math
import numbers
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kernelwright.apps.arrays import Device, check_count, computing, returned_like
from kernelwright.apps.least_squares.evaluation import evaluated, placed, runner_for
from kernelwright.apps.least_squares.layout import Layout
from kernelwright.apps.least_squares.problem import Factor, Variables
from kernelwright.apps.least_squares.stages import Structure, stages_of
from kernelwright.apps.least_squares.workspace import Report, accept_trial
from kernelwright.base.errors import BadInput
from kernelwright.base.progress import progress

FIRST_DAMPING, MOST_DAMPING = 1e-3, 1e16
LEAST_DAMPING = {torch.float32: 1e-6, torch.float64: 1e-14}  # some roundings of a block's diagonal
LINEAR_TOLERANCE = 1e-2  # of the squared residual of conjugate gradients
CONVERGED = "converged"


class Iteration(NamedTuple):
    cost: float  # after it
    accepted: bool
    damping: float
    linear_iterations: int
    seconds: float  # since the solve began


@dataclass(frozen=True)
class Solution:
    """``solution[variables]`` gives their new values, in the shape and container of the old."""

    initial_cost: float
    final_cost: float
    converged: bool
    message: str
    seconds: float
    iterations: list[Iteration] = field(repr=False)
    _values: dict[Variables, Any] = field(repr=False)

    def __getitem__(self, variables: Variables) -> Any:
        if not isinstance(variables, Variables) or variables not in self._values:
            raise BadInput("no factor of this problem reads those variables")
        return self._values[variables]


def _first_fault(layout: Layout) -> str | None:
    for term, order in zip(layout.terms, layout.orders, strict=True):
        results, *jacobians = evaluated(layout, term, term.slots)
        for what, table in (("residual", results), *(("derivative", each) for each in jacobians)):
            faulty = (~table.isfinite()).flatten(1).any(1).nonzero()[:, 0]
            if len(faulty):
                row = int((faulty if order is None else order[faulty]).min())
                return f"{term.name} has a {what} that is not finite in row {row}"
    return None


class Descent:
    """The state of a solve. ``message`` says why it has ended."""

    def __init__(self, layout: Layout) -> None:
        kind = runner_for(layout.device)
        self.layout, self.message = layout, ""
        self.runner = kind(layout, stages_of(Structure.of(layout), kind.STORES_ABOVE))
        start = self.runner.finish()  # of a step of zeros
        if not math.isfinite(start.cost + start.predicted):
            raise BadInput(f"at the start, {_first_fault(layout) or 'the cost overflows'}")
        self.cost = start.cost

    def _negligible(self, report: Report, tolerance: float) -> float:
        """A decrease that is too small to matter, or that rounding would hide."""
        floor = report.rounding * torch.finfo(self.layout.dtype).eps ** 2
        counts = (self.layout.counts[f"factors_{term.number}"] for term in self.layout.terms)
        return tolerance * self.cost + floor + math.sqrt(self.cost * floor / max(sum(counts), 1))

    def _stalled(self) -> str:
        for name in self.layout.tables:
            self.layout.tables[name] = self.runner.arrays[name]
        return f"no step lowers the cost: {_first_fault(self.layout) or 'is it smooth here?'}"

    def steps(self, tolerance: float, most_linear: int) -> Iterator[tuple[bool, float, int]]:
        """Whether each was accepted, its damping, and its linear iterations."""
        damping, growth, promised_before = FIRST_DAMPING, 2.0, 0.0
        while not self.message:
            report, used = self.runner.step(damping, LINEAR_TOLERANCE, most_linear), damping
            gain = self.cost - report.cost
            # Damping shrinks a step's promise, and a solver that broke down promises nothing.
            promised = max(report.predicted, report.gradient / 2) * max(damping, 1)
            is_small = max(promised, gain) <= self._negligible(report, tolerance)
            # In a narrow valley, a small promise grows as the damping falls.
            if is_small and promised <= 2 * promised_before and math.isfinite(sum(report)):
                self.message = CONVERGED
            promised_before = promised if is_small else 0.0

            if accepted := gain > 0 and report.predicted > 0:
                accept_trial(self.runner.arrays)
                self.cost, quality = report.cost, min(gain / report.predicted, 1)
                damping, growth = damping * max(1 / 3, 1 - (2 * quality - 1) ** 3), 2.0
                damping = max(damping, LEAST_DAMPING[self.layout.dtype])
            else:
                damping, growth = damping * growth, 2 * growth
            if damping > MOST_DAMPING and not self.message:
                self.message = self._stalled()
            yield accepted, used, int(report.iterations)


def solve(
    factors: Factor | Iterable[Factor],
    *,
    max_iterations: int = 100,
    max_linear_iterations: int = 50,
    tolerance: float = 1e-6,
    target_cost: float = 0.0,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Solution:
    """Minimizes half the sum of the factors' losses. The variables' own arrays stay as they are.

    It has converged when steps promise less than ``tolerance`` times the cost, or when the cost is
    down to ``target_cost``. Otherwise it warns, and returns the best values that it has found.
    """
    began = time.perf_counter()
    factors = [*factors] if isinstance(factors, Iterable) else [factors]
    if not factors or not all(isinstance(each, Factor) for each in factors):
        raise BadInput("solve takes a Factor, or a list of them")
    check_count("max_iterations", max_iterations, 0)
    check_count("max_linear_iterations", max_linear_iterations)
    for name, number in (("tolerance", tolerance), ("target_cost", target_cost)):
        if not isinstance(number, numbers.Real) or not 0 <= number < math.inf:
            raise BadInput(f"{name} must be a number from 0 up, not {number!r}")

    with computing():
        layout = Layout(factors, *placed(factors, dtype, device), sorts=True)
        descent, log = Descent(layout), list[Iteration]()
        initial, steps = descent.cost, descent.steps(tolerance, min(max_linear_iterations, 2**30))
        while descent.cost > target_cost and not descent.message and len(log) < max_iterations:
            step = next(steps)
            log.append(last := Iteration(descent.cost, *step, time.perf_counter() - began))
            note = "" if last.accepted else ", rejected"
            inner = f"{last.linear_iterations} linear iterations"
            progress(f"step {len(log)}: cost {last.cost:,.8g}, {inner}{note}")
        values = {
            variables: returned_like(
                variables._given,
                descent.runner.arrays[f"values_{block.number}"].contiguous().view(variables._shape),
            )
            for variables, block in layout.blocks.items()
            if variables in layout.public
        }
    message = CONVERGED if descent.cost <= target_cost else descent.message
    message = message or f"it was stopped after {max_iterations} iterations"
    if message != CONVERGED:
        warnings.warn(f"The solve did not converge: {message}", RuntimeWarning, stacklevel=2)
    seconds = time.perf_counter() - began
    return Solution(initial, descent.cost, message == CONVERGED, message, seconds, log, values)
