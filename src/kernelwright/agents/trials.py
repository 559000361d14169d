"""What the agents' worker does beyond the tuner's steps. Arguments are JSON."""

from collections import Counter, defaultdict
from typing import Any
from unittest import mock

from torch.autograd import DeviceType, profiler

from kernelwright.judge.workers import report_wait
from kernelwright.measure.lock import DeviceLock
from kernelwright.runtime.program import Program
from kernelwright.search.samples import random_inputs
from kernelwright.search.trials import Json, enter, load, time_program, verify_program

__all__ = ["profile_program", "time_program", "verify_program"]

MOST_KERNELS = 8


def profile_program(program: Json, region: Json) -> list[dict[str, Any]]:
    """One call's costliest kernels, or on the CPU its PyTorch operators."""
    from triton.runtime import JITFunction

    device, launch = enter(region["device"], region["threads"]), JITFunction.run
    function, resources = load(Program.from_json(program), region, device), {}

    def noting(*given: Any, **keywords: Any) -> Any:
        if kernel := launch(*given, **keywords):
            used = {"registers": kernel.n_regs, "spilled words": kernel.n_spills}
            resources[kernel.name] = used | {"shared bytes": kernel.metadata.shared}
        return kernel

    on_card = device.type == "cuda"
    recording = profiler.profile(use_kineto=True, use_device="cuda" if on_card else None)
    with DeviceLock(device, report_wait).held(brief=True):
        inputs = random_inputs(region, device)
        with mock.patch.object(JITFunction, "run", noting):
            function(*inputs)
        with recording:
            function(*inputs)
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
