"""Splits a step's time into floor, launch overhead and kernel inefficiency, and checks the sum."""

import statistics
from collections.abc import Sequence
from typing import Any

from kernelwright.measure.kernels import covered_ns
from kernelwright.measure.timer import difference
from kernelwright.optimizer.profiling.attribution import Step
from kernelwright.optimizer.profiling.timing import Timings


def _busy_ms(steps: Sequence[Step]) -> float:
    """Kernels on several streams may overlap."""
    spans = ([(each.event.start, each.ns) for each in step.launches] for step in steps)
    return statistics.mean(map(covered_ns, spans)) / 1e6


def split_of(timings: Timings, steps: Sequence[Step], floor_ms: float) -> dict[str, Any]:
    total, interval = statistics.median(timings.eager), None
    if timings.graphed:
        saved = difference(timings.eager, timings.graphed)
        launch, interval = saved.median, [max(saved.low, 0.0), max(saved.high, 0.0)]
        method = "measured, as eager minus the replay of a CUDA graph, in interleaved rounds"
    elif timings.queued:
        launch = total - _busy_ms(steps)
        method = (
            "estimated, as the time in which no kernel runs. "
            f"The step was not captured in a CUDA graph: {timings.obstacle}"
        )
    else:
        within = sum(step.ns for step in steps) / sum(s.span.end - s.span.start for s in steps)
        launch = total * (1 - within)
        method = "estimated, from the share of a profiled step that lies outside operators"
    launch = max(launch, 0.0)
    floor_ms = min(floor_ms, total - launch)  # caches and fast algorithms can beat a ceiling
    return {
        "total_ms": total,
        "floor_ms": floor_ms,
        "launch_ms": launch,
        "launch_interval_ms": interval,
        "launch_method": method,
        "inefficiency_ms": total - launch - floor_ms,
    }


def coverage_of(timings: Timings, steps: Sequence[Step]) -> dict[str, Any]:
    """The profiler's kernel times, against a clock that ran without the profiler."""
    kernels = statistics.mean(step.ns for step in steps) / 1e6
    device = statistics.median(timings.graphed or timings.queued or timings.eager)
    method = "the host's clock around a step"
    if timings.graphed:
        method = "CUDA events around a graph's replay"
    elif timings.queued:
        method = "CUDA events around a step that is queued ahead, with any waits for the host"
    return {
        "kernels_ms": kernels,
        "device_ms": device,
        "ratio": kernels / device,
        "overlap_ms": max(kernels - _busy_ms(steps), 0.0)
        if timings.graphed or timings.queued
        else 0.0,
        "method": method,
    }
