"""The time to certify the best model of ten features out of a thousand."""

import contextlib
import io
import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit

from benchmarks.markdown import provenance, table
from benchmarks.request import FailedRow, Request, Result
from kernelwright.apps.best_subset import BestSubsetClassifier, BestSubsetRegressor
from kernelwright.base.progress import progress
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import time_calls, time_span
from kernelwright.optimizer.criteria import OURS

TARGET, GAP, ROUNDS, PEER_SECONDS = 10.0, 1e-4, 5, 10.0
RIDGE, BOX, SIGNAL_TO_NOISE = 1.0, 2.0, 5.0
ONE_NODE, OKRIDGE = "one node at a time", "OKRidge"


class Case(NamedTuple):
    loss: str
    correlation: float  # of neighbouring features
    size: int = 1000
    k: int = 10


CASES = [Case(loss, each) for loss in ("squared", "logistic") for each in (0.7, 0.9)]


class Run(NamedTuple):
    objective: float
    gap: float
    nodes: int


def drawn(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """k evenly spaced features have a coefficient of 1."""
    draw, spacing = np.random.default_rng(0), case.size // case.k
    x = draw.normal(size=(case.size, case.size))
    for at in range(1, case.size):
        x[:, at] = case.correlation * x[:, at - 1] + (1 - case.correlation**2) ** 0.5 * x[:, at]
    signal = x[:, spacing - 1 :: spacing].sum(1)
    if case.loss == "logistic":
        return x, draw.random(case.size) < expit(signal)
    return x, signal + draw.normal(size=case.size) * (signal.var() / SIGNAL_TO_NOISE) ** 0.5


def _ours(case: Case, x: np.ndarray, y: np.ndarray, **options: Any) -> Run:
    kind = BestSubsetClassifier if case.loss == "logistic" else BestSubsetRegressor
    model = kind(case.k, lambda2=RIDGE, M=BOX, fit_intercept=False, gap_tol=GAP, **options)
    with warnings.catch_warnings(action="ignore"):
        model.fit(x, y)
    return Run(model.objective_, model.gap_, model.n_nodes_)


def _okridge(case: Case, x: np.ndarray, y: np.ndarray, seconds: float) -> Run:
    """Its objective leaves out y², which makes its own gap the looser one."""
    with contextlib.redirect_stdout(io.StringIO()):
        tree = import_module("okridge.tree").BNBTree(x, y, lambda2=RIDGE)
        objective, _, gap, *_ = tree.solve(case.k, gap_tol=GAP, time_limit=seconds)
    return Run(float(objective + y @ y), float(gap), tree.number_of_nodes)


def _once(call: Callable[[], Run], device: torch.device) -> Result:
    runs = list[Run]()
    ms = time_span(lambda: None, lambda: runs.append(call()), device)
    return runs[0]._asdict() | {"seconds": ms / 1e3}


def _row(case: Case, device: torch.device, peer_seconds: float) -> Result:
    x, y = drawn(case)
    ours = partial(_ours, case, x, y, device=device)
    if not (run := ours()).gap <= GAP:
        raise FailedRow(f"{case} stopped at a gap of {run.gap}")
    seconds = statistics.median(time_calls({OURS: ours}, device, ROUNDS)[OURS]) / 1e3
    peers = {ONE_NODE: _once(partial(ours, batch_size=1, time_limit=peer_seconds), device)}
    if case.loss == "squared" and find_spec("okridge"):
        peers[OKRIDGE] = _once(partial(_okridge, case, x, y, peer_seconds), device)
    for name, peer in peers.items():
        if peer["objective"] < run.objective * (1 - GAP):
            raise FailedRow(f"{name} beats the bound of {case}")
    fastest = min(peers.values(), key=lambda peer: peer["seconds"])
    progress(f"{case}: {seconds:.3f} s, and the peers {peers}")
    return case._asdict() | {
        "runs": {OURS: run._asdict() | {"seconds": seconds}} | peers,
        "speedup": fastest["seconds"] / seconds,
        "is_lower_bound": fastest["gap"] > GAP,
    }


def measured(cases: Sequence[Case], device: torch.device, peer_seconds: float) -> Result:
    with DeviceLock(device).held():
        rows = [_row(case, device, peer_seconds) for case in cases]
    value = statistics.geometric_mean(row["speedup"] for row in rows)
    return {"value": value, "target": TARGET, "peer_seconds": peer_seconds, "rows": rows}


def measure(request: Request) -> Result:
    device = request.card("best-subset")
    return measured(CASES, device, PEER_SECONDS)


def headline(result: Result) -> str:
    stopped = sum(row["is_lower_bound"] for row in result["rows"])
    slowest = min(row["speedup"] for row in result["rows"])
    return (
        f"{'at least ' * bool(stopped)}{result['value']:.1f}x the speed of the faster peer (target "
        f"{result['target']}x), {slowest:.1f}x in the slowest row. In {stopped} of "
        f"{len(result['rows'])} rows no peer had finished after {result['peer_seconds']:g} s"
    )


def _cell(run: Result | None) -> str:
    if run is None:
        return ""
    stopped = f", stopped at a gap of {run['gap']:.2g}" * (run["gap"] > GAP)
    return f"{run['seconds']:.3g} s, {run['nodes']:,} nodes{stopped}"


def section(results: list[Result]) -> list[str]:
    [result] = results
    rows = [
        {"Loss": row["loss"], "Correlation": row["correlation"]}
        | {name: _cell(row["runs"].get(name)) for name in (OURS, ONE_NODE, OKRIDGE)}
        | {"Speedup": f"{'over ' * row['is_lower_bound']}{row['speedup']:.1f}x"}
        for row in result["rows"]
    ]
    method = "[The method](best-subset.md#benchmark)"
    summary = f"`best-subset`: {headline(result)}. {method}. {provenance(result)}."
    return ["## Certified sparse models", "", summary, "", *table(rows)]
