"""The one timer. Contenders take turns in random order, so drift reaches all of them alike.

A sample is the time per call in a short run of back-to-back calls, after one untimed call. Host
time therefore counts wherever the device has to wait for it. Only ``time_replays`` and
``time_queued`` leave it out.
"""

import contextlib
import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from kernelwright.base.errors import KernelwrightError, describe
from kernelwright.runtime.capturing import captured_into

Call = Callable[[], object]
MOST_CALLS_PER_SAMPLE = 200
RESAMPLES = 2000
HEAD_START_CYCLES = 2 * 10**7  # about 10 ms
NOT_CAPTURED = "cannot be captured in a CUDA graph"
RECOVERY_SECONDS_PER_BYTE = 0.25 / 80e9  # of the card; an H100 with 80 GB took up to 0.08 s
# Bound here, before any candidate can replace them.
_clock, _synchronize, _Event = time.perf_counter, torch.cuda.synchronize, torch.cuda.Event
_record, _elapsed = _Event.record, _Event.elapsed_time


@dataclass(frozen=True)
class Estimate:
    """A median with its 95% interval. Under six samples, the interval is their whole range."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        ordered, count = sorted(samples), len(samples)
        # The rank of the median among the samples is binomial, whatever their distribution.
        outside = 0
        while sum(math.comb(count, rank) for rank in range(outside + 2)) <= 0.025 * 2**count:
            outside += 1
        return cls(statistics.median(ordered), ordered[outside], ordered[-1 - outside])


def medians(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(each) for name, each in samples.items()}


def speedup(baseline: Sequence[float], contender: Sequence[float]) -> Estimate:
    """From samples of the same rounds, which makes it tighter than a ratio of medians."""
    return Estimate.of([slow / fast for slow, fast in zip(baseline, contender, strict=True)])


def difference(slow: Sequence[float], fast: Sequence[float]) -> Estimate:
    """Of the medians, with a 95% bootstrap interval. A round's two samples are drawn together."""

    def gap(rounds: Sequence[tuple[float, float]]) -> float:
        slower, faster = zip(*rounds, strict=True)
        return statistics.median(slower) - statistics.median(faster)

    rounds, draw = list(zip(slow, fast, strict=True)), random.Random(0).choices
    gaps = [gap(draw(rounds, k=len(rounds))) for _ in range(RESAMPLES)]
    low, *_, high = statistics.quantiles(gaps, n=40)
    return Estimate(gap(rounds), low, high)


def time_span(lead_in: Call, run: Call, device: torch.device, all_streams: bool = False) -> float:
    """Milliseconds for ``run``. ``all_streams`` also waits for work that it has not joined."""
    if device.type != "cuda":
        lead_in()
        began = _clock()
        run()
        return (_clock() - began) * 1e3
    with torch.cuda.device(device):
        start, end = (_Event(enable_timing=True) for _ in range(2))
        _synchronize()
        lead_in()
        _record(start)
        run()
        if all_streams:
            _synchronize()
        _record(end)
        _synchronize()
        return float(_elapsed(start, end))


def _sample(call: Call, calls: int, device: torch.device) -> float:
    def run() -> None:
        for _ in range(calls):
            call()

    return time_span(call, run, device) / calls


def in_turns(
    names: Iterable[str], sample: Callable[[str], float], rounds: int
) -> dict[str, list[float]]:
    """One sample per round for each name."""
    samples: dict[str, list[float]] = {name: [] for name in names}
    order, shuffler = list(samples), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(sample(name))
    return samples


def time_calls(
    contenders: Mapping[str, Call], device: torch.device, rounds: int, sample_ms: float = 3.0
) -> dict[str, list[float]]:
    """Milliseconds per call: one sample per round for each contender. Caches are warm."""
    calls = {
        name: min(math.ceil(sample_ms / max(_sample(call, 1, device), 1e-6)), MOST_CALLS_PER_SAMPLE)
        for name, call in contenders.items()
    }
    return in_turns(calls, lambda name: _sample(contenders[name], calls[name], device), rounds)


def time_queued(
    contenders: Mapping[str, Call], device: torch.device, rounds: int
) -> dict[str, list[float]]:
    """Device milliseconds for one call, which the host queues while the card is kept waiting."""
    head_start = functools.partial(torch.cuda._sleep, HEAD_START_CYCLES)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            samples[name].append(time_span(head_start, call, device))
    return samples


def time_replays(calls: Sequence[Call], device: torch.device, rounds: int) -> list[float]:
    """Device milliseconds per call: one sample for each replay of a CUDA graph of all the calls.

    A replay starts with a cold cache, so only what its calls share is warm. The eviction also
    keeps the device busy while the host launches the graph. If the capture fails, the process
    is not fit for further work on the card.
    """
    with torch.cuda.device(device):
        graph = captured(calls, device)
        ballast = _new_ballast(device)  # not kept, since several workers share the card
        samples = [time_span(ballast.sum, graph.replay, device) for _ in range(1 + rounds)]
    return [ms / len(calls) for ms in samples[1:]]  # the first replay uploads the graph


def captured(calls: Sequence[Call], device: torch.device) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    pool = torch.cuda.graph_pool_handle()
    _synchronize()  # the inputs were written on another stream
    with torch.cuda.stream(stream):
        calls[0]()  # libraries choose their engines, and make this stream's workspace
        try:
            with captured_into(graph, pool=pool, stream=stream):
                for call in calls:
                    call()
        except RuntimeError as error:
            # After a spoilt capture, the allocator may believe that it is still under way.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(stream.device.index, pool)
                torch._C._cuda_releasePool(stream.device.index, pool)
            raise KernelwrightError(f"{NOT_CAPTURED}: {describe(error)}") from error
    return graph


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, since cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


def evict_cache(device: torch.device) -> None:
    """By reading, which unlike writing leaves no dirty lines for the next kernel to store."""
    _ballast(device).sum()
    _synchronize(device)


def await_full_bandwidth(device: torch.device) -> None:
    """After gigabytes have gone back to the driver, memory is about 13% slower for a while."""
    size = torch.cuda.get_device_properties(device).total_memory
    deadline = _clock() + size * RECOVERY_SECONDS_PER_BYTE
    while _clock() < deadline:  # busy, so that the clocks stay up
        evict_cache(device)


def _new_ballast(device: torch.device) -> torch.Tensor:
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return torch.ones(cache_bytes, device=device)  # four times its size


_ballast = functools.cache(_new_ballast)


def peak_memory(call: Call, device: torch.device) -> int | None:
    """Bytes that a call allocates at its peak, outputs included. Only CUDA keeps count."""
    if device.type != "cuda":
        return None
    torch.cuda.init()  # until then the allocator knows no device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)
