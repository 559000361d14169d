"""Times a step without the profiler: as it is, and without the host's part in it."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from kernelwright.base.errors import KernelwrightError
from kernelwright.measure.timer import (
    NOT_CAPTURED,
    Call,
    captured,
    time_calls,
    time_queued,
    time_span,
)

WARM_UP_SECONDS = 0.3  # for a card's clocks to rise
TIMING_MS = 2000  # for each way to run the step, as far as the limits on rounds allow
FEWEST_ROUNDS, MOST_ROUNDS, SAMPLE_MS = 6, 30, 10.0
# A short step is captured several times over, or starting the graph would pass for device time.
GRAPH_MS, MOST_REPEATS = 2.0, 20


@dataclass(frozen=True)
class Timings:
    """Milliseconds per step, one sample for each round."""

    eager: list[float]
    graphed: list[float] | None = None
    queued: list[float] | None = None  # on a card, where there is no graph
    obstacle: str | None = None  # why there is none


def warm_up(step: Call, device: torch.device) -> float:
    """Returns about how many milliseconds a step takes."""
    deadline = time.perf_counter() + WARM_UP_SECONDS * (device.type == "cuda")
    ms = time_span(step, step, device)
    while time.perf_counter() < deadline:
        ms = time_span(step, step, device)
    return max(ms, 1e-6)


def timed(step: Call, device: torch.device) -> Timings:
    ms = warm_up(step, device)
    rounds = min(max(int(TIMING_MS / (2 * ms)), FEWEST_ROUNDS), MOST_ROUNDS)
    if device.type != "cuda":
        return Timings(time_calls({"eager": step}, device, rounds)["eager"])
    if not (obstacle := _obstacle_to_capture(step)):
        try:
            return _beside_graph(step, min(math.ceil(GRAPH_MS / ms), MOST_REPEATS), device, rounds)
        except KernelwrightError as error:
            obstacle = str(error).removeprefix(f"{NOT_CAPTURED}: ")
        except torch.OutOfMemoryError:
            obstacle = "the card's memory does not hold a graph beside the eager step"
    eager = time_calls({"eager": step}, device, rounds, SAMPLE_MS)["eager"]
    return Timings(eager, None, time_queued({"": step}, device, rounds)[""], obstacle)


def _beside_graph(step: Call, repeats: int, device: torch.device, rounds: int) -> Timings:
    graph = captured([step] * repeats, device)
    warm_up(graph.replay, device)
    samples = time_calls({"eager": step, "graphed": graph.replay}, device, rounds, SAMPLE_MS)
    return Timings(samples["eager"], [each / repeats for each in samples["graphed"]])


def _obstacle_to_capture(step: Call) -> str | None:
    """Found in an ordinary run, since PyTorch does not wholly recover from a failed capture."""
    seen: list[str] = []

    def noting(owner: Any, name: str, what: str) -> contextlib.AbstractContextManager[Any]:
        original = getattr(owner, name)

        def noted(*args: Any) -> Any:
            seen.append(what)
            return original(*args)

        return mock.patch.object(owner, name, noted)

    with (
        _waits_as_warnings() as warned,
        noting(torch._C, "_cuda_synchronize", "it calls torch.cuda.synchronize"),
        noting(torch.cuda.Event, "synchronize", "it waits for an event"),
        noting(torch.cuda.CUDAGraph, "replay", "it replays CUDA graphs of its own"),
    ):
        step()
    for warning in warned:
        if "called a synchronizing" in str(warning.message):
            return f"it waits for the card in {Path(warning.filename).name}, line {warning.lineno}"
    return next(iter(seen), None)


@contextlib.contextmanager
def _waits_as_warnings() -> Iterator[list[warnings.WarningMessage]]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield warned
        finally:
            torch.cuda.set_sync_debug_mode(before)
