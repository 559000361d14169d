"""The one timer. Contenders take turns in random order, so drift reaches all of them alike.

A sample is the time per call in a short run of back-to-back calls, after one untimed call. Host
time therefore counts wherever the device has to wait for it.
"""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

Call = Callable[[], object]
MOST_CALLS_PER_SAMPLE = 200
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


def speedup(baseline: Sequence[float], contender: Sequence[float]) -> Estimate:
    """From samples of the same rounds, which makes it tighter than a ratio of medians."""
    return Estimate.of([slow / fast for slow, fast in zip(baseline, contender, strict=True)])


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


def time_calls(
    contenders: Mapping[str, Call], device: torch.device, rounds: int, sample_ms: float = 3.0
) -> dict[str, list[float]]:
    """Milliseconds per call: one sample per round for each contender. Caches are warm."""
    calls = {
        name: min(math.ceil(sample_ms / max(_sample(call, 1, device), 1e-6)), MOST_CALLS_PER_SAMPLE)
        for name, call in contenders.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(_sample(contenders[name], calls[name], device))
    return samples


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


@functools.cache
def _ballast(device: torch.device) -> torch.Tensor:
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return torch.ones(cache_bytes, device=device)  # four times its size


def peak_memory(call: Call, device: torch.device) -> int | None:
    """Bytes that a call allocates at its peak, outputs included. Only CUDA keeps count."""
    if device.type != "cuda":
        return None
    torch.cuda.init()  # until then the allocator knows no device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before)
