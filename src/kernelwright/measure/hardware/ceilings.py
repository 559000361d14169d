"""The rates that floors and dispatch use. The probe measures them all, and others on demand."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.target import TF32_PASSES, Target
from kernelwright.measure.floor import BANDWIDTH, STRICT_FLOAT32
from kernelwright.measure.hardware.formats import FORMATS, Format
from kernelwright.measure.hardware.library import LIBRARY, LibraryProduct
from kernelwright.measure.hardware.overheads import copy_timing, graph_launch_timing, launch_timing
from kernelwright.measure.hardware.readings import Reading, Timing, keep, rate, store_of
from kernelwright.measure.lock import DeviceLock

LAUNCH, GRAPH_LAUNCH, MATRIX_RATE = "launch", "graph launch", "matrix rate"
_ON_A_CPU = {"tf32": "float32", STRICT_FLOAT32: "float32", GRAPH_LAUNCH: LAUNCH}
_OVERHEADS = {
    BANDWIDTH: (Reading(BANDWIDTH, route="copy", unit="bytes/s"), copy_timing),
    LAUNCH: (Reading(LAUNCH, route="eager", unit="launches/s"), launch_timing),
    GRAPH_LAUNCH: (Reading(LAUNCH, route="CUDA graph", unit="launches/s"), graph_launch_timing),
}


def matrix_rate(dtype: str, route: str) -> Reading:
    return Reading(MATRIX_RATE, dtype, route, unit="operations/s")


def _library_timing(format: Format, device: torch.device) -> Timing:
    return LibraryProduct(format, device).timing()


def experiment(name: str) -> tuple[Reading, Callable[[torch.device], Timing]]:
    """What a ceiling is stored as, and what measures it."""
    if name in FORMATS:
        return matrix_rate(name, LIBRARY), functools.partial(_library_timing, FORMATS[name])
    if name not in _OVERHEADS:
        known = ", ".join([*_OVERHEADS, *FORMATS, STRICT_FLOAT32])
        raise BadInput(f"unknown ceiling {name!r}; choose one of {known}")
    return _OVERHEADS[name]


def _ways(name: str, device: torch.device) -> dict[str, int]:
    """The measured rates that could set a ceiling, and how many passes each would take."""
    name = name if device.type == "cuda" else _ON_A_CPU.get(name, name)
    return {"float32": 1, "tf32": TF32_PASSES} if name == STRICT_FLOAT32 else {name: 1}


def _stored(name: str, device: torch.device) -> float | None:
    return store_of(device).reading(experiment(name)[0].key).get("value")


def _measured(name: str, lock: DeviceLock) -> float:
    device, (subject, timing) = lock.device, experiment(name)
    with lock.held():
        if known := _stored(name, device):  # by the process that we waited for
            return known
        reading = rate(subject, lambda: timing(device), device)
        keep([reading], device)
    if reading.value is None:
        raise KernelwrightError(f"cannot measure the ceiling of {name}: {reading.note}")
    return float(reading.value)


def ceiling(
    name: str, device: torch.device, on_wait: Callable[[bool], None] = lambda _: None
) -> float:
    """Bytes, operations or launches per second: from the store, or measured now and stored.

    To measure, it takes the device's lock. Call it outside any ``DeviceLock``, or it would wait
    for its own caller. It leaves PyTorch's flags and random numbers as they were.
    """
    return max(
        (_stored(way, device) or _measured(way, DeviceLock(device, on_wait))) / passes
        for way, passes in _ways(name, device).items()
    )


def is_known(name: str, device: torch.device) -> bool:
    """Whether ``ceiling`` would leave the device alone."""
    return all(_stored(way, device) for way in _ways(name, device))


def measured_target(device: torch.device) -> Target:
    """With what the store knows of the card's rates. It measures nothing."""
    target = Target.of(device)
    if device.type != "cuda" or not is_known(STRICT_FLOAT32, device):
        return target
    return replace(target, tf32_gain=ceiling("tf32", device) / ceiling("float32", device))
