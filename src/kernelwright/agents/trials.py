"""What the agents' worker does beyond the tuner's steps. Arguments are JSON."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.autograd import DeviceType, profiler
from triton.runtime import JITFunction

from kernelwright.judge.workers import report_wait
from kernelwright.measure.lock import DeviceLock
from kernelwright.runtime.hazards import hazard_in
from kernelwright.runtime.program import Program
from kernelwright.search.samples import random_inputs
from kernelwright.search.trials import Json, enter, load, time_program, verify_program

__all__ = ["profile_program", "time_program", "time_written", "verify_program"]

MOST_KERNELS = 8


@contextmanager
def _triton_kernels() -> Iterator[dict[int, Any]]:
    """Those that are launched within the block, compiled."""
    launch, found = JITFunction.run, {}

    def noting(*given: Any, **keywords: Any) -> Any:
        if kernel := launch(*given, **keywords):
            found[id(kernel)] = kernel
        return kernel

    with mock.patch.object(JITFunction, "run", noting):
        yield found


def time_written(program: Json, region: Json, device_time: bool) -> tuple[float, int | None]:
    """As the tuner's trial, which would have looked for hazards when it compiled."""
    with _triton_kernels() as kernels:
        function = load(Program.from_json(program), region, device := _entered(region))
        with DeviceLock(device, report_wait).held(shared=True):
            function(*random_inputs(region, device))
    for kernel in kernels.values():
        if hazard := hazard_in(kernel):
            raise RuntimeError(f"as Triton compiles it, {kernel.name} {hazard}")
    return time_program(program, region, device_time)


def _entered(region: Json) -> torch.device:
    return enter(region["device"], region["threads"])


def profile_program(program: Json, region: Json) -> list[dict[str, Any]]:
    """One call's costliest kernels, or on the CPU its PyTorch operators."""
    function = load(Program.from_json(program), region, device := _entered(region))
    on_card = device.type == "cuda"
    recording = profiler.profile(use_kineto=True, use_device="cuda" if on_card else None)
    with DeviceLock(device, report_wait).held(brief=True):
        inputs = random_inputs(region, device)
        with _triton_kernels() as kernels:
            function(*inputs)
        with recording:
            function(*inputs)
    resources = {
        k.name: {
            "registers": k.n_regs,
            "spilled words": k.n_spills,
            "shared bytes": k.metadata.shared,
        }
        for k in kernels.values()
    }
    calls, times = Counter[str](), defaultdict[str, float](float)
    for event in recording.kineto_results.events():  # type: ignore[union-attr]
        is_kernel = event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
        if is_kernel if on_card else event.name().startswith("aten::"):
            calls[event.name()] += 1
            times[event.name()] += event.duration_ns() / 1e6
    return [
        {
            "name": name,
            "calls": calls[name],
            "ms": times[name],
            "resources": resources.get(name, {}),
        }
        for name in sorted(times, key=lambda name: -times[name])[:MOST_KERNELS]
    ]
