"""What moving bytes and starting kernels cost, through PyTorch's operators."""

import functools

import torch

from kernelwright.measure.hardware.gate import ROUNDS, Operands, check, samples_of
from kernelwright.measure.hardware.readings import Timing
from kernelwright.measure.timer import time_replays

LAUNCHES_PER_GRAPH = 500
TINY = 32  # elements


def copy_timing(device: torch.device) -> Timing:
    """Bytes read plus bytes written, of a buffer that is far larger than the caches."""
    source = Operands(device).integers(0, 2**24, 2**27 if device.type == "cuda" else 2**25)
    out = torch.empty_like(source)
    run = functools.partial(out.copy_, source)
    check(run, out, lambda: torch.equal(out, source))
    return Timing(2 * source.nbytes, samples_of(run, device), f"{source.nbytes} bytes")


def launch_timing(device: torch.device) -> Timing:
    source = Operands(device).normal(TINY)
    out = torch.empty_like(source)
    run = functools.partial(torch.add, source, source, out=out)
    check(run, out, lambda: torch.equal(out, 2 * source))
    return Timing(1, samples_of(run, device), f"{TINY} elements")


def graph_launch_timing(device: torch.device) -> Timing:
    """Each launch writes a row of its own, so the check sees that every one was replayed."""
    source = Operands(device).normal(LAUNCHES_PER_GRAPH, TINY)
    out = torch.empty_like(source)
    pairs = zip(source, out, strict=True)
    calls = [functools.partial(torch.add, row, row, out=to) for row, to in pairs]
    samples: list[float] = []
    check(
        lambda: samples.extend(time_replays(calls, device, ROUNDS)),
        out,
        lambda: torch.equal(out, 2 * source),
    )
    return Timing(1, samples, f"{LAUNCHES_PER_GRAPH} launches of {TINY} elements")
